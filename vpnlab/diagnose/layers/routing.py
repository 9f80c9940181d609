"""Checks whether the kernel routes into the tunnel the traffic that belongs there.

The evidence for each answer:

- `lan-overlap`: The target is in a range of the tunnel, and the LAN has that range too. Or the LAN takes all of a
  private range of AllowedIPs.
- `target-is-local`: The target is on the LAN, or is this machine.
- `outside-allowed-ips`: No peer has the target's address, or the interface has an IPv6 address and route but no peer
  for them.
- `pushed-route`: A route at least as narrow as the tunnel's takes the target, or a range of AllowedIPs, around it.
- `route-missing`: A peer has the address of the target, of the resolver or of a range, but the kernel takes a
  wider route, or none.
- `ipv6-leak`: IPv4 goes through the tunnel, and IPv6 around it.
"""

from dataclasses import replace
from ipaddress import ip_network

from vpnlab.diagnose.chains import FirstPacket, dropped_by, may_be_dropped, named_ranges
from vpnlab.diagnose.layers import Layer, fault, listed, needless, untried
from vpnlab.diagnose.observations import ANY_HOST, SHORTEST_HOME_PREFIX, Firewall, Observations, Route
from vpnlab.peers.addresses import IPAddress, is_private

_GLOBAL_UNICAST = ip_network("2000::/3")


def routes(seen: Observations) -> Layer:
    layer = _routes_of_target(seen)
    if layer.findings:
        return layer
    # The layer `ipv6` judges the target's own IPv6 routes, the default one, and IPv6 that no peer is given.
    judged = [seen.routes[address] for address in seen.addresses if address.version == 6]
    if seen.tunnel.is_full(4) and not seen.routes[ANY_HOST[6]].prefix_length:
        judged.append(seen.routes[ANY_HOST[6]])
    bypasses = {
        address: route
        for address, route in seen.bypasses.items()
        if seen.tunnel.range_of(address) and not (address.version == 6 and route in judged)
    }
    if seen.tunnel.peers is None:  # a route to one host may be the endpoint's, which was not seen
        bypasses = {x: route for x, route in bypasses.items() if route.prefix_length < x.max_prefixlen}
    if (
        bypasses
        and seen.is_relayed()
        and all(x.link and x.prefix_length == host.max_prefixlen for host, x in bypasses.items())
    ):
        detail = f"{listed(bypasses)} goes around the tunnel, and may be the server that the relay at {seen.peer} calls"
        return Layer(detail, gap=f"A leak is not ruled out: {detail}.", alike=("on-purpose",))
    if bypasses:
        return _bypassed(seen, bypasses)
    if seen.public_lans:
        detail = f"the local network {listed(seen.public_lans)} is public, and is reached around the tunnel"
        gap = f"A leak is not ruled out: {detail}. A hostile network can claim a range that is not its own."
        return Layer(detail, gap=gap, alike=("really-local",))
    return layer


def _bypassed(seen: Observations, bypasses: dict[IPAddress, Route]) -> Layer:
    """Explain why ranges of AllowedIPs go around the tunnel, although the target may not."""
    for address, route in bypasses.items():
        network = seen.tunnel.range_of(address)
        if is_private(address) and network and route.prefix_length == network.prefixlen and not route.gateway:
            detail = f"{network} of the tunnel is also local, so none of it is reached through {seen.tunnel.name}"
            return fault("lan-overlap", detail, f"the kernel chooses: {route.text}")
    if narrower := [route for address, route in bypasses.items() if _beats_tunnel(seen, address, route)]:
        texts = dict.fromkeys(f"this route beats the tunnel's: {route.text}" for route in narrower)
        return fault("pushed-route", *texts, alike=["on-purpose" if narrower[0].gateway else "really-local"])
    return _not_routed(seen, *next(iter(bypasses.items())))


def _beats_tunnel(seen: Observations, address: IPAddress, route: Route) -> bool:
    network = seen.tunnel.range_of(address)
    return bool(network and route.link and route.prefix_length >= max(network.prefixlen, 1))


def _not_routed(seen: Observations, address: IPAddress, route: Route, *more: str) -> Layer:
    """Explain an address of AllowedIPs for which the kernel takes a wider route than the tunnel's, or none."""
    detail = f"{address} is in {seen.tunnel.range_of(address)} of the tunnel, but does not go by {seen.tunnel.name}"
    way = f"the kernel chooses: {route.text}"
    if route.link and (rules := [rule for network, rule in seen.range_rules.items() if address in network]):
        suspect = f"a rule that may do it: {rules[0]}"
        return fault("rule-leak", detail, way, suspect, *more, alike=["on-purpose"])
    return fault("route-missing", detail, way, *more, alike=["removed-by-networkd"])


