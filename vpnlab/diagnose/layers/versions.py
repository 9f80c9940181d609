"""Checks the IP version for which the target cannot stand. Only a resolver can show whether that works.

The evidence for `one-family-dead`: the tunnel has an address and a range in both versions. One version is shown to
work, and the resolvers of the other answer neither a query nor a ping.
"""

from vpnlab.diagnose.layers import Layer, fault, listed, routing
from vpnlab.diagnose.observations import Observations

_OTHER = {4: 6, 6: 4}
_DOUBTS = {
    "partly": "the resolver {} does not answer both a query and a large ping",
    "stopped": "queries to the resolver {} are stopped or refused",
    "silent": "the resolver {} is silent",
    "answered": "only the resolver {} answers, and it is not on the internet",
}


def ipv6(seen: Observations) -> Layer:
    """Judge whether IPv6 goes around the tunnel, and then whether each IP version works inside it."""
    layer = routing.ipv6(seen)
    if layer.findings or layer.gap or not seen.heard:
        return layer
    for version in (4, 6):
        if _is_carried(seen, version) and not _works(seen, version) and _works(seen, _OTHER[version]):
            return _not_shown(seen, version)
    return layer


def _is_carried(seen: Observations, version: int) -> bool:
    """Return whether the tunnel is meant to carry this version, and the layer `target` has not judged it."""
    has_address = any(x.version == version and not x.is_link_local for x in seen.tunnel.addresses)
    is_judged = version in seen.versions_of_target()
    is_meant = has_address or version in seen.configured_families()
    return is_meant and not is_judged and any(x.version == version for x in seen.tunnel.allowed_ips)


def _works(seen: Observations, version: int) -> bool:
    targets = (x.address for x in seen.tunnelled_reaches() if seen.is_served(x))
    resolvers = (x for x, result in seen.resolver_hosts.items() if result == "answered")
    return any(x.version == version and seen.is_far_enough(x) for x in (*targets, *resolvers))


def _not_shown(seen: Observations, version: int) -> Layer:
    name = seen.tunnel.name
    if not seen.tunnel.has_address(version):
        detail = f"{name} was set up with an IPv{version} address, and has none now"
        causes = " An MTU below 1280 or disable_ipv6 removes it." if version == 6 else ""
        return Layer(detail, gap=f"{detail}.{causes} If that is meant, take the address out of the config.")
    hosts = [x for x in seen.resolver_hosts if x.version == version]
    deciding = [x for x in hosts if seen.is_far_enough(x)] or hosts
    results = {seen.resolver_hosts[x] for x in deciding}
    # A private target that answers has shown as much as a private resolver could.
    is_alive = any(x.address.version == version and x.answered for x in seen.tunnelled_reaches())
    if results == {"silent"} and (not is_alive or any(map(seen.is_far_enough, deciding))):
        detail = f"over IPv{version}, the resolver {listed(deciding)} answers neither a query nor a ping through {name}"
        alike = ["wrong-address", "forwarding-off", "no-nat", "server-firewall", "other-resolver-off"]
        alike += ["other-version-blocked"] if not seen.firewall or seen.firewall.drops else []
        return fault("one-family-dead", detail, f"IPv{_OTHER[version]} works", alike=alike)
    doubt = next((text for result, text in _DOUBTS.items() if result in results), "there was no host to try")
    detail = f"over IPv{version}, {doubt.format(listed(deciding))}"
    gap = (
        f"{name} is meant to carry IPv{version}, which may be dead in it: {detail}. "
        "Name a TARGET behind the tunnel that has both an IPv4 and an IPv6 address."
    )
    return Layer(detail, gap=gap, tried=bool(results))
