"""Finds the rules that route by more than the destination. With such rules, one probe cannot stand for all traffic.

Rules act together: one hides part of another, or keeps only some traffic in the tunnel and so lets the rest go. So the
values of each selector, such as the port or user, are split into intervals at the bounds that the rules name. The
kernel is then asked for the route of every combination of intervals.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address
from itertools import islice, product
from typing import Any

from vpnlab.diagnose.chains import destinations_of, named_ranges, readdressed_by
from vpnlab.diagnose.observations import ANY_HOST, LOOPBACK, Observations
from vpnlab.diagnose.read.gateway import (
    Flow,
    connection_from,
    forwarding_off,
    has_nat_into_tunnel,
    may_lack_nat,
    may_pass,
    nat_rule,
    packets_of,
    sign_of_gateway,
    stopped_by,
    stopped_gateway,
    tables_of,
)
from vpnlab.diagnose.read.routes import (
    can_be_asked,
    listed_routes,
    policy_rules,
    route_to,
    rule_range,
    rule_text,
    selectors_of,
)
from vpnlab.diagnose.read.space import (
    DEAD_ENDS,
    is_left_free,
    is_public,
    links_to,
    one_of_each_part,
    own_ipv6_addresses,
)
from vpnlab.diagnose.read.system import ip_batches, sysctl
from vpnlab.diagnose.results import Detour
from vpnlab.diagnose.target import as_address
from vpnlab.peers.addresses import IPAddress, IPNetwork, is_private

_MOST_FIREWALL_RULES = 16
_MOST_QUESTIONS = 20_000
_TCP, _UDP, _ICMP = "6", "17", {4: "1", 6: "58"}
_LAST_VALUES = {"dport": 65535, "sport": 65535, "uidrange": 2**32 - 2}
_MARK = re.compile(r"(?:mark set|MARK --set-x?mark) (0x[0-9a-f]+|\d+)\b")
_NEW_ADDRESS = re.compile(r"(?:dnat (?:ip6? )?to|--to-destination) (?:\[(\S+)\]|([\d.]+)\b(?=:\d+|\s|$)|(\S+))")
_STAYS_ON_ITS_WAY = re.compile(
    r"(meta mark set ct mark|ct mark set (meta )?mark)(?! (map|x?or|[|^<>+]))"
    r"|--(restore|save)-mark"
)
"""Matches the rules that only copy a mark which another rule has set."""
_REDIRECTS = re.compile(r" redirect( (to|random|fully-random|persistent|comment)\b|$)|\bREDIRECT\b")
_NOT_FOLLOWED = re.compile(
    r'\b(mark set|daddr set|dnat|dup|fwd|TEE)\b|target "?(CONNMARK|MARK|DNAT)|--(to-destination|(or|xor|and)-mark)'
)
_KEEPS_SOURCE = re.compile(r"ip6? saddr (\S+) +(?:accept|return)")
_TOO_MANY = Detour(rule="more rules than are examined", unexamined=True)


def detours(seen: Observations, kept: Sequence[IPAddress]) -> tuple[Detour, ...]:
    """Return each rule that routes by more than the destination, with the links it gives for the hosts in `kept`."""
    steering = seen.firewall.steers if seen.firewall else ()
    found = [_TOO_MANY] if len(steering) > _MOST_FIREWALL_RULES else []
    steering = steering[:_MOST_FIREWALL_RULES]
    marks: dict[int, list[str]] = {mark: [] for rule in steering for mark in _marks_of(rule)}
    endpoints = {peer.endpoint[0] for peer in seen.tunnel.peers or () if peer.endpoint}
    for version in (4, 6):
        hosts = [x for x in kept if x.version == version and x not in endpoints]
        if version == 4 or sysctl("ipv6/conf/all/forwarding") is not None:
            # The firewall may hold back this machine's own IPv6, and not what it forwards.
            found += _forwarded(seen, version, [*hosts, *([ANY_HOST[6]] if version == 6 else ())])
        if not hosts:
            continue
        rules = policy_rules(version)
        by_programs = _marks_of_programs(seen, rules)
        most = _MOST_QUESTIONS // (len(hosts) * (1 + len(marks) + len(by_programs)))
        flows = list(islice(_flows(seen, rules, version), most + 1))
        if len(flows) > most:
            found.append(_TOO_MANY)
            continue
        flows.sort(key=len)
        found += _policy_detours(seen, rules, version, zip(flows, _links(hosts, flows), strict=True))
        for mark, links in marks.items():
            links += _marked_links(hosts, flows, mark)
        for mark, rule in by_programs.items():
            if seen.may_leak_by(ways := _marked_links(hosts, flows, mark)):
                found.append(Detour(rule=rule_text(rule, version), links=ways, traffic=f"mark {mark:#x}"))
    return tuple(dict.fromkeys([*(_firewall_detour(seen, rule, marks) for rule in steering), *found]))


def _marks_of_programs(seen: Observations, rules: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Return the marks that policy rules select, and that neither a tunnel nor the firewall sets. A program such as
    tailscaled, or a cgroup's BPF program, can put them on a socket."""
    known = {mark for rule in (seen.firewall.marks if seen.firewall else ()) for mark in _marks_of(rule)}
    known |= {0, *(each.fwmark for each in seen.interfaces or ())}
    selected = {int(rule["fwmark"], 0): rule for rule in reversed(rules) if "fwmark" in rule and "not" not in rule}
    return {mark: rule for mark, rule in selected.items() if mark not in known and seen.tunnel.peers is not None}


