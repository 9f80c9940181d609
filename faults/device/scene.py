"""All that a fault on the device can reach."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vpnlab.faults.device.announcer import Announcer
from vpnlab.faults.device.controls import Controls
from vpnlab.faults.device.uplink import Uplink
from vpnlab.faults.plan import Plan

Undo = Callable[[], Awaitable[None]]


class Target(NamedTuple):
    address: str
    ports: tuple[int, ...]
    link: str | None = None
    """To bind to."""


class ClientControl(Protocol):
    """Starts and ends that go through here are in the recording."""

    alive: bool

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def kill(self) -> None: ...

    async def write_configs(self) -> None: ...

    async def remove_configs(self) -> None: ...


class ProgramControl(Protocol):
    def also_spray(self, targets: Sequence[Target]) -> Undo: ...


class Neighbourhood(Protocol):
    """The LAN's side of the uplink."""

    async def route_to_device(self, address: str) -> None:
        """Let the router hand packets for `address` to the device, without asking who has it."""

    async def send_as_neighbour(self, addresses: Sequence[str]) -> Undo:
        """Keep sending to a service that listens on the device, and record how much it hears."""


@dataclass(frozen=True, kw_only=True)
class Scene:
    plan: Plan
    device: Controls
    uplink: Uplink
    client: ClientControl
    program: ProgramControl
    lan: Neighbourhood
    announcer: Announcer
