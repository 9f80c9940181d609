"""Provides the UDP sockets for the scripted peer of the suite `protocol`.

The kernel stamps each datagram as it arrives, so its recorded time is right even if the lab stalls.
"""

import asyncio
import socket
import struct
import sys
import time
from contextlib import suppress

from vpnlab.peers.network import Address
from vpnlab.peers.script.implementation import Arrival, OnArrival

_SO_TIMESTAMPNS, _TIMESPEC = 35, struct.Struct("ll")
_BUFFER_BYTES = 4 * 2**20
_MAPPED = "::ffff:"
_BATCH = 4096


class KernelUdpPort:
    """Implements `UdpPort` on a bound socket. An IPv6 socket carries IPv4 too."""

    def __init__(self, sock: socket.socket, on_arrival: OnArrival, tos: int = 0) -> None:
        self._sock = sock
        self._on_arrival = on_arrival
        sock.setblocking(False)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            sock.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, 1)
        asyncio.get_running_loop().add_reader(sock, self._read)

    def send_to(self, data: bytes, to: Address) -> None:
        maps = self._sock.family == socket.AF_INET6 and ":" not in to[0]
        with suppress(OSError):
            self._sock.sendto(data, (_MAPPED + to[0], to[1]) if maps else to)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock)
        self._sock.close()

    def _read(self) -> None:
        for _ in range(_BATCH):
            try:
                data, ancillary, _, sender = self._sock.recvmsg(65535, 128)
            except OSError:
                return
            # In this order, a stall between the two clocks cannot date a message before the question that it answers.
            wall_ns, at, tos = time.time_ns(), time.monotonic(), 0
            for level, _, value in ancillary:
                if level == socket.SOL_SOCKET:
                    seconds, nanoseconds = _TIMESPEC.unpack(value)
                    at -= max(0, wall_ns - seconds * 10**9 - nanoseconds) / 1e9
                else:
                    tos = int.from_bytes(value, sys.byteorder)
            self._on_arrival(Arrival(at, data, (sender[0].removeprefix(_MAPPED), sender[1]), tos))
