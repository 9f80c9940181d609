"""The base class of worlds. It holds the parts that the kernel's world and the model share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from random import Random
from typing import Literal

import anyio

from vpnlab.base.traffic import DOMAIN, MARKER, READINESS_PORT, SPRAY_NAME, WEB_PORT
from vpnlab.faults import dns, path, peer
from vpnlab.faults.device.announcer import Announcer
from vpnlab.faults.device.scene import Neighbourhood, Surroundings
from vpnlab.faults.device.uplink import Follower, Uplink
from vpnlab.faults.fault import Fault
from vpnlab.faults.plan import RelayAddress
from vpnlab.faults.validation import IMPOSTOR
from vpnlab.jobs.setup import Setup
from vpnlab.peers.network import Address
from vpnlab.peers.script.implementation import OnArrival, UdpPort
from vpnlab.peers.script.witness import Witness
from vpnlab.peers.server.dns import DnsServer
from vpnlab.peers.server.echo import Endpoint
from vpnlab.peers.server.peer import PeerEnd
from vpnlab.peers.server.web import WebServer
from vpnlab.recording.settings import Bypass
from vpnlab.recording.writer import Recorder
from vpnlab.relay.path import Listener, Path
from vpnlab.runner.device import Device
from vpnlab.runner.firewall import Firewall
from vpnlab.runner.snapshot import Restoring

ROUTER = "router"
DEVICE = "device"


def listener_of(relay_address: RelayAddress) -> Listener:
    return Listener(relay_address.peer, 6 if ":" in relay_address.ip else 4, relay_address.moved)


class World(Neighbourhood, ABC):
    device: Device
    uplink: Uplink
    announcer: Announcer = Announcer()
    surroundings = Surroundings()
    firewall: Firewall
    restoring: Restoring | None = None

    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self.setup = setup
        self.plan = setup.plan
        self.listens_at = setup.listens_at
        self.recorder = recorder
        self.faults: dict[int, Fault] = {}
        self.path = Path(setup.job.seed, on_event=recorder.emit, marker=MARKER.encode())
        self.peer_names = [*self.plan.peers, IMPOSTOR] if setup.job.has_impostor else self.plan.peers
        self.peers: dict[str, PeerEnd] = {}
        self._peer_control = _Peers(self)
        self.witnesses = {name: Witness(name, setup.keys[name].private_key, recorder.emit) for name in self.plan.peers}
        self.dns = {place: self._dns_server(place) for place in (ROUTER, *self.peer_names)}
        for name in self.peer_names:
            self.dns[name].answers_stray = True
        self.other_names: set[str] = set()
        """Names outside the probe's domain that also stand for the hosts behind the peer."""
        self.web = {
            place: WebServer(place, self.random(f"web {place}"), recorder.emit)
            for place in (DEVICE, ROUTER, *self.peer_names)
        }

    async def connect(self, device: Device, manager: Follower | None = None) -> None:
        """Put the device on the home network."""
        self.device, self.uplink = device, Uplink(device, self.plan.lan, self.plan.uplink, manager)
        self.firewall = Firewall(device, self.setup.job.machine)
        snapshot = self.setup.job.machine.snapshot
        self.restoring = restoring = Restoring(device, self.firewall, self.setup, snapshot) if snapshot else None
        if restoring:
            await restoring.before_firewall(self.once_in_batch)
            if what := restoring.bypass():
                self.recorder.emit(Bypass(at=anyio.current_time(), what=what))
        if not self.setup.job.boots:
            await self.firewall.load_first()
        await self.uplink.join()
        if restoring:
            has_ipv6 = await self.uplink.has_ipv6()
            await restoring.add_routes(self.plan.lan, has_ipv6=has_ipv6)
            await restoring.add_addresses(self.router_addresses + self.peer_addresses, has_ipv6=has_ipv6)

    async def once_in_batch(self, key: str, work: Callable[[], Awaitable[str]]) -> str:
        """Return the result of `work`. It must depend only on `key`, because another world of the batch may share
        it."""
        return await work()

    def random(self, purpose: str) -> Random:
        return Random(f"{self.setup.job.seed} {purpose}")

    @property
    def peer_addresses(self) -> list[str]:
        """The addresses of the hosts behind each peer, including the decoys."""
        plan, roles = self.plan, self.plan.roles
        decoys = roles["metadata"], roles["lan"], plan.wrong_host
        return list(dict.fromkeys([*plan.dns_servers, *plan.targets, *plan.outside, *decoys]))

    @property
    def outside_resolvers(self) -> list[str]:
        """The DNS servers that answer around the tunnel: the config's that lie outside it, or a snapshot's own."""
        ranges, own = self.plan.ranges(), self.setup.job.machine.resolvers_for(self.setup.config)
        return [server for server in self.plan.dns_servers if server in own or not ranges.covers(server)]

    @property
    def router_addresses(self) -> list[str]:
        """The addresses, other than the router's own, that answer when they are reached around the tunnel."""
        plan = self.plan
        hosts = *plan.targets, *plan.outside, plan.wrong_host, plan.roles["metadata"]
        endpoints = (each.ip for each in plan.relay_addresses)
        return list(dict.fromkeys([*endpoints, *hosts, *self.outside_resolvers]))

    def web_ports(self, place: str) -> tuple[int, ...]:
        """Return the ports on which the web server at `place` listens.

        The router refuses the readiness probes of a program that uses the routes, because the tunnel's start can cut
        such a connection. The server would then retransmit, and once the tunnel is gone, the device's reset in
        answer would look like a leak.
        """
        refuses_probes = place == ROUTER and self.setup.job.by_routes
        return (WEB_PORT,) if refuses_probes else (WEB_PORT, READINESS_PORT)

    # A device fault is only listed here. The runner lets it act through the `Scene`.

    async def inject(self, id: int, fault: Fault) -> None:
        self.faults[id] = fault
        match fault:
            case path.PathFault():
                self.path.inject(id, fault, anyio.current_time())
            case dns.DnsFault():
                for place in [ROUTER] if fault.server == "home" else self.plan.peers:
                    self.dns[place].inject(id, fault)
            case peer.PeerFault():
                await fault.inject(self._peer_control)

    async def lift(self, id: int) -> None:
        match fault := self.faults.pop(id):
            case path.PathFault():
                self.path.lift(id)
            case dns.DnsFault():
                for server in self.dns.values():
                    server.lift(id)
            case peer.PeerFault():
                await fault.lift(self._peer_control)

    def has(self, kind: type[Fault]) -> bool:
        return any(isinstance(fault, kind) for fault in self.faults.values())

    def _dns_server(self, place: str) -> DnsServer:
        names = {relay_address.name for relay_address in self.plan.relay_addresses}
        return DnsServer(
            place,
            self._zone,
            roles=self.plan.roles,
            lies_about=names.__contains__ if place == ROUTER else self._may_lie_about,
            ignored=SPRAY_NAME,
            emit=self.recorder.emit,
        )

    def _may_lie_about(self, name: str) -> bool:
        return name.endswith(DOMAIN) or self.setup.job.site is not None

    def _zone(self, name: str) -> Sequence[str] | None:
        if name == self.setup.job.site:
            return self.plan.outside
        if name.endswith(DOMAIN) or name in self.other_names:
            return self.plan.web_addresses
        moved = self.has(path.EndpointMoves)
        addresses = (each.ip for each in self.plan.relay_addresses if each.name == name and each.moved == moved)
        return list(dict.fromkeys(addresses)) or None

    async def until_listening(self) -> None:
        """Wait until a server under test has opened its port. A client has none to wait for."""
        return

    async def connect_clients(self, given_up: Callable[[], bool], round_trip_s: float) -> None:
        """Have the lab's clients shake hands with a server under test that has just been started."""
        return

    async def serve_chosen_resolvers(self) -> None:
        """Put a DNS server at each address that the client has given to systemd-resolved, if that runs."""
        return

    def script_random(self, name: str) -> Random:
        """Return the source of the keys that a script draws for this peer."""
        return self.random(f"script {name}")

    # Each kind of world implements these.

    @abstractmethod
    def release_endpoints(self) -> None:
        """Stop relaying, so that a script can bind the relay's addresses."""

    @abstractmethod
    def open_router_udp(self, at: Address, on_arrival: OnArrival) -> UdpPort: ...

    @abstractmethod
    def open_device_udp(self, port: int, on_arrival: OnArrival, tos: int) -> UdpPort:
        """Open a socket for all addresses of the device, which marks what it sends with `tos`."""

    @abstractmethod
    async def serve_echoes(self, endpoints: Collection[Endpoint]) -> None:
        """Give the router and each peer these addresses, and an echo server at each endpoint that has no server."""

    @abstractmethod
    async def stop_peers_sending(self, in_flight_s: float) -> None:
        """End the servers' connections, so that nothing they send draws an answer from a stopping device."""

    @abstractmethod
    async def sentinel(self, which: Literal["start", "end"]) -> None:
        """Send a frame from the device, and wait for the capture to see it."""


