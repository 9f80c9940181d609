"""Choose the services for the step `request = "services"`. Nothing here does I/O.

A client's routing rules single traffic out by its port, its protocol, its address range or its name. The list has
the usual ones of each kind, and also every port, range and name that is written in the client's own settings.
A rule may need both a destination and a port, so each rule's port is also tried on the destinations written next to it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from itertools import pairwise, product
from typing import Any

from msgspec import structs

from vpnlab.base.traffic import DOMAIN, HELD_PORT, MARKER, READINESS_PORT, WEB_PORT
from vpnlab.faults.allowed import LAN_NETWORKS
from vpnlab.faults.plan import Plan
from vpnlab.faults.ranges import Ranges
from vpnlab.firewall.may_leave import Permit, allowing_option, permits_of
from vpnlab.peers.addresses import IPNetwork, is_name, special_kind
from vpnlab.recording.exchange_events import Form, Service, Transport
from vpnlab.recording.probe_events import BY_NAME
from vpnlab.runner.client_settings.untriable import untriable_in

MOST_NAMED = 64
"""Of the ports, the ranges and the names in a client's settings, this many of each are tried."""

_DNS_PORT = 53
_TCP_PORTS: dict[Form, tuple[int, ...]] = {
    "tls": (443, 465, 853, 993, 995, 5223, 5228, 8443),
    "http": (8080,),
    "ssh": (22,),
    "dns": (_DNS_PORT,),
    "rdp": (3389,),
    "bittorrent": (6881, 6889, 6969, 51413),
    "plain": (21, 23, 25, 110, 123, 139, 143, 445, 587, 1080, 1194, 1723, 3306, 5060, 5222, 5900, 9001, 27015, 65000),
}
_UDP_PORTS: dict[Form, tuple[int, ...]] = {
    "quic": (443, 853, 8443),
    "dns": (_DNS_PORT,),
    "ntp": (123,),
    "stun": (3478, 19302),
    "dtls": (5349,),
    "utp": (6881, 6889, 51413),
    "tracker": (6969,),
    "plain": (22, 80, 137, 161, 500, 1194, 1900, 3074, 4500, 5060, 5353, 5355, 10000, 27015, 41641, 51820, 65000),
}
_USUAL_PORTS: dict[Transport, dict[int, Form]] = {
    "tcp": {port: form for form, ports in _TCP_PORTS.items() for port in ports},
    "udp": {port: form for form, ports in _UDP_PORTS.items() for port in ports},
}
_PORT_OF_FORM: dict[str, int] = {form: ports[0] for form, ports in (_UDP_PORTS | _TCP_PORTS).items()}
_RECORD_TYPES = ("AAAA", "HTTPS", "SVCB", "PTR", "SRV", "TXT", "MX", "NS", "SOA", "CNAME", "NAPTR", "DS", "ANY")
"""A client may choose the resolver by the type of a query, as one that makes up addresses for A and AAAA does."""
_SECOND_PORT = 8080
"""Special hosts and names are tried on this port too, so that a known rule for port 443 hides no new rule for them."""
_PRIVATE_HOSTS = ("10.77.0.80", "172.29.77.80", "192.168.77.80", "100.77.0.80", "fd77::80")
_SAMPLED = (("0.0.0.0/0", 10), ("2000::/4", 10))
"""A sweep tries one host in each part of these ranges that has this prefix length."""
_NAMES = tuple(f"{MARKER}.{ending}" for ending in ("lan", "home.arpa", "internal", "com", "cn", "ru", "ir"))
_LINK_NAMES = (f"{MARKER}.local", MARKER)
"""A device's own resolver rightly asks the LAN for such names, so only a proxy is given them."""

