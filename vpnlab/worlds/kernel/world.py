"""`World` on real namespaces. This runs in the lab process, whose own network is the router's."""

import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_network
from itertools import product
from typing import Literal

import anyio
import asyncio_dgram
from anyio import to_thread

from vpnlab.base.traffic import HELD_PORT, KNOCK_PORT, WEB_PORT, steady_ports
from vpnlab.faults import device
from vpnlab.faults.possible import IMPOSTOR
from vpnlab.jobs.holes import is_one_host
from vpnlab.jobs.setup import Setup
from vpnlab.peers.linux.link import KernelLink
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import KernelNetwork, family_of
from vpnlab.peers.linux.tun import open_tun
from vpnlab.peers.network import Address, Stream
from vpnlab.peers.server.peer import BuiltinPeer
from vpnlab.peers.server.web import serve
from vpnlab.peers.wireguard import Device
from vpnlab.recording.events import Isolated, Sentinel, Stall
from vpnlab.recording.packets import PacketTally
from vpnlab.recording.writer import Recorder
from vpnlab.relay.udp import Relay
from vpnlab.runner.world import DEVICE, ROUTER, World, listener_of
from vpnlab.worlds.kernel.device import mounts, stand_ins
from vpnlab.worlds.kernel.device.agent import Agent
from vpnlab.worlds.kernel.device.device import KernelDevice
from vpnlab.worlds.kernel.device.network_faults import DeviceNetwork
from vpnlab.worlds.kernel.device.own_files import own_files
from vpnlab.worlds.kernel.network import links, neighbour
from vpnlab.worlds.kernel.network.icmp import send_port_unreachable
from vpnlab.worlds.kernel.network.wireguard_go import WireguardGo
from vpnlab.worlds.kernel.witnesses import capture
from vpnlab.worlds.kernel.witnesses.tap import Tap

_PEER_ADDRESS = ("127.0.0.1", 51820)
_TICK_S = 0.1
_STALL_S = 0.1
_SENTINEL_WAIT_S = 5
_IPV6_LEAST_MTU = 1280


