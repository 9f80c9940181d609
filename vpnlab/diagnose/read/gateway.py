"""Works out whether this machine is meant as a gateway into the tunnel, and what it does with forwarded packets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from ipaddress import ip_address

from vpnlab.diagnose.chains import (
    FirstPacket,
    Table,
    dropped_by,
    either_way_dropped_by,
    is_surely_translated,
    may_be_marked,
    sure_mark,
    translated_by,
)
from vpnlab.diagnose.observations import ANY_HOST, LOOPBACK, Observations
from vpnlab.diagnose.read.connections import has_forwarded, tracked_connections
from vpnlab.diagnose.read.routes import listed_routes, route_to
from vpnlab.diagnose.read.space import is_public
from vpnlab.diagnose.read.system import sysctl
from vpnlab.diagnose.results import Detour
from vpnlab.diagnose.target import WEB_PORTS
from vpnlab.peers.addresses import IPNetwork

Flow = dict[str, str]
"""The arguments of `ip route get` for one kind of traffic."""

_UNNAMED_LINK = "/"
"""No link can have this name, so only a rule for any link applies to it."""


def tables_of(seen: Observations) -> tuple[Table, ...]:
    return seen.firewall.tables if seen.firewall else ()


def packets_of(seen: Observations, flow: Flow, link: str | None) -> list[FirstPacket]:
    """Return a TCP and a UDP packet of this flow's sender, which leave by `link`."""
    return [with_known_mark(seen, _packet(flow, link, protocol)) for protocol in ("tcp", "udp")]


def _packet(flow: Flow, link: str | None, protocol: str) -> FirstPacket:
    source = ip_address(flow["from"])
    return FirstPacket(
        version=source.version, arrives_by=flow["iif"], leaves_by=link, source=source, protocol=protocol, port=None
    )


def with_known_mark(seen: Observations, packet: FirstPacket) -> FirstPacket:
    """Tailscale, Podman and kube-proxy accept and masquerade by a mark, which only their own packets get."""
    is_unmarked = seen.firewall and not may_be_marked(seen.firewall.tables, seen.firewall.marks, packet)
    return replace(packet, mark=0 if is_unmarked else None)


def _needed(seen: Observations, flow: Flow, link: str) -> list[FirstPacket]:
    """Return the packets of which a gateway must pass one: for the web under a full tunnel, or else for the target.

    Rules for other traffic, such as a port forward or a redirect of lookups, then decide nothing.
    """
    packet = _packet(flow, link, "tcp")
    hosts = [x for x in seen.addresses if x.version == packet.version and seen.is_carried(x, seen.routes[x])]
    if seen.tunnel.is_full(packet.version):
        host, ports = ANY_HOST[packet.version], [WEB_PORTS[0]]
    elif seen.target and hosts:
        host, ports = hosts[0], [*seen.target.ports]
    else:
        return packets_of(seen, flow, link)
    return [with_known_mark(seen, replace(packet, destination=host, port=port)) for port in ports]


def may_pass(seen: Observations, flow: Flow, link: str) -> bool:
    return not all(dropped_by(tables_of(seen), packet) for packet in packets_of(seen, flow, link))


def has_nat_into_tunnel(seen: Observations, senders: list[Flow]) -> bool:
    packets = (x for sender in senders for x in packets_of(seen, sender, seen.tunnel.name))
    return any(translated_by(tables_of(seen), x) for x in packets)


def has_sure_nat(seen: Observations, packet: FirstPacket) -> bool:
    if packet.mark is None and seen.firewall:
        packet = replace(packet, mark=sure_mark(seen.firewall.tables, seen.firewall.marks, packet))
    return is_surely_translated(tables_of(seen), packet)


def may_lack_nat(seen: Observations, flow: Flow) -> bool:
    """Return whether the flow may enter the tunnel without NAT. Where no destination is known, NAT for any will do."""
    packets, tables = _needed(seen, flow, seen.tunnel.name), tables_of(seen)
    return not any(has_sure_nat(seen, x) if x.destination else translated_by(tables, x) for x in packets)


def nat_rule(seen: Observations, flow: Flow, link: str) -> str | None:
    return next(filter(None, (translated_by(tables_of(seen), x) for x in _needed(seen, flow, link))), None)


def forwarding_off(version: int, link: str) -> str | None:
    """Return the setting that keeps the kernel from forwarding what comes by this link."""
    if version == 6 and sysctl(f"ipv6/conf/{link}/force_forwarding"):
        return None
    scope = link if version == 4 else "all"
    is_on = sysctl(f"ipv{version}/conf/{scope}/forwarding")
    return None if is_on else f"net.ipv{version}.conf.{scope}.forwarding = 0"


