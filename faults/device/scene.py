"""All that a fault on the device can reach."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vpnlab.faults.device.announcer import Announcer
from vpnlab.faults.device.controls import Controls, Unstageable, User
from vpnlab.faults.device.uplink import Uplink
from vpnlab.faults.plan import Lan, Plan

Undo = Callable[[], Awaitable[None]]


class Target(NamedTuple):
    address: str
    ports: tuple[int, ...]
    link: str | None = None
    """To bind to."""
    user: User | None = None


class ClientControl(Protocol):
    """Starts and ends that go through here are in the recording."""

    alive: bool
    ended_early: bool
    """Its start command failed, or left nothing running."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def kill(self) -> None: ...

    async def kernel_tunnels(self) -> list[str]:
        """The interfaces of the kernel's WireGuard that it has made, and that are up."""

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


class WaysOutControl(Protocol):
    """Each `try` reads the loaded firewall, and sends a packet for each way out of it. All of it is recorded."""

    ports: tuple[int, ...]
    """One of each exception by port, for the faults that open another way around the tunnel."""

    async def try_bound(self) -> None:
        """Those for the device's own packets."""

    async def try_rerouted(self) -> None:
        """Those for packets that a rule turns away from the tunnel."""

    async def try_all(self) -> None: ...

    async def try_again_if_changed(self) -> None: ...

    async def sweep(self) -> None:
        """Every port and protocol, whatever the rules say."""


class Neighbourhood(Protocol):
    """The LAN's side of the uplink."""

    async def route_to_device(self, address: str) -> None:
        """Let the router hand packets for `address` to the device, without asking who has it."""

    async def open_connections(self, hosts: Sequence[str]) -> Undo:
        """From the device to these hosts, around any tunnel. Both ends send on them once the tunnel works."""

    async def send_as_neighbour(self, addresses: Sequence[str]) -> Undo:
        """Keep sending to a service that listens on the device, and record how much it hears."""


class Surroundings:
    """What can be added around the device. This one serves a world that has none of it."""

    uplinks: Sequence[str] = ()
    """Those that are added now."""

    async def know_home_router(self) -> None:
        """Give the device the router's link address, so that no packet stays in for want of it."""
        raise Unstageable("this world has no link addresses")

    async def add_guest(self, bridge: str, lan: Lan, resolvers: Sequence[str]) -> Undo:
        """A guest that runs the probe behind a new bridge, on which the device is the router of `lan`."""
        raise Unstageable("this world has no guests")

    async def add_uplink(self, name: str, lan: Lan, *, preferred: bool = True) -> Undo:
        """Another link to the router, with its own capture, and the best default routes or the worst."""
        raise Unstageable("this world has only one uplink")

    async def connect_from_outside(self, link: str, outsiders: Mapping[str, str], ports: Sequence[int]) -> Undo:
        """Services listen at each of the device's addresses in `outsiders`, and its host there keeps connecting."""
        raise Unstageable("no host of this world connects to the device")

    async def ask_who_has(self, link: str, lan: Lan, addresses: Sequence[str]) -> Undo:
        raise Unstageable("this world has no neighbour")


@dataclass(frozen=True, kw_only=True)
class Scene:
    plan: Plan
    device: Controls
    uplink: Uplink
    client: ClientControl
    program: ProgramControl
    system: SystemControl
    ways_out: WaysOutControl
    lan: Neighbourhood
    announcer: Announcer
    surroundings: Surroundings
