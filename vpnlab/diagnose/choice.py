"""Chooses what to examine: the interface, the peer, and the addresses that get probes. Nothing here does I/O."""

from vpnlab.diagnose.observations import ANY_HOST, Interface, Observations, Peer, Route, first_of_each_family
from vpnlab.peers.addresses import IPAddress

_MOST_DIALLED_OF_A_FAMILY = 2


def choose_interface(seen: Observations) -> Interface | None:
    """Return the interface that carries the target's traffic, or else the resolver's, or else the internet's.

    A server may itself be a client on another interface, so with --server those that have clients come first.
    """
    candidates = [each for each in seen.interfaces or () if seen.wanted in (None, each.name)]
    candidates = [each for each in candidates if seen.as_server and each.has_clients] or candidates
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
    """Return the target's addresses to probe. Those routed around the tunnel come first, as they can show a leak."""
    usable = [x for x in seen.addresses if not seen.is_suspect(x) and not seen.is_on_lan(x)]
    usable = [x for x in usable if seen.is_carried(x, seen.routes[x]) or seen.goes_around(seen.routes[x])]
    usable.sort(key=lambda address: not seen.goes_around(seen.routes[address]))
    return first_of_each_family(usable, _MOST_DIALLED_OF_A_FAMILY)


def _hosts(seen: Observations) -> list[tuple[IPAddress, Route]]:
    """Return the hosts that decide which interface and peer to examine, the most important first."""
    targets = [(address, seen.routes[address]) for address in seen.addresses if not seen.is_suspect(address)]
    resolvers = [(each.address, each.route) for each in seen.resolvers if seen.is_tunnel(each.route.link)]
    return [*targets, *resolvers, *((x, seen.routes[x]) for x in ANY_HOST.values() if x in seen.routes)]


def to_trace(seen: Observations) -> IPAddress | None:
    """Return the silent host behind the peer whose path is worth following: the target, or else the resolver."""
    reaches = seen.reaches_behind_peer()
    if not reaches and seen.resolver_reach and not any(lookup.worked for lookup in seen.lookups_behind_peer()):
        reaches = [seen.resolver_reach]
    if any(reach.answered for reach in reaches):
        return None
    return next((reach.address for reach in reaches if reach.tcp == "silent"), None)


def examines_server(seen: Observations) -> bool:
    """Return whether to examine the machine as a server.

    Without --server it is not, if the target (or else a resolver) is behind a peer whose endpoint is known. That peer
    is then examined in the ordinary way.
    """
    if not seen.interface or seen.interface.peers is None:
        return False
    hosts = seen.addresses if seen.target else [resolver.address for resolver in seen.resolvers]
    peers = map(seen.interface.peer_of, hosts)
    return seen.as_server or (seen.interface.is_server and not any(peer and peer.endpoint for peer in peers))
