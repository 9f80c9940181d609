"""The device's physical link, kept as a network manager would keep it."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress

from vpnlab.faults.device.controls import Controls, Route
from vpnlab.faults.plan import DEFAULT_UPLINK, Lan

DEFAULT_NAME = DEFAULT_UPLINK
NETWORK_METRIC = 100
"""Of the routes that the network hands out, as network managers set it."""

Follower = Callable[["Uplink"], Awaitable[None]]


class Uplink:
    def __init__(self, device: Controls, lan: Lan, name: str = DEFAULT_NAME, manager: Follower | None = None) -> None:
        self._manager = manager
        self._device = device
        self.name = name
        self.lan = lan
        self.dropped = False
        self.routed = True
        """The network hands out default routes."""

    async def tell_manager(self) -> None:
        """Before the lab changes the link, or the device's network manager would put the old settings back."""
        if self._manager:
            await self._manager(self)

    async def has_ipv6(self) -> bool:
        return (await self._device.snapshot()).links[self.name].has_ipv6

    async def join(self) -> None:
        await self.tell_manager()
        families = [("/24", "0.0.0.0/0"), ("/64", "::/0")][: 1 + await self.has_ipv6()]
        await self._device.set_link(self.name, up=True)
        for (prefix, everywhere), address, router in zip(families, self.lan.device, self.lan.router, strict=False):
            await self._device.add_address(self.name, address + prefix)
            route = Route(destination=everywhere, gateway=router, link=self.name, metric=NETWORK_METRIC)
            if self.routed:
                await self._device.add_route(route)

    async def leave(self) -> None:
        """With the link go its addresses and every route through it."""
        await self._device.set_link(self.name, up=False)
        for address in reversed((await self._device.snapshot()).links[self.name].addresses):
            with suppress(OSError) if self._manager else nullcontext():  # it may have been quicker
                await self._device.remove_address(self.name, address)

    async def reconnect(self, *, lan: Lan | None = None, dropped: bool | None = None) -> None:
        self.lan = lan or self.lan
        self.dropped = self.dropped if dropped is None else dropped
        await self.tell_manager()
        await self.leave()
        if not self.dropped:
            await self.join()