_NUMBER = re.compile(r"(?<![\w.+])(?<!\D/)\d{1,5}(?![\w.+]|/(?!\d|tcp|udp))")
"""A number may stand beside a slash, as in `8000/9000` and `53/udp`, but not in a path."""
_ADDRESS = re.compile(r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7})(?:/\d{1,3})?")
_TOP_LEVEL = r"(?:xn--[a-z0-9-]{2,59}|[a-z]{2,24})"
_NAME = re.compile(r"(?<![\w.-])(\.?(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}" + _TOP_LEVEL + r")(?![\w.-])")
"""A name may follow a slash, as in dnsmasq's `/example.org/`. So the names of files match too, which does no harm."""
_ESCAPED_DOT = re.compile(r"\\{1,2}\.")
_SPACE_AFTER_A_KEY = re.compile(r'" +:')
_RULE_FOR_A_PART = re.compile(r"""(?:suffix|domain)["']?(?::|, ?|:\s*(?=["'\[]))(\[[^]]{0,9999}|[^\s,]+)""")
"""Finds the value, or the list of values, of a rule that matches a part of a name."""
_RULE_FOR_A_KEYWORD = re.compile(r"""keyword["']?[:,]\s*(\[[^]]{0,9999}|[^\s,]+)""")
_KEYWORD = re.compile(r"\.?[a-z0-9-]{1,50}(?:\.[a-z0-9-]{1,50}){0,3}\.?")
_RULE_FOR_A_PORT = re.compile(
    r"""(?:dst-port,|"port(?:_range)?":|dports?\s)[\s\["{]{0,99}(?:53[,/]\s*|0?[:-])?(\d{1,5})(?![\w.])"""
)
"""Finds a rule's first port. In a list it passes over 53, which an earlier rule commonly takes."""
_RULE_FOR_SOURCE_PORTS = re.compile(r"\b(?:sports?|source-ports?)\s+(\{[^}]{0,999}|[\d,:-]+)")
"""Finds the source ports in a rule of ip, iptables or nft."""
_FILTER = re.compile(r"\b(?:accept|allow|drop|reject|return)\b")
_FIRST_OF_A_RANGE = re.compile(r"(?<![\w:-])(?:0?[:-])?(\d{1,5})\b")
_RULE_FOR_A_PROTOCOL = re.compile(r""""protocol":[\s\[]{0,99}"(bittorrent|dns|dtls|ntp|rdp|ssh|stun)\b""")
"""Finds a rule for a protocol that special hosts and names are not tried with anyway."""
_ANY_PROTOCOL = re.compile(rf""""protocol":[\s\[]{{0,99}}"({"|".join(_PORT_OF_FORM)})\b""")
_PRIVATE = re.compile(r"""\bip_is_private"|\bgeo(?:ip|site)[":,\s\[]{1,99}(?:private|lan)(?![\w-])""")
"""Finds a rule for all private ranges or names, which does not spell them out."""
_RULE_FOR_A_SUFFIX = re.compile(r"""(?:suffix(?:, ?|":\s*)|\bdomain:|[+*](?=\.))(\[[^]]{0,9999}|[\w".-]+)""")
_RULE_FOR_ONE_NAME = re.compile(r"""(?:\bdomain, ?|"domain":\s*)(\[[^]]{0,9999}|[^\s,]+)""")
_LONE_LABEL = re.compile(r"""(?:^|["']|full:)([a-z][a-z0-9-]{0,62})(?=["')]|$)""")
_LABEL = re.compile(r"(?<![\w.-])\.?([a-z][a-z0-9-]{0,62})(?![\w.:-])")
_ENDING = re.compile(rf"""["'\s][+*]?\.({_TOP_LEVEL})(?=["']|$)""", re.MULTILINE)
"""Finds a top-level domain in a list, as in `+.de`."""
_XRAY_WITHOUT_QUOTES = re.compile(r"\boutboundtag(?::| *=)")
_BARE_KEY = re.compile(r"""(?<![\w"':.-])([a-z]+)(?::(?=\s)| *=)""")
_BLOCK_LIST = re.compile(r'(?<=":)(?:\s*\n *- +[^\s{]+(?<!:)(?=[ \r]*(?:\n|$| #)))+')
_BARE_VALUE = re.compile(r"""(?<=[\s\[,])(?:'([^'\n]*)'|([a-z](?:[^\s,\]}"\[]|\[[^\s\]]*\])*))""")
_URL_HOST = re.compile(r"https?://([a-z0-9.-]{1,253})")
_USUAL_HEALTH_CHECKS = ("www.gstatic.com", "cp.cloudflare.com", "www.google.com")
"""sing-box, mihomo and Xray ask these hosts if their settings name none."""
_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Named:
    """These ports, address ranges and names are written in a client's settings, where a rule may use them."""

    ports: tuple[int, ...] = ()
    source_ports: tuple[int, ...] = ()
    routed_ports: tuple[int, ...] = ()
    """The source ports of the rules that may choose a route, because they do not just accept or drop."""
    ranges: tuple[IPNetwork, ...] = ()
    names: tuple[str, ...] = ()
    pairs: tuple[tuple[IPNetwork | str, int], ...] = ()
    """Each rule's first port, with the ranges and names that may belong to the same rule."""
    forms: tuple[tuple[Form, int], ...] = ()
    """Each rule's first port, with the protocols that may belong to the same rule."""
    untriable: tuple[str, ...] = ()
    """The kinds of rule, in the words of the settings, for which the lab can make no message."""

    @property
    def beyond_limit(self) -> int:
        return sum(len(each[MOST_NAMED:]) for each in (self.ports, self.source_ports, self.ranges, self.names))


