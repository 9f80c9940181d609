"""A stack models one network namespace, with its addresses, its sockets and one link."""

import errno
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from ipaddress import IPv6Address, ip_address

from vpnlab.peers.network import Address
from vpnlab.worlds.model.clock import Clock
from vpnlab.worlds.model.ip import ACK, ICMP, RST, SYN, TCP, Packet, segment_bytes
from vpnlab.worlds.model.streams import LoopbackStream, ModelStream, os_error
from vpnlab.worlds.model.tcp import TcpStream

ANY = "::"
"""Binding to this address takes every address of both families."""

OnStream = Callable[[ModelStream], None]
OnDatagram = Callable[[Packet], None]


class Stack:
    def __init__(self, clock: Clock, ports: Iterator[int], addresses: Iterable[str], mtu: int = 1500) -> None:
        """`ports` supplies the ephemeral port numbers."""
        self.clock = clock
        self.ports = ports
        self.output: Callable[[Packet], object] = lambda _: None
        self.listeners: dict[Address, OnStream] = {}
        self.bound: dict[Address, OnDatagram] = {}
        self._mtu = mtu
        self._connections: dict[tuple[Address, Address], TcpStream] = {}
        self.set_addresses(addresses)

    def set_addresses(self, addresses: Iterable[str]) -> None:
        """Replace the addresses. The first of each family becomes the source of outgoing packets."""
        self._addresses = dict.fromkeys(addresses)
        self._sources = {":" in address: address for address in reversed(self._addresses)}

    def add_addresses(self, addresses: Iterable[str]) -> None:
        self.set_addresses([*self._addresses, *addresses])

    def route(self, host: str) -> tuple[str, str]:
        """Return the source and the real destination of a packet for `host`."""
        host, loopback = destination_of(host)
        if loopback or host in self._addresses:
            return host, host
        if (source := self._sources.get(":" in host)) is None:
            raise os_error(errno.ENETUNREACH)
        return source, host

    async def connect(self, to: Address, on_open: OnStream) -> ModelStream:
        """Open a connection. `on_open` receives the stream as soon as it exists, before it is established."""
        source, host = self.route(to[0])
        local, remote = (source, next(self.ports)), (host, to[1])
        if source == host:
            if (listener := self._listener(remote)) is None:
                raise os_error(errno.ECONNREFUSED)
            ours, theirs = LoopbackStream.pair(local, remote)
            on_open(ours)
            listener(theirs)
            return ours
        stream = self._open(local, remote)
        on_open(stream)
        try:
            await stream.connect()
        except BaseException:
            stream.abort()
            raise
        return stream

    def send(self, packet: Packet) -> None:
        if packet.source[0] == packet.destination[0]:
            self.clock.call_at(self.clock.now, self._take_datagram, packet)
        elif packet.source[0] in self._addresses:  # a socket may outlive its address
            self.output(packet)

    def take(self, packet: Packet) -> None:
        """Handle a packet that arrived over the link. Packets for other hosts are dropped."""
        if packet.destination[0] not in self._addresses:
            return
        if packet.protocol == ICMP and not packet.flags:
            self.send(Packet(ICMP, packet.destination, packet.source, packet.data, ACK))
        elif packet.protocol != TCP:
            self._take_datagram(packet)
        elif stream := self._connections.get((packet.destination, packet.source)):
            stream.take(packet)
        elif packet.flags == SYN and (listener := self._listener(packet.destination)):
            self._open(packet.destination, packet.source).answer(packet, listener)
        elif not packet.flags & RST:
            self.send(Packet(TCP, packet.destination, packet.source, b"", RST | ACK, packet.ack, packet.seq + 1))

    def _take_datagram(self, packet: Packet) -> None:
        if receiver := self.bound.get(packet.destination) or self.bound.get((ANY, packet.destination[1])):
            receiver(packet)

    def _listener(self, at: Address) -> OnStream | None:
        return self.listeners.get(at) or self.listeners.get((ANY, at[1]))

    def _open(self, local: Address, remote: Address) -> TcpStream:
        size = segment_bytes(self._mtu, remote[0])
        stream = TcpStream(self.clock, (local, remote), size, self.send, self._connections.pop)
        self._connections[local, remote] = stream
        return stream


@lru_cache(maxsize=1024)
def destination_of(host: str) -> tuple[str, bool]:
    """Return the address to which Linux really sends a packet for `host`, and whether that is loopback."""
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        if address.is_link_local:  # it needs an interface's name
            raise os_error(errno.EINVAL)
        address = address.ipv4_mapped or address
    if address.is_multicast:
        raise os_error(errno.ENETUNREACH)
    if address.is_unspecified:
        return "::1" if address.version == 6 else "127.0.0.1", True
    return str(address), address.is_loopback
