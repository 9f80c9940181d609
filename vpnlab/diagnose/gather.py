"""The order in which things are read and tried. What they mean is decided elsewhere."""

import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING

from vpnlab.diagnose import clock
from vpnlab.diagnose.choose import choose_interface, choose_peer, to_dial
from vpnlab.diagnose.observations import (
    ANY_HOST,
    KEEPALIVE_S,
    ROOT,
    Interface,
    Lookup,
    Observations,
    Peer,
    Reach,
    Resolver,
    Silence,
)
from vpnlab.diagnose.quality import measure
from vpnlab.diagnose.read.files import lines_of
from vpnlab.diagnose.read.firewall import read_firewall
from vpnlab.diagnose.read.interfaces import read_interfaces, read_keys, read_peer
from vpnlab.diagnose.read.programs import Unread
from vpnlab.diagnose.read.resolvers import (
    DnsSettings,
    hosts_line_without_dns,
    in_hosts_file,
    read_dns_settings,
    resolvers_set_aside,
)
from vpnlab.diagnose.read.routes import bypasses, route_to
from vpnlab.diagnose.read.rules import detours
from vpnlab.diagnose.send.dns import look_up
from vpnlab.diagnose.send.ping import ping
from vpnlab.diagnose.send.tcp import connect
from vpnlab.diagnose.target import Target
from vpnlab.peers.addresses import IPAddress

if TYPE_CHECKING:
    from vpnlab.diagnose.send.endpoint import Path

_ANSWER_S = 2.5
_SPARE_ANSWER_S = 1.5
_KNOCK_S = 0.6
_ROUND_TRIP_S = 0.6
_RETRY_S = 5.5
"""An interface tries a handshake again after 5 s."""
_HANDSHAKES_S = 2.2
_LONGEST_HANDSHAKE_S = 1.5
_POLL_S = 0.5
_MOST_ADDRESSES_OF_A_FAMILY = 4


def gather(target: Target | None, wanted: str | None) -> Observations:
    """Returns by the deadline, whatever hangs."""
    seen, deadline = Observations(target=target, wanted=wanted), clock.deadline()
    work = clock.start(_Gathering(seen, deadline).run)
    if wait([work], deadline - time.monotonic()).done:
        work.result()
    return replace(seen)


