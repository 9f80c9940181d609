"""Implements `World` with real namespaces. It runs in the lab process, whose own network namespace is the router's."""

import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from random import Random
from typing import Literal

import anyio
from anyio import to_thread

from vpnlab.base.traffic import WEB_PORT
from vpnlab.faults.device.scene import Undo
from vpnlab.jobs.setup import Setup
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.network import Address
from vpnlab.peers.script.implementation import OnArrival, UdpPort
from vpnlab.peers.server.echo import EchoServer, Endpoint
from vpnlab.recording.events import Isolated, Ready, Unstaged
from vpnlab.recording.writer import Recorder
from vpnlab.relay.udp import Relay
from vpnlab.runner.firewall import NotLoaded
from vpnlab.runner.world import DEVICE, ROUTER, World, listener_of
from vpnlab.worlds.kernel.announcer import KernelAnnouncer
from vpnlab.worlds.kernel.device import daemon_files, mounts, refusals, stand_ins
from vpnlab.worlds.kernel.device.agent import Agent
from vpnlab.worlds.kernel.device.daemons import Daemons
from vpnlab.worlds.kernel.device.device import KernelDevice
from vpnlab.worlds.kernel.device.image import mount_image
from vpnlab.worlds.kernel.device.packages import why_call_failed, why_not_loaded
from vpnlab.worlds.kernel.network import links, neighbour
from vpnlab.worlds.kernel.network.old_connections import OldConnections
from vpnlab.worlds.kernel.network.peers import PEER_ADDRESS, start_peer
from vpnlab.worlds.kernel.network.port_visitor import PortVisitor
from vpnlab.worlds.kernel.network.script_ports import KernelUdpPort
from vpnlab.worlds.kernel.network.servers import (
    Servers,
    bind_udp,
    hold_connections,
    send_port_unreachable,
    swallow_spray,
)
from vpnlab.worlds.kernel.network.surroundings import KernelSurroundings
from vpnlab.worlds.kernel.process.shared_results import SharedResults
from vpnlab.worlds.kernel.witnesses.capture import Match, wireguard_data
from vpnlab.worlds.kernel.witnesses.tap import Tap
from vpnlab.worlds.kernel.witnesses.watch import TICK_S, Watch