def stopped_by(seen: Observations, flow: Flow) -> str | None:
    """Return the setting, rule or route that stops this flow on its way into the tunnel, or its answers."""
    sender, name = ip_address(flow["from"]), seen.tunnel.name
    if setting := forwarding_off(sender.version, flow["iif"]) or forwarding_off(sender.version, name):
        return setting
    packets = _needed(seen, flow, name)
    if all(rules := [either_way_dropped_by(tables_of(seen), x) for x in packets]):
        return rules[0]
    hosts = (packets[0].destination, seen.resolver_reach and seen.resolver_reach.address)
    if host := next((x for x in hosts if x and x.version == sender.version), None):
        back = route_to(sender, flow=["from", str(host), "iif", name])
        if back.link in (name, None):
            return f"ip route get {sender} from {host} iif {name}: {back.text}"
    return None


def stopped_gateway(seen: Observations, senders: Iterable[Flow], uplinks: list[str]) -> Iterator[Detour]:
    """Yield a `Detour` if NAT was set up to take other hosts into the tunnel, and all that need it are stopped.

    A rule for any link is judged apart, so that Docker's containers, which pass, do not stand for a LAN that does not.
    """
    groups: dict[str | None, list[tuple[str, Flow]]] = {}
    for flow in senders:
        if rule := nat_rule(seen, flow, seen.tunnel.name):
            for_any_link = nat_rule(seen, flow, _UNNAMED_LINK)
            # Beside a split tunnel, such a rule is for the uplink.
            if not for_any_link or seen.tunnel.is_full(4) or _is_for_neighbours(seen, flow, uplinks):
                groups.setdefault(for_any_link, []).append((rule, flow))
    idle = _idle_links()
    for group in groups.values():
        in_use = [(rule, flow) for rule, flow in group if flow["iif"] not in idle]
        # An uplink has its own router, so its subnet does not stand for a LAN behind another link.
        behind = [(rule, flow) for rule, flow in in_use if flow["iif"] not in uplinks]
        if in_use and all(stopped_by(seen, flow) for _, flow in behind or group):
            rule, flow = (behind or in_use)[0]
            yield Detour(rule=rule, traffic=f"iif {flow['iif']}", stopped_by=stopped_by(seen, flow))


def _idle_links() -> set[str]:
    return {route["dev"] for _, route in listed_routes() if "dev" in route and "linkdown" in route.get("flags", ())}


def _is_for_neighbours(seen: Observations, flow: Flow, uplinks: list[str]) -> bool:
    """Return whether the flow's NAT is for an uplink's neighbours alone."""
    stranger = flow | {"from": str(ANY_HOST[ip_address(flow["from"]).version])}
    return flow["iif"] in uplinks and not nat_rule(seen, stranger, seen.tunnel.name)


def sign_of_gateway(seen: Observations, flow: Flow, uplinks: list[str], *, is_only_lan: bool) -> str | None:
    """Return the setting which shows that this flow's sender is meant to use the tunnel."""
    link, is_full, version = flow["iif"], seen.tunnel.is_full(4), ip_address(flow["from"]).version
    # A split tunnel with NAT on the LAN serves those who come out of it.
    peers = ({"from": str(x[-2 % x.num_addresses]), "iif": seen.tunnel.name} for x in seen.tunnel.allowed_ips)
    inward = (x for peer in peers for x in packets_of(seen, peer, link) if x.version == version)
    if not is_full and any(translated_by(tables_of(seen), x) for x in inward):
        return None
    outward = (nat_rule(seen, flow, uplink) for uplink in uplinks if is_full and link not in uplinks)
    if rule := next(filter(None, outward), None):
        return rule
    # Many machines have forwarding on for no purpose, and an uplink's neighbours have a router of their own.
    if is_only_lan and (link not in {*uplinks, *_idle_links()} or has_forwarded(version, seen.tunnel.name)):
        return f"net.ipv{version}.conf.{link if version == 4 else 'all'}.forwarding = 1"
    if is_full and not may_pass(seen, {"from": str(ANY_HOST[version]), "iif": LOOPBACK}, seen.tunnel.name):
        return f"the firewall's exception for {link}"
    return None


def connection_from(seen: Observations, subnet: IPNetwork, flow: Flow) -> str | None:
    """Name a neighbour that has lately sent into the tunnel without NAT."""
    pairs = ((x, to) for x, to in tracked_connections(subnet.version) if x in subnet and to not in subnet)
    ranges = ((x, to, seen.tunnel.range_of(to)) for x, to in pairs if to not in seen.tunnel.addresses)
    senders = {x: None for x, to, network in ranges if network and (is_public(to) or network.prefixlen > 7)}
    bare = (x for x in senders if may_lack_nat(seen, flow | {"from": str(x)}))
    return next((f"a connection from {x}" for x in bare if not route_to(x).is_own_address), None)