def _routes_of_target(seen: Observations) -> Layer:
    if addresses := _addresses_to_check(seen):
        strays = [each for each in addresses if not seen.is_carried(each, seen.routes[each])]
        return _why_not_tunnelled(seen, strays[0]) if strays else Layer(f"{listed(addresses)} by {seen.tunnel.name}")
    if not seen.tunnel.is_full(4):
        ranges = listed(seen.tunnel.allowed_ips) or "nothing"
        return needless(f"the tunnel is for {ranges}; there is no address of a target to check")
    if not seen.tunnel.range_of(ANY_HOST[4]):
        return needless("the tunnel leaves some ranges out; there is no address of a target to check")
    if not seen.is_tunnel((route := seen.routes[ANY_HOST[4]]).link):
        ipv4: dict[IPAddress, Route] = {x: each for x, each in seen.bypasses.items() if x.version == 4}
        if ipv4:
            return _bypassed(seen, ipv4)
        return fault("route-missing", f"the tunnel is for all of IPv4, but the kernel chooses: {route.text}")
    return Layer(f"IPv4 by {route.link}")


def ipv6(seen: Observations) -> Layer:
    own = [x for x in seen.addresses if x.version == 6 and not seen.is_suspect(x) and not seen.is_on_lan(x)]
    ipv4_is_carried = any(x.version == 4 and seen.is_carried(x, seen.routes[x]) for x in seen.addresses)
    watched = [*(own if ipv4_is_carried else ()), *([ANY_HOST[6]] if seen.tunnel.is_full(4) else ())]
    for address in watched:
        route = seen.routes[address]
        if route.link == seen.tunnel.name and not seen.tunnel.range_of(address):
            detail = f"{_named(address)} is routed into {route.link}, but is not in its AllowedIPs, so it gets nowhere"
            if seen.tunnel.has_address(6):
                fix = "Add the IPv6 range (::/0 for a full tunnel) to the peer's AllowedIPs, and restart the tunnel."
                return fault("outside-allowed-ips", detail, f"the kernel chooses: {route.text}", fix=fix)
            if not seen.bypasses and not any(seen.goes_around(seen.routes[each]) for each in watched):
                return Layer(detail, notes=[f"{detail}. The tunnel has no IPv6 address."])
    if not watched:
        return needless("not needed for this split tunnel")
    around = {address: seen.routes[address] for address in watched if seen.goes_around(seen.routes[address])}
    around |= {address: route for address, route in seen.bypasses.items() if not seen.tunnel.range_of(address)}
    if not around:
        if not (link := seen.routes[watched[0]].link):
            return Layer("has no route, so it cannot leak")
        if link == seen.tunnel.name and not any(x.version == 6 and not x.is_link_local for x in seen.tunnel.addresses):
            caveat = f"It carries no IPv6, as {link} has no IPv6 address."
            return Layer(f"ends in {link}, which has no IPv6 address, so it cannot leak", caveat=caveat)
        return Layer(f"is routed by {link}")
    return _ipv6_around(seen, around)


def _ipv6_around(seen: Observations, around: dict[IPAddress, Route]) -> Layer:
    """Decide whether IPv6 that is routed around the tunnel really leaks, or whether the firewall stops it."""
    address, route = next(iter(around.items()))
    detail = f"{_named(address)} goes around the tunnel: {route.text}"
    cause = "a route beats the tunnel's" if seen.tunnel.range_of(address) else "AllowedIPs does not have it"
    if reach := next((each for each in seen.reaches if each.address in around), None):
        if reach.is_held_back:
            hosts = _named_by_firewall(seen, around) | around
            if reach.ping != "silent" and all(_is_always_dropped(seen, *each) for each in hosts.items()):
                return Layer(f"is routed by {route.link}, but the firewall holds it back")
            gap = (
                f"An IPv6 leak is not ruled out: the firewall stops a connection to {reach.address}, but is not sure "
                "to stop other hosts, protocols and ports. `vpnlab audit` tests a kill switch."
            )
            return Layer(detail, gap=gap)
        if reach.watched or reach.was_reached:
            return fault("ipv6-leak", detail, cause, *(["the target answered that way"] if reach.answered else []))
    if seen.firewall is None:
        gap = "IPv6 leaks unless the firewall stops it, and the firewall was not seen. Run this as root."
        return Layer(detail, gap=gap)
    if all(may_be_dropped(seen.firewall.tables, _own_packet(seen.firewall, *each)) for each in around.items()):
        gap = "An IPv6 leak is not ruled out: the firewall may or may not stop it. Name a TARGET that has IPv6."
        return Layer(detail, gap=gap)
    return fault("ipv6-leak", detail, cause, "no firewall rule drops those connections")