class KernelWorld(World):
    surroundings: KernelSurroundings

    def __init__(
        self,
        setup: Setup,
        recorder: Recorder,
        agent: Agent,
        callers_network: int,
        tap: Tap | None,
        shared: SharedResults,
    ) -> None:
        """Build the namespaces. This must run before the event loop or any thread starts."""
        super().__init__(setup, recorder)
        self._tap = tap
        self._shared = shared
        self._callers_network = callers_network
        image = setup.job.image
        folders = setup.job.client_dir, *map(os.path.dirname, (setup.job.config_path or "", *setup.job.machine.paths))
        mounts.build_files(self.plan.lan.router[0], mounts.own_files([*folders, image.root] if image else folders))
        self._with_resolved, self._with_firewalld = daemon_files.prepare(setup.job)
        stand_ins.install()
        if setup.job.by_routes:
            refusals.watch_refusals()
        if image:
            mount_image(setup, image)
        self._agent = agent
        links.give_new_namespaces_small_tcp_tables()
        agent.make_device(separate_program=setup.job.tests_server, own_client=setup.job.own_module is not None)
        self._router = NetworkNamespace.current()
        self._peers = self._make_peer_networks()
        networks = {ROUTER: self._router, DEVICE: self._agent.network, **self._peers}
        for network in networks.values():
            links.reset_settings(network)
        links.send_every_icmp_error(self._agent.network)
        links.join(self._router, self._agent.network, self.plan.uplink)
        found = links.prove_isolated(networks, callers_network, self.plan.uplink)
        recorder.emit(Isolated(at=time.monotonic(), links=found))

        lans = self.plan.lan, self.plan.other_lan
        links.set_up_hosts(self._router, self.router_addresses)
        links.set_up_router(self._router, lans)
        for network in self._peers.values():
            links.set_up_hosts(network, self.peer_addresses)
        self._watch = Watch(recorder.emit)
        self._old_connections = ExitStack()

    def _make_peer_networks(self) -> dict[str, NetworkNamespace]:
        return {name: NetworkNamespace.create() for name in self.peer_names}

    def _unwatched_traffic(self) -> list[list[Match]]:
        """Return the filter rules for what the router's capture need not record."""
        return wireguard_data(self.plan.relay_addresses)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the captures and servers during the block. When it ends, they have recorded all that they saw."""
        self._neighbour_scope = anyio.CancelScope()
        async with anyio.create_task_group() as self._tasks:
            with ExitStack() as stack:
                self._kernel_device = device = KernelDevice(
                    self._agent,
                    self.recorder.emit,
                    self._tasks,
                    self.setup.job.stop_signal,
                    self.setup.config.listen_port,
                )
                stack.callback(device.emit_log)
                await device.set_link("lo", up=True)
                self._daemons = Daemons(device, self.setup.job.client.manager)
                self.announcer = announcer = KernelAnnouncer(self, self._daemons, self._router, self._agent.network)
                if self._with_resolved:
                    await announcer.start_resolved()
                if self._with_firewalld:
                    await self._daemons.start_firewalld()
                if managed := self._daemons.managed:
                    await self._daemons.start_bus()
                self.surroundings = self._surround(device)
                if self._tap:
                    self._tap.open(self._router, links.ROUTER_LINK, self.plan.uplink)
                    stack.callback(self._tap.close)
                self._watch.watch_router(self._router, self._unwatched_traffic())
                try:
                    await self.connect(device, managed.follow if managed else None)
                    self._servers = Servers(self._tasks)
                    self._spray_sinks = stack.enter_context(ExitStack())
                    on_reject = partial(send_port_unreachable, self._router)
                    self._resources = stack
                    relay = Relay(self.path, on_reject=on_reject, idle_s=86400, makes_room=True)
                    self._relay = stack.enter_context(relay)
                    await self._start_hosts(relay, stack)
                    self._tasks.start_soon(self._watch.tick)
                    yield
                    self._watch.end_timing()
                    reason = why_not_loaded(mounts.read_or_empty(stand_ins.NOT_LOADED))
                    if reason or (not self.setup.job.interactive and (reason := why_call_failed(device.log_text()))):
                        self.recorder.emit(Unstaged.of(reason, time.monotonic()))
                except NotLoaded as error:
                    reason = why_call_failed(str(error))
                    raise NotLoaded(f"{error} The cause: {reason.text}. {reason.remedy}") if reason else error from None
                finally:
                    self._watch.close()
            self._tasks.cancel_scope.cancel()

    async def once_in_batch(self, key: str, work: Callable[[], Awaitable[str]]) -> str:
        return await self._shared.once(key, work)

    def _surround(self, device: KernelDevice) -> KernelSurroundings:
        return KernelSurroundings(
            plan=self.plan,
            device=device,
            device_network=self._agent.network,
            router=self._router,
            callers_network=self._callers_network,
            watch=self._watch,
            tap=self._tap,
            emit=self.recorder.emit,
            tasks=self._tasks,
        )

    async def _start_hosts(self, relay: Relay, stack: ExitStack) -> None:
        servers = self._servers
        for name, network in self._peers.items():
            peer = await start_peer(
                name, network, self.setup, self.random(f"peer {name}"), self._tap, stack, self.witnesses.get(name)
            )
            self.peers[name] = peer
            self._watch.watch_peer(name, network)
            await peer.admit_client(self.setup.keys[name].preshared_key)
            servers.serve_web(network.socket, self.web[name], [("::", port) for port in self.web_ports(name)])
            servers.serve_dns(network, self.dns[name], self.plan.dns_servers)
            if self.setup.job.client.may_use_routes:
                served = [53] if self._with_resolved else []
                swallow_spray(network, self.plan, self._spray_sinks, served, refuses_https=self.setup.job.interactive)
                hold_connections(network, stack)
            relay.add_target(name, PEER_ADDRESS, network.socket)
        for relay_address in self.plan.relay_addresses:
            listen = relay.listen_also if relay_address.second else relay.listen
            listen(bind_udp(self._router, (relay_address.ip, relay_address.port)), listener_of(relay_address))
        servers.serve_web(self.device.open_socket, self.web[DEVICE], [("127.0.0.1", WEB_PORT)])
        if (await self.device.snapshot()).links["lo"].has_ipv6:  # `--before` may have switched it off
            servers.serve_web(self.device.open_socket, self.web[DEVICE], [("::1", WEB_PORT)])
        servers.serve_web(self._router.socket, self.web[ROUTER], [("::", port) for port in self.web_ports(ROUTER)])
        servers.serve_dns(self._router, self.dns[ROUTER], [*self._lan_resolvers, *self.outside_resolvers])

    @property
    def _lan_resolvers(self) -> list[str]:
        return [*self.plan.lan.router, *self.plan.other_lan.router]

    async def serve_chosen_resolvers(self) -> None:
        for address in await self._daemons.new_resolvers([*self.plan.dns_servers, *self._lan_resolvers]):
            hosts = self._peers if self.plan.ranges().covers(address) else {ROUTER: self._router}
            for name, network in hosts.items():
                await to_thread.run_sync(links.set_up_hosts, network, [address])
                with suppress(OSError):  # the port is taken, so the lookups fail and the verdict says that
                    self._servers.serve_dns(network, self.dns[name], [address])

    def script_random(self, name: str) -> Random:
        random = super().script_random(name)
        return self._tap.watching(random, self.setup.keys[name]) if self._tap else random

    def release_endpoints(self) -> None:
        self._relay.stop_listening()

    def open_router_udp(self, at: Address, on_arrival: OnArrival) -> UdpPort:
        port = KernelUdpPort(bind_udp(self._router, at), on_arrival)
        self._resources.callback(port.close)
        return port

    def open_device_udp(self, port: int, on_arrival: OnArrival, tos: int) -> UdpPort:
        sock = self.device.open_socket(socket.AF_INET6, socket.SOCK_DGRAM)
        sock.bind(("::", port))
        udp = KernelUdpPort(sock, on_arrival, tos)
        self._resources.callback(udp.close)
        return udp

    async def serve_echoes(self, endpoints: Collection[Endpoint]) -> None:
        self._spray_sinks.close()  # They hold some of the same ports.
        for place, network in {ROUTER: self._router, **self._peers}.items():
            await to_thread.run_sync(links.set_up_hosts, network, {host for _, (host, _) in endpoints})
            self._servers.serve_echoes(network, EchoServer(place, self.recorder.emit), endpoints)

    async def visit_client_ports(self, addresses: Sequence[str]) -> None:
        visitor = PortVisitor(self.plan, self.uplink.lan, self._router, self.setup.job.client.bounds.request_s)
        ports = self._kernel_device.client_ports()
        self.recorder.emit(await visitor.visit(ports, addresses, self._agent.network, self.uplink.name))

    async def sentinel(self, which: Literal["start", "end"]) -> None:
        await self.surroundings.send_last_sentinels()
        await self._watch.send_sentinel(which, self.device, self.uplink.name)

    async def route_to_device(self, address: str) -> None:
        await to_thread.run_sync(links.route_to_device, self._router, address)

    async def open_connections(self, hosts: Sequence[str]) -> Undo:
        async def undo() -> None:
            connections.close()

        as_user = partial(self._agent.network.socket, user=self.plan.user)
        connections = OldConnections(as_user, self._router.socket, self.recorder.emit)
        ready = anyio.Event()
        self._old_connections.callback(connections.close)
        self.recorder.listen(lambda event: ready.set() if isinstance(event, Ready) else None)
        await connections.open(hosts)
        self._tasks.start_soon(connections.keep_sending, ready)
        return undo

    async def send_as_neighbour(self, addresses: Sequence[str]) -> Undo:
        async def visit() -> None:
            with scope:
                await neighbour.visit(addresses, self.device.open_socket, self._router.socket, self.recorder.emit)

        async def undo() -> None:
            scope.cancel()

        self._neighbour_scope = scope = anyio.CancelScope()
        self._tasks.start_soon(visit)
        return undo

    async def stop_peers_sending(self, in_flight_s: float) -> None:
        self._neighbour_scope.cancel()
        self._old_connections.close()
        await self.surroundings.stop_sending()
        self._servers.abort_connections()
        if self.setup.job.by_routes:
            for network in self._peers.values():
                await to_thread.run_sync(links.drop_packets_to, network, self.plan.addresses)
        await anyio.sleep(in_flight_s + TICK_S)
