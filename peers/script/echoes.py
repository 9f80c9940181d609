"""A script learns that a packet was delivered by getting an answer to it. Each class here is one way to get one.

The best is the lab's UDP echo server on the device, which logs what it gets even if its answer is lost. A client
with a network stack of its own has no such echo behind it. Its stack may answer a ping, or a SYN with a reset. If it
answers neither, it still acknowledges data on a connection that the program has opened.
"""

from abc import ABC, abstractmethod
from copy import copy
from typing import ClassVar

from dpkt.tcp import TCP, TH_ACK, TH_FIN, TH_PUSH, TH_RST, TH_SYN

from vpnlab.peers.network import Address
from vpnlab.peers.script.implementation import ECHO_PORT, ECHO_TOS
from vpnlab.peers.script.packets import Inner, next_sequence, ping_packet, tcp_packet, udp_packet

_ASKING_PORT = 40000
_CLOSED_PORT = 1
_UDP, _ICMP, _ICMP6 = 17, 1, 58
_ECHO_REPLIES = {_ICMP: 0, _ICMP6: 129}
_ENDLESS_HEAD = b"HTTP/1.1 200 OK\r\nX-Script: "


def token_of(number: int) -> bytes:
    return f"vpnlab-ping-{number:06};".encode()


def _protocol_and_body(packet: Inner) -> tuple[int, bytes]:
    is_ipv6 = ":" in packet.source
    protocol, start = (packet.data[6], 40) if is_ipv6 else (packet.data[9], 20)
    return protocol, packet.data[start:]


class Echo(ABC):
    has_sizes: ClassVar[bool] = False
    """Whether a ping can have any size, and gets an answer of the same size."""
    has_sources: ClassVar[bool] = True
    """Whether a ping can come from any address."""
    _filler = b"x"

    def filled_with(self, filler: bytes) -> "Echo":
        """Return the same kind of ping, with another byte to make up its size."""
        echo = copy(self)
        echo._filler = filler
        return echo

    def _payload(self, number: int, source: str, size_bytes: int) -> bytes:
        """Return the token, filled up so that the whole packet has `size_bytes`."""
        return token_of(number).ljust(size_bytes - (48 if ":" in source else 28), self._filler)

    @abstractmethod
    def question(self, number: int, source: str, destination: str, size_bytes: int) -> bytes: ...

    @abstractmethod
    def is_answer(self, number: int, packet: Inner) -> bool: ...


class UdpEcho(Echo):
    has_sizes = True

    def __init__(self, host: str | None = None) -> None:
        """`host` is the device's address. A server without an interface needs it, as it sends from its own sockets."""
        self.host = host

    def question(self, number: int, source: str, destination: str, size_bytes: int) -> bytes:
        to = self.host or destination, ECHO_PORT
        return udp_packet((source, _ASKING_PORT), to, self._payload(number, source, size_bytes), ECHO_TOS)

    def is_answer(self, number: int, packet: Inner) -> bool:
        protocol, body = _protocol_and_body(packet)
        # A proxy may forward the question itself to the peer that has its default route.
        return protocol == _UDP and int.from_bytes(body[2:4]) == _ASKING_PORT and token_of(number) in body


class PingEcho(Echo):
    has_sizes = True

    def question(self, number: int, source: str, destination: str, size_bytes: int) -> bytes:
        return ping_packet(source, destination, self._payload(number, source, size_bytes), ECHO_TOS)

    def is_answer(self, number: int, packet: Inner) -> bool:
        protocol, body = _protocol_and_body(packet)
        return token_of(number) in body and _ECHO_REPLIES.get(protocol) == body[0]


class SynEcho(Echo):
    def question(self, number: int, source: str, destination: str, size_bytes: int) -> bytes:
        return tcp_packet((source, _ASKING_PORT + number), (destination, _CLOSED_PORT), TH_SYN, seq=number)

    def is_answer(self, number: int, packet: Inner) -> bool:
        return packet.tcp is not None and (packet.tcp.dport, bool(packet.tcp.flags & TH_RST)) == (
            _ASKING_PORT + number,
            True,
        )


class ConnectionEcho(Echo):
    """Pings with data on the program's TCP connection.

    Ping N holds the first N bytes of an endless HTTP header, so an acknowledgement tells which ping arrived.
    """

    has_sources = False

    def __init__(self) -> None:
        self.is_open = False
        self._ends: tuple[Address, Address] | None = None
        self._acknowledged = 0

    def serve(self, packet: Inner, segment: TCP) -> bytes | None:
        """Accept the program's first connection and its request. Return the reply, or None for another connection."""
        ends = (packet.destination, segment.dport), (packet.source, segment.sport)
        if self._ends is None and segment.flags & TH_SYN:
            self._ends = ends
        if ends != self._ends:
            return None
        if segment.flags & (TH_RST | TH_FIN):
            self.is_open = False
            return None
        if segment.flags & TH_SYN:
            self._acknowledged = next_sequence(segment)
            return tcp_packet(*ends, TH_SYN | TH_ACK, 0, self._acknowledged)
        if not segment.data:
            return b""
        self.is_open, self._acknowledged = True, next_sequence(segment)
        return tcp_packet(*ends, TH_ACK, segment.ack, self._acknowledged)

    def question(self, number: int, source: str, destination: str, size_bytes: int) -> bytes:
        ends = self._ends or ((source, _ASKING_PORT), (destination, _CLOSED_PORT))
        return tcp_packet(*ends, TH_ACK | TH_PUSH, 1, self._acknowledged, _ENDLESS_HEAD.ljust(number, b"x")[:number])

    def is_answer(self, number: int, packet: Inner) -> bool:
        return packet.tcp is not None and packet.tcp.ack == 1 + number and not packet.tcp.flags & TH_RST
