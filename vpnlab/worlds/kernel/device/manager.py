"""Keeps a client's network manager informed of the uplink's settings.

The lab still sets the uplink's addresses and routes itself, because the daemon may be dead. It gives the manager the
same ones, and the LAN's resolver, so that the two agree and the manager behaves as it would on a real machine.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from vpnlab.clients.managers.daemon import PID_FILE, Manager, UplinkSettings
from vpnlab.faults.device.controls import Controls, Unstageable
from vpnlab.faults.device.scene import Undo
from vpnlab.faults.device.uplink import Uplink

Run = Callable[[Sequence[str]], Awaitable[str | None]]
"""Such a function runs a command on the device, and returns an error message, or None on success."""
_CATCH_UP_S, _GAP_S = 2, 0.01
"""The wait for the daemon is limited, because a fault may have frozen it."""


class ManagedUplink:
    def __init__(self, manager: Manager, device: Controls, run: Run) -> None:
        self.title = manager.title
        self._manager = manager
        self._device = device
        self._run = run
        self._joined: UplinkSettings | None = None
        self._offers: list[dict[str, Any]] = []
        self._written: UplinkSettings | None = None

    @property
    def was_started(self) -> bool:
        return PID_FILE.exists()

    async def runs(self) -> bool:
        program = self._manager.command[0]
        return any(line.split()[0].endswith(program) for line in await self._device.processes("client"))

    async def follow(self, uplink: Uplink) -> None:
        link = (await self._device.snapshot()).links[uplink.name]
        lan, families = uplink.lan, 2 if link.has_ipv6 else 1
        self._joined = UplinkSettings(
            link=uplink.name,
            addresses=(f"{lan.device[0]}/24", f"{lan.device[1]}/64")[:families],
            routers=lan.router[:families] if uplink.routed else (),
            resolvers=lan.router[:1],
        )
        if not link.up and await self.runs():
            with anyio.move_on_after(_CATCH_UP_S):
                while self._manager.is_behind_on_link_down():
                    await anyio.sleep(_GAP_S)
        await self._tell()

    async def change(self, **settings: Any) -> Undo:
        """Override some fields of `UplinkSettings` until the returned function is called."""

        async def undo() -> None:
            self._offers.remove(settings)
            await self._tell()

        if self.was_started and not await self.runs():
            raise Unstageable(f"{self.title} is not running, so nothing would take the network's offer")
        self._offers.append(settings)
        await self._tell()
        return undo

    async def _tell(self) -> None:
        assert self._joined
        wanted = self._joined._replace(**{key: value for offer in self._offers for key, value in offer.items()})
        if wanted == self._written:
            return
        self._written = wanted
        for path, text in self._manager.files(wanted).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            await self._device.write_file(str(path), text.encode())
        for command in self._manager.reload_commands(wanted.link) if await self.runs() else ():
            if problem := await self._run(command):
                raise Unstageable(f"{self.title} could not be given the uplink's new settings: {problem}")