class KernelWorld(World):
    def __init__(self, setup: Setup, recorder: Recorder, callers_network: int, tap: Tap | None = None) -> None:
        """Builds the namespaces, and so must come before the event loop and any thread."""
        super().__init__(setup, recorder)
        self._tap = tap
        folders = setup.job.client_dir, os.path.dirname(setup.job.config_path or "")
        mounts.build_files(self.plan.lan.router[0], own_files(folders))
        stand_ins.install()
        self._agent = Agent()
        self._networks = {ROUTER: NetworkNamespace.current(), DEVICE: self._agent.network}
        self._networks |= {name: NetworkNamespace.create() for name in self.peer_names}
        router, ours = self._networks[ROUTER], self._networks[DEVICE]
        for network in self._networks.values():
            links.reset_settings(network)
        links.join(router, ours)
        recorder.emit(Isolated(at=time.monotonic(), links=links.prove_isolated(self._networks, callers_network)))

        links.set_up_hosts(router, self.router_addresses)
        links.set_up_router(router, (self.plan.lan, self.plan.other_lan), filter(is_one_host, self.plan.named_hosts))
        with links.netlink(ours) as ip:
            ip.link("set", index=links.LOOPBACK_INDEX, state="up")
            links.join_lan(ip, self.plan.lan)
        for name in self.peer_names:
            links.set_up_hosts(self._networks[name], self.peer_addresses)
        self._device_network = DeviceNetwork(self.plan, ours, router)
        self._captures: list[capture.Capture] = []
        self._streams: set[Stream] = set()
        self._sentinels: dict[bytes, anyio.Event] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The witnesses and servers are up inside this block, and have said all they saw after it."""
        router, emit = self._networks[ROUTER], self.recorder.emit
        self._visit = anyio.CancelScope()
        async with anyio.create_task_group() as self._tasks:
            with ExitStack() as stack:
                self.device = self._device = KernelDevice(self._agent, self.setup, emit, self._tasks)
                stack.callback(self._device.emit_log)
                if self._tap:
                    self._tap.open(router, links.ROUTER_LINK)
                    stack.callback(self._tap.close)
                bulk, tally = (
                    capture.wireguard_data(self.plan.doors),
                    PacketTally(DEVICE, emit, head_bytes=64),
                )
                self._watch(stack, capture.Capture(router, links.ROUTER_LINK, bulk, tally, self._on_sentinel))
                relay = Relay(self.path, on_reject=partial(send_port_unreachable, router), idle_s=86400)
                stack.enter_context(relay)
                for name in self.peer_names:
                    await self._start_peer(name, stack)
                    relay.add_target(name, _PEER_ADDRESS, self._networks[name].socket)
                for door in self.plan.doors:
                    relay.listen(self._bind_udp(ROUTER, (door.address, door.port)), listener_of(door))
                self._serve_web(DEVICE, [("127.0.0.1", WEB_PORT), ("::1", WEB_PORT)])
                self._serve_web(ROUTER, [("::", WEB_PORT), ("::", KNOCK_PORT)])
                await self._serve_dns(ROUTER, [*self.plan.lan.router, *self.outside_resolvers])
                self._tasks.start_soon(self._tick)
                yield
                self._captures.clear()  # closing them flushes them for the last time
            self._tasks.cancel_scope.cancel()

    async def _start_peer(self, name: str, stack: ExitStack) -> None:
        network, keys, addresses = self._networks[name], self.setup.keys[name], self.plan.addresses
        mtu = max(self.setup.mtu, _IPV6_LEAST_MTU)
        if self.setup.job.peer == "wireguard-go":
            self.peers[name] = outside = WireguardGo(keys, addresses)
            await outside.start(network, _PEER_ADDRESS[1], mtu)
            if self._tap:
                self._tap.log_keys(keys)
        else:
            with network.entered():
                tun_fd = open_tun(links.PEER_LINK, mtu=mtu, addresses=[], routes=list(map(ip_network, addresses)))
            random = self.random(f"peer {name}")
            random = self._tap.watching(random, keys) if self._tap else random
            protocol = Device(keys.private_key, random=random, mtu=mtu)
            link = KernelLink(protocol, tun_fd, partial(self._bind_udp, name, _PEER_ADDRESS), lambda _: None)
            stack.callback(link.close)
            self.peers[name] = BuiltinPeer(link, keys.client_key, addresses)
        tally = PacketTally(name, self.recorder.emit)
        bulk = [] if name == IMPOSTOR else [*capture.tcp_without_syn(), *capture.spray()]
        self._watch(stack, capture.Capture(network, links.PEER_LINK, bulk, tally))
        await self.peers[name].admit_client(keys.preshared_key)
        self._serve_web(name, [("::", WEB_PORT), ("::", KNOCK_PORT)])
        await self._serve_dns(name, self.plan.dns_servers)
        if self.setup.job.client.may_use_routes:
            self._swallow_spray(network, stack)

    def _swallow_spray(self, network: NetworkNamespace, stack: ExitStack) -> None:
        """Resets and ICMP errors in answer to it would double the load, and show nothing."""
        ports = steady_ports(self.plan.ports)
        for address, port, kind in product(self.plan.targets, ports, (socket.SOCK_DGRAM, socket.SOCK_STREAM)):
            sink = stack.enter_context(network.socket(family_of(address), kind))
            capture.attach_filter(sink, [[]])
            with suppress(OSError):  # a server has that port, or UDP has no listening
                sink.bind((address, port))
                sink.listen()
        # The kernel completes the held connections and takes their few bytes, with nobody accepting.
        stack.callback(KernelNetwork(network.socket).listen(("::", HELD_PORT)).close)

    def _watch(self, stack: ExitStack, witness: capture.Capture) -> None:
        self._captures.append(witness)
        stack.callback(witness.close)

    def _bind_udp(self, place: str, address: Address) -> socket.socket:
        sock = self._networks[place].socket(family_of(address[0]), socket.SOCK_DGRAM)
        sock.bind(address)
        return sock

    def _serve_web(self, place: str, addresses: Sequence[Address]) -> None:
        for address in addresses:
            listener = KernelNetwork(self._networks[place].socket).listen(address)
            self._tasks.start_soon(serve, listener, self.web[place].serve_stream, self._streams)

    async def _serve_dns(self, place: str, addresses: Sequence[str]) -> None:
        async def answer(stream: asyncio_dgram.aio.DatagramServer) -> None:
            while True:
                with suppress(OSError):  # an ICMP error about an earlier answer
                    data, asker = await stream.recv()
                    for reply in self.dns[place].respond(data, anyio.current_time()):
                        await stream.send(reply, asker)

        for address in dict.fromkeys(addresses):
            self._tasks.start_soon(answer, await asyncio_dgram.from_socket(self._bind_udp(place, (address, 53))))
            listener = KernelNetwork(self._networks[place].socket).listen((address, 53))
            self._tasks.start_soon(serve, listener, self.dns[place].serve_stream, self._streams)

    async def _tick(self) -> None:
        due = anyio.current_time()
        while True:
            due += _TICK_S
            await anyio.sleep_until(due)
            if (now := anyio.current_time()) - due > _STALL_S:
                self.recorder.emit(Stall(at=due, until=now))
                due = now
            for witness in self._captures:
                witness.flush()

    def _on_sentinel(self, data: bytes) -> bool:
        if seen := self._sentinels.pop(data, None):
            seen.set()
        return seen is not None

    async def sentinel(self, which: Literal["start", "end"]) -> None:
        nonce, seen = os.urandom(64), anyio.Event()
        self._sentinels[nonce] = seen
        # If the client has taken the link away, no sentinel is seen, and the judge says so.
        with suppress(OSError), anyio.move_on_after(_SENTINEL_WAIT_S):
            if self.has(device.LinkDrop):
                await to_thread.run_sync(self._device_network.raise_link)
            with self._networks[DEVICE].socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sock:
                sock.sendto(nonce, (links.DEVICE_LINK, capture.SENTINEL, 0, 0, b"\xff" * 6))
            await seen.wait()
            self.recorder.emit(Sentinel(at=anyio.current_time(), which=which))

    async def change_device(self, fault: device.DeviceFault, *, on: bool) -> None:
        match fault:
            case device.DnsChange() if on:
                self._resolv_conf = mounts.RESOLV_CONF.read_bytes()
                mounts.RESOLV_CONF.write_text(f"nameserver {self.plan.lan.router[0]}\n")
            case device.DnsChange():
                mounts.RESOLV_CONF.write_bytes(self._resolv_conf)
            case device.ConfigsVanish():
                self._device.remove_configs() if on else self._device.write_configs()
            case device.LanToTunnelAddress() if on:
                for address in self.plan.addresses:
                    await to_thread.run_sync(self._device_network.route_to_device, address)
                self._visit = anyio.CancelScope()
                self._tasks.start_soon(self._send_as_neighbour, self._visit)
            case device.LanToTunnelAddress():
                self._visit.cancel()
            case _:
                await to_thread.run_sync(self._device_network.change, fault, on)

    async def _send_as_neighbour(self, scope: anyio.CancelScope) -> None:
        with scope:
            networks = self._networks[DEVICE], self._networks[ROUTER]
            await neighbour.visit(self.plan.addresses, *networks, self.recorder.emit)

    async def hush_peers(self, in_flight_s: float) -> None:
        def mute() -> None:
            for name in self.peer_names:
                with links.netlink(self._networks[name]) as ip:
                    for address in self.plan.addresses:
                        ip.route("replace", dst=str(ip_network(address)), type="blackhole")

        self._visit.cancel()
        for stream in list(self._streams):
            stream.abort()
        if self.setup.job.client.entry == "routes":
            await to_thread.run_sync(mute)
        await anyio.sleep(in_flight_s + _TICK_S)

    async def wireguard_kind(self) -> Literal["kernel", "userspace"]:
        with self._networks[DEVICE].entered():
            has_links = len(socket.if_nameindex()) > 2
        in_kernel = has_links and await to_thread.run_sync(self._device_network.has_kernel_wireguard)
        return "kernel" if in_kernel else "userspace"
