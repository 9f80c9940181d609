"""The interfaces through which a device fault acts on the client, the program, the system and the network."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vpnlab.faults.device.announcer import Announcer
from vpnlab.faults.device.controls import CannotApply, Controls, User
from vpnlab.faults.device.uplink import Uplink
from vpnlab.faults.plan import Lan, Plan

Undo = Callable[[], Awaitable[None]]


class Target(NamedTuple):
    address: str
    ports: tuple[int, ...]
    link: str | None = None
    """If set, the sockets are bound to this link."""
    user: User | None = None
    source: str | None = None
    """If set, the sockets are bound to this address."""


@dataclass(frozen=True, kw_only=True)
class Errands:
    """What `try_essentials` needs to know beside the plan."""

    tunnel_up: bool
    has_ipv6: bool
    endpoints: Sequence[str]
    mark: int
    guests: Lan


class ClientControl(Protocol):
    """Controls the client. Each start and stop that goes through this interface is recorded."""

    alive: bool
    ended_early: bool
    """The client's start command failed, or left nothing running."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def kill(self) -> None: ...

    async def kernel_tunnels(self) -> list[str]:
        """Return the names of the kernel WireGuard interfaces that the client made and that are up."""

    async def write_configs(self) -> None: ...

    async def remove_configs(self) -> None: ...


class ProgramControl(Protocol):
    def also_spray(self, targets: Sequence[Target]) -> Undo: ...


class SystemControl(Protocol):
    """The device's own services."""

    async def send_early(self) -> Undo: ...

    async def track_connections(self) -> None: ...

    async def reload_firewall(self) -> None: ...

    async def add_accept_rules(self) -> Undo:
        """Load the rules of an ordinary firewall that accepts all output, where the device has no rules of its own."""

    async def set_resolver(self, address: str) -> Undo:
        """Write resolv.conf, and make this the resolver that resolvconf goes back to when a tunnel stops."""

    async def lose_routing_rules(self) -> Undo: ...

    async def break_resolvconf(self) -> Undo: ...


class LanGuest(Protocol):
    """A guest with its own address on the LAN."""

    addresses: tuple[str, str]

    def send(self, packets: Iterable[tuple[bytes, bool]]) -> None: ...


class WaysOutControl(Protocol):
    """Each `try_` method reads the loaded firewall, sends a packet for each way out of it, and records the result."""

    ports: tuple[int, ...]
    """One port from each of the firewall's exceptions, for the faults that open another way around the tunnel."""

    async def try_bound(self) -> None:
        """Try the ways out for packets that the device itself sends."""

    async def try_rerouted(self) -> None:
        """Try the ways out for packets that a rule routes away from the tunnel."""

    async def try_all(self) -> None: ...

    async def try_guest(self, guest: LanGuest, *, bridged: bool) -> None:
        """Try the ways out for a guest that sends straight onto the uplink."""

    async def try_again_if_changed(self) -> None: ...

    async def sweep(self) -> None:
        """Send on every port and with every protocol, whatever the rules say."""

    async def users_to_try(self) -> tuple[list[User], bool]:
        """Return one user of each class that the loaded rules tell apart, and whether any rule matches on an id."""


class Neighbourhood:
    """The LAN's side of the uplink. This base class is for worlds that have none, and refuses each call."""

    async def route_to_device(self, address: str) -> None:
        """Let the router send packets for `address` to the device, without ARP or neighbour discovery for it."""
        raise CannotApply("this world's router has no routes")

    async def open_connections(self, hosts: Sequence[str]) -> Undo:
        """Connect from the device to these hosts, around any tunnel. Both ends send once the tunnel works."""
        raise CannotApply("this world tracks no connections")

    async def visit_client_ports(self, addresses: Sequence[str]) -> None:
        """Have a neighbour try each of the client's ports at these addresses of the device, and record that."""
        raise CannotApply("this world has no neighbour")

    async def send_as_neighbour(self, addresses: Sequence[str]) -> Undo:
        """Have a neighbour keep sending to a service at these addresses of the device, and record how much arrives."""
        raise CannotApply("this world has no neighbour")


class Surroundings:
    """Adds hosts and links around the device. This base class is for worlds that cannot, and refuses each call."""

    uplinks: Sequence[str] = ()
    """The names of the extra uplinks that exist at the moment."""

    async def know_home_router(self) -> None:
        """Tell the device the router's MAC address, so that no packet is held back to wait for ARP."""
        raise CannotApply("this world has no link addresses")

    async def add_guest(self, bridge: str, lan: Lan, resolvers: Sequence[str]) -> Undo:
        """Add a guest that runs the probe behind a new bridge, on which the device is the router of `lan`."""
        raise CannotApply("this world has no guests")

    async def add_guest_on_uplink(self, link: str, lan: Lan, bridge: str | None) -> tuple[LanGuest, Undo]:
        """Add a guest that sends straight onto the uplink: by macvlan, or by a new `bridge` with the uplink as a
        port."""
        raise CannotApply("this world has no guests")

    async def add_uplink(self, name: str, lan: Lan, *, preferred: bool = True, port: str | None = None) -> Undo:
        """Add another link to the router, and capture its traffic.

        Its default routes win over the device's others if `preferred`, and lose otherwise. With `port`, the link is a
        bridge, and `port` names the bridge's port that leads to the router.
        """
        raise CannotApply("this world has only one uplink")

    async def connect_from_outside(self, link: str, outsiders: Mapping[str, str], ports: Sequence[int]) -> Undo:
        """Listen on the device at each key of `outsiders`, and keep connecting to it from the host it maps to."""
        raise CannotApply("no host of this world connects to the device")

    async def try_essentials(self, errands: Errands) -> None:
        """Try what must work behind a kill switch, and record each outcome."""
        raise CannotApply("this world has no firewall")

    async def ask_who_has(self, link: str, lan: Lan, addresses: Sequence[str]) -> Undo:
        raise CannotApply("this world has no neighbour")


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
