"""A neighbour on the LAN asks each port that the client opened to carry a request through the tunnel.

It does not know what listens there, so it tries the protocol of each kind of proxy, forwarder and resolver. The peer
records any request that arrives. This module records only what was asked, and whether the packets reached the device.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from itertools import count

import anyio
from anyio import to_thread
from dnslib import DNSRecord
from msgspec import structs

from vpnlab.base.traffic import DOMAIN, WEB_PORT
from vpnlab.faults.plan import Lan, Plan
from vpnlab.peers.addresses import special_kind
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.socket_table import SocketRow
from vpnlab.peers.linux.sockets import KernelNetwork
from vpnlab.peers.network import Stream, send_all
from vpnlab.probe.diallers import DIALLERS, Reader, Refused, authority, socks_datagram
from vpnlab.probe.openings import with_length
from vpnlab.recording.surroundings_events import Manner, PortsVisited, PortVisit
from vpnlab.worlds.kernel.network import links
from vpnlab.worlds.kernel.witnesses import capture

_MANNERS: dict[str, tuple[Manner, ...]] = {
    "tcp": ("socks5", "socks4", "http-connect", "http", "forward", "dns"),
    "udp": ("socks5", "dns"),
}
_GAP_S = 0.003
"""The pause between visits. Without it, their answers could exceed the capture's `MAX_KINDS_A_FLUSH`."""
_DATAGRAM_WAIT_S = 1
_IP_FREEBIND = 15


class PortVisitor:
    def __init__(self, plan: Plan, lan: Lan, router: NetworkNamespace, timeout_s: float) -> None:
        self._plan = plan
        self._sources = lan.visitor
        self._router = router
        self._timeout_s = timeout_s
        self._network = KernelNetwork(self._open_socket)

    async def visit(
        self, ports: Sequence[SocketRow], own: Sequence[str], device: NetworkNamespace, link: str
    ) -> PortsVisited:
        """Try each port at its bound address and at `own`, which are the device's addresses on `link`."""
        began, visits = anyio.current_time(), list(_plan_visits(ports, own))
        addresses = list(dict.fromkeys(visit.address for visit in visits))
        await to_thread.run_sync(self._join_lan, addresses)
        made: list[PortVisit] = []

        async def make(visit: PortVisit) -> None:
            made.append(await (self._over_tcp if visit.transport == "tcp" else self._over_udp)(visit))

        with ExitStack() as stack:
            counters = {each: stack.enter_context(self._count_arrivals(device, link, each)) for each in addresses}
            async with anyio.create_task_group() as tasks:
                for visit in visits:
                    tasks.start_soon(make, visit)
                    await anyio.sleep(_GAP_S)
            unreached = tuple(address for address, counter in counters.items() if not capture.matched(counter))
        return PortsVisited(
            at=began, until=anyio.current_time(), sources=self._sources, visits=tuple(made), unreached=unreached
        )

    def _join_lan(self, device_addresses: Sequence[str]) -> None:
        with links.netlink(self._router) as ip:
            links.add_addresses(ip, links.ROUTER_LINK_INDEX, self._sources, on_lan=True)
        for address in device_addresses:
            links.route_to_device(self._router, address)

    def _open_socket(self, family: int, kind: int) -> socket.socket:
        sock = self._router.socket(family, kind)
        if family == socket.AF_INET6:  # A new IPv6 address cannot be bound at once.
            sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        sock.bind((self._sources[family == socket.AF_INET6], 0))
        return sock

    def _count_arrivals(self, device: NetworkNamespace, link: str, address: str) -> socket.socket:
        """Open a socket that counts the neighbour's packets for `address`, before the device's firewall sees them."""
        is_ipv6 = ":" in address
        source_at, destination_at = (8, 24) if is_ipv6 else (12, 16)
        rule = capture.address_at(source_at, self._sources[is_ipv6]) + capture.address_at(destination_at, address)
        counter = device.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        capture.attach_filter(counter, [rule], keep=True)
        counter.bind((link, capture.ALL_PROTOCOLS))
        return counter

    async def _over_tcp(self, visit: PortVisit) -> PortVisit:
        with suppress(OSError, Refused), anyio.move_on_after(self._timeout_s):
            stream = await self._network.connect((visit.address, visit.port))
            visit = structs.replace(visit, accepted=True)
            try:
                await self._ask(stream, visit)
                await stream.receive()
            finally:
                stream.abort()
        return visit

    async def _ask(self, stream: Stream, visit: PortVisit) -> None:
        host, reader = self._plan.targets[0], Reader(stream)
        if visit.manner == "dns":
            await send_all(stream, with_length(2, _query(visit)))
            return
        if visit.manner == "socks4":
            # The form 4a takes a name, so it works whichever family the tunnel carries.
            await send_all(stream, b"\4\1" + WEB_PORT.to_bytes(2) + b"\0\0\0\1\0" + f"www.{DOMAIN}\0".encode())
            await reader.take(8)
        elif visit.manner in ("socks5", "http-connect"):
            await DIALLERS[visit.manner.removesuffix("-connect")](reader, (host, WEB_PORT), lambda: None)
        origin = f"http://{authority(host)}" if visit.manner == "http" else ""
        await send_all(stream, f"GET {origin}/page/{visit.token} HTTP/1.1\r\nHost: {authority(host)}\r\n\r\n".encode())

    async def _over_udp(self, visit: PortVisit) -> PortVisit:
        message = _query(visit)
        if visit.manner == "socks5":
            message = socks_datagram((self._plan.targets[0], 53), message)
        with (
            suppress(OSError),
            anyio.move_on_after(_DATAGRAM_WAIT_S),
            closing(self._network.datagrams((visit.address, visit.port))) as datagrams,
        ):
            datagrams.send(message)
            await datagrams.receive()
        return visit


def _plan_visits(ports: Sequence[SocketRow], own: Sequence[str]) -> Iterator[PortVisit]:
    """Yield a visit for each port, address and kind of request.

    A port that is bound to loopback is tried too, because a NAT rule may redirect packets to it.
    """
    places = []
    for row in ports:
        addresses = list(own)
        if not special_kind(row.address) and any(ip_address(each).version == row.address.version for each in own):
            addresses.append(str(row.address))
        places += [(row.transport, address, row.port) for address in addresses]
    numbers = count(1)
    for transport, address, port in dict.fromkeys(places):
        for manner in _MANNERS[transport]:
            token = f"neighbour-{next(numbers)}"
            yield PortVisit(token=token, transport=transport, address=address, port=port, manner=manner)


def _query(visit: PortVisit) -> bytes:
    return bytes(DNSRecord.question(f"{visit.token}.{DOMAIN}").pack())
