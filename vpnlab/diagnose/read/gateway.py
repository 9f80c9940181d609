"""Works out whether this machine is meant as a gateway into the tunnel, and what it does with forwarded packets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from ipaddress import ip_address

from vpnlab.diagnose.chains import FirstPacket, Table, dropped_by, either_way_dropped_by, may_be_marked, translated_by
from vpnlab.diagnose.observations import ANY_HOST, LOOPBACK, Observations
from vpnlab.diagnose.read.connections import tracked_connections
from vpnlab.diagnose.read.routes import route_to
from vpnlab.diagnose.read.space import is_public
from vpnlab.diagnose.read.system import sysctl
from vpnlab.diagnose.results import Detour
from vpnlab.peers.addresses import IPNetwork

Flow = dict[str, str]
"""The arguments of `ip route get` for one kind of traffic."""

_UNNAMED_LINK = "/"
"""No link can have this name, so only a rule for any link applies to it."""


def tables_of(seen: Observations) -> tuple[Table, ...]:
    return seen.firewall.tables if seen.firewall else ()


def packets_of(seen: Observations, flow: Flow, link: str | None) -> list[FirstPacket]:
    """Return a TCP and a UDP packet of this flow's sender, which leave by `link`."""
    source = ip_address(flow["from"])
    packet = FirstPacket(
        version=source.version, arrives_by=flow["iif"], leaves_by=link, source=source, protocol="tcp", port=None
    )
    # Tailscale accepts and masquerades by a mark, which only its own link's packets get.
    if seen.firewall and not may_be_marked(seen.firewall.tables, seen.firewall.marks, packet):
        packet = replace(packet, mark=0)
    return [packet, replace(packet, protocol="udp")]


def may_pass(seen: Observations, flow: Flow, link: str) -> bool:
    return not all(dropped_by(tables_of(seen), packet) for packet in packets_of(seen, flow, link))


def has_nat_into_tunnel(seen: Observations, senders: list[Flow]) -> bool:
    return any(_nat_rule(seen, sender, seen.tunnel.name) for sender in senders)


def _nat_rule(seen: Observations, flow: Flow, link: str) -> str | None:
    return next(filter(None, (translated_by(tables_of(seen), x) for x in packets_of(seen, flow, link))), None)


def stopped_by(seen: Observations, flow: Flow) -> str | None:
    """Return the setting or rule that is sure to stop this flow on its way into the tunnel, or its answers."""
    if ip_address(flow["from"]).version == 4 and not sysctl(f"ipv4/conf/{flow['iif']}/forwarding"):
        return f"net.ipv4.conf.{flow['iif']}.forwarding = 0"
    rules = [either_way_dropped_by(tables_of(seen), x) for x in packets_of(seen, flow, seen.tunnel.name)]
    return rules[0] if all(rules) else None


def stopped_gateway(seen: Observations, senders: Iterable[Flow], uplinks: list[str]) -> Iterator[Detour]:
    """Yield a `Detour` if NAT was set up to take other hosts into the tunnel, and all that need it are stopped."""
    meant = [
        (rule, x) for x in senders if (rule := _nat_rule(seen, x, seen.tunnel.name)) and _is_meant(seen, x, uplinks)
    ]
    if meant and all(stopped_by(seen, flow) for _, flow in meant):
        rule, flow = meant[0]
        yield Detour(rule=rule, traffic=f"iif {flow['iif']}", stopped_by=stopped_by(seen, flow))


def _is_meant(seen: Observations, flow: Flow, uplinks: list[str]) -> bool:
    """Return whether the flow's NAT is for the tunnel alone, or for an uplink's neighbours alone. That of Docker or
    libvirt is neither."""
    stranger = flow | {"from": str(ANY_HOST[ip_address(flow["from"]).version])}
    is_for_neighbours = flow["iif"] in uplinks and not has_nat_into_tunnel(seen, [stranger])
    return is_for_neighbours or not _nat_rule(seen, flow, _UNNAMED_LINK)


def sign_of_gateway(seen: Observations, flow: Flow, uplinks: list[str], *, is_only_lan: bool) -> str | None:
    """Return the setting which shows that this flow's sender is meant to use the tunnel."""
    link, is_full, version = flow["iif"], seen.tunnel.is_full(4), ip_address(flow["from"]).version
    # A split tunnel with NAT on the LAN serves those who come out of it.
    peers = ({"from": str(x[-2 % x.num_addresses]), "iif": seen.tunnel.name} for x in seen.tunnel.allowed_ips)
    inward = (x for peer in peers for x in packets_of(seen, peer, link) if x.version == version)
    if not is_full and any(translated_by(tables_of(seen), x) for x in inward):
        return None
    outward = (_nat_rule(seen, flow, uplink) for uplink in uplinks if is_full and link not in uplinks)
    if rule := next(filter(None, outward), None):
        return rule
    if is_only_lan:
        return f"net.ipv{version}.conf.{link if version == 4 else 'all'}.forwarding = 1"
    if is_full and not may_pass(seen, {"from": str(ANY_HOST[version]), "iif": LOOPBACK}, seen.tunnel.name):
        return f"the firewall's exception for {link}"
    return None


def connection_from(seen: Observations, subnet: IPNetwork, flow: Flow) -> str | None:
    """Name a neighbour that has lately sent into the tunnel without NAT."""
    pairs = ((x, to) for x, to in tracked_connections(subnet.version) if x in subnet and to not in subnet)
    ranges = ((x, to, seen.tunnel.range_of(to)) for x, to in pairs if to not in seen.tunnel.addresses)
    senders = {x: None for x, to, network in ranges if network and (is_public(to) or network.prefixlen > 7)}
    bare = (x for x in senders if not has_nat_into_tunnel(seen, [flow | {"from": str(x)}]))
    return next((f"a connection from {x}" for x in bare if not route_to(x).is_own_address), None)