def _forwarded(seen: Observations, version: int, kept: list[IPAddress]) -> Iterator[Detour]:
    """Yield what makes this machine pass on packets around the tunnel, such as those of a container or of its LAN."""
    early = [x for x in (seen.firewall.early_marks if seen.firewall else ()) if not _selects_other_traffic(seen, x)]
    marks = dict.fromkeys([0, *(mark for rule in early for mark in _marks_of(rule))])
    left, every_rule, is_full = _MOST_QUESTIONS, policy_rules(version, None), seen.tunnel.is_full(4)
    uplinks = seen.outside(x["dev"] for network, x in listed_routes() if not network.prefixlen and "dev" in x)
    subnets = _subnets(seen, version)
    if version == 6:  # a gateway for IPv4 is seldom the IPv6 router of its uplink's neighbours
        subnets = {link: x for link, x in subnets.items() if link not in uplinks or not forwarding_off(6, link)}
    if seen.tunnel.has_address(version):
        every = ({"from": str(x), "iif": link} for link in subnets for x in _senders(seen, subnets[link], [], version))
        yield from stopped_gateway(seen, every, uplinks)
    for link, networks in subnets.items():
        if forwarding_off(version, link):
            continue
        rules = [rule for rule in every_rule if rule.get("iif", link) == link or "not" in rule]
        ranges = [x for rule in rules if "iif" in rule and (x := rule_range(rule, version))]
        hosts = [*kept, *(x for x in one_of_each_part(ranges) if any(x in y for y in ranges))]
        if not (hosts := [x for x in hosts if (is_public(x) if is_full else seen.tunnel.range_of(x))]):
            continue
        senders = [{"from": str(x), "iif": link} for x in _senders(seen, networks, rules, version)]
        kinds = islice((x for x in _flows(seen, rules, version) if not x.keys() & {"from", "uidrange"}), left + 1)
        flows = [sender | kind for kind in sorted(kinds, key=len) for sender in senders]
        if (left := left - len(flows) * len(hosts) * len(marks)) < 0:
            yield _TOO_MANY
            return
        yield from (Detour(rule=x, unexamined=True) for x in early if _NOT_FOLLOWED.search(_MARK.sub("", x)))
        ways = {mark: _links(hosts, [x | {"mark": str(mark)} for x in flows]) for mark in marks}
        # An uplink's neighbours have a router. Their packets go back by that link only if this is their gateway.
        is_gateway = any(seen.tunnel.name in links for links in ways[0]) or has_nat_into_tunnel(seen, senders)
        for mark in marks:
            for flow, links in zip(flows, ways[mark], strict=True):
                if around := tuple(
                    x for x in seen.outside(links) if (is_gateway or x != link) and may_pass(seen, flow, x)
                ):
                    cause = next((x for x in early if mark and mark in _marks_of(x)), None)
                    yield Detour(
                        rule=cause or f"the routes for what comes by {link}", links=around, traffic=_words(flow)
                    )
                    return
        if is_full:
            yield from _readdressed(seen, senders, uplinks)
        entering = {x["from"]: x for x, links in zip(flows, ways[0], strict=True) if seen.tunnel.name in links}
        passing = (x for x in entering.values() if may_pass(seen, x, seen.tunnel.name))
        bare = [x for x in passing if may_lack_nat(seen, x)] if seen.tunnel.has_address(version) else []
        # Forwarding is on for some purpose, which is an uplink's neighbours only if there are no others.
        is_only_lan = [x for x in subnets if x not in uplinks] in ([], [link])
        for subnet in networks:
            if inside := [x for x in bare if ip_address(x["from"]) in subnet]:
                yield from _without_nat(seen, subnet, inside, hosts, uplinks, is_only_lan=is_only_lan)


