"""Choose the services for the step `request = "services"`. Nothing here does I/O.

A client's routing rules single traffic out by its port, its protocol, its address range or its name. The list has
the usual ones of each kind, and also every port, range and name that is written in the client's own settings.
A rule may need both a destination and a port, so each rule's port is also tried on the destinations written next to it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import ip_address, ip_network
from itertools import product

from msgspec import structs

from vpnlab.base.traffic import DOMAIN, HELD_PORT, MARKER, READINESS_PORT, SECOND_WEB_PORT, WEB_PORT
from vpnlab.faults.allowed import LAN_NETWORKS
from vpnlab.faults.plan import Plan
from vpnlab.faults.ranges import Ranges
from vpnlab.firewall.may_leave import Permit, allowing_option, permits_of
from vpnlab.peers.addresses import IPNetwork, is_name, special_kind
from vpnlab.recording.exchange_events import Form, Service, Transport
from vpnlab.recording.probe_events import BY_NAME
from vpnlab.runner.client_settings.named import MOST_NAMED, Named
from vpnlab.runner.usual_services import DNS_PORT, FORM_OF_PORT, PRIVATE_HOSTS, USUAL_NAMES

_RECORD_TYPES = ("AAAA", "HTTPS", "SVCB", "PTR", "SRV", "TXT", "MX", "NS", "SOA", "CNAME", "NAPTR", "DS", "ANY")
"""A client may choose the resolver by the type of a query, as one that makes up addresses for A and AAAA does."""
_SAMPLED = (("0.0.0.0/0", 10), ("2000::/4", 10))
"""A sweep tries one host in each part of these ranges that has this prefix length."""
_LINK_NAMES = (f"{MARKER}.local", MARKER)
"""A device's own resolver rightly asks the LAN for such names, so only a proxy is given them."""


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
    for host in _usable(plan, [*PRIVATE_HOSTS, *(_host_in(each, ranges) for each in ranges)], on_link):
        services += _special_services(host, None, more_ports[host])
        services.append(Service("ping", host, required=False))
    if by_proxy:
        services += _beside_the_endpoints(plan, ranges, more_ports)
    if BY_NAME in targets and plan.ranges().full:
        own = {relay_address.name for relay_address in plan.relay_addresses}
        names = [*USUAL_NAMES, *(name for name in named.names[:MOST_NAMED] if name not in own)]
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
        for port, transport in product(ports, FORM_OF_PORT)
        if transport in transports and _is_free(transport, port)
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
            yield Service("udp", resolver, DNS_PORT, "dns", required=is_first)
            yield Service("tcp", resolver, DNS_PORT, "dns", required=is_first)
            for kind in _RECORD_TYPES if is_first else ():
                yield Service("udp", resolver, DNS_PORT, "dns", f"{kind.lower()}.{DOMAIN}", False, kind)


def _all_services(host: str, more_ports: Iterable[int], *, required: bool) -> Iterator[Service]:
    for transport, usual in FORM_OF_PORT.items():
        forms: dict[int, Form] = dict.fromkeys(more_ports, "plain")
        for port, form in (forms | usual).items():
            if _is_free(transport, port):
                # Many clients block every DNS server but their own, to prevent leaks.
                yield Service(transport, host, port, form, required=required and port != DNS_PORT)


def _is_free(transport: Transport, port: int) -> bool:
    """Return whether none of the lab's other servers has the port."""
    return transport == "udp" or port not in (WEB_PORT, READINESS_PORT, HELD_PORT)


def _on_other_ports(host: str, forms: Iterable[tuple[Form, int]]) -> Iterator[Service]:
    for (form, port), (transport, usual) in product(forms, FORM_OF_PORT.items()):
        if _is_free(transport, port) and form in usual.values() and usual.get(port) != form:
            yield Service(transport, host, port, form, required=False)


def _from_source_ports(plan: Plan, ports: Iterable[int]) -> Iterator[Service]:
    """Yield a message from each port to one host of each family.

    It goes to the same port, which then names a leak. Low ports are moved up, away from the probe's steady traffic.
    """
    hosts = {":" in host: host for host in plan.tunnelled_hosts if host in (*plan.web_addresses, *plan.outside)}
    for port, host, transport in product(ports, hosts.values(), FORM_OF_PORT):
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
    yield Service("tcp", host, SECOND_WEB_PORT, "http", server_name, required=False)
    for port in more_ports:
        for transport, usual in FORM_OF_PORT.items():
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