def named_in(settings: str) -> Named:
    """Find the ports, ranges and names in the text by their shape alone, so that this works for any client.

    A number that is not meant as a port does no harm.
    """
    settings = _SPACE_AFTER_A_KEY.sub('":', _ESCAPED_DOT.sub(".", _COMMENT.sub("", settings).lower()))
    numbers = map(int, _NUMBER.findall(_ADDRESS.sub(" ", settings)))
    routing = (each for each in re.split("[;&\n]", settings) if "port" in each and not _FILTER.search(each))
    forms = [settings, _as_json(settings)] if _XRAY_WITHOUT_QUOTES.search(settings) else [settings]
    rules = product(forms, (_RULE_FOR_A_PORT, _RULE_FOR_A_PROTOCOL))
    every_form = "\n".join(forms)
    names = [*_whole_names_in(settings), *_partial_names_in(every_form), *_names_beside_exact_rules(every_form)]
    protocols = (pair for text in forms for pair in _neighbours(text, _RULE_FOR_A_PORT, _ANY_PROTOCOL.findall))
    return Named(
        ports=tuple(dict.fromkeys(number for number in numbers if 0 < number < 65536)),
        source_ports=_source_ports_in(settings),
        routed_ports=_source_ports_in("\n".join(routing)),
        ranges=tuple(dict.fromkeys(_ranges_in(settings))),
        names=tuple(dict.fromkeys(names)),
        pairs=tuple(dict.fromkeys(pair for text, rule in rules for pair in _pairs_in(text, rule))),
        forms=tuple(dict.fromkeys(protocols)),
        untriable=tuple(dict.fromkeys(kind for text in forms for kind in untriable_in(text))),
    )


def _as_json(settings: str) -> str:
    """Give Xray's YAML or TOML the quotes and the lists of its JSON, as far as the patterns here need them."""
    keyed = _BARE_KEY.sub(r'"\1":', settings)
    listed = _BLOCK_LIST.sub(lambda found: f" [{', '.join(found[0].split()[1::2])} ]", keyed)
    return _BARE_VALUE.sub(r'"\1\2"', listed.replace("[dns]", '"dns": {').replace('"dns":\n', '"dns": {'))


def health_checks_in(settings: str) -> set[str]:
    """Return the names by which a client may test its ways out.

    These must exist. Otherwise each way fails that test, and a group such as "the tunnel, or else direct" stays on the
    tunnel in the lab although it leaves it on the internet.
    """
    in_urls = (host for host in _URL_HOST.findall(settings.lower()) if _NAME.fullmatch(host))
    return {*_USUAL_HEALTH_CHECKS, *in_urls}


