"""Reads the machine's state and sends the probes, in order. `decide` works out what the results mean."""

import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING

from vpnlab.diagnose import clock
from vpnlab.diagnose.choice import choose_interface, choose_peer, examines_server, to_dial, to_trace
from vpnlab.diagnose.lookups import ask, ask_the_rest, try_other_version
from vpnlab.diagnose.observations import (
    ANY_HOST,
    KEEPALIVE_S,
    REKEY_S,
    ROOT,
    Interface,
    Lookup,
    Observations,
    Peer,
    Resolver,
    first_of_each_family,
)
from vpnlab.diagnose.quality import measure, without_known_lans
from vpnlab.diagnose.read import dns
from vpnlab.diagnose.read.detours import detours
from vpnlab.diagnose.read.firewall import read_firewall
from vpnlab.diagnose.read.hooks import read_hooks
from vpnlab.diagnose.read.interfaces import read_interfaces, read_keys, read_peer, route_to_endpoint
from vpnlab.diagnose.read.routes import reverse_path_drops, route_to, routed_by, strict_links
from vpnlab.diagnose.read.space import MOST_PARTS, survey
from vpnlab.diagnose.read.system import Unreadable, lines_of
from vpnlab.diagnose.results import Reach, Silence, Traced
from vpnlab.diagnose.send.hops import trace
from vpnlab.diagnose.send.ping import ping
from vpnlab.diagnose.send.tcp import connect
from vpnlab.diagnose.target import Target
from vpnlab.peers.addresses import IPAddress

if TYPE_CHECKING:
    from vpnlab.diagnose.send.endpoint import Path

_ANSWER_S = 2.5
_FALLBACK_ANSWER_S = 1.5
_PORT_CHECK_S = 0.6
_ROUND_TRIP_S = 0.6
_RETRY_S = 5.5
"""An interface tries a handshake again after 5 s."""
_HANDSHAKES_S = 2.2
_LONGEST_HANDSHAKE_S = 1.5
_POLL_S = 0.5
_MOST_ADDRESSES_OF_A_FAMILY = 4


def gather(target: Target | None, wanted: str | None, as_server: bool = False) -> Observations:
    """Collect the observations. This returns by the deadline even if a step hangs, with what was seen so far."""
    seen, deadline = Observations(target=target, wanted=wanted, as_server=as_server), clock.deadline()
    work = clock.start(_Gathering(seen, deadline).run)
    if wait([work], deadline - time.monotonic()).done:
        work.result()
    return replace(seen)


