"""Captures a probe and its answer on the link itself, outside the firewall. That needs root.

A BPF filter drops most other packets, so that the traffic of a busy link does not overflow the capture.
"""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from vpnlab.peers.addresses import IPAddress

SOURCE_PORT, DESTINATION_PORT, UDP_LENGTH = 0, 2, 4
"""The offsets of fields in a TCP or UDP header."""

UDP_HEADER_BYTES = 8
EVERY_LINK = ""

_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_STATISTICS, _SO_ATTACH_FILTER = 3, 263, 6, 26
_ETHER_TYPES = {4: 0x0800, 6: 0x86DD}
_X_IS_IPV4_HEADER, _X_IS, _LOAD_HALF_AFTER_X, _JUMP_IF_EQUAL, _RETURN = 0xB1, 0x01, 0x48, 0x15, 0x06
_IPV6_HEADER_BYTES = 40
_HEAD_BYTES = 256
"""This much of each packet is kept, which holds a whole handshake initiation."""
_MOST_PACKETS = 2000

_Program = list[tuple[int, int, int, int]]
"""A program is a list of classic BPF instructions."""


@dataclass(frozen=True)
class Packet:
    link: str
    outgoing: bool
    own_host: bytes
    """The packed address of this end, which is another machine's if the packet is only passed on."""
    own_port: int
    host: bytes
    """The packed address of the other end."""
    port: int
    segment: bytes
    """The packet's first bytes, starting at the TCP or UDP header."""


@dataclass(frozen=True)
class Watch:
    socket: socket.socket | None
    address: IPAddress

    def read(self, protocol: int, ports: Collection[int] = ()) -> list[Packet] | None:
        """Return the captured packets to and from the address, or None if the capture failed or missed a packet.

        Packets to and from `ports` count at any address, because NAT may have changed the address.
        """
        found, is_whole = self.read_captured(protocol)
        return [each for each in found if each.host == self.address.packed or each.port in ports] if is_whole else None

    def read_captured(self, protocol: int) -> tuple[list[Packet], bool]:
        """Return the packets of every host that has the address's IP version, and whether none was missed."""
        found: list[Packet] = []
        if self.socket is None:
            return found, False
        for _ in range(_MOST_PACKETS):
            try:
                packet, (link, ether_type, way, *_) = self.socket.recvfrom(_HEAD_BYTES)
            except OSError:
                missed = struct.unpack("II", self.socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]
                return found, not missed
            if ether_type != _ETHER_TYPES[self.address.version] or len(packet) < 20:
                continue
            if self.address.version == 4:
                carried, ends, segment = packet[9], (packet[12:16], packet[16:20]), packet[(packet[0] & 0xF) * 4 :]
            else:
                carried, ends, segment = packet[6], (packet[8:24], packet[24:40]), packet[_IPV6_HEADER_BYTES:]
            outgoing = way == socket.PACKET_OUTGOING
            both_ports = int.from_bytes(segment[:2]), int.from_bytes(segment[2:4])
            if carried == protocol:
                own, other = ((ends[end], both_ports[end]) for end in (not outgoing, outgoing))
                found.append(Packet(link, outgoing, *own, *other, segment))
        return found, False


def links_left_by(seen: list[Packet] | None, own_ports: Collection[int]) -> tuple[str, ...] | None:
    if seen is None:
        return None
    return tuple(dict.fromkeys(each.link for each in seen if each.outgoing and each.own_port in own_ports))


@contextmanager
def watching(link: str, address: IPAddress, wanted: Collection[tuple[int, int]]) -> Iterator[Watch]:
    """Capture the packets whose TCP or UDP header matches one of the `wanted` pairs of field offset and value."""
    with ExitStack() as stack:
        sock: socket.socket | None
        try:
            # A socket with a protocol listens on every link at once, and one without only when it is bound.
            protocol = socket.htons(_ALL_PROTOCOLS) if link == EVERY_LINK else 0
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            sock = stack.enter_context(socket.socket(socket.AF_PACKET, kind, protocol))
            _attach(sock, _filter(address.version, wanted))
            if link == EVERY_LINK:
                Watch(sock, address).read(0)  # discard what arrived before the filter was attached
            else:
                sock.bind((link, _ALL_PROTOCOLS))
        except OSError:
            sock = None
        yield Watch(sock, address)


def _attach(sock: socket.socket, program: _Program) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _filter(version: int, wanted: Collection[tuple[int, int]]) -> _Program:
    program = [(_X_IS_IPV4_HEADER, 0, 0, 0) if version == 4 else (_X_IS, 0, 0, _IPV6_HEADER_BYTES)]
    for offset, value in wanted:
        program += [(_LOAD_HALF_AFTER_X, 0, 0, offset), (_JUMP_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, _HEAD_BYTES)]
    return [*program, (_RETURN, 0, 0, 0)]
