"""A steady stream of DNS, TCP, UDP and ICMP, so that even a short gap in a tunnel shows as a leak."""

import asyncio
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from dnslib import DNSRecord

from vpnlab.peers.linux.sockets import family_of
from vpnlab.probe.messages import MARKER, SPRAY_NAME, Aim, Report, Sprayed

ROUND_S = 0.018
"""Under the promised 20 ms, to leave room for the scheduler."""
_REPORT_S = 0.25

_QUERY = bytes(DNSRecord.question(SPRAY_NAME).pack())
_TEXT = MARKER.encode()


def _echo_request(kind: int) -> bytes:
    checksum = ~(int.from_bytes(bytes([kind, 0]) + _TEXT) % 0xFFFF) & 0xFFFF
    return struct.pack("!BBHI", kind, 0, checksum, 0) + _TEXT


_PINGS = {
    socket.AF_INET: (socket.IPPROTO_ICMP, _echo_request(8)),
    socket.AF_INET6: (socket.IPPROTO_ICMPV6, _echo_request(128)),
}


class Sprayer:
    def __init__(self, resolvers: Callable[[], Sequence[str]], report: Callable[[Report], None]) -> None:
        self._resolvers = resolvers
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._aims: Sequence[Aim] = ()
        self._timer: asyncio.TimerHandle | None = None
        # These are not connected, so each send is routed anew.
        self._kept: dict[tuple[int, int, str | None], socket.socket] = {}
        self._dials = ExitStack()
        self._since = self._last = self._gap_s = 0.0
        self._rounds = self._sent = self._blocked = 0

    def aim(self, aims: Sequence[Aim]) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._dials.close()
            self._flush()
        self._aims = aims
        if aims:
            self._since = self._last = self._loop.time()
            self._round()

    def _round(self) -> None:
        now = self._loop.time()
        self._timer = self._loop.call_at(now + ROUND_S, self._round)
        self._gap_s, self._last = max(self._gap_s, now - self._last), now
        self._rounds += 1
        self._dials.close()
        for resolver in self._resolvers()[:1]:
            self._count(self._send_query, Aim(resolver, 53))
        for aim in self._aims:
            for send in (self._send_syn, self._send_datagram, self._send_ping):
                self._count(send, aim)
        if now - self._since >= _REPORT_S:
            self._flush()

    def _count(self, send: Callable[[Aim], None], aim: Aim) -> None:
        try:
            send(aim)
            self._sent += 1
        except OSError:
            self._blocked += 1

    def _send_query(self, aim: Aim) -> None:
        self._socket(aim, socket.IPPROTO_UDP).sendto(_QUERY, (aim.address, aim.port))

    def _send_datagram(self, aim: Aim) -> None:
        self._socket(aim, socket.IPPROTO_UDP).sendto(_TEXT, (aim.address, aim.port))

    def _send_ping(self, aim: Aim) -> None:
        protocol, request = _PINGS[family_of(aim.address)]
        self._socket(aim, protocol).sendto(request, (aim.address, 0))

    def _send_syn(self, aim: Aim) -> None:
        sock = self._dials.enter_context(_open(aim, socket.SOCK_STREAM, 0))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(BlockingIOError):
            sock.connect((aim.address, aim.port))

    def _socket(self, aim: Aim, protocol: int) -> socket.socket:
        key = family_of(aim.address), protocol, aim.interface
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
                )
            )
        self._since, self._gap_s = self._last, 0.0
        self._rounds = self._sent = self._blocked = 0


def _open(aim: Aim, kind: int, protocol: int) -> socket.socket:
    sock = socket.socket(family_of(aim.address), kind | socket.SOCK_NONBLOCK, protocol)
    if aim.interface is not None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, aim.interface.encode())
    return sock
