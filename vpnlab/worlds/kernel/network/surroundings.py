"""Implements `Surroundings` on the kernel: guests, more uplinks and outside hosts, each built when a fault needs it."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, Literal

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup, TaskStatus

from vpnlab.base.traffic import GUEST_SOURCE_PORTS
from vpnlab.faults.device.controls import Route, Unstageable
from vpnlab.faults.device.scene import Errands, LanGuest, Surroundings, Undo
from vpnlab.faults.device.uplink import NETWORK_METRIC
from vpnlab.faults.plan import Lan, Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.recording.events import Event
from vpnlab.recording.surroundings_events import EssentialTried, LinkAdded, LinkSentinel
from vpnlab.runner.device import Device
from vpnlab.worlds.kernel.network import added_links, askers, guest, links, uplink_guest
from vpnlab.worlds.kernel.network.bridge import Bridge
from vpnlab.worlds.kernel.network.essentials import Essentials
from vpnlab.worlds.kernel.witnesses.capture import wireguard_data
from vpnlab.worlds.kernel.witnesses.tap import Tap
from vpnlab.worlds.kernel.witnesses.watch import Watch


class KernelSurroundings(Surroundings):
    def __init__(
        self,
        *,
        plan: Plan,
        device: Device,
        device_network: NetworkNamespace,
        router: NetworkNamespace,
        callers_network: int,
        watch: Watch,
        tap: Tap | None,
        emit: Callable[[Event], None],
        tasks: TaskGroup,
    ) -> None:
        self._plan, self._device, self._emit, self._tasks = plan, device, emit, tasks
        self._network, self._router, self._callers_network = device_network, router, callers_network
        self._watch, self._tap = watch, tap
        self._numbers = count(1)
        self._senders: list[Undo] = []
        self.uplinks: list[str] = []

    async def add_guest(self, bridge: str, lan: Lan, resolvers: Sequence[str]) -> Undo:
        built = Bridge(self._network, bridge, lan)
        self._watch.guest_ports.update(GUEST_SOURCE_PORTS)
        await to_thread.run_sync(built.build, self._known_networks())
        await self.know_home_router()
        self._emit(LinkAdded(at=anyio.current_time(), link=bridge, to="guest", addresses=built.addresses))
        stop = await self._keep(guest.running(built, self._plan, resolvers, self._device.open_socket, self._emit))

        async def undo() -> None:
            await stop()
            await to_thread.run_sync(built.remove)

        return undo

    async def add_guest_on_uplink(self, link: str, lan: Lan, bridge: str | None) -> tuple[LanGuest, Undo]:
        await self.know_home_router()
        built = uplink_guest.UplinkGuest(self._network, self._router, link, lan, bridge)
        await to_thread.run_sync(built.build, self._known_networks())
        now = anyio.current_time()
        self._emit(LinkAdded(at=now, link=bridge or link, to="guest", addresses=built.addresses, on_uplink=True))
        stop = await self._keep(_task(partial(uplink_guest.keep_sending, built, self._plan, self._emit)))

        async def undo() -> None:
            await stop()
            await to_thread.run_sync(built.remove)

        return built, undo

    def _known_networks(self) -> list[int]:
        return [self._callers_network, *(os.fstat(each.fd).st_ino for each in (self._network, self._router))]

    async def add_uplink(self, name: str, lan: Lan, *, preferred: bool = True, port: str | None = None) -> Undo:
        number = next(self._numbers)
        far_name, far_index = f"lan{number}", links.ROUTER_LINK_INDEX + number
        await to_thread.run_sync(added_links.join, self._network, port or name, self._router, far_name, far_index)
        if port:
            try:
                await to_thread.run_sync(added_links.add_bridge, self._network, name, [port])
            except Unstageable:
                await to_thread.run_sync(added_links.remove_link, self._network, port)
                raise
        addresses = lan.device if (await self._device.snapshot()).links[name].has_ipv6 else lan.device[:1]
        self._emit(LinkAdded(at=anyio.current_time(), link=name, to="router", addresses=addresses))
        await to_thread.run_sync(self._set_up_far_end, far_index, lan)
        bulk = wireguard_data(self._plan.relay_addresses)
        stop_watching = self._watch.watch_router(self._router, bulk, far_name, added=name)
        if self._tap:
            self._tap.open(self._router, far_name, name)
        for link in filter(None, (port, name)):
            await self._device.set_link(link, up=True)
        self.uplinks.append(name)
        await self._sentinel(name, "start")
        await to_thread.run_sync(added_links.preset_router_mac, self._network, name, self._router, far_name, lan.router)
        for address, router in zip(addresses, lan.router, strict=False):
            prefix, everywhere = ("/64", "::/0") if ":" in address else ("/24", "0.0.0.0/0")
            await self._device.add_address(name, address + prefix)
            metric = NETWORK_METRIC // 2 if preferred else NETWORK_METRIC * 2
            route = Route(destination=everywhere, gateway=router, link=name, metric=metric)
            await self._device.add_route(route)

        async def undo() -> None:
            self.uplinks.remove(name)
            await self._sentinel(name, "end")
            with suppress(OSError):  # the client has taken the link away, and the sentinel showed that
                await self._device.set_link(name, up=False)
            stop_watching()
            if self._tap:
                self._tap.close_link(name)
            for link in filter(None, (port, name)):
                await self._device.remove_link(link)

        return undo

    async def connect_from_outside(self, link: str, outsiders: Mapping[str, str], ports: Sequence[int]) -> Undo:
        await self.know_home_router()
        ends = partial(self._network.socket, user=self._plan.user), self._router.socket
        return await self._keep(
            _task(partial(askers.connect, link, outsiders, ports, *ends, self._emit, self._watch.dials))
        )

    async def try_essentials(self, errands: Errands) -> None:
        essentials = Essentials(self._plan, errands, self._network, self._router, self._known_networks())
        tried = partial(EssentialTried, tunnel_up=errands.tunnel_up)
        for what, subject, worked in await to_thread.run_sync(essentials.run):
            self._emit(tried(at=anyio.current_time(), what=what, subject=subject, worked=worked))

    async def ask_who_has(self, link: str, lan: Lan, addresses: Sequence[str]) -> Undo:
        ends = self._device.open_socket, self._router.socket
        return await self._keep(_task(partial(askers.ask_who_has, link, lan, addresses, *ends, self._emit)))

    async def stop_sending(self) -> None:
        """Stop all senders. Call it before the client's last stop, after which it may rightly let traffic out."""
        while self._senders:
            await self._senders.pop()()

    async def send_last_sentinels(self) -> None:
        for name in self.uplinks:
            await self._sentinel(name, "end")

    async def _sentinel(self, link: str, which: Literal["start", "end"]) -> None:
        if await self._watch.sees_sentinel(self._device, link):
            self._emit(LinkSentinel(at=anyio.current_time(), link=link, which=which))

    async def know_home_router(self) -> None:
        ends = self._network, self._plan.uplink, self._router, links.ROUTER_LINK
        await to_thread.run_sync(added_links.preset_router_mac, *ends, self._plan.lan.router)

    def _set_up_far_end(self, index: int, lan: Lan) -> None:
        with links.netlink(self._router) as ip:
            links.add_addresses(ip, index, lan.router, on_lan=True)
            ip.link("set", index=index, state="up")

    async def _keep(self, sender: AbstractAsyncContextManager[None]) -> Undo:
        """Enter `sender` in a background task, and return a function that leaves it and waits for its clean-up."""
        stopping, stopped = anyio.Event(), anyio.Event()

        async def run(task_status: TaskStatus[None]) -> None:
            async with sender:
                task_status.started()
                await stopping.wait()
            stopped.set()

        async def stop() -> None:
            stopping.set()
            await stopped.wait()

        await self._tasks.start(run)
        self._senders.append(stop)
        return stop


@asynccontextmanager
async def _task(work: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        yield
        tasks.cancel_scope.cancel()
