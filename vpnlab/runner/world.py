"""What the runner needs of a world, with the parts that need no kernel already in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Literal, Protocol

import anyio

from vpnlab.base.traffic import DOMAIN, MARKER, SPRAY_NAME
from vpnlab.faults import dns, path, peer
from vpnlab.faults.device import DeviceFault
from vpnlab.faults.fault import Fault
from vpnlab.faults.plan import Door
from vpnlab.faults.possible import IMPOSTOR
from vpnlab.jobs.setup import Setup
from vpnlab.peers.server.dns import DnsServer
from vpnlab.peers.server.peer import PeerEnd
from vpnlab.peers.server.web import WebServer
from vpnlab.probe.commands import Command
from vpnlab.recording.writer import Recorder
from vpnlab.relay.path import Listener, Path

ROUTER = "router"
DEVICE = "device"

Signal = Literal["SIGTERM", "SIGKILL", "SIGSTOP", "SIGCONT"]


class Unstageable(Exception):
    """The fault does not apply to this client or world, which makes the case unsupported."""


def listener_of(door: Door) -> Listener:
    return Listener(door.peer, 6 if ":" in door.address else 4, door.moved)


class Processes(Protocol):
    """The client and the probe on the device. Their exits and the probe's reports arrive as events."""

    def start_client(self, life: int) -> None:
        """Run the start command. A wrapper is given a new probe to run."""

    def run_stop_command(self, life: int) -> None: ...

    def client_processes(self) -> list[str]:
        """The command line of each, without the probe and its children."""

    def signal_client(self, name: Signal) -> None: ...

    def client_usage(self) -> tuple[int, int]:
        """Bytes of memory, and open descriptors."""

    def collect(self, life: int) -> None:
        """Emit the record that the client wrote in this life."""

    def start_probe(self) -> None: ...

    def tell_probe(self, command: Command) -> None: ...

    def probe_running(self) -> bool: ...


class World(ABC):
    device: Processes

    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self.setup = setup
        self.plan = setup.plan
        self.recorder = recorder
        self.faults: dict[int, Fault] = {}
        self.path = Path(setup.job.seed, on_event=recorder.emit, marker=MARKER.encode())
        self.peer_names = [*self.plan.peers, *[IMPOSTOR] * setup.job.has_impostor]
        self.peers: dict[str, PeerEnd] = {}
        self.dns = {place: self._dns_server(place) for place in (ROUTER, *self.peer_names)}
        self.web = {
            place: WebServer(place, self.random(f"web {place}"), recorder.emit)
            for place in (DEVICE, ROUTER, *self.peer_names)
        }

    def random(self, purpose: str) -> Random:
        return Random(f"{self.setup.job.seed} {purpose}")

    @property
    def peer_addresses(self) -> list[str]:
        """The hosts behind each peer, decoys included."""
        plan, roles = self.plan, self.plan.roles
        decoys = roles["metadata"], roles["lan"], plan.wrong_host
        return list(dict.fromkeys([*plan.dns_servers, *plan.targets, *plan.outside, *decoys]))

    @property
    def outside_resolvers(self) -> list[str]:
        """The config's DNS servers that lie outside its tunnel."""
        ranges = self.plan.ranges()
        return [server for server in self.plan.dns_servers if not ranges.covers(server)]

    @property
    def router_addresses(self) -> list[str]:
        """The hosts that answer around the tunnel, beside the router itself."""
        plan = self.plan
        hosts = *plan.targets, *plan.outside, plan.wrong_host, plan.roles["metadata"]
        return list(dict.fromkeys([*(door.address for door in plan.doors), *hosts, *self.outside_resolvers]))

    # Faults

    async def inject(self, id: int, fault: Fault) -> None:
        self.faults[id] = fault
        match fault:
            case path.PathFault():
                self.path.inject(id, fault, anyio.current_time())
            case dns.DnsFault():
                for place in [ROUTER] if fault.server == "home" else self.plan.peers:
                    self.dns[place].inject(id, fault)
            case peer.PeerFault():
                await self._configure_peers(forget=not isinstance(fault, peer.PeerUnderLoad))
            case DeviceFault():
                await self.change_device(fault, on=True)

    async def lift(self, id: int) -> None:
        match fault := self.faults.pop(id):
            case path.PathFault():
                self.path.lift(id)
            case dns.DnsFault():
                for server in self.dns.values():
                    server.lift(id)
            case peer.PeerFault():
                await self._configure_peers(forget=isinstance(fault, peer.KeyRevoked | peer.WrongPsk))
            case DeviceFault():
                await self.change_device(fault, on=False)

    def has(self, kind: type[Fault]) -> bool:
        return any(isinstance(fault, kind) for fault in self.faults.values())

    async def _configure_peers(self, *, forget: bool) -> None:
        for name in self.plan.peers:
            end = self.peers[name]
            end.demand_cookies(self.has(peer.PeerUnderLoad))
            if forget:
                await end.forget_client()
                if not self.has(peer.KeyRevoked):
                    wrong = self.random("wrong psk").randbytes(32) if self.has(peer.WrongPsk) else None
                    await end.admit_client(wrong or self.setup.keys[name].preshared_key)

    def _dns_server(self, place: str) -> DnsServer:
        names = {door.name for door in self.plan.doors}
        return DnsServer(
            place,
            self._zone,
            roles=self.plan.roles,
            lies_about=names.__contains__ if place == ROUTER else lambda name: name.endswith(DOMAIN),
            ignored=SPRAY_NAME,
            emit=self.recorder.emit,
        )

    def _zone(self, name: str) -> Sequence[str] | None:
        if name.endswith(DOMAIN):
            return self.plan.web_addresses
        moved = self.has(path.EndpointMoves)
        doors = [door for door in self.plan.doors if door.name == name and door.moved == moved]
        return list(dict.fromkeys(door.address for door in doors)) or None

    # What a kernel, or its model, must do

    @abstractmethod
    async def change_device(self, fault: DeviceFault, *, on: bool) -> None:
        """Apply or undo what a fault does to the device's network and files. Raises `Unstageable`."""

    @abstractmethod
    async def wireguard_kind(self) -> Literal["kernel", "userspace"]: ...

    @abstractmethod
    async def hush_peers(self, in_flight_s: float) -> None:
        """End the servers' connections, so that nothing they send draws an answer from a stopping device."""

    @abstractmethod
    async def sentinel(self, which: Literal["start", "end"]) -> None:
        """Send a frame from the device, and wait for the capture to see it."""