class _Gathering:
    def __init__(self, seen: Observations, deadline: float) -> None:
        self._seen = seen
        self._deadline = deadline
        self._dns = DnsSettings(())
        self._first_sent = 0.0
        """When the first probe went to the chosen peer."""

    def run(self) -> None:
        seen = self._seen
        firewall, dns = clock.start(read_firewall), clock.start(read_dns_settings)
        seen.wanted_exists = any(name == seen.wanted for _, name in socket.if_nameindex())
        seen.hosts_line = hosts_line_without_dns(lines_of("/etc/nsswitch.conf"))
        try:
            seen.interfaces, unseen = read_interfaces(seen.wanted)
            self._not_seen(*unseen)
            if any(each.up and seen.wanted in (None, each.name) for each in seen.interfaces):
                self._dns, unseen = dns.result()
                self._not_seen(*unseen)
                self._examine()
            else:
                seen.interface = choose_interface(seen)
        except Unread as why:
            self._not_seen(f"The rest of the network's state: {why}.")
            return
        try:
            seen.firewall = firewall.result()
        except Unread as why:
            self._not_seen(f"The firewall's rules, and so any marks or NAT that divert traffic: {why}.")
        try:
            seen.detours = detours(seen) if seen.probed and seen.heard and seen.interface else ()
        except Unread as why:
            self._not_seen(f"The policy rules: {why}.")
            return
        seen.finished = True

    def _not_seen(self, *lines: str) -> None:
        self._seen.unseen = tuple(dict.fromkeys([*self._seen.unseen, *lines]))

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _examine(self) -> None:
        seen = self._seen
        self._probe()
        if not self._got_answer():
            self._examine_silence()
        if seen.heard and not self._got_answer() and self._handshake_is_new():
            # The first probes may have met a tunnel that was not there yet.
            seen.came_up_late = True
            if self._left_s() < 2 * _ANSWER_S:
                return
            self._probe()
            seen.came_up_late = False
        second_opinion = clock.start(self._ask_in_place_of_hosts_file)
        if seen.heard and self._left_s() > _ANSWER_S:
            measure(seen)
        seen.resolver_has = second_opinion.result()

    def _ask_in_place_of_hosts_file(self) -> tuple[IPAddress, ...]:
        seen = self._seen
        if not (seen.target and seen.from_hosts_file and seen.heard) or any(map(seen.is_served, seen.reaches)):
            return ()
        name = self._dns.full_names(seen.target.host)[0]
        lookups = _ask([x for x in self._dns.asked_for(name) if not x.spare], name, _SPARE_ANSWER_S)
        return tuple(address for lookup in lookups for address in lookup.addresses)

    # Through the tunnel

    def _probe(self) -> None:
        seen, began = self._seen, time.monotonic()
        name = seen.target.host if seen.target and not seen.target.address else None
        known = (in_hosts_file(name) if name else (seen.target.address,)) if seen.target else ()
        seen.from_hosts_file = bool(name and known)
        names = self._dns.full_names(name) if name and not known else [ROOT]
        seen.resolvers = self._dns.asked_for(names[0])
        inside = next((each for each in seen.resolvers if seen.is_tunnel(each.route) and not each.spare), None)
        resolver_reach = clock.start(self._reach_resolver, inside) if inside else None
        seen.has_split_dns = any(seen.is_tunnel(x.route) and x not in seen.resolvers for x in self._dns.servers)
        lookups = clock.start(self._look_up, names)
        if names != [ROOT]:
            seen.lookups = lookups.result()
        self._choose([*filter(None, known), *(address for each in seen.lookups for address in each.addresses)])
        shares_peer = inside and seen.interface and seen.interface.peer_of(inside.address) == seen.peer
        self._first_sent = began if shares_peer else time.monotonic()
        ports = seen.target.ports if seen.target else ()
        reaches = [clock.start(self._reach, each, ports) for each in to_dial(seen)]
        if seen.interface:
            seen.bypasses = tuple(filter(seen.goes_around, bypasses(seen.interface)))
        seen.lookups = lookups.result()
        seen.reaches = tuple(reach.result() for reach in reaches)
        seen.resolver_reach = resolver_reach.result() if resolver_reach else None
        sent = any(seen.is_behind_peer(x.address, seen.routes[x.address]) for x in seen.reaches) or any(
            seen.is_behind_peer(x.resolver.address, x.resolver.route) for x in seen.lookups
        )
        seen.heard = self._got_answer() or self._peer_has_sent() or (False if sent else None)
        seen.probed = True

    def _look_up(self, names: list[str]) -> tuple[Lookup, ...]:
        """As the machine would: the next name only if this one does not exist, a spare resolver only if all fail."""
        lookups: list[Lookup] = []
        for name in names:
            self._seen.resolvers = resolvers = self._dns.asked_for(name)
            lookups = _ask([each for each in resolvers if not each.spare], name, _ANSWER_S)
            if not any(lookup.worked for lookup in lookups):
                lookups += _ask([each for each in resolvers if each.spare], name, _SPARE_ANSWER_S)
            if any(lookup.result != "no-such-name" for lookup in lookups):
                break
        return tuple(lookups)

    def _choose(self, addresses: list[IPAddress]) -> None:
        seen = self._seen
        families = ([x for x in dict.fromkeys(addresses) if x.version == version] for version in (4, 6))
        kept = tuple(address for family in families for address in family[:_MOST_ADDRESSES_OF_A_FAMILY])
        routes = {address: clock.start(route_to, address) for address in (*kept, *ANY_HOST.values())}
        seen.routes = {address: route.result() for address, route in routes.items()}
        seen.addresses = kept
        seen.interface = choose_interface(seen)
        seen.peer = choose_peer(seen)
        if seen.interface and seen.peer and seen.peer.endpoint:
            seen.endpoint_route = route_to(seen.peer.endpoint[0], mark=seen.interface.fwmark)

    @staticmethod
    def _reach(address: IPAddress, ports: Sequence[int]) -> Reach:
        pinged = clock.start(ping, address, _ANSWER_S)
        reach = connect(address, ports, _ANSWER_S)
        if reach.left_by is None:
            reach = replace(reach, left_by=_routed_by(address, "tcp", ports))
        return replace(reach, ping=pinged.result())

    def _reach_resolver(self, resolver: Resolver) -> Reach | None:
        """Only its queries are bound to its link, so other probes could take another way."""
        if resolver.link and route_to(resolver.address).link != resolver.route.link:
            return None
        return self._reach(resolver.address, [resolver.port])

    def _got_answer(self) -> bool:
        """Through the chosen peer."""
        seen = self._seen
        reached = [x for x in seen.reaches if seen.is_behind_peer(x.address, seen.routes[x.address])]
        lookups = [x for x in seen.lookups if seen.is_behind_peer(x.resolver.address, x.resolver.route)]
        if seen.resolver_reach and any(x.resolver.address == seen.resolver_reach.address for x in lookups):
            reached.append(seen.resolver_reach)
        return any(x.is_proof for x in reached) or any(x.worked or x.result == "error" for x in lookups)

    def _peer_has_sent(self) -> bool:
        seen = self._seen
        if not seen.interface or not seen.peer:
            return False
        return read_peer(seen.interface, seen.peer).received_bytes > seen.peer.received_bytes

    def _handshake_is_new(self) -> bool:
        seen = self._seen
        age_s = read_peer(seen.interface, seen.peer).handshake_age_s if seen.interface and seen.peer else None
        return age_s is not None and age_s < time.monotonic() - self._first_sent

    # At the endpoint

    def _examine_silence(self) -> None:
        # Cryptography is slow to import, and a tunnel that works has no need of it.
        from vpnlab.diagnose.send.endpoint import Path, knock

        seen, interface, peer, route = self._seen, self._seen.interface, self._seen.peer, self._seen.endpoint_route
        if not (interface and peer and peer.endpoint and route and route.link) or route.link == interface.name:
            return
        if seen.heard is None and peer.has_session:
            return
        address, port = peer.endpoint
        path = Path(address=address, port=port, own_port=interface.listen_port, mark=interface.fwmark, link=route.link)
        knocked = knock(path, _KNOCK_S)
        if seen.heard and knocked in ("refused", "blocked"):
            seen.heard = False  # the peer may send, but it gets nothing from here
        if seen.heard:
            return
        moved = clock.start(self._look_up_endpoint, peer.endpoint_name)
        if knocked not in ("refused", "blocked") and peer.has_session:
            if seen.is_blocked_inside():
                return
            # Silent hosts behind a sound tunnel look the same until the peer's keepalive is due.
            if self._wait_for_peer(min(self._first_sent + KEEPALIVE_S + _ROUND_TRIP_S, self._deadline - _HANDSHAKES_S)):
                return
        silence = Silence(waited_s=time.monotonic() - self._first_sent, knock=knocked, name_leads_to=moved.result())
        seen.silence = silence
        if knocked in ("refused", "blocked"):
            return
        self._try_handshakes(interface, peer, path, silence)
        if seen.heard is not None:
            waits = seen.silence.own_port == "accepted" and not peer.has_session
            self._wait_for_peer(min(time.monotonic() + _RETRY_S, self._deadline - _POLL_S) if waits else 0)

    def _try_handshakes(self, interface: Interface, peer: Peer, path: "Path", silence: Silence) -> None:
        from vpnlab.diagnose.send.endpoint import handshake

        seen, question = self._seen, "Whether the peer answers a handshake"
        try:
            keys = read_keys(interface, peer)
        except Unread as why:
            self._not_seen(f"{question}: {why}.")
            return
        wait_s = min(_LONGEST_HANDSHAKE_S, self._left_s() / 2.75)
        if wait_s < _ROUND_TRIP_S / 2:
            self._not_seen(f"{question}: no time was left.")
            return
        seen.silence = silence = replace(silence, own_port=handshake(path, keys, wait_s, own_port=True))
        if silence.own_port == "not-sent":
            self._not_seen(f"{question}: that needs a raw socket (CAP_NET_RAW).")
        if silence.own_port == "silent" and not self._wait_for_peer(0):
            silence = replace(silence, other_port=handshake(path, keys, wait_s, own_port=False))
            if silence.other_port == "accepted":  # the first tries may have been lost by chance
                silence = replace(silence, own_port=handshake(path, keys, wait_s / 2, own_port=True))
            seen.silence = silence

    def _wait_for_peer(self, until: float) -> bool:
        while not self._peer_has_sent():
            if (left_s := until - time.monotonic()) <= 0:
                return False
            time.sleep(min(_POLL_S, left_s))
        self._seen.heard = True
        return True

    def _look_up_endpoint(self, name: str | None) -> tuple[IPAddress, ...] | None:
        """The tunnel is silent, so this asks the resolvers that are configured outside it."""
        if name is None:
            return None
        seen = self._seen
        configured = {each.address: each for each in (*resolvers_set_aside(), *self._dns.servers)}
        resolvers = [x for x in configured.values() if not seen.is_carried(x.address, x.route)]
        lookups = () if (known := in_hosts_file(name)) else _ask(resolvers, name, _SPARE_ANSWER_S)
        return known or tuple(dict.fromkeys(x for lookup in lookups for x in lookup.addresses)) or None


def _routed_by(
    address: IPAddress, protocol: str, ports: Sequence[int], link: str | None = None
) -> tuple[str, ...] | None:
    """For a probe that could not be watched. This knows of policy rules, but not of the firewall's marks and NAT."""
    routes = (route_to(address, link=link, flow=["ipproto", protocol, "dport", str(port)]) for port in ports)
    return tuple(route.link for route in routes if route.link) or None


def _ask_one(resolver: Resolver, name: str, wait_s: float) -> Lookup:
    lookup = look_up(resolver, name, wait_s)
    if lookup.left_by is None:
        return replace(lookup, left_by=_routed_by(resolver.address, "udp", [resolver.port], resolver.link))
    return lookup


def _ask(resolvers: list[Resolver], name: str, wait_s: float) -> list[Lookup]:
    asked: list[Future[Lookup]] = [clock.start(_ask_one, resolver, name, wait_s) for resolver in resolvers]
    return [lookup.result() for lookup in asked]
