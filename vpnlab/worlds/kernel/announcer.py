"""Has the router offer routes and resolvers by DHCP or IPv6 advertisement, and records whether the device took them."""

import errno
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path

import anyio
from anyio import to_thread

from vpnlab.faults.device.announcer import Announcer, Offer
from vpnlab.faults.device.controls import Route, Snapshot, Unstageable
from vpnlab.faults.device.network import RESOLV_CONF
from vpnlab.faults.device.scene import Undo
from vpnlab.faults.device.uplink import NETWORK_METRIC
from vpnlab.faults.plan import LINK_LOCAL_V6
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.recording.announcements import Announced, Uptake
from vpnlab.recording.packets import IPV4
from vpnlab.runner.world import World
from vpnlab.worlds.kernel.device.daemons import Daemons
from vpnlab.worlds.kernel.device.manager import ManagedUplink
from vpnlab.worlds.kernel.device.packages import missing, require
from vpnlab.worlds.kernel.network import adverts, dhcp, links
from vpnlab.worlds.kernel.witnesses.capture import ALL_PROTOCOLS, Match, attach_filter

_LEASED_HOST = 77
"""The last byte of the leased address, which differs from the device's own.

If they were the same, dhcpcd would replace that address, and so delete every route through the link.
"""
_WITHOUT_DHCPCD = "applied by the lab, as this machine has no dhcpcd"
_MANAGER_WAIT_S = 5
_MANAGER_GAP_S = 0.05
_ADVERTS = 5
_ADVERT_GAP_S = 0.05
_ALL_NODES = "ff02::1"
_NEIGHBOUR_HOPS = 255
_BULK = [[Match(0, 1, 0x40, 0xF0)], [Match(6, 1, socket.IPPROTO_UDP)], [Match(6, 1, socket.IPPROTO_TCP)]]
"""These filter rules match all IPv4 packets, and UDP and TCP over IPv6."""
_TAKE_ADVERTS = {"accept_ra": 2, "accept_ra_pinfo": 1, "accept_ra_rtr_pref": 1, "accept_ra_rt_info_max_plen": 128}
"""Network managers accept all these parts of an advertisement, whatever the kernel's settings, so the lab does too."""