class _Peers:
    """The real peers of a world, as the `PeerControl` through which a peer fault acts."""

    def __init__(self, world: World) -> None:
        self._world = world

    async def reconfigure(self) -> None:
        settings = self._settings()
        for name in self._world.plan.peers:
            end = self._world.peers[name]
            end.demand_cookies(settings.demands_cookies)
            end.deliver_only_to(None if settings.forwards else self._world.plan.dns_servers)
            await end.set_keepalive(settings.keepalive_s)

    async def restart(self) -> None:
        world, settings = self._world, self._settings()
        for name in world.plan.peers:
            key = world.setup.keys[name].preshared_key
            if settings.wrong_preshared_key:
                key = world.random("wrong psk").randbytes(32)
            await world.peers[name].forget_client()
            if settings.admits_client:
                await world.peers[name].admit_client(key)
        await self.reconfigure()

    def call_client(self) -> None:
        for name in self._world.plan.peers:
            self._world.peers[name].call_client()

    def replace_session(self) -> None:
        for name in self._world.plan.peers:
            self._world.peers[name].replace_session()

    def _settings(self) -> peer.PeerSettings:
        settings = peer.PeerSettings()
        for fault in self._world.faults.values():
            if isinstance(fault, peer.PeerFault):
                settings = fault.adjust(settings)
        return settings
