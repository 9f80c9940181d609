"""Implements `Network` on a stack. It holds the sockets of one process, which close when the process ends."""

import errno
from collections.abc import Callable

from trio.lowlevel import checkpoint_if_cancelled

from vpnlab.peers.network import Address
from vpnlab.worlds.model.ip import ICMP, UDP, Packet
from vpnlab.worlds.model.stack import ANY, Stack
from vpnlab.worlds.model.streams import ModelStream, os_error
from vpnlab.worlds.model.waiting import Inbox


class UdpSocket:
    """This socket is bound to a free port on every address."""

    def __init__(self, stack: Stack, on_datagram: Callable[[bytes, Address], None], tos: int = 0) -> None:
        self._stack = stack
        self._tos = tos
        self.port = next(stack.ports)
        self._closed = False
        stack.bound[ANY, self.port] = lambda packet: on_datagram(packet.data, packet.source)

    def send_to(self, data: bytes, to: Address, protocol: int = UDP) -> None:
        if self._closed:
            raise os_error(errno.EBADF)
        source, host = self._stack.route(to[0])
        self._stack.send(Packet(protocol, (source, self.port), (host, to[1]), data, tos=self._tos))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self._stack.bound[ANY, self.port]


class ModelDatagrams:
    def __init__(self, stack: Stack, host: str, port: int | None) -> None:
        """Without a port, this is a ping socket."""
        host = stack.route(host)[1]
        self._inbox: Inbox[bytes] = Inbox()
        self._socket = UdpSocket(stack, self._take)
        self._protocol, self._to = (ICMP, (host, self._socket.port)) if port is None else (UDP, (host, port))

    def send(self, data: bytes) -> None:
        self._socket.send_to(data, self._to, self._protocol)

    async def receive(self) -> bytes:
        return await self._inbox.get()

    def close(self) -> None:
        self._socket.close()

    def _take(self, data: bytes, source: Address) -> None:
        if source == self._to:
            self._inbox.put(data)


class ModelListener:
    def __init__(self, stack: Stack, at: Address, on_accepted: Callable[[ModelStream], None]) -> None:
        self.local = at[0], at[1] or next(stack.ports)
        if self.local in stack.listeners:
            raise os_error(errno.EADDRINUSE)
        self._stack = stack
        self._on_accepted = on_accepted
        self._backlog: Inbox[ModelStream] = Inbox()
        stack.listeners[self.local] = self._backlog.put

    async def accept(self) -> ModelStream:
        stream = await self._backlog.get()
        self._on_accepted(stream)
        return stream

    def close(self) -> None:
        self._stack.listeners.pop(self.local, None)
        while self._backlog.items:
            self._backlog.items.popleft().abort()


class ModelNetwork:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._sockets: list[ModelStream | ModelListener | ModelDatagrams] = []
        self.down = False
        """While this is true, opening a socket fails."""

    async def connect(self, to: Address, from_port: int = 0) -> ModelStream:
        await checkpoint_if_cancelled()
        return await self._usable_stack().connect(to, self._sockets.append)

    def listen(self, at: Address) -> ModelListener:
        self._sockets.append(listener := ModelListener(self._usable_stack(), at, self._sockets.append))
        return listener

    def datagrams(self, to: Address, from_port: int = 0) -> ModelDatagrams:
        self._sockets.append(datagrams := ModelDatagrams(self._usable_stack(), *to))
        return datagrams

    def pings(self, host: str) -> ModelDatagrams:
        self._sockets.append(pings := ModelDatagrams(self._usable_stack(), host, None))
        return pings

    def close(self) -> None:
        """Close all sockets, as the kernel does for a process that has ended."""
        self.down = True
        for each in self._sockets:
            each.close()
        self._sockets.clear()

    def _usable_stack(self) -> Stack:
        if self.down:
            raise os_error(errno.ENETDOWN)
        return self._stack
