"""Finds the rules that route by more than the destination. With such rules, one probe cannot stand for all traffic.

Rules act together: one hides part of another, or keeps only some traffic in the tunnel and so lets the rest go. So the
values of each selector, such as the port or user, are split into intervals at the bounds that the rules name. The
kernel is then asked for the route of every combination of intervals.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

from vpnlab.diagnose.chains import destinations_of
from vpnlab.diagnose.observations import ANY_HOST, LOOPBACK, Detour, Observations
from vpnlab.diagnose.read.routes import (
    can_be_asked,
    listed_routes,
    policy_rules,
    route_to,
    rule_range,
    rule_text,
    selectors_of,
)
from vpnlab.diagnose.read.space import DEAD_ENDS, is_left_free, is_public, own_ipv6_addresses
from vpnlab.diagnose.read.system import ip_batches, sysctl
from vpnlab.diagnose.target import as_address
from vpnlab.peers.addresses import IPAddress

Flow = dict[str, str]
"""The arguments of `ip route get` for one kind of traffic."""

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
        if not (hosts := [x for x in kept if x.version == version and x not in endpoints]):
            continue
        found += _forwarded(seen, hosts)
        rules, most = policy_rules(version), _MOST_QUESTIONS // (len(hosts) * (1 + len(marks)))
        flows = list(islice(_flows(seen, rules, version), most + 1))
        if len(flows) > most:
            found.append(_TOO_MANY)
            continue
        flows.sort(key=len)
        found += _policy_detours(seen, rules, version, zip(flows, _links(hosts, flows), strict=True))
        for mark, links in marks.items():
            links += (x for each in _links(hosts, [flow | {"mark": str(mark)} for flow in flows]) for x in each)
    return tuple(dict.fromkeys([*(_firewall_detour(seen, rule, marks) for rule in steering), *found]))


def _forwarded(seen: Observations, hosts: Sequence[IPAddress]) -> Iterator[Detour]:
    """Under a full tunnel, yield each subnet, such as a bridge of containers, whose packets this machine would pass on
    around it. In IPv4, the kernel gives no route for a link that does not forward."""
    public = [x for x in hosts if is_public(x)]
    if not (public and seen.tunnel.is_full(4)):
        return
    version = public[0].version
    if version == 6 and not sysctl("ipv6/conf/all/forwarding"):
        return
    flows = [
        (network, {"from": str(network[end]), "iif": route["dev"]})
        for network, route in listed_routes("proto", "kernel")
        if network.version == version and network.num_addresses > 2 and not network.is_link_local
        if seen.outside([route.get("dev", LOOPBACK)])
        for end in (1, -2)  # one of the two may be this machine's address
    ]
    if len(flows) * len(public) > _MOST_QUESTIONS:
        yield _TOO_MANY
        return
    for (network, flow), links in zip(flows, _links(public, [flow for _, flow in flows]), strict=True):
        # Packets that would go back by the same link are those of an uplink's neighbours, who have a router there.
        if around := tuple(x for x in seen.outside(links) if x != flow["iif"]):
            yield Detour(rule=f"the routes for what comes from {network}", links=around, traffic=_words(flow))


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
    for table in seen.firewall.tables if seen.firewall else ():
        for name, chain in table.chains.items():
            for index, (words, line) in enumerate(chain.rules):
                if rule == f"{table.name} {name}: {line}" and words.startswith("ct direction reply "):
                    earlier = (_KEEPS_SOURCE.fullmatch(each) for each, _ in chain.rules[:index])
                    return {as_address(found[1]) for found in earlier if found} >= {*seen.tunnel.addresses}
    return False


def _firewall_detour(seen: Observations, rule: str, links_of_marks: dict[int, list[str]]) -> Detour:
    """Return the links to which the rule's mark or new destination leads. An action that is not understood makes the
    rule `unexamined`."""
    links = [link for mark in _marks_of(rule) for link in links_of_marks[mark]]
    links += [LOOPBACK] if _REDIRECTS.search(rule) else []
    if is_for_others := _selects_other_traffic(seen, rule):
        links = []
    rest = _STAYS_ON_ITS_WAY.sub("", _MARK.sub("", rule))
    if (new := _NEW_ADDRESS.search(rule)) and (address := as_address(new[1] or new[2] or new[3])):
        route = route_to(address)
        links += [route.link] if route.link and not (route.is_own_address and is_for_others) else []
        rest = _NEW_ADDRESS.sub("", rest)
    return Detour(rule=rule, links=tuple(dict.fromkeys(links)), unexamined=bool(_NOT_FOLLOWED.search(rest)))
