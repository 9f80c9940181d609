"""Implement `Network` with the kernel's sockets."""

import errno
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
import anyio.lowlevel

from vpnlab.base.checksum import checksum
from vpnlab.peers.network import Address

OpenSocket = Callable[[int, int], socket.socket]

ICMP_PROTOCOLS = {socket.AF_INET: socket.IPPROTO_ICMP, socket.AF_INET6: socket.IPPROTO_ICMPV6}
HOP_LIMIT = {
    socket.AF_INET: (socket.IPPROTO_IP, socket.IP_TTL),
    socket.AF_INET6: (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS),
}

_READ_BYTES = 65536


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def set_hop_limit(sock: socket.socket, hops: int) -> None:
    sock.setsockopt(*HOP_LIMIT[sock.family], hops)


class _Socket:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock

    @property
    def local(self) -> Address:
        host, port = self._socket.getsockname()[:2]
        return host.removeprefix("::ffff:"), port

    async def receive(self) -> bytes:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                return self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                await self._wait(anyio.wait_readable)

    def close(self) -> None:
        if self._socket.fileno() != -1:
            anyio.notify_closing(self._socket)
            self._socket.close()

    async def _wait(self, until: Callable[[socket.socket], Awaitable[None]]) -> None:
        try:
            await until(self._socket)
        except anyio.ClosedResourceError:
            raise OSError(errno.EBADF, "the socket was closed") from None


class KernelStream(_Socket):
    async def connect(self, to: Address) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(BlockingIOError):
            self._socket.connect(to)
        await self._wait(anyio.wait_writable)
        if number := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(number, os.strerror(number))

    async def send(self, data: bytes) -> int:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                return self._socket.send(data, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await self._wait(anyio.wait_writable)

    def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        if self._socket.fileno() != -1:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close()


class KernelListener(_Socket):
    async def accept(self) -> KernelStream:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                return KernelStream(self._socket.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                await self._wait(anyio.wait_readable)


class KernelDatagrams(_Socket):
    def send(self, data: bytes) -> None:
        self._socket.send(data)


def echo_request(family: int, data: bytes, id: int = 0) -> bytes:
    """Build a ping. For IPv6 the kernel replaces the checksum."""
    kind, rest = bytes([8 if family == socket.AF_INET else 128, 0]), struct.pack("!HH", id, 1) + data
    return kind + checksum(kind + rest) + rest


class KernelPings(_Socket):
    def send(self, data: bytes) -> None:
        self._socket.send(echo_request(self._socket.family, data, id=self._socket.fileno()))

    async def receive(self) -> bytes:
        is_ipv4 = self._socket.family == socket.AF_INET
        while True:
            message = await super().receive()
            if is_ipv4 and self._socket.type == socket.SOCK_RAW:  # Only this kind of socket includes the IP header.
                message = message[4 * (message[0] & 0xF) :]
            if message.startswith(b"\0" if is_ipv4 else b"\x81"):
                return message[8:]


class KernelNetwork:
    """This network gets its sockets from `open_socket`, which may be `NetworkNamespace.socket`."""

    def __init__(self, open_socket: OpenSocket = socket.socket) -> None:
        self._open_socket = open_socket

    async def connect(self, to: Address, from_port: int = 0) -> KernelStream:
        with self._opening(to, socket.SOCK_STREAM, from_port) as sock:
            stream = KernelStream(sock)
        try:
            await stream.connect(to)
        except BaseException:
            stream.abort()
            raise
        return stream

    def listen(self, at: Address) -> KernelListener:
        with self._opening(at, socket.SOCK_STREAM) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
            sock.bind(at)
            sock.listen(1024)
        return KernelListener(sock)

    def datagrams(self, to: Address, from_port: int = 0) -> KernelDatagrams:
        with self._opening(to, socket.SOCK_DGRAM, from_port) as sock:
            sock.connect(to)
        return KernelDatagrams(sock)

    def pings(self, host: str) -> KernelPings:
        """Open a raw socket, or a ping socket if that is not permitted, in the thread's own network namespace."""
        family = family_of(host)
        try:
            sock = socket.socket(family, socket.SOCK_RAW, ICMP_PROTOCOLS[family])
        except PermissionError:
            sock = socket.socket(family, socket.SOCK_DGRAM, ICMP_PROTOCOLS[family])
        pings = KernelPings(sock)
        try:
            sock.connect((host, 0))
        except OSError as error:
            pings.close()
            raise OSError(error.strerror) from error  # A PermissionError would mean that pings are forbidden.
        return pings

    @contextmanager
    def _opening(self, address: Address, kind: int, from_port: int = 0) -> Iterator[socket.socket]:
        """With `from_port` the socket is in the thread's own namespace, as `open_socket` may have chosen a port."""
        sock = (socket.socket if from_port else self._open_socket)(family_of(address[0]), kind)
        try:
            if from_port:
                if sock.family == socket.AF_INET6:  # This leaves the port free for IPv4.
                    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                sock.bind(("", from_port))
            yield sock
        except BaseException:
            sock.close()
            raise