class _Gathering:
    def __init__(self, seen: Observations, deadline: float) -> None:
        self._seen = seen
        self._deadline = deadline
        self._dns = dns.DnsSettings(())
        self._surveys: list[Future[None]] = []
        self._kept: tuple[IPAddress, ...] = ()
        """One address of each part of the address space that the routes keep from leaking."""
        self._first_sent = 0.0
        """When the first probe went to the chosen peer."""

    def run(self) -> None:
        seen = self._seen
        firewall, dns_settings = clock.start(read_firewall), clock.start(dns.read_dns_settings)
        seen.wanted_exists = any(name == seen.wanted for _, name in socket.if_nameindex())
        seen.hosts_line = dns.hosts_line_without_dns(lines_of("/etc/nsswitch.conf"))
        try:
            seen.interfaces, unseen = read_interfaces(seen.wanted)
            self._not_seen(*unseen)
            if any(each.up and seen.wanted in (None, each.name) for each in seen.interfaces):
                self._dns, unseen = dns_settings.result()
                self._not_seen(*unseen)
                seen.resolv_conf_problem = self._dns.problem
                self._examine()
            else:
                seen.interface = choose_interface(seen)
        except Unreadable as why:
            self._not_seen(f"The rest of the network's state: {why}.")
            return
        try:
            seen.firewall = firewall.result()
            if not seen.firewall.is_whole:
                self._not_seen("The firewall's rules that iptables does not show: nft is not installed.")
        except Unreadable as why:
            self._not_seen(f"The firewall's rules, and so any marks or NAT that divert traffic: {why}.")
        if seen.probed and examines_server(seen):
            self._examine_server()
            return
        try:
            seen.hooks = read_hooks(seen) if seen.probed and seen.interface and seen.firewall else ()
        except Unreadable as why:
            self._not_seen(f"The IPsec policies, tc filters and BPF programs, which can divert traffic: {why}.")
        try:
            for work in self._surveys:
                work.result()
            seen.detours = detours(seen, self._kept) if seen.probed and seen.heard and seen.interface else ()
            seen.detours = without_known_lans(seen)
        except Unreadable as why:
            self._not_seen(f"The routes and policy rules: {why}.")
            return
        seen.finished = True

    def _not_seen(self, *lines: str) -> None:
        self._seen.unseen = tuple(dict.fromkeys([*self._seen.unseen, *lines]))

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _examine(self) -> None:
        seen = self._seen
        seen.strict_links, drops_before = strict_links(), reverse_path_drops()
        self._probe()
        if examines_server(seen):
            return
        traced = clock.start(self._trace)
        if not self._got_answer():
            self._examine_silence()
        if seen.heard and not self._got_answer() and self._handshake_is_new():
            # The first probes may have met a tunnel that was not there yet.
            seen.came_up_late = True
            if self._left_s() < 2 * _ANSWER_S:
                return
            self._probe()
            traced = clock.start(self._trace)
            seen.came_up_late = False
            age_s = seen.peer.handshake_age_s if seen.peer else None
            seen.session_was_dead = self._got_answer() and age_s is not None and age_s < REKEY_S - 2 * _RETRY_S
        seen.reverse_path_drops = reverse_path_drops() - drops_before
        second_opinion = clock.start(self._ask_resolver_despite_hosts_file)
        other_lookups = clock.start(ask_the_rest, seen, self._dns) if seen.heard else None
        other_version = clock.start(try_other_version, seen, self._dns) if self._got_answer() else None
        if seen.heard and self._left_s() > _ANSWER_S:
            measure(seen)
        if other_lookups:
            other_lookups.result()
        seen.resolver_hosts = other_version.result() if other_version else {}
        seen.resolver_addresses = second_opinion.result()
        seen.traced = traced.result() if seen.heard else None

    def _examine_server(self) -> None:
        # This needs cryptography, which is slow to import.
        from vpnlab.diagnose.serving import view_server

        try:
            self._seen.server = view_server(self._seen, self._left_s())
        except Unreadable as why:
            self._not_seen(f"The server's clients: {why}.")
        self._seen.finished = self._seen.server is not None

    def _trace(self) -> Traced | None:
        """Find out how far packets get on their way to a silent host, and whether the server itself answers."""
        seen = self._seen
        if not (address := to_trace(seen)):
            return None
        hops = clock.start(trace, address)
        endpoint = seen.peer.endpoint[0] if seen.peer and seen.peer.endpoint else None
        is_inside = endpoint is not None and seen.is_behind_peer(endpoint, route_to(endpoint))
        answers = endpoint is not None and is_inside and ping(endpoint, _FALLBACK_ANSWER_S) == "answered"
        return Traced(address=address, hops=hops.result(), endpoint_answers=answers)

    def _ask_resolver_despite_hosts_file(self) -> tuple[IPAddress, ...]:
        """Return the resolver's addresses for the target, if those from /etc/hosts did not work."""
        seen = self._seen
        if not (seen.target and seen.from_hosts_file and seen.heard) or any(map(seen.is_served, seen.reaches)):
            return ()
        name = self._dns.full_names(seen.target.host)[0]
        lookups = ask([x for x in self._dns.asked_for(name) if not x.fallback], name, _FALLBACK_ANSWER_S)
        return tuple(address for lookup in lookups for address in lookup.addresses)

    # Probes through the tunnel

    def _probe(self) -> None:
        seen, began = self._seen, time.monotonic()
        name = seen.target.host if seen.target and not seen.target.address else None
        known = (dns.in_hosts_file(name) if name else (seen.target.address,)) if seen.target else ()
        seen.from_hosts_file = bool(name and known)
        names = self._dns.full_names(name) if name and not known else [ROOT]
        seen.resolvers = self._dns.asked_for(names[0])
        inside = next((each for each in seen.resolvers if seen.is_tunnel(each.route.link) and not each.fallback), None)
        resolver_reach = clock.start(self._reach_resolver, inside) if inside else None
        seen.has_split_dns = any(seen.is_tunnel(x.route.link) and x not in seen.resolvers for x in self._dns.servers)
        lookups = clock.start(self._look_up, names)
        if names != [ROOT]:
            seen.lookups = lookups.result()
        self._choose([*filter(None, known), *(address for each in seen.lookups for address in each.addresses)])
        shares_peer = inside and seen.interface and seen.interface.peer_of(inside.address) == seen.peer
        self._first_sent = began if shares_peer else time.monotonic()
        ports = seen.target.ports if seen.target else ()
        reaches = [clock.start(self._reach, each, ports) for each in to_dial(seen)]
        self._surveys.append(clock.start(self._survey))
        seen.lookups = lookups.result()
        seen.reaches = tuple(reach.result() for reach in reaches)
        seen.resolver_reach = resolver_reach.result() if resolver_reach else None
        sent = seen.reaches_behind_peer() or seen.lookups_behind_peer()
        seen.heard = self._got_answer() or self._peer_has_sent() or (False if sent else None)
        seen.probed = True

    def _survey(self) -> None:
        """Look for ways around the tunnel that the target's own traffic does not show."""
        seen = self._seen
        if not seen.interface:
            return
        found = survey(seen)
        self._kept, seen.bypasses, seen.range_rules = found.kept, found.bypasses, found.range_rules
        seen.public_lans = found.public_lans
        if not found.is_whole:
            self._not_seen(f"Some of the routes: they cut the address space into more than {MOST_PARTS} parts.")

    def _look_up(self, names: list[str]) -> tuple[Lookup, ...]:
        """Look up as the machine would. Try the next name only if this one does not exist, and a fallback resolver only
        if all others fail."""
        lookups: list[Lookup] = []
        for name in names:
            self._seen.resolvers = resolvers = self._dns.asked_for(name)
            lookups = ask([each for each in resolvers if not each.fallback], name, _ANSWER_S)
            if not any(lookup.worked for lookup in lookups):
                lookups += ask([each for each in resolvers if each.fallback], name, _FALLBACK_ANSWER_S)
            if any(lookup.result != "no-such-name" for lookup in lookups):
                break
        return tuple(lookups)

    def _choose(self, addresses: list[IPAddress]) -> None:
        seen = self._seen
        kept = tuple(first_of_each_family(addresses, _MOST_ADDRESSES_OF_A_FAMILY))
        routes = {address: clock.start(route_to, address) for address in (*kept, *ANY_HOST.values())}
        seen.routes = {address: route.result() for address, route in routes.items()}
        seen.addresses = kept
        seen.interface = choose_interface(seen)
        seen.peer = choose_peer(seen)
        if seen.interface and seen.peer and seen.peer.endpoint:
            seen.endpoint_route = route_to_endpoint(seen.interface, *seen.peer.endpoint)

    def _reach(self, address: IPAddress, ports: Sequence[int]) -> Reach:
        pinged = clock.start(ping, address, _ANSWER_S)
        reach = connect(address, ports, _ANSWER_S)
        if reach.left_by is None:
            reach = replace(reach, left_by=routed_by(address, "tcp", ports))
        return replace(reach, ping=pinged.result())

    def _reach_resolver(self, resolver: Resolver) -> Reach | None:
        """Probe the resolver's host. Skip it if its queries are bound to a link that our probes would not take."""
        if resolver.link and route_to(resolver.address).link != resolver.route.link:
            return None
        return self._reach(resolver.address, [resolver.port])

    def _got_answer(self) -> bool:
        """Return whether any probe through the chosen peer was answered."""
        seen = self._seen
        reached, lookups = seen.reaches_behind_peer(), seen.lookups_behind_peer()
        if seen.resolver_reach and any(x.resolver.address == seen.resolver_reach.address for x in lookups):
            reached.append(seen.resolver_reach)
        return any(x.was_reached for x in reached) or any(x.worked or x.result == "error" for x in lookups)

    def _peer_has_sent(self) -> bool:
        peer = self._seen.peer
        return peer is not None and read_peer(self._seen.tunnel, peer).received_bytes > peer.received_bytes

    def _handshake_is_new(self) -> bool:
        peer = self._seen.peer
        age_s = read_peer(self._seen.tunnel, peer).handshake_age_s if peer else None
        return age_s is not None and age_s < time.monotonic() - self._first_sent

    # Probes of the endpoint

    def _examine_silence(self) -> None:
        """Find out why nothing comes back, by probing the endpoint itself from outside the tunnel."""
        # Cryptography is slow to import, and a tunnel that works has no need of it.
        from vpnlab.diagnose.send.endpoint import Path, check_port, counting_data

        seen, interface, peer, route = self._seen, self._seen.interface, self._seen.peer, self._seen.endpoint_route
        if not (interface and peer and peer.endpoint and route and route.link) or route.link == interface.name:
            return
        if seen.heard is None and peer.has_session:
            return
        address, port = peer.endpoint
        path = Path(address=address, port=port, own_port=interface.listen_port, mark=interface.fwmark, link=route.link)
        port_check = check_port(path, _PORT_CHECK_S)
        failed = port_check in ("refused", "blocked")
        if seen.heard and failed:
            seen.heard = False  # the peer may send, but it gets nothing from here
        if seen.heard:
            return
        moved = clock.start(self._look_up_endpoint, peer.endpoint_name)
        foreign_messages = 0
        if not failed and peer.has_session:
            if seen.is_blocked_inside():
                return
            # Silent hosts behind a sound tunnel look the same until the peer's keepalive is due.
            until = min(self._first_sent + KEEPALIVE_S + _ROUND_TRIP_S, self._deadline - _HANDSHAKES_S)
            with counting_data(path) as count:
                # These pings make the server send data, with the keys of the device that shook hands last.
                for reach in filter(None, (*seen.reaches_behind_peer()[:1], seen.resolver_reach)):
                    clock.start(ping, reach.address, _ANSWER_S)
                if self._wait_for_peer(until):
                    return
                foreign_messages = count()
        silence = Silence(
            waited_s=time.monotonic() - self._first_sent,
            port_check=port_check,
            name_leads_to=moved.result(),
            foreign_messages=foreign_messages,
        )
        seen.silence = silence
        if failed:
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
        except Unreadable as why:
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
        """Resolve the endpoint's name. The tunnel is silent, so this asks the resolvers outside it."""
        if name is None:
            return None
        seen = self._seen
        configured = {each.address: each for each in (*dns.resolvers_set_aside(), *self._dns.servers)}
        resolvers = [x for x in configured.values() if not seen.is_carried(x.address, x.route)]
        lookups = () if (known := dns.in_hosts_file(name)) else ask(resolvers, name, _FALLBACK_ANSWER_S)
        return known or tuple(dict.fromkeys(x for lookup in lookups for x in lookup.addresses)) or None