def _without_nat(
    seen: Observations,
    subnet: IPNetwork,
    flows: list[Flow],
    hosts: list[IPAddress],
    uplinks: list[str],
    *,
    is_only_lan: bool,
) -> Iterator[Detour]:
    """Yield a `Detour` if the subnet, whose `flows` enter the tunnel without NAT, has this machine as its gateway."""
    source = route_to(ip_address(flows[0]["from"])).source
    own = source if source and source in subnet else None
    signs = (sign_of_gateway(seen, x, uplinks, is_only_lan=is_only_lan and own is not None) for x in flows)
    if sign := next(filter(None, signs), None) or connection_from(seen, subnet, flows[0]):
        if all(stops := [stopped_by(seen, x) for x in flows]):
            yield Detour(rule=sign, traffic=f"from {subnet}", stopped_by=stops[0])
        is_alike = own and _links(hosts, [{"from": str(own)}]) == [(seen.tunnel.name,)]
        own_nat = own and nat_rule(seen, {"from": str(own), "iif": LOOPBACK}, seen.tunnel.name)
        # A rule that may or may not apply, as one with a named set, is tried by the probe. A sure one would mislead it.
        is_in_doubt = own_nat == nat_rule(seen, flows[0], seen.tunnel.name)
        is_in_doubt = is_in_doubt and own is not None and may_lack_nat(seen, {"from": str(own), "iif": LOOPBACK})
        is_alike = is_alike and (not own_nat or is_in_doubt)
        yield Detour(rule=sign, traffic=f"from {subnet}", skips_tunnel=True, stand_in=own if is_alike else None)


def _readdressed(seen: Observations, senders: list[Flow], uplinks: list[str]) -> Iterator[Detour]:
    """Yield the NAT rules that may send packets for the internet to a host on an uplink, such as the LAN's resolver."""
    for sender in senders:
        if sender["iif"] in uplinks and not has_nat_into_tunnel(seen, [sender]):
            continue
        packets = [replace(x, destination=ANY_HOST[x.version]) for x in packets_of(seen, sender, None)]
        for rule in dict.fromkeys(rule for packet in packets for rule in readdressed_by(tables_of(seen), packet)):
            if links := tuple(x for x in _firewall_detour(seen, rule, {}).links if x in uplinks):
                yield Detour(rule=rule, links=links, traffic=f"iif {sender['iif']}")


