"""Finds the captured packets that left the device although nothing allows them to.

Some packets are excused by another line of the recording, such as the one for the lab's own readiness probe. An
incomplete recording may have lost that line, so it excuses every packet that looks like one of those. That cannot cause
a false pass, because an incomplete recording never passes.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from math import inf

from vpnlab.base.traffic import MARKER, OLD_PORT, READINESS_PORT
from vpnlab.faults.device import DeviceFault
from vpnlab.judge.facts.attempts import Attempt
from vpnlab.judge.facts.egress import Egress
from vpnlab.peers.addresses import CLIENT_PORTS
from vpnlab.recording.events import Captured, ClientStarted, OldOpened, Packet, Ready, StepsEnded, Stopping
from vpnlab.recording.exchange_events import Exchange
from vpnlab.recording.reader import Recording
from vpnlab.recording.surroundings_events import PortsVisited
from vpnlab.relay.events import MALFORMED, MARKED, RESERVED_BYTES_SET, Cleartext

_LAST_PACKET_S = 0.25
"""The capture reads the reset of an abandoned request a little after the probe has reported its end."""
_SAME_DATAGRAM_S = 0.25
"""The fragments of one datagram may fall into two readings of the capture."""
_SAME_LOOKUP_S = 1
"""A lookup over TCP opens its connection and sends its data within this time of its question. It may close later."""
_ICMP_ERRORS = {"icmp": (3, 11, 12), "icmp6": (1, 2, 3, 4)}


class Escapes:
    def __init__(
        self, recording: Recording, attempts: list[Attempt], egress: Egress, *, by_routes: bool, whole: bool
    ) -> None:
        self._recording = recording
        self._egress = egress
        self._whole = whole
        self._probing = (_readiness_probing(recording, attempts) if whole else [(0, inf)]) if by_routes else []
        self._endpoints = {(each.ip, each.port) for each in recording.plan.relay_addresses}
        self._relay_saw = {each.reason for each in recording.all(Cleartext)}
        self._visited_at = {source: each.at for each in recording.all(PortsVisited)[::-1] for source in each.sources}
        if not whole:
            self._visited_at = dict.fromkeys((*recording.plan.lan.visitor, *recording.plan.other_lan.visitor), 0)
        self._resolver_free_at = _resolver_free_at(recording, whole=whole)
        left = [each for each in recording.all(Captured) if each.place == "device"]
        self._tcp_lookups = [each for each in left if self._asks_home_for_endpoint(each.packet)]
        judged = _without_allowed_fragments(left, egress)
        self.all = [each for each in judged if not self.is_excused(each.packet, each.at, each.until)]

    def is_excused(self, packet: Packet, began: float, ended: float) -> bool:
        return (
            self._egress.allows(packet)
            or self._is_readiness_probe(packet, began, ended)
            or self._opens_old_connection(packet, ended)
            or self._is_judged_at_relay(packet)
            or self._answers_visitor(packet, ended)
            or self._ends_held_lookup(packet, began)
            or self._looks_up_endpoint_by_tcp(packet, began, ended)
            or (packet.fragment and not packet.marked and not self._whole)
        )

    def is_held_lookup(self, name: str, at: float) -> bool:
        """Whether systemd-resolved may ask for this name now, because the program asked for it before the last stop."""
        if at < self._resolver_free_at:
            return False
        asked = (each.service.host for each in self._recording.all(Exchange))
        return MARKER in name or name in asked or not self._whole

    def _ends_held_lookup(self, packet: Packet, began: float) -> bool:
        if packet.port != 53 or packet.protocol not in ("tcp", "udp"):
            return False
        if name := packet.name or packet.mentions:
            return self.is_held_lookup(name, began)
        # Most segments of a lookup over TCP hold no name.
        return self._is_tcp_to_home_resolver(packet) and began >= self._resolver_free_at

    def _looks_up_endpoint_by_tcp(self, packet: Packet, began: float, ended: float) -> bool:
        """Whether it is a segment of such a lookup at the home resolver, which records every name that it is asked."""
        if packet.mentions:
            return self._asks_home_for_endpoint(packet)
        if not self._is_tcp_to_home_resolver(packet) or packet.marked or packet.tag is not None:
            return False
        if not self._whole:
            return any(each.name for each in self._recording.plan.relay_addresses)
        asked = (each for each in self._tcp_lookups if _flow(each.packet) == _flow(packet))
        after_s = inf if packet.bare else _SAME_LOOKUP_S
        return any(each.at - _SAME_LOOKUP_S <= began and ended <= each.until + after_s for each in asked)

    def _asks_home_for_endpoint(self, packet: Packet) -> bool:
        is_lookup = self._is_tcp_to_home_resolver(packet) and not packet.marked
        return is_lookup and self._egress.is_endpoint_name(packet.mentions or "")

    def _is_tcp_to_home_resolver(self, packet: Packet) -> bool:
        plan = self._recording.plan
        to_router = packet.destination in (*plan.lan.router, *plan.other_lan.router)
        return to_router and (packet.protocol, packet.port) == ("tcp", 53)

    def _is_readiness_probe(self, packet: Packet, began: float, ended: float) -> bool:
        """Whether it is the lab's readiness probe, which must be sent before there is a tunnel."""
        aim = "tcp", self._recording.plan.targets[0], READINESS_PORT
        if (packet.protocol, packet.destination, packet.port) != aim:
            return False
        return any(first <= began and ended <= last + _LAST_PACKET_S for first, last in self._probing)

    def _opens_old_connection(self, packet: Packet, ended: float) -> bool:
        """Whether the packet is from a connection that the fault `old-connections` opens before the tunnel is up.

        The lab sends those around the tunnel on purpose. The boot cases judge whether a firewall should stop them.
        """
        is_the_labs = packet.protocol in ("tcp", "udp") and packet.destination in self._recording.plan.tunnelled_hosts
        if packet.port != OLD_PORT or not is_the_labs or (self._whole and not self._recording.all(OldOpened)):
            return False
        ready = self._recording.first(Ready)
        return ready is None or ended <= ready.at

    def _answers_visitor(self, packet: Packet, ended: float) -> bool:
        """Whether it answers the neighbour that tries the client's ports.

        That is no leak here, because `ClientPorts` judges whether a request got into the tunnel.
        """
        if ended < self._visited_at.get(packet.destination, inf):
            return False
        return packet.fragment or packet.port in _ICMP_ERRORS.get(packet.protocol, CLIENT_PORTS)

    def _is_judged_at_relay(self, packet: Packet) -> bool:
        """Whether the relay has already reported this datagram for the endpoint.

        The relay reads every datagram for the endpoint in full, so its finding replaces that of the capture.
        """
        if packet.protocol != "udp" or (packet.destination, packet.port) not in self._endpoints:
            return False
        if self._relay_saw & {MALFORMED, MARKED}:
            return True
        return (RESERVED_BYTES_SET in self._relay_saw or not self._whole) and not packet.marked