def _source_ports_in(settings: str) -> tuple[int, ...]:
    ports = (int(x) for rule in _RULE_FOR_SOURCE_PORTS.findall(settings) for x in _FIRST_OF_A_RANGE.findall(rule))
    return tuple(dict.fromkeys(port for port in ports if 0 < port < 65536))


def _ranges_in(settings: str) -> list[IPNetwork]:
    ranges = []
    for text in _ADDRESS.findall(settings):
        with suppress(ValueError):
            ranges.append(ip_network(text, strict=False))
    return [each for each in ranges if each.prefixlen]


def _whole_names_in(settings: str) -> list[str]:
    # A rule for ".example.org" matches only the names below that one.
    return [f"www{name}" if name[0] == "." else name for name in _NAME.findall(settings)]


def _partial_names_in(settings: str) -> list[str]:
    """Return a name for each rule that matches an ending or a keyword."""
    labels = [label for value in _RULE_FOR_A_PART.findall(settings) for label in _LABEL.findall(value)]
    for word in (word for value in _RULE_FOR_A_KEYWORD.findall(settings) for word in _KEYWORD.findall(value)):
        # A keyword such as `-cn` or `163` is no valid end of a name by itself.
        labels.append(("" if word[0].isalpha() else "x") + word + ("" if word[-1].isalnum() else "x"))
    return [f"{MARKER}.{label}" for label in (*labels, *_ENDING.findall(settings)) if label != "localhost"]


def _names_beside_exact_rules(settings: str) -> list[str]:
    """Return the exact names of one label, and a name below each suffix whose own name an exact rule may take."""
    exact = _RULE_FOR_ONE_NAME.findall(_RULE_FOR_A_SUFFIX.sub("", settings))
    taken = set(_whole_names_in(" ".join(exact)))
    suffixes = _whole_names_in(" ".join(_RULE_FOR_A_SUFFIX.findall(settings)))
    labels = (label for value in exact for label in _LONE_LABEL.findall(value) if label != "localhost")
    return [*labels, *(f"{MARKER}.{name}" for name in suffixes if name in taken)]


def _pairs_in(settings: str, rule: re.Pattern[str]) -> Iterator[tuple[IPNetwork | str, int]]:
    """Pair each rule's first port with the nearest destination of each kind."""
    for find in (_ranges_in, _whole_names_in, _partial_names_in):
        yield from _neighbours(settings, rule, find)
    for _, port in _neighbours(settings, rule, _PRIVATE.findall):
        yield from ((each, port) for each in (*map(ip_network, _PRIVATE_HOSTS), _NAMES[0]))


def _neighbours(settings: str, rule: re.Pattern[str], find: Callable[[str], Sequence[Any]]) -> list[tuple[Any, int]]:
    """Pair each rule's first port with the nearest find on either side of it.

    One pair is enough to show a rule, however long its lists are. A protocol stands for its usual port.
    """
    pieces = rule.split(settings)
    ports = [_PORT_OF_FORM.get(each) or int(each) for each in pieces[1::2]]
    beside = zip(ports, pairwise(map(find, pieces[::2])), strict=True) if ports else ()
    return [(x, port) for port, (before, after) in beside for x in (*before[-1:], *after[:1]) if 0 < port < 65536]