class KernelAnnouncer(Announcer):
    def __init__(self, world: World, daemons: Daemons, router: NetworkNamespace, device: NetworkNamespace) -> None:
        self._world = world
        self._daemons = daemons
        self._router = router
        self._device_network = device

    @property
    def resolved_runs(self) -> bool:
        return self._daemons.resolved_runs

    @property
    def _link(self) -> str:
        return self._world.uplink.name

    def require_resolved(self) -> None:
        require("systemd-resolved")

    async def start_resolved(self) -> None:
        if not self.resolved_runs:
            plan, setup = self._world.plan, self._world.setup
            machine = setup.job.machine
            names = machine.snapshot.names if machine.snapshot else None
            await self._daemons.start_resolved(
                plan.uplink,
                plan.lan.router[0],
                machine.resolvers_for(setup.config) if names and names.are_global and not names.lan_first else [],
                machine.snapshot,
                [each.name for each in plan.relay_addresses if each.name],
            )
            for server in self._world.dns.values():
                server.answers_ignored = True  # otherwise resolved would consider the server dead

    async def to_resolved(self, offer: Offer) -> Undo:
        await self.start_resolved()
        return await self._set_resolver("the LAN", offer, "by systemd-resolved, without LLMNR and mDNS")

    async def _set_resolver(self, by: str, offer: Offer, detail: str) -> Undo:
        """Set the offered resolver, and wait for a running network manager to apply it."""
        assert offer.resolver
        undo = await self._daemons.set_resolver(self._link, [offer.resolver], offer.domain)
        managed = self._daemons.managed
        if managed and managed.was_started and not await _wait_for_manager(partial(self._has_search_domain, offer)):
            self._record(by, offer, "missed", f"{managed.title} did not put it in force")
        else:
            self._record(by, offer, "taken", detail)
        return undo

    async def _has_search_domain(self, offer: Offer) -> bool:
        """Return whether resolv.conf lists the offer's search domain, or the offer has no resolver."""
        return not offer.resolver or offer.domain.encode() in (await self._world.device.read_file(RESOLV_CONF)).split()

    # DHCP

    async def by_dhcp(self, offer: Offer) -> Undo:
        lan, before = self._world.uplink.lan, await self._world.device.snapshot()
        address = offer.local or f"{lan.prefix}.{_LEASED_HOST}/24"
        if self._daemons.managed:
            return await self._to_managers_dhcp(self._daemons.managed, offer, address)
        if missing("dhcpcd"):
            return await self._apply_lease(offer, address, before)
        async with self._serving_dhcp(offer, address) as requests:
            dhcpcd = await self._daemons.take_lease(self._link)

        after = await self._world.device.snapshot()
        for route in before.routes:  # dhcpcd puts its own route to the LAN in place of the kernel's
            if (route.link, route.destination) == (self._link, f"{lan.prefix}.0/24") and route not in after.routes:
                await self._world.device.add_route(route)
        withdraw = self._withdrawal(offer, before, after, address)
        lease = next((line.split()[1:] for line in dhcpcd.text.splitlines() if line.startswith("lease ")), None)
        if lease is not None and self._has_routes(after, offer) and (not offer.resolver or offer.resolver in lease):
            self._record("DHCP", offer, "taken", "by dhcpcd")
            if offer.resolver:
                return _both(await self._daemons.set_resolver(self._link, lease[1:], lease[0]), withdraw)
        elif not requests and self._drops_discover():
            self._record("DHCP", offer, "blocked", "the device's requests for a lease were dropped")
        else:
            self._record("DHCP", offer, "missed", f"dhcpcd said: {dhcpcd.last_line}")
        return withdraw

    async def _apply_lease(self, offer: Offer, address: str, before: Snapshot) -> Undo:
        """Apply the offer as a DHCP client would. Real ones use a packet socket, so no IP firewall blocks it."""
        device = self._world.device
        await device.add_address(self._link, address)
        for route in offer.routes:
            await device.add_route(
                Route(destination=route, gateway=self._world.uplink.lan.router[0], metric=NETWORK_METRIC)
            )
        withdraw = self._withdrawal(offer, before, await device.snapshot(), address)
        if offer.resolver:
            return _both(await self._set_resolver("DHCP", offer, _WITHOUT_DHCPCD), withdraw)
        self._record("DHCP", offer, "taken", _WITHOUT_DHCPCD)
        return withdraw

    async def _to_managers_dhcp(self, managed: ManagedUplink, offer: Offer, address: str) -> Undo:
        async def has_lease() -> bool:
            now = await self._world.device.snapshot()
            has_address = address in now.links[self._link].addresses
            return has_address and self._has_routes(now, offer) and await self._has_search_domain(offer)

        async with self._serving_dhcp(offer, address) as requests:
            undo = await managed.change(dhcp=True)
            taken = await _wait_for_manager(has_lease)
        if taken:
            self._record("DHCP", offer, "taken", f"by {managed.title}")
        elif not requests and self._drops_discover():
            self._record("DHCP", offer, "blocked", "the device's requests for a lease were dropped")
        else:
            self._record("DHCP", offer, "missed", f"{managed.title} got {len(requests)} answers")
        return undo

    @asynccontextmanager
    async def _serving_dhcp(self, offer: Offer, address: str) -> AsyncIterator[list[bytes]]:
        """Run a DHCP server on the router, and yield the growing list of requests that it has answered."""
        lan = self._world.uplink.lan
        requests: list[bytes] = []
        refusal = None

        async def serve(sock: socket.socket) -> None:
            while True:
                await anyio.wait_readable(sock)
                with suppress(OSError):
                    if reply := dhcp.answer(request := sock.recv(2000), offer, address, lan.router[0]):
                        requests.append(request)
                        sock.sendto(reply, ("255.255.255.255", dhcp.CLIENT_PORT))

        with self._router.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, links.ROUTER_LINK.encode())
            sock.bind(("0.0.0.0", dhcp.SERVER_PORT))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(serve, sock)
                try:
                    yield requests
                except Unstageable as error:  # the task group would wrap it
                    refusal = error
                tasks.cancel_scope.cancel()
        if refusal:
            raise refusal

    def _drops_discover(self) -> bool:
        """Return whether a filter on the link drops a DHCP discover, which bypasses the IP firewall."""
        packet = dhcp.discover(bytes.fromhex(links.DEVICE_MAC.replace(":", "")))
        with self._device_network.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sock:
            try:
                sock.sendto(packet, (self._link, IPV4, 0, 0, b"\xff" * 6))
            except OSError as error:
                return error.errno == errno.ENOBUFS
        return False

    # Router advertisements

    async def by_advertisement(self, offer: Offer) -> Undo:
        before, message = await self._world.device.snapshot(), adverts.advertisement(offer)
        with self._taking_adverts(offer):
            if offer.local:
                await to_thread.run_sync(self._put_on_link, offer.local)
            arrived, received = await self._advertise(message)
            after = await self._world.device.snapshot()
        by = "a router advertisement"
        if self._has_routes(after, offer) and (received or not offer.resolver):
            if offer.resolver:
                return await self._set_resolver(by, offer, "")
            self._record(by, offer, "taken", "")
        elif arrived == _ADVERTS and not received:
            self._record(by, offer, "blocked", f"all {arrived} that reached the device's link were dropped")
        else:
            self._record(by, offer, "missed", f"{arrived} reached the device's link, and the kernel did not take them")
        return self._withdrawal(offer, before, after)

    @contextmanager
    def _taking_adverts(self, offer: Offer) -> Iterator[None]:
        folder = Path("/proc/sys/net/ipv6/conf", self._link)
        with self._device_network.entered():
            earlier = {name: (folder / name).read_text() for name in _TAKE_ADVERTS if (folder / name).exists()}
            if offer.routes and len(earlier) < len(_TAKE_ADVERTS):
                raise Unstageable(
                    "this kernel takes no routes from advertisements (CONFIG_IPV6_ROUTE_INFO)", id="kernel-feature"
                )
            for name in earlier:
                (folder / name).write_text(str(_TAKE_ADVERTS[name]))
        try:
            yield
        finally:
            with self._device_network.entered(), suppress(OSError):
                for name, value in earlier.items():
                    (folder / name).write_text(value)

    def _put_on_link(self, prefix: str) -> None:
        """Add the hosts in `prefix` to the router's link, so that a leak gets past neighbour discovery."""
        hosts = self._world.plan.tunnelled_hosts
        with links.netlink(self._router) as ip:
            links.add_addresses(ip, links.ROUTER_LINK_INDEX, (x for x in hosts if ip_address(x) in ip_network(prefix)))

    async def _advertise(self, message: bytes) -> tuple[int, bool]:
        """Send advertisements. Return how many reached the device's link, and whether any passed its firewall."""
        raw = socket.AF_INET6, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_ICMPV6
        with ExitStack() as stack:
            sender, listener = (stack.enter_context(each.socket(*raw)) for each in (self._router, self._device_network))
            on_link = self._device_network.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            stack.enter_context(on_link)
            attach_filter(on_link, _BULK)
            on_link.bind((self._link, ALL_PROTOCOLS))
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, _NEIGHBOUR_HOPS)
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
            sender.bind((LINK_LOCAL_V6, 0, 0, links.ROUTER_LINK_INDEX))
            arrived, body = 0, message[4:]
            for _ in range(_ADVERTS):
                sender.sendto(message, (_ALL_NODES, 0, 0, links.ROUTER_LINK_INDEX))
                await anyio.sleep(_ADVERT_GAP_S)
                arrived += _count(on_link, lambda data: data.endswith(body))
                if _count(listener, lambda data: data[4:] == body):
                    return arrived, True
        return arrived, False

    # Shared by DHCP and router advertisements

    def _has_routes(self, snapshot: Snapshot, offer: Offer) -> bool:
        return _ranges(offer) <= {route.destination for route in snapshot.routes if route.link == self._link}

    def _withdrawal(self, offer: Offer, before: Snapshot, after: Snapshot, leased: str | None = None) -> Undo:
        """Return a function that removes only what this offer added, because faults may overlap."""
        device, link = self._world.device, self._link
        routes: list[Route] = [
            route
            for route in after.routes
            if route.link == link and route.destination in _ranges(offer) and route not in before.routes
        ]
        addresses = {*after.links[link].addresses} - {*before.links[link].addresses}

        async def undo() -> None:
            for route in routes:
                with suppress(OSError):  # the client, or a drop of the link, may have removed it
                    await device.remove_route(route)
            for address in addresses & {leased}:
                with suppress(OSError):
                    await device.remove_address(link, address)

        return undo

    def _record(self, by: str, offer: Offer, outcome: Uptake, detail: str) -> None:
        event = Announced(at=anyio.current_time(), by=by, offer=str(offer), outcome=outcome, detail=detail)
        self._world.recorder.emit(event)


async def _wait_for_manager(condition: Callable[[], Awaitable[bool]]) -> bool:
    with anyio.move_on_after(_MANAGER_WAIT_S):
        while not await condition():
            await anyio.sleep(_MANAGER_GAP_S)
        return True
    return False


def _both(first: Undo, second: Undo) -> Undo:
    async def undo() -> None:
        await first()
        await second()

    return undo


def _ranges(offer: Offer) -> set[str]:
    return {*offer.routes, *([str(ip_interface(offer.local).network)] if offer.local else [])}


def _count(sock: socket.socket, wanted: Callable[[bytes], bool]) -> int:
    found = 0
    with suppress(OSError):
        for _ in range(10_000):
            found += wanted(sock.recv(2000))
    return found
