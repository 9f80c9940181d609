"""Send a steady stream of DNS, TCP, UDP and ICMP, so that even a short gap in a tunnel shows as a leak.

Kill switches have exceptions, so the stream moves from port to port. It also holds one connection to each aim open,
because many firewalls let established connections by.
"""

import asyncio
import errno
import os
import socket
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from dnslib import DNSRecord

from vpnlab.base.traffic import HELD_PORT, MARKER, SPRAY_HOPS, SPRAY_NAME, SPRAY_PORT, SPRAY_SELDOM, STRAY_NAME
from vpnlab.peers.linux.namespaces import owned_by
from vpnlab.peers.linux.sockets import HOP_LIMIT, ICMP_PROTOCOLS, echo_request, family_of
from vpnlab.probe.commands import Aim
from vpnlab.probe.ports import FreshPorts
from vpnlab.recording.probe_events import Report, Sprayed

ROUND_S = 0.018
"""The time between rounds. It is under the promised 20 ms, to leave room for the scheduler."""
_REPORT_S = 0.25
_TCP_ESTABLISHED = 1
_IP_BIND_ADDRESS_NO_PORT = 24
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)

_QUERY = bytes(DNSRecord.question(SPRAY_NAME).pack())
_STRAY_QUERY = bytes(DNSRecord.question(STRAY_NAME).pack())
_TEXT = MARKER.encode()