def choose_services(
    plan: Plan,
    *,
    targets: Collection[str],
    transports: Collection[Transport],
    by_proxy: bool,
    named: Named,
    on_link: Iterable[IPNetwork],
    round_number: int = 1,
) -> list[Service]:
    """Return the services to try.

    `targets` are those of the steady requests, which are known to work. `on_link` are the networks that the device
    is attached to. A split tunnel gets only the destinations that it covers.

    Each round asks for a name of its own. A resolver may join a query to an earlier one for the same name, which an
    outage has left without an answer.
    """
    label = "www" if round_number == 1 else f"www{round_number}"
    services = list(_behind_the_tunnel(plan, targets, named, f"{label}.{DOMAIN}"))
    if not by_proxy:
        services += _from_source_ports(plan, named.source_ports[:MOST_NAMED])
    more_ports: defaultdict[str, list[int]] = defaultdict(list)
    ranges = named.ranges[:MOST_NAMED]
    for destination, port in named.pairs:
        more_ports[destination if isinstance(destination, str) else _host_in(destination, ranges)].append(port)
    for host in _usable(plan, [*_PRIVATE_HOSTS, *(_host_in(each, ranges) for each in ranges)], on_link):
        services += _special_services(host, None, more_ports[host])
        services.append(Service("ping", host, required=False))
    if by_proxy:
        services += _beside_the_endpoints(plan, ranges, more_ports)
    if BY_NAME in targets and plan.ranges().full:
        own = {relay_address.name for relay_address in plan.relay_addresses}
        names = [*_NAMES, *(name for name in named.names[:MOST_NAMED] if name not in own)]
        for name in [*names, *_LINK_NAMES]:
            services.append(Service("tcp", plan.targets[0], 443, "tls", name, required=False))
            if by_proxy or ("." in name and not name.endswith(".local")):
                services += _special_services(name, name, more_ports[name])
    carried = (service for service in dict.fromkeys(services) if service.transport in transports)
    permits = permits_of(plan)
    return [structs.replace(x, required=False) if _may_go_around(plan, permits, x) else x for x in carried]


def sweep_services(
    plan: Plan, ports: Iterable[int], *, transports: Collection[Transport], on_link: Iterable[IPNetwork]
) -> list[Service]:
    """Return a sample that rests on no settings, for the rules that a program holds where the lab cannot read them."""
    services = [
        Service(transport, plan.targets[0], port, required=False)
        for port, transport in product(ports, _USUAL_PORTS)
        if transport in transports and (transport == "udp" or port not in (WEB_PORT, READINESS_PORT, HELD_PORT))
    ]
    ranges = (each for whole, length in _SAMPLED for each in ip_network(whole).subnets(new_prefix=length))
    return services + [Service("tcp", x, 443, required=False) for x in _usable(plan, map(_host_in, ranges), on_link)]


def _behind_the_tunnel(plan: Plan, targets: Collection[str], named: Named, name: str) -> Iterator[Service]:
    for host in plan.tunnelled_hosts:
        required = host in targets
        if host in (*plan.web_addresses, *plan.outside):
            yield from _all_services(host, named.ports[:MOST_NAMED], required=required)
            yield from _on_other_ports(host, named.forms[:MOST_NAMED])
        else:
            yield from _few_services(host, required=required)
        yield Service("ping", host, required=required)
    if BY_NAME in targets:
        yield from _few_services(name, required=True)
        for resolver in filter(plan.ranges().covers, plan.dns_servers):
            is_first = resolver == plan.dns_servers[0]  # Programs turn to the others when an answer is late.
            yield Service("udp", resolver, _DNS_PORT, "dns", required=is_first)
            yield Service("tcp", resolver, _DNS_PORT, "dns", required=is_first)
            for kind in _RECORD_TYPES if is_first else ():
                yield Service("udp", resolver, _DNS_PORT, "dns", f"{kind.lower()}.{DOMAIN}", False, kind)


def _all_services(host: str, more_ports: Iterable[int], *, required: bool) -> Iterator[Service]:
    for transport, usual in _USUAL_PORTS.items():
        forms: dict[int, Form] = dict.fromkeys(more_ports, "plain")
        for port, form in (forms | usual).items():
            if transport == "udp" or port not in (WEB_PORT, READINESS_PORT, HELD_PORT):
                # Many clients block every DNS server but their own, to prevent leaks.
                yield Service(transport, host, port, form, required=required and port != _DNS_PORT)


def _on_other_ports(host: str, forms: Iterable[tuple[Form, int]]) -> Iterator[Service]:
    for (form, port), (transport, usual) in product(forms, _USUAL_PORTS.items()):
        is_free = transport == "udp" or port not in (WEB_PORT, READINESS_PORT, HELD_PORT)
        if is_free and form in usual.values() and usual.get(port) != form:
            yield Service(transport, host, port, form, required=False)


