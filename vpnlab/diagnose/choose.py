"""Which interface and which peer the question is about, and which addresses may be dialled. Nothing here does I/O."""

from vpnlab.diagnose.observations import ANY_HOST, Interface, Observations, Peer, Route
from vpnlab.peers.addresses import IPAddress

_MOST_DIALLED_OF_A_FAMILY = 2


def choose_interface(seen: Observations) -> Interface | None:
    candidates = [each for each in seen.interfaces or () if seen.wanted in (None, each.name)]
    for address, route in _hosts(seen):
        routed = (each for each in candidates if each.name == route.link)
        if chosen := next(routed, None) or next((each for each in candidates if each.range_of(address)), None):
            return chosen
    return max(candidates, key=lambda each: each.up, default=None)


def choose_peer(seen: Observations) -> Peer | None:
    if not seen.interface or not seen.interface.peers:
        return None
    hosts = sorted(_hosts(seen), key=lambda host: not seen.is_carried(*host))
    peers = filter(None, (seen.interface.peer_of(address) for address, _ in hosts))
    return next(peers, None) or max(seen.interface.peers, key=lambda peer: (peer.has_session, bool(peer.endpoint)))


def to_dial(seen: Observations) -> list[IPAddress]:
    """Of each family, those that go around the tunnel come first: whether they get out is the evidence of a leak."""
    usable = [x for x in seen.addresses if not seen.is_suspect(x) and not seen.is_on_lan(x)]
    usable = [x for x in usable if seen.is_carried(x, seen.routes[x]) or seen.goes_around(seen.routes[x])]
    usable.sort(key=lambda address: not seen.goes_around(seen.routes[address]))
    return [x for version in (4, 6) for x in [y for y in usable if y.version == version][:_MOST_DIALLED_OF_A_FAMILY]]


def _hosts(seen: Observations) -> list[tuple[IPAddress, Route]]:
    """Those that matter most come first."""
    targets = [(address, seen.routes[address]) for address in seen.addresses if not seen.is_suspect(address)]
    resolvers = [(each.address, each.route) for each in seen.resolvers if seen.is_tunnel(each.route)]
    return [*targets, *resolvers, *((x, seen.routes[x]) for x in ANY_HOST.values() if x in seen.routes)]