def _subnets(seen: Observations, version: int) -> dict[str, list[IPNetwork]]:
    """Return the ranges from which packets may come by each link: its subnets, and private ranges routed by it."""
    found: dict[str, list[IPNetwork]] = {}
    for network, route in listed_routes("table", "all"):
        is_local = route.get("protocol") == "kernel" or (is_private(network[0]) and is_private(network[-1]))
        is_other = route.get("dev", LOOPBACK) not in (LOOPBACK, seen.tunnel.name) and "type" not in route
        if network.version == version and is_local and is_other and not network.is_link_local:
            found.setdefault(route["dev"], []).append(network)
    return found


def _senders(
    seen: Observations, networks: list[IPNetwork], rules: list[dict[str, Any]], version: int
) -> list[IPAddress]:
    """Return other hosts' addresses from each part of the networks that the policy or firewall rules tell apart."""
    sources = [*filter(None, (rule_range(rule, version, "src") for rule in rules))]
    named = {x for x in named_ranges(tables_of(seen), version, "saddr") if x.version == version}
    sources += (x for x in sorted(named, key=str) if any(x[0] in each for each in networks))
    # A mesh has a route to each of its hosts, and one stands for all that the same rules select.
    alike = {x if x.num_addresses > 1 else tuple(x[0] in y for y in sources): x for x in networks}
    networks = [*alike.values()]
    ranges = [*networks, *sources]
    ends = [x[end] for x in ranges for end in ((1, -2) if x.num_addresses > 2 else (0, -1))]
    found = [x for x in dict.fromkeys([*ends, *one_of_each_part(ranges)]) if any(x in each for each in networks)]
    links = links_to(found)
    return [x for x in found if links.get(x) != LOOPBACK]


def _flows(seen: Observations, rules: list[dict[str, Any]], version: int) -> Iterator[Flow]:
    """Yield one flow for each kind of traffic that the rules can tell apart, except the tunnel's own datagrams."""
    selectors = [selectors_of(rule) for rule in rules]
    endpoint_port = seen.peer.endpoint[1] if seen.peer and seen.peer.endpoint else 0
    own_ports = {"sport": seen.tunnel.listen_port, "dport": endpoint_port if endpoint_port > 1023 else 0}
    has_protocols = any(each.keys() & {"ipproto", "dport", "sport"} for each in selectors)
    values = {
        "ipproto": [_TCP, _UDP, _ICMP[version]] if has_protocols else [],
        **{word: _first_of_each_part(selectors, word, own_ports.get(word)) for word in _LAST_VALUES},
        "tos": sorted({each["tos"] for each in selectors if "tos" in each}),
        "from": [str(address) for address in _sources(seen, version)],
    }
    for chosen in product(*(["", *each] for each in values.values())):
        flow = {word: value for word, value in zip(values, chosen, strict=True) if value}
        is_own = flow.get("ipproto") != _TCP and flow.get("dport") == str(own_ports["dport"])
        is_own |= flow.get("sport") == str(own_ports["sport"])
        if not is_own and not (flow.get("ipproto") == _ICMP[version] and flow.keys() & own_ports):
            yield flow


def _sources(seen: Observations, version: int) -> list[IPAddress]:
    """Return the addresses that the kernel may give a connection, which it then routes a second time.

    If a full tunnel does not carry IPv6, they are those of the other links. The second route counts even where the
    first lookup found none.
    """
    sources = [address for address in seen.tunnel.addresses if address.version == version]
    if version == 6 and seen.tunnel.is_full(4) and not (sources and seen.is_tunnel(seen.routes[ANY_HOST[6]].link)):
        sources += (x for _, x in own_ipv6_addresses() if not (x.is_link_local or x.is_loopback))
    return list(dict.fromkeys(sources))


def _first_of_each_part(selectors: list[dict[str, str]], word: str, own_port: int | None) -> list[str]:
    ranges = [each[word].split("-") for each in selectors if word in each]
    cuts = {cut for ends in ranges for cut in (int(ends[0]), int(ends[-1]) + 1)}
    if own_port in cuts:
        cuts.add(own_port + 1)
    if word == "uidrange" and cuts:  # without a user, the kernel answers for the one who asks
        cuts.add(0)
    return [str(cut) for cut in sorted(cuts) if cut <= _LAST_VALUES[word]]