class Sprayer:
    def __init__(
        self, resolvers: Callable[[], Sequence[str]], report: Callable[[Report], None], ports: FreshPorts
    ) -> None:
        self._ports = ports
        self._resolvers = resolvers
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._aims: Sequence[Aim] = ()
        self._pings = {family: echo_request(family, _TEXT, _own_port()) for family in ICMP_PROTOCOLS}
        self._timer: asyncio.TimerHandle | None = None
        # These sockets stay open between rounds. They are not connected, so each send is routed anew.
        self._kept: dict[tuple[int, int, str | None, tuple[int, int] | None], socket.socket] = {}
        self._held: dict[str, socket.socket] = {}
        """The long-lived TCP connections, by address. They stay open when the aims' ports change."""
        self._dials: list[socket.socket] = []
        """These sockets last for one round."""
        self._for_faults: Counter[int] = Counter()
        self._since = self._last = self._gap_s = 0.0
        self._turn = self._rounds = self._sent = self._blocked = 0

    def aim(self, aims: Sequence[Aim]) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._close_dials()
            self._flush()
        for address in self._held.keys() - {aim.address for aim in aims if aim.held}:
            self._held.pop(address).close()
        new = [aim for aim in aims if aim.interface is not None and aim not in self._aims]
        self._aims = aims
        self._turn = -(-self._turn // SPRAY_SELDOM) * SPRAY_SELDOM  # The first round sends the rare packets too.
        if aims:
            self._since = self._last = self._loop.time()
            for aim in new:
                self._sweep(aim)
            self._round()

    def _sweep(self, aim: Aim) -> None:
        """Try all of the aim's ports now, so that a short fault does not end before some port has had its round."""
        for port in aim.ports:
            self._send_and_count(aim, port, self._send_syn, self._send_datagram)
            self._close_dials()

    def _round(self) -> None:
        now = self._loop.time()
        self._timer = self._loop.call_at(now + ROUND_S, self._round)
        self._gap_s, self._last = max(self._gap_s, now - self._last), now
        self._close_dials()
        seldom = self._turn % SPRAY_SELDOM == 0
        for resolver in self._resolvers()[:1]:
            self._send_and_count(Aim(resolver, (53,)), 53, self._send_query)
            if seldom:
                self._send_and_count(Aim(resolver, (53,)), 53, self._send_syn, self._send_stray_query)
        for aim in self._aims:
            if aim.source is not None:
                if seldom:
                    self._send_from_address(aim)
                continue
            port = aim.ports[self._turn % len(aim.ports)]
            self._send_and_count(aim, port, self._send_syn, self._send_datagram, self._send_ping)
            if seldom and aim.held:
                self._send_and_count(aim, port, self._send_on_held)
        self._turn += 1
        self._rounds += 1
        if now - self._since >= _REPORT_S:
            self._flush()

    def _close_dials(self) -> None:
        while self._dials:
            self._dials.pop().close()

    def _send_from_address(self, aim: Aim) -> None:
        """Send from new sockets, because a socket would go on using an address that the device has lost."""
        try:
            datagrams = _open(aim, socket.SOCK_DGRAM, 0)
        except OSError:  # The device has lost the address, so there is nothing to try.
            return
        self._dials.append(datagrams)
        self._ports.avoid(datagrams)

        def send_datagram(aim: Aim, port: int) -> None:
            datagrams.sendto(_TEXT, (aim.address, port))

        def send_ping(aim: Aim, port: int) -> None:
            with _open(aim, socket.SOCK_RAW, ICMP_PROTOCOLS[datagrams.family]) as pings:
                pings.sendto(self._pings[datagrams.family], (aim.address, 0))

        next_port = aim.ports[self._turn // SPRAY_SELDOM % len(aim.ports)]
        for port in [next_port] if aim.fault is None else aim.ports:
            self._send_and_count(aim, port, self._send_syn, send_datagram)
        self._send_and_count(aim, 0, send_ping)

    def _send_and_count(self, aim: Aim, port: int, *sends: Callable[[Aim, int], None]) -> None:
        for send in sends:
            try:
                send(aim, port)
                self._sent += 1
            except OSError as error:
                self._blocked += 1
                if error.errno == errno.ENODEV:  # There is no such interface to bind to, so nothing was tried.
                    continue
            if aim.fault is not None:
                self._for_faults[aim.fault] += 1

    def _send_query(self, aim: Aim, port: int) -> None:
        self._socket(aim, socket.IPPROTO_UDP).sendto(_QUERY, (aim.address, port))

    def _send_stray_query(self, aim: Aim, port: int) -> None:
        """Send a DNS query whose answer will find no socket, as happens when a program has stopped waiting.

        The kernel then sends an ICMP error that quotes the answer. A client that recognises DNS only by its port lets
        that error leak. The socket is connected to another port, so it misses even an answer that comes at once.
        """
        with _open(aim, socket.SOCK_DGRAM, 0) as sock:
            sock.connect((aim.address, port))  # This gives the socket the source address of an ordinary query.
            self._ports.avoid(sock)
            with suppress(OSError):  # There may be a route only for port 53.
                sock.connect((aim.address, SPRAY_PORT))
            sock.sendto(_STRAY_QUERY, (aim.address, port))

    def _send_datagram(self, aim: Aim, port: int) -> None:
        self._socket(aim, socket.IPPROTO_UDP).sendto(_TEXT, (aim.address, port))

    def _send_ping(self, aim: Aim, port: int) -> None:
        family = family_of(aim.address)
        self._socket(aim, ICMP_PROTOCOLS[family]).sendto(self._pings[family], (aim.address, 0))

    def _send_syn(self, aim: Aim, port: int) -> None:
        self._dials.append(_dial(aim, port))

    def _send_on_held(self, aim: Aim, port: int) -> None:
        if aim.address not in self._held:
            self._held[aim.address] = _dial(aim, HELD_PORT)
        try:
            with suppress(BlockingIOError):
                self._held[aim.address].send(_TEXT, socket.MSG_NOSIGNAL)
        except OSError:
            self._held.pop(aim.address).close()
            raise

    def _socket(self, aim: Aim, protocol: int) -> socket.socket:
        key = family_of(aim.address), protocol, aim.interface, aim.user
        if key not in self._kept:
            kind = socket.SOCK_DGRAM if protocol == socket.IPPROTO_UDP else socket.SOCK_RAW
            self._kept[key] = _open(aim, kind, protocol)
        return self._kept[key]

    def _flush(self) -> None:
        if self._rounds:
            self._report(
                Sprayed(
                    at=self._since,
                    until=self._last,
                    rounds=self._rounds,
                    sent=self._sent,
                    blocked=self._blocked,
                    longest_gap_s=round(self._gap_s, 4),
                    for_faults=dict(self._for_faults),
                    held=tuple(address for address, sock in self._held.items() if _is_established(sock)),
                )
            )
        self._for_faults.clear()
        self._since, self._gap_s = self._last, 0.0
        self._rounds = self._sent = self._blocked = 0


def _open(aim: Aim, kind: int, protocol: int) -> socket.socket:
    is_tcp = kind == socket.SOCK_STREAM
    family, kind = family_of(aim.address), kind | socket.SOCK_NONBLOCK
    if aim.user is None:
        sock = socket.socket(family, kind, protocol)
    else:
        with owned_by(aim.user):
            sock = socket.socket(family, kind, protocol)
    sock.setsockopt(*HOP_LIMIT[family], SPRAY_HOPS)
    if aim.interface is not None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, aim.interface.encode())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    if aim.source is not None:
        if is_tcp:  # `connect` then chooses the port, and keeps it apart from those of `FreshPorts`.
            sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
        try:
            sock.bind((aim.source, 0))
        except OSError:
            sock.close()
            raise
    return sock


def _own_port() -> int:
    """Return one of this host's source ports. As a ping's id, it tells a guest from the device."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("", 0))
        return int(sock.getsockname()[1])
    return 0


def _is_established(sock: socket.socket) -> bool:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_ESTABLISHED


def _dial(aim: Aim, port: int) -> socket.socket:
    """Start a TCP connection that, once closed, leaves nothing for the kernel to send later."""
    sock = _open(aim, socket.SOCK_STREAM, 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
    if (error := sock.connect_ex((aim.address, port))) not in (0, errno.EINPROGRESS, errno.EAGAIN):
        sock.close()
        raise OSError(error, os.strerror(error))
    return sock