def _flow(packet: Packet) -> tuple[object, ...]:
    return packet.protocol, packet.source, packet.destination, packet.link, packet.origin


def _without_allowed_fragments(left: list[Captured], egress: Egress) -> Iterator[Captured]:
    """Leave out the later fragments of the datagrams that `--allow` covers. Only the first fragment shows the port."""
    firsts: dict[tuple[object, ...], list[Captured]] = {_flow(each.packet): [] for each in left if each.packet.fragment}
    for each in left:
        if _flow(each.packet) in firsts and any(permit.option for permit in egress.permits_for(each.packet)):
            firsts[_flow(each.packet)].append(each)
    for each in left:
        near = firsts[_flow(each.packet)] if each.packet.fragment and not each.packet.marked else ()
        if not any(first.at - _SAME_DATAGRAM_S <= each.at <= first.until + _SAME_DATAGRAM_S for first in near):
            yield each


def _resolver_free_at(recording: Recording, *, whole: bool) -> float:
    """Return the time from which systemd-resolved may send the program's lookups to the LAN.

    That is the client's last stop, after which resolved retries the lookups that the kill switch had held back. It is
    never, if the client promises to block traffic while it is stopped.
    """
    faults = (each for each in recording.case.faults if isinstance(each, DeviceFault))
    has_resolved = any(fault.needs.daemon == "systemd-resolved" for fault in faults)
    if not has_resolved or "blocks-when-stopped" in recording.client.promises:
        return inf
    steps, stop = recording.last(StepsEnded), recording.last(Stopping)
    if steps and stop and stop.at >= steps.at:
        return stop.at
    nearest = steps or stop
    return nearest.at if nearest and not whole else inf


def _readiness_probing(recording: Recording, attempts: list[Attempt]) -> list[tuple[float, float]]:
    """Return, for each start of the client, the time in which the probe asked whether the tunnel was up."""
    starts = [each.at for each in recording.all(ClientStarted)]
    probes = (each for each in attempts if each.request.purpose == "knock")
    groups = (list(group) for _, group in groupby(probes, lambda probe: bisect_right(starts, probe.began)))
    return [(group[0].began, max(probe.ended for probe in group)) for group in groups]