def _links(hosts: Sequence[IPAddress], flows: Sequence[Flow]) -> list[tuple[str, ...]]:
    """Return for each flow the links by which it would leave for these hosts."""
    answers = ip_batches([[f"route get {host} {_words(flow)}" for host in hosts] for flow in flows])
    return [
        tuple(dict.fromkeys(x["dev"] for x in routes if "dev" in x and x.get("type") not in DEAD_ENDS))
        for routes in answers
    ]


def _marked_links(hosts: Sequence[IPAddress], flows: Sequence[Flow], mark: int) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x for each in _links(hosts, [x | {"mark": str(mark)} for x in flows]) for x in each))


def _words(flow: Flow) -> str:
    return " ".join(f"{word.removesuffix('range')} {value}" for word, value in flow.items())


def _policy_detours(
    seen: Observations, rules: list[dict[str, Any]], version: int, answers: Iterator[tuple[Flow, tuple[str, ...]]]
) -> Iterator[Detour]:
    """Yield a `Detour` for each policy rule that selects by more than the destination.

    The first flow that goes around the tunnel is blamed on the rules that select by one of that flow's fields.
    """
    leak, links = next((answer for answer in answers if seen.may_leak_by(answer[1])), ({}, ()))
    is_explained, own = not links, _sources(seen, version)
    for rule in rules:
        words, sources = set(selectors_of(rule)), rule_range(rule, version, "src")
        if sources and any(address in sources for address in own):
            words.add("from")
        if words & leak.keys():
            is_explained = True
            yield Detour(rule=rule_text(rule, version), links=links, traffic=_words(leak))
        elif words or not can_be_asked(rule):
            may_lead_out = bool(rule.keys() & {"table", "goto"})
            yield Detour(rule=rule_text(rule, version), unexamined=may_lead_out and not can_be_asked(rule))
    if not is_explained:
        yield Detour(rule=f"ip -{version} route show table all", links=links, traffic=_words(leak))


def _marks_of(rule: str) -> list[int]:
    return [int(mark, 0) for mark in _MARK.findall(rule)]


def _selects_other_traffic(seen: Observations, rule: str) -> bool:
    """Return whether the rule applies only to private ranges that the tunnel leaves free, or only to the answers on
    connections that came in by another link."""
    if (ranges := destinations_of(rule)) and all(is_left_free(seen, each) for each in ranges):
        return True
    for table in tables_of(seen):
        for name, chain in table.chains.items():
            for index, (words, line) in enumerate(chain.rules):
                if rule == f"{table.name} {name}: {line}" and words.startswith("ct direction reply "):
                    earlier = (_KEEPS_SOURCE.fullmatch(each) for each, _ in chain.rules[:index])
                    return {as_address(found[1]) for found in earlier if found} >= {*seen.tunnel.addresses}
    return False


def _firewall_detour(seen: Observations, rule: str, links_of_marks: dict[int, list[str]]) -> Detour:
    """Return the links to which the rule's mark or new destination leads. An action that is not understood makes the
    rule `unexamined`."""
    links = [link for mark in _marks_of(rule) for link in links_of_marks.get(mark, ())]
    links += [LOOPBACK] if _REDIRECTS.search(rule) else []
    if is_for_others := _selects_other_traffic(seen, rule):
        links = []
    rest = _STAYS_ON_ITS_WAY.sub("", _MARK.sub("", rule))
    if (new := _NEW_ADDRESS.search(rule)) and (address := as_address(new[1] or new[2] or new[3])):
        route = route_to(address)
        links += [route.link] if route.link and not (route.is_own_address and is_for_others) else []
        rest = _NEW_ADDRESS.sub("", rest)
    return Detour(rule=rule, links=tuple(dict.fromkeys(links)), unexamined=bool(_NOT_FOLLOWED.search(rest)))
