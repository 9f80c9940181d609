"""Asks resolvers side by side, and makes the lookups that only a working tunnel needs."""

from collections.abc import Sequence
from dataclasses import replace

from vpnlab.diagnose import clock
from vpnlab.diagnose.observations import ROOT, Lookup, Observations, Resolver, first_of_each_family
from vpnlab.diagnose.read.dns import DnsSettings
from vpnlab.diagnose.read.routes import route_to, routed_by
from vpnlab.diagnose.results import VersionResult
from vpnlab.diagnose.send.dns import look_up
from vpnlab.diagnose.send.ping import ping, ping_series
from vpnlab.peers.addresses import IPAddress

_ANSWER_S = 2.5
_MOST_OF_A_FAMILY = 3
_LARGE_PINGS, _GAP_S = 4, 0.025
_LEAVE_S = 0.6
"""The wait for a query of which it only matters whether it can leave."""


def ask(resolvers: Sequence[Resolver], name: str, wait_s: float) -> list[Lookup]:
    asked = [clock.start(_ask_one, resolver, name, wait_s) for resolver in resolvers]
    return [lookup.result() for lookup in asked]


def _ask_one(resolver: Resolver, name: str, wait_s: float) -> Lookup:
    lookup = look_up(resolver, name, wait_s)
    if lookup.left_by is None:
        return replace(lookup, left_by=routed_by(resolver.address, "udp", [resolver.port], resolver.link))
    return lookup


def try_other_version(seen: Observations, settings: DnsSettings) -> dict[IPAddress, VersionResult]:
    """Probe the resolvers behind the peer, in each IP version for which the target cannot stand."""
    tried = seen.versions_of_target()
    inside = {x.address: x for x in settings.servers if seen.is_behind_peer(x.address, x.route)}
    wanted = (x for x in inside if x.version not in tried and seen.tunnel.has_address(x.version))
    works = {x: clock.start(_try_host, seen, inside[x]) for x in first_of_each_family(wanted, _MOST_OF_A_FAMILY)}
    return {address: work.result() for address, work in works.items()}


def _try_host(seen: Observations, resolver: Resolver) -> VersionResult:
    """In a full tunnel, a query and a large ping must both be answered. A server that forwards nothing may take the
    queries itself, and ufw forwards ping alone."""
    address, is_full = resolver.address, seen.tunnel.is_full(resolver.address.version)
    was_asked = any(x.worked and x.resolver == resolver for x in seen.lookups)
    if seen.resolver_reach and seen.resolver_reach.address == address and not seen.versions_of_target() and was_asked:
        return "answered"  # it gets the target's probes
    # A ping is not bound to the resolver's link, so it could take another way.
    is_inside = seen.is_behind_peer(address, route_to(address))
    sizes = [seen.tunnel.mtu] * _LARGE_PINGS if is_inside and is_full else []
    large = clock.start(ping_series, address, sizes, gap_s=_GAP_S, wait_s=_ANSWER_S) if sizes else None
    pinged = clock.start(ping, address, _ANSWER_S) if is_inside else None
    result = "answered" if was_asked else look_up(resolver, ROOT, _ANSWER_S).result
    is_served = result in ("answered", "no-such-name")
    if is_served and large and any(series.answered for series in large.result()):
        return "answered"
    if is_served or (pinged and pinged.result() == "answered"):
        return "partly" if is_full else "answered"
    return "stopped" if result in ("error", "blocked") else "silent"


def ask_the_rest(seen: Observations, settings: DnsSettings) -> None:
    """Find out whether a query can leave for each resolver outside the tunnel that has not been asked, whether public
    names have a resolver that answers, and whether systemd-resolved gets what its servers give."""
    seen.other_resolvers = settings.for_public_names() if seen.interface and seen.interface.is_full(4) else {}
    asked = {lookup.resolver for lookup in seen.lookups}
    spare = [x for x in dict.fromkeys([*seen.resolvers, *seen.other_resolvers]) if x not in asked]
    outside = [x for x in spare if seen.goes_around(x.route)]
    # A resolver may know the target's name from its own records, and reach no other server.
    done = {*outside, *(x.resolver for x in seen.lookups if x.name == ROOT or not x.worked)}
    inside = [x for x, domain in seen.other_resolvers.items() if domain == ROOT and not x.fallback and x not in done]
    works = [clock.start(ask, outside, ROOT, _LEAVE_S), clock.start(ask, inside, ROOT, _ANSWER_S)]
    if known := next((x.name for x in seen.lookups if x.addresses or (x.worked and x.name == ROOT)), None):
        seen.is_name_kept_local = settings.keeps_local(known)
        if settings.stub and not seen.is_name_kept_local:
            seen.stub_lookup = look_up(settings.stub, known, _ANSWER_S)
    if settings.is_for_root_only:
        seen.libc_problem = "Other users may not read /etc/resolv.conf, so their lookups may fail. Give it mode 644."
    elif settings.uses_tcp and (reach := seen.resolver_reach) and reach.tcp != "answered":
        seen.libc_problem = f"/etc/resolv.conf has `options use-vc`, but {reach.address} takes no queries over TCP."
    seen.spare_lookups = tuple(lookup for work in works for lookup in work.result())
