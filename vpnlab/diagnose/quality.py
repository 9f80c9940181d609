"""Measures the packet loss of a working tunnel, whether it carries large packets, and whether it serves a LAN."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal

from vpnlab.diagnose import clock
from vpnlab.diagnose.observations import LEAST_LOST, Observations, first_of_each_family
from vpnlab.diagnose.results import Detour, Reach, Series
from vpnlab.diagnose.send.dns import long_queries, padded_query, query_series
from vpnlab.diagnose.send.hops import is_answered_within, trace
from vpnlab.diagnose.send.ping import SMALL_BYTES, ping_series
from vpnlab.diagnose.send.tcp import connect, connect_series, download, first_reply, padded_request, send_large
from vpnlab.peers.addresses import IPAddress

_SMALL_PINGS, _QUERIES, _CONNECTIONS = 40, 30, 40
_LARGE_PINGS, _MORE_LARGE_PINGS = 4, 8
_SMALLER_BYTES = (1392, 1360, 1328, 1280, 1200, 1120, 1008, 800, 576)
_GAP_S = 0.025
_GREETING_S = 1.5
_WAIT_S = 2.5
"""The wait is as long as the first probes waited, so that a slow path is not mistaken for a lossy one."""

Probe = Callable[[], list[Series]]


def measure(seen: Observations) -> None:
    hosts = seen.reaches_behind_peer()
    if (reach := seen.resolver_reach) and any(
        x.address == reach.address and seen.is_behind_peer(x.address, x.route) for x in seen.resolvers
    ):
        hosts.append(reach)
    large = clock.start(_large, seen, hosts)
    by_tcp = [x for tcp in ("refused", "answered") for x in seen.reaches_behind_peer()[::-1] if x.tcp == tcp]
    checks = {x: clock.start(_who_answers, seen, x) for x in {x.address.version: x for x in by_tcp}.values()}
    # A resolver on the internet may be the only sign that the server forwards, and many servers take DNS themselves.
    if reach and reach in hosts and seen.rests_on_resolver() and not seen.may_be_server(reach.address):
        checks[reach] = clock.start(_who_answers, seen, reach)
    seen.small = _small(seen, hosts)
    seen.large = large.result()
    seen.mute = tuple(host for host, work in checks.items() if work.result() == "mute")
    seen.intercepted = tuple(host for host, work in checks.items() if work.result() == "intercepted")


def without_known_lans(seen: Observations) -> tuple[Detour, ...]:
    """Return the detours, less those for subnets that need no NAT, because the server knows the way back to them."""
    works = {x: clock.start(_is_answered_at, seen, x) for x in {each.stand_in for each in seen.detours} if x}
    return tuple(x for x in seen.detours if not (x.stand_in and works[x.stand_in].result()))


def _is_answered_at(seen: Observations, source: IPAddress) -> bool:
    """Return whether the target, or else the resolver, answers a connection from this address through the tunnel."""
    hosts = filter(None, (*seen.reaches_behind_peer(), seen.resolver_reach))
    if host := next((x for x in hosts if x.address.version == source.version and x.answering), None):
        with suppress(OSError):  # the address may be gone
            reach = connect(host.address, [host.port], _WAIT_S, source=source)
            return reach.tcp == host.tcp and reach.left_by == (seen.tunnel.name,)
    return False


def _who_answers(seen: Observations, host: Reach) -> Literal["target", "mute", "intercepted"]:
    """Look for a transparent proxy or a firewall that answers a connection in the target's place.

    A connection cannot get to the target with a TTL at which a datagram to it expires. A server that does not forward
    reports no expiry, so an answer from the first hop needs a sign that the target is there.
    """
    target = None if host is seen.resolver_reach else seen.target
    request = padded_request(target, host.port, 0) if target else None
    wait_s = _WAIT_S if request else _GREETING_S
    is_asked = target and host.tcp == "answered"
    asked = clock.start(first_reply, host.address, host.port, request or b"", wait_s) if is_asked else None
    hops = trace(host.address, rounds=1)
    expired = max((hop.number for hop in hops if hop.result == "expired"), default=0)
    is_there = not expired and (seen.may_be_server(host.address) or any(hop.result == "arrived" for hop in hops))
    ports = () if is_there and target else {host.port, *host.answering}
    tries = {port: clock.start(is_answered_within, host.address, port, expired or 1) for port in ports}
    near = [port for port, work in tries.items() if work.result()]
    reply = asked.result() if asked else "not-sent"
    if near and (expired or reply != "data" or host.port not in near):
        return "intercepted"
    if reply in ("closed", "gateway-error") or (request and reply == "silent"):
        return "mute"
    return "target"


def _small(seen: Observations, hosts: list[Reach]) -> tuple[Series, ...]:
    """Measure loss to the target in each IP version. Use the resolver if there is no target, or to compare a loss."""
    probes: dict[IPAddress, list[Probe]] = {}
    for address, probe in _small_probes(seen, hosts):
        probes.setdefault(address, []).append(probe)
    targets = first_of_each_family((x for x in probes if x in seen.addresses), 1)
    resolvers = [x for x in probes if x not in seen.addresses][:1]
    found = _run([probes[x].pop(0) for x in targets or resolvers])
    # A host may limit how many probes of one kind it answers, so a loss is measured again in the other ways.
    if not found or any(series.lost >= LEAST_LOST for series in found):
        found += _run([probe for x in (*targets, *resolvers) for probe in probes[x]])
    return tuple(found)


def _small_probes(seen: Observations, hosts: list[Reach]) -> Iterator[tuple[IPAddress, Probe]]:
    """Yield each way to measure loss with its host, the best ways first."""
    for address in dict.fromkeys(each.address for each in hosts if each.ping == "answered"):
        yield address, partial(_ping, address, [SMALL_BYTES] * _SMALL_PINGS)
    if lookup := next((each for each in seen.lookups_behind_peer() if each.worked), None):
        queries = partial(query_series, lookup.resolver, lookup.name, _QUERIES, gap_s=_GAP_S, wait_s=_WAIT_S)
        yield lookup.resolver.address, queries
    ports = {x.address: x.port for x in reversed(hosts) if x.tcp in ("answered", "refused") and x.was_reached}
    for address, port in reversed(ports.items()):
        yield address, partial(connect_series, address, port, _CONNECTIONS, gap_s=_GAP_S, wait_s=_WAIT_S)


def _run(probes: list[Probe]) -> list[Series]:
    return [series for work in [clock.start(probe) for probe in probes] for series in work.result()]


def _large(seen: Observations, hosts: list[Reach]) -> tuple[Series, ...]:
    """Try full-sized packets. A ping tests both directions at once. If it fails, TCP tests each direction alone.

    So it does if the answer comes in fragments, because routers may not fragment TCP.
    """
    mtu = seen.tunnel.mtu
    pinged = list(dict.fromkeys(each.address for each in hosts if each.ping == "answered"))
    pings = [clock.start(_ping, address, [mtu] * _LARGE_PINGS) for address in first_of_each_family(pinged, 1)]
    found = [series for work in pings for series in work.result()]
    passed = {series.address for series in found if series.answered and not series.fragment_bytes}
    if found and all(series.address in passed for series in found):
        # The resolver's answer says nothing of the way to a target that ignores ping.
        shown = {address.version for address in passed if address in seen.addresses}
        hosts = [x for x in hosts if x is not seen.resolver_reach and x.address.version not in shown]
    requests = list(_requests(seen, [each for each in hosts if each.address not in passed], mtu))
    # Try the target's first address in each IP version. The resolver gets a large request only in their place.
    asked = {x is seen.resolver_reach or x.address.version: (x, request) for x, request in reversed(requests)}.values()
    sent = [each for each in reversed(asked) if each[0] is not seen.resolver_reach] or asked
    probes: list[Probe] = [partial(send_large, x.address, x.port, request, _WAIT_S) for x, request in sent]
    downloads = [
        clock.start(download, x.address, x.port, long_queries() if x is seen.resolver_reach else request, _WAIT_S)
        for x, request in asked
    ]
    if pinged := [address for address in pinged if not any(x.address == address and x.answered for x in found)]:
        sizes = [mtu] * _MORE_LARGE_PINGS + [size for size in _SMALLER_BYTES if size < mtu] * 2
        probes.append(partial(_ping, pinged[-1], sizes))
    found += _run(probes)
    seen.downloads = tuple(filter(None, (work.result() for work in downloads)))
    return tuple(found)


def _ping(address: IPAddress, sizes: list[int]) -> list[Series]:
    return ping_series(address, sizes, gap_s=_GAP_S, wait_s=_WAIT_S)


def _requests(seen: Observations, hosts: list[Reach], mtu: int) -> Iterator[tuple[Reach, bytes]]:
    for host in (each for each in hosts if each.tcp == "answered"):
        if host is seen.resolver_reach:
            yield host, padded_query(mtu)
        elif seen.target and (request := padded_request(seen.target, host.port, mtu)):
            yield host, request