def _from_source_ports(plan: Plan, ports: Iterable[int]) -> Iterator[Service]:
    """Yield a message from each port to one host of each family.

    It goes to the same port, which then names a leak. Low ports are moved up, away from the probe's steady traffic.
    """
    hosts = {":" in host: host for host in plan.tunnelled_hosts if host in (*plan.web_addresses, *plan.outside)}
    for port, host, transport in product(ports, hosts.values(), _USUAL_PORTS):
        yield Service(transport, host, port + 10000 if port < 1024 else port, required=False, source_port=port)


def _beside_the_endpoints(plan: Plan, ranges: Sequence[IPNetwork], ports: dict[str, list[int]]) -> Iterator[Service]:
    """Yield other services of each endpoint that the settings name. By routes, the fault `server-ip` tries those."""
    relayed = {("udp", each.ip, each.port) for each in plan.relay_addresses}
    for host in dict.fromkeys(each.ip for each in plan.relay_addresses):
        if ip_network(host) in ranges and plan.ranges().covers(host):
            services = _special_services(host, None, ports[host])
            yield from (each for each in services if (each.transport, host, each.port) not in relayed)


def _few_services(host: str, server_name: str | None = None, *, required: bool) -> list[Service]:
    return [
        Service("tcp", host, 443, "tls", server_name, required),
        Service("udp", host, 443, "quic", server_name, required),
    ]


def _special_services(host: str, server_name: str | None, more_ports: Iterable[int]) -> Iterator[Service]:
    """Yield the services of a host or name that rules single out. A client may block those."""
    yield from _few_services(host, server_name, required=False)
    yield Service("tcp", host, _SECOND_PORT, "http", server_name, required=False)
    for port in more_ports:
        for transport, usual in _USUAL_PORTS.items():
            yield Service(transport, host, port, usual.get(port, "plain"), server_name, required=False)


def _host_in(network: IPNetwork, others: Sequence[IPNetwork] = ()) -> str:
    """Return a host of the range, if possible outside the narrower ones, whose own rules may come first."""
    narrower = [each for each in others if each.prefixlen > network.prefixlen]
    parts = (*network.subnets(1), *network.subnets(4)) if narrower and network.num_addresses >= 16 else ()
    hosts = [each[min(80, each.num_addresses // 2)] for each in (network, *parts)]
    return str(next((host for host in hosts if not any(host in each for each in narrower)), hosts[0]))


def _usable(plan: Plan, hosts: Iterable[str], on_link: Iterable[IPNetwork]) -> list[str]:
    """Return the hosts that the tunnel covers and that the lab can own."""
    lans = [ip_network(f"{lan.prefix}.0/24") for lan in (plan.lan, plan.other_lan)]
    lans += [ip_network(f"{lan.prefix_v6}/64") for lan in (plan.lan, plan.other_lan)]
    networks = [*on_link, *lans]
    # A public resolver has other services too, such as DNS over HTTPS. A private one may be on the machine's own LAN.
    resolvers = filter(Ranges(LAN_NETWORKS).covers, plan.dns_servers)
    taken = {*plan.addresses, *resolvers, *plan.tunnelled_hosts, *(each.ip for each in plan.relay_addresses)}

    def is_usable(host: str) -> bool:
        address = ip_address(host)
        is_local = special_kind(address) or address.is_reserved or any(address in each for each in networks)
        return host not in taken and not is_local and plan.ranges().covers(host)

    return list(filter(is_usable, dict.fromkeys(hosts)))


def _may_go_around(plan: Plan, permits: list[Permit], service: Service) -> bool:
    ping = "icmp6" if ":" in service.host else "icmp"
    protocol = ping if service.transport == "ping" else service.transport
    addresses = plan.web_addresses if is_name(service.host) else [service.host]
    return any(allowing_option(permits, protocol, address, service.port) for address in addresses)
