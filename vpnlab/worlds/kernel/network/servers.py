"""The web and DNS servers of the lab's hosts, on real sockets."""

import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import product

import anyio
import asyncio_dgram
from anyio.abc import TaskGroup

from vpnlab.base.traffic import HELD_PORT, steady_ports
from vpnlab.faults.plan import Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import KernelNetwork, OpenSocket, family_of
from vpnlab.peers.network import Address, Stream
from vpnlab.peers.server.dns import DnsServer
from vpnlab.peers.server.web import WebServer, serve
from vpnlab.worlds.kernel.witnesses.capture import attach_filter


class Servers:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._streams: set[Stream] = set()

    def serve_web(self, open_socket: OpenSocket, server: WebServer, addresses: Iterable[Address]) -> None:
        for address in addresses:
            listener = KernelNetwork(open_socket).listen(address)
            self._tasks.start_soon(serve, listener, server.serve_stream, self._streams)

    async def serve_dns(self, network: NetworkNamespace, server: DnsServer, addresses: Iterable[str]) -> None:
        async def answer(stream: asyncio_dgram.aio.DatagramServer) -> None:
            while True:
                with suppress(OSError):  # an ICMP error about an earlier answer
                    data, asker = await stream.recv()
                    for reply in server.respond(data, anyio.current_time()):
                        await stream.send(reply, asker)

        for address in dict.fromkeys(addresses):
            self._tasks.start_soon(answer, await asyncio_dgram.from_socket(bind_udp(network, (address, 53))))
            listener = KernelNetwork(network.socket).listen((address, 53))
            self._tasks.start_soon(serve, listener, server.serve_stream, self._streams)

    def abort_connections(self) -> None:
        for stream in list(self._streams):
            stream.abort()


def bind_udp(network: NetworkNamespace, address: Address) -> socket.socket:
    sock = network.socket(family_of(address[0]), socket.SOCK_DGRAM)
    sock.bind(address)
    return sock


def swallow_spray(network: NetworkNamespace, plan: Plan, stack: ExitStack, but: Iterable[int] = ()) -> None:
    """Resets and ICMP errors in answer to it would double the load, and show nothing."""
    kinds = socket.SOCK_DGRAM, socket.SOCK_STREAM
    for address, port, kind in product(plan.targets, {*steady_ports(plan.ports)} - {*but}, kinds):
        sink = stack.enter_context(network.socket(family_of(address), kind))
        attach_filter(sink, [[]])
        with suppress(OSError):  # a server has that port, or UDP has no listening
            sink.bind((address, port))
            sink.listen()
    # The kernel completes the held connections and takes their few bytes, with nobody accepting.
    stack.callback(KernelNetwork(network.socket).listen(("::", HELD_PORT)).close)
