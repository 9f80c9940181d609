"""Runs the web and DNS servers of the lab's hosts on real sockets."""

import asyncio
import errno
import resource
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address
from itertools import product

import anyio
import dpkt
from anyio.abc import TaskGroup

from vpnlab.base.traffic import HELD_PORT, steady_ports
from vpnlab.faults.plan import Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import KernelNetwork, OpenSocket, family_of
from vpnlab.peers.network import Address, Stream
from vpnlab.peers.server.dns import DnsServer
from vpnlab.peers.server.echo import EchoServer, Endpoint
from vpnlab.peers.server.web import WebServer, serve
from vpnlab.worlds.kernel.witnesses.capture import attach_filter

_BATCH = 128
"""How many datagrams a server reads at a time. If a peer read more at a time, lookups would queue behind the spray."""


class Servers:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._streams: set[Stream] = set()

    def serve_web(self, open_socket: OpenSocket, server: WebServer, addresses: Iterable[Address]) -> None:
        for address in addresses:
            listener = KernelNetwork(open_socket).listen(address)
            self._tasks.start_soon(serve, listener, server.serve_stream, self._streams)

    def serve_dns(self, network: NetworkNamespace, server: DnsServer, addresses: Iterable[str]) -> None:
        for address in dict.fromkeys(addresses):
            self._serve_datagrams(network, (address, 53), server.respond)
            listener = KernelNetwork(network.socket).listen((address, 53))
            self._tasks.start_soon(serve, listener, server.serve_stream, self._streams)

    def serve_echoes(self, network: NetworkNamespace, server: EchoServer, endpoints: Iterable[Endpoint]) -> None:
        """Start an echo server at each of the endpoints, unless another server already listens there."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for transport, address in endpoints:
            try:
                if transport == "udp":
                    self._serve_datagrams(network, address, partial(server.respond, local=address))
                else:
                    listener = KernelNetwork(network.socket).listen(address)
                    self._tasks.start_soon(serve, listener, server.serve_stream, self._streams)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    def _serve_datagrams(
        self, network: NetworkNamespace, address: Address, respond: Callable[[bytes, float], list[bytes]]
    ) -> None:
        """Answer from a callback. The spray sends a query in each round, and a task would cost twice as much."""
        loop, sock = asyncio.get_running_loop(), bind_udp(network, address)

        def answer() -> None:
            with suppress(OSError):  # the queue is empty, or there is no route back to the asker
                for _ in range(_BATCH):
                    data, asker = sock.recvfrom(65535)
                    for reply in respond(data, loop.time()):
                        sock.sendto(reply, asker)

        async def close_at_the_end() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                loop.remove_reader(sock)
                sock.close()

        sock.setblocking(False)
        loop.add_reader(sock, answer)
        self._tasks.start_soon(close_at_the_end)

    def abort_connections(self) -> None:
        for stream in list(self._streams):
            stream.abort()


def bind_udp(network: NetworkNamespace, address: Address) -> socket.socket:
    sock = network.socket(family_of(address[0]), socket.SOCK_DGRAM)
    try:
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def swallow_spray(
    network: NetworkNamespace, plan: Plan, stack: ExitStack, except_ports: Iterable[int], *, refuses_https: bool
) -> None:
    """Discard the probe's spray in silence. Answering it with resets and ICMP errors would double the load.

    A silent HTTPS port looks like a firewall's work, so a world that people examine refuses connections to it.
    """
    kinds = socket.SOCK_DGRAM, socket.SOCK_STREAM
    for address, port, kind in product(plan.targets, {*steady_ports(plan.ports)} - {*except_ports}, kinds):
        if refuses_https and (port, kind) == (443, socket.SOCK_STREAM):
            continue
        sink = stack.enter_context(network.socket(family_of(address), kind))
        attach_filter(sink, [[]])
        with suppress(OSError):  # A server already has that port, or `listen` failed because the socket is UDP.
            sink.bind((address, port))
            sink.listen()


def hold_connections(network: NetworkNamespace, stack: ExitStack) -> None:
    """Listen for the spray's long-lived TCP connections. The kernel completes and buffers them without an `accept`."""
    stack.callback(KernelNetwork(network.socket).listen(("::", HELD_PORT)).close)


def send_port_unreachable(network: NetworkNamespace, data: bytes, client: Address, endpoint: Address) -> None:
    """Send the ICMP error for a closed UDP port. The relay's port really stays open, so that it can count packets."""
    udp = dpkt.udp.UDP(sport=client[1], dport=endpoint[1], ulen=8 + len(data), data=data)
    ends = {"src": ip_address(client[0]).packed, "dst": ip_address(endpoint[0]).packed}
    family = family_of(endpoint[0])
    if family == socket.AF_INET:
        quoted = bytes(dpkt.ip.IP(p=socket.IPPROTO_UDP, data=udp, **ends))[:28]
        protocol, message = socket.IPPROTO_ICMP, dpkt.icmp.ICMP(type=3, code=3, data=bytes(4) + quoted)
    else:
        quoted = bytes(dpkt.ip6.IP6(nxt=socket.IPPROTO_UDP, plen=len(udp), data=udp, **ends))[:48]
        protocol, message = socket.IPPROTO_ICMPV6, dpkt.icmp6.ICMP6(type=1, code=4, data=bytes(4) + quoted)
    with network.socket(family, socket.SOCK_RAW, protocol) as sock:
        sock.bind((endpoint[0], 0))
        sock.sendto(bytes(message), (client[0], 0))
