"""All that a fault on the device can reach."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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
    ended_early: bool
    """Its start command failed, or left nothing running."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def kill(self) -> None: ...

    async def write_configs(self) -> None: ...

    async def remove_configs(self) -> None: ...


class ProgramControl(Protocol):
    def also_spray(self, targets: Sequence[Target]) -> Undo: ...


class SystemControl(Protocol):
    """The device's own services."""

    async def send_early(self) -> Undo: ...

    async def track_connections(self) -> None: ...

    async def reload_firewall(self) -> None: ...

    async def lose_routing_rules(self) -> Undo: ...

    async def break_resolvconf(self) -> Undo: ...


class Neighbourhood(Protocol):
    """The LAN's side of the uplink."""

    async def route_to_device(self, address: str) -> None:
        """Let the router hand packets for `address` to the device, without asking who has it."""

    async def open_connections(self, hosts: Sequence[str]) -> Undo:
        """From the device to these hosts, around any tunnel. Both ends send on them once the tunnel works."""

    async def send_as_neighbour(self, addresses: Sequence[str]) -> Undo:
        """Keep sending to a service that listens on the device, and record how much it hears."""


@dataclass(frozen=True, kw_only=True)
class Scene:
    plan: Plan
    device: Controls
    uplink: Uplink
    client: ClientControl
    program: ProgramControl
    system: SystemControl
    lan: Neighbourhood
