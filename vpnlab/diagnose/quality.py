"""Measures a tunnel that carries something: how much it loses, and whether it carries large packets."""

from collections.abc import Callable, Iterator
from functools import partial

from vpnlab.diagnose import clock
from vpnlab.diagnose.observations import LEAST_LOST, Observations, Reach, Series
from vpnlab.diagnose.send.dns import long_queries, padded_query, query_series
from vpnlab.diagnose.send.ping import SMALL_BYTES, ping_series
from vpnlab.diagnose.send.tcp import connect_series, download, padded_request, send_large
from vpnlab.peers.addresses import IPAddress

_SMALL_PINGS, _QUERIES, _CONNECTIONS = 40, 30, 20
_LARGE_PINGS, _MORE_LARGE_PINGS = 4, 8
_SMALLER_BYTES = (1392, 1360, 1328, 1280, 1200, 1120, 1008, 800, 576)
_GAP_S = 0.025
_WAIT_S = 2.5
"""As long as the first probes waited, so that a slow path is not taken for one that loses."""

Probe = Callable[[], list[Series]]


def measure(seen: Observations) -> None:
    hosts = [x for x in seen.reaches if seen.is_behind_peer(x.address, seen.routes[x.address])]
    if (reach := seen.resolver_reach) and any(
        x.address == reach.address and seen.is_behind_peer(x.address, x.route) for x in seen.resolvers
    ):
        hosts.append(reach)
    large = clock.start(_large, seen, hosts)
    # A host may limit how many pings it answers, so a loss is measured again in another way.
    for _, probe in zip(range(2), _small_probes(seen, hosts), strict=False):
        seen.small += tuple(probe())
        if seen.small and seen.small[-1].lost < LEAST_LOST:
            break
    seen.large = large.result()


def _small_probes(seen: Observations, hosts: list[Reach]) -> Iterator[Probe]:
    for host in [each for each in hosts if each.ping == "answered"][:1]:
        yield partial(ping_series, host.address, [SMALL_BYTES] * _SMALL_PINGS, gap_s=_GAP_S, wait_s=_WAIT_S)
    for lookup in [x for x in seen.lookups if x.worked and seen.is_behind_peer(x.resolver.address, x.resolver.route)][
        :1
    ]:
        yield partial(query_series, lookup.resolver, lookup.name, _QUERIES, gap_s=_GAP_S, wait_s=_WAIT_S)
    for host in [each for each in hosts if each.tcp == "answered"][:1]:
        yield partial(connect_series, host.address, host.port, _CONNECTIONS, gap_s=_GAP_S, wait_s=_WAIT_S)


def _large(seen: Observations, hosts: list[Reach]) -> tuple[Series, ...]:
    """Ping tries both ways at once. For a host that ignores it, TCP tries each way by itself."""
    assert seen.interface
    mtu = seen.interface.mtu
    pinged = list(dict.fromkeys(each.address for each in hosts if each.ping == "answered"))
    one_of_each_family = (address for version in (4, 6) for address in [x for x in pinged if x.version == version][:1])
    pings = [clock.start(_ping, address, [mtu] * _LARGE_PINGS) for address in one_of_each_family]
    found = [series for work in pings for series in work.result()]
    passed = {series.address for series in found if series.answered}
    if found and all(series.address in passed for series in found):
        return tuple(found)
    requests = list(_requests(seen, [each for each in hosts if each.address not in passed], mtu))
    probes: list[Probe] = [partial(send_large, x.address, x.port, request, _WAIT_S) for x, request in requests[:1]]
    asked = {x is seen.resolver_reach: (x, request) for x, request in reversed(requests)}
    downloads = [
        clock.start(download, x.address, x.port, long_queries() if is_resolver else request, _WAIT_S)
        for is_resolver, (x, request) in asked.items()
    ]
    if pinged := [address for address in pinged if address not in passed]:
        sizes = [mtu] * _MORE_LARGE_PINGS + [size for size in _SMALLER_BYTES if size < mtu] * 2
        probes.append(partial(_ping, pinged[-1], sizes))
    found += [series for work in [clock.start(probe) for probe in probes] for series in work.result()]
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
