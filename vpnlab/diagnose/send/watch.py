"""Sees a probe and its answer on the link itself, outside the firewall. That needs root."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from vpnlab.peers.addresses import IPAddress

_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_STATISTICS = 3, 263, 6
_VERSIONS = {0x0800: 4, 0x86DD: 6}
_HEAD_BYTES = 128
_MOST_PACKETS = 5000


@dataclass(frozen=True)
class Seen:
    outgoing: bool
    segment: bytes
    """The first bytes, from the TCP or UDP header on."""


class Watch:
    def __init__(self, sock: socket.socket | None) -> None:
        self._socket = sock
        self._kept: list[tuple[bool, int, bytes]] = []
        self.complete = sock is not None
        """No packet was missed so far."""

    def read(self) -> None:
        self._kept = list(self._packets())

    def between(self, protocol: int, own_port: int, address: IPAddress, port: int) -> list[Seen]:
        """Among the packets of the last `read`."""
        found = []
        for outgoing, version, packet in self._kept:
            if version == 4:
                carried, ends, segment = packet[9], (packet[12:16], packet[16:20]), packet[(packet[0] & 0xF) * 4 :]
            else:
                carried, ends, segment = packet[6], (packet[8:24], packet[24:40]), packet[40:]
            ports = struct.pack("!HH", *((own_port, port) if outgoing else (port, own_port)))
            if carried == protocol and ends[outgoing] == address.packed and segment.startswith(ports):
                found.append(Seen(outgoing, segment))
        return found

    def _packets(self) -> Iterator[tuple[bool, int, bytes]]:
        if self._socket is None:
            return
        for _ in range(_MOST_PACKETS):
            try:
                packet, (_, ether_type, way, *_) = self._socket.recvfrom(_HEAD_BYTES)
            except OSError:
                break
            if ether_type in _VERSIONS and len(packet) >= 28:
                yield way == socket.PACKET_OUTGOING, _VERSIONS[ether_type], packet
        else:
            self.complete = False
        if struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]:
            self.complete = False


@contextmanager
def watching(link: str) -> Iterator[Watch]:
    try:
        sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    except OSError:
        yield Watch(None)
        return
    with sock:
        watch = Watch(None)
        with suppress(OSError):
            sock.bind((link, _ALL_PROTOCOLS))
            watch = Watch(sock)
        yield watch
