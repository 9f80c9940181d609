"""Checks the IP version in which the target has no address. Only a resolver can show whether that works.

The evidence for `one-family-dead`: the tunnel has an address and a range in both versions. One version is shown to
work, and the resolvers of the other answer neither a query nor a ping.
"""

from dataclasses import replace

from vpnlab.diagnose.layers import Layer, fault, listed, routing
from vpnlab.diagnose.observations import Observations
from vpnlab.peers.addresses import IPAddress, is_private

_OTHER = {4: 6, 6: 4}


def ipv6(seen: Observations) -> Layer:
    """Judge whether IPv6 goes around the tunnel, and then whether each IP version works inside it."""
    layer = routing.ipv6(seen)
    if layer.findings or layer.gap or not seen.heard:
        return layer
    for version in (4, 6):
        if _is_carried(seen, version) and not _works(seen, version) and _works(seen, _OTHER[version]):
            return _not_shown(seen, version, layer)
    return layer


def _is_carried(seen: Observations, version: int) -> bool:
    """Return whether the tunnel is meant to carry this version, and the layer `target` has not judged it."""
    has_address = any(x.version == version and not x.is_link_local for x in seen.tunnel.addresses)
    is_judged = any(x.address.version == version for x in seen.tunnelled_reaches())
    return has_address and not is_judged and any(x.version == version for x in seen.tunnel.allowed_ips)


def _is_far_enough(seen: Observations, resolver: IPAddress) -> bool:
    """A full tunnel must lead beyond the server."""
    return not seen.tunnel.is_full(resolver.version) or not (is_private(resolver) or seen.may_be_server(resolver))


def _works(seen: Observations, version: int) -> bool:
    targets = (x.address for x in seen.tunnelled_reaches() if seen.is_served(x))
    resolvers = (x for x, result in seen.resolver_hosts.items() if result == "answered" and _is_far_enough(seen, x))
    return any(x.version == version for x in (*targets, *resolvers))


def _not_shown(seen: Observations, version: int, layer: Layer) -> Layer:
    name, advice = seen.tunnel.name, f"Name a TARGET that has an IPv{version} address."
    hosts = [x for x in seen.resolver_hosts if x.version == version]
    deciding = [x for x in hosts if _is_far_enough(seen, x)] or hosts
    results = {seen.resolver_hosts[x] for x in deciding}
    if results == {"silent"}:
        detail = f"over IPv{version}, the resolver {listed(deciding)} answers neither a query nor a ping through {name}"
        alike = ["wrong-address", "forwarding-off", "no-nat", "server-firewall", "other-resolver-off"]
        alike += ["other-version-blocked"] if not seen.firewall or seen.firewall.drops else []
        return fault("one-family-dead", detail, f"IPv{_OTHER[version]} works", alike=alike)
    if results and "answered" not in results:
        detail = f"over IPv{version}, queries to the resolver {listed(deciding)} are stopped or refused"
        return Layer(detail, gap=f"IPv{version} may be dead in the tunnel: {detail}. {advice}")
    caveat = f"IPv{version} was not tried{' beyond the server' if results else ''}, and may be dead. {advice}"
    if version == 4:
        return replace(layer, caveat=caveat)
    detail = f"was tried only as far as {listed(deciding)}" if results else f"belongs in {name}, but no host was tried"
    return replace(layer, detail=detail, caveat=caveat, tried=False, is_needed=False)