def _named_by_firewall(seen: Observations, around: dict[IPAddress, Route]) -> dict[IPAddress, Route]:
    """If the IPv6 default route goes around the tunnel, return the first and last address of each public range that a
    firewall rule names, with that route."""
    if not (seen.firewall and (route := around.get(ANY_HOST[6]))):
        return {}
    exempt = [ip_network(peer.endpoint[0]) for peer in seen.tunnel.peers or () if peer.endpoint]
    exempt += [ip_network((route.source, SHORTEST_HOME_PREFIX), strict=False)] if route.source else []
    ends = (network[end] for network in named_ranges(seen.firewall.tables, 6, "daddr") for end in (0, -1))
    public = (x for x in ends if x in _GLOBAL_UNICAST)
    return {x: route for x in public if not any(x in network for network in exempt)}


def _is_always_dropped(seen: Observations, address: IPAddress, route: Route) -> bool:
    """Return whether the firewall is sure to drop this machine's TCP and UDP for an address, at every port."""
    if not (firewall := seen.firewall):
        return False
    packet = _own_packet(firewall, address, route)
    return all(dropped_by(firewall.tables, replace(packet, protocol=protocol)) for protocol in ("tcp", "udp"))


def _own_packet(firewall: Firewall, address: IPAddress, route: Route) -> FirstPacket:
    return FirstPacket(
        version=address.version,
        arrives_by=None,
        leaves_by=route.link,
        source=route.source,
        destination=address,
        is_own=True,
        mark=None if firewall.steers else 0,
        protocol="tcp",
        port=None,
    )


def _named(address: IPAddress) -> str:
    return "IPv6" if address == ANY_HOST[6] else str(address)


def _addresses_to_check(seen: Observations) -> list[IPAddress]:
    """Return the target's IPv4 addresses, or its IPv6 ones if only those are usable. `ipv6` checks the rest."""
    addresses = [each for each in seen.addresses if not seen.is_suspect(each)]
    ipv4: list[IPAddress] = [each for each in addresses if each.version == 4]
    if any(map(seen.tunnel.range_of, ipv4)):
        return ipv4
    if any(map(seen.tunnel.range_of, addresses)) and not any(seen.routes[each].link for each in ipv4):
        return [each for each in addresses if each.version == 6]
    return ipv4 or addresses


def _why_not_tunnelled(seen: Observations, address: IPAddress) -> Layer:
    """Explain why an address of the target does not go through the tunnel."""
    route, network, name = seen.routes[address], seen.tunnel.range_of(address), seen.tunnel.name
    way = f"the kernel chooses: {route.text}"
    if seen.is_on_lan(address):
        if (
            network
            and network.prefixlen >= route.prefix_length - 8
            and network.prefixlen > 7
            and not route.is_own_address
        ):
            return fault("lan-overlap", f"{address} is in {network} of the tunnel, and also local", way)
        alike = ["lan-overlap"]
        return fault("target-is-local", f"{address} is local", way, alike=alike)
    if network is None:
        if address.version == 6 and seen.tunnel.is_full(4) and seen.goes_around(route):
            return untried(f"{address} is checked under ipv6", gap="The target was not tried through the tunnel.")
        alike = ["resolver-hides-name"] if any(address in x.addresses for x in seen.lookups) else []
        if seen.tunnel.peers is None:
            alike.append("route-missing")
        ranges = listed(seen.tunnel.allowed_ips) or "nothing"
        detail = f"{address} is outside the AllowedIPs of the interface {name} ({ranges})"
        return fault("outside-allowed-ips", detail, way, alike=alike)
    reach = next((each for each in seen.reaches if each.address == address), None)
    more = ["the target answered that way"] if reach and reach.answered else []
    more += ["the firewall holds that traffic back"] if reach and reach.is_held_back else []
    if _beats_tunnel(seen, address, route):
        detail = f"{address} goes by {route.link}, although it is in {network} of the tunnel"
        cause = "on-purpose" if route.gateway else "really-local"
        return fault("pushed-route", detail, way, *more, alike=[cause])
    return _not_routed(seen, address, route, *more)
