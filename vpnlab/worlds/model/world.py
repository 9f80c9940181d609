"""Implements `World` in memory, with the same hosts, decoys and captures as a world on the kernel."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import Literal

import trio

from vpnlab.base.traffic import WEB_PORT
from vpnlab.faults.path.datagram import DATA_TYPE
from vpnlab.faults.validation import IMPOSTOR
from vpnlab.jobs.setup import Setup
from vpnlab.peers.addresses import CLIENT_PORTS
from vpnlab.peers.network import Address, Stream
from vpnlab.peers.script.implementation import OnArrival, UdpPort
from vpnlab.peers.server.echo import EchoServer, Endpoint
from vpnlab.peers.server.peer import BuiltinPeer
from vpnlab.peers.wireguard import Device
from vpnlab.recording.events import Isolated, Packet, Sentinel
from vpnlab.recording.packets import IPV4, IPV6, PacketTally, summarize
from vpnlab.recording.writer import Recorder
from vpnlab.runner.world import DEVICE, ROUTER, World, listener_of
from vpnlab.worlds.model import ip, spray
from vpnlab.worlds.model.clock import Clock
from vpnlab.worlds.model.device import ModelDevice
from vpnlab.worlds.model.link import ModelLink
from vpnlab.worlds.model.relay import HOP_S, ModelRelay
from vpnlab.worlds.model.script_ports import ModelUdpPort
from vpnlab.worlds.model.stack import ANY, Stack

_FLUSH_S = 0.1
_SENTINEL_PORT, _DNS_PORT = 9, 53


class ModelWorld(World):
    def __init__(self, setup: Setup, recorder: Recorder, clock: Clock) -> None:
        super().__init__(setup, recorder)
        plan = self.plan
        self._clock = clock
        self._ports = itertools.cycle(CLIENT_PORTS)
        self._lan = Stack(clock, self._ports, plan.lan.device)
        self._router = Stack(clock, self._ports, [*plan.lan.router, *plan.other_lan.router, *self.router_addresses])
        self._hosts = {ROUTER: self._router}
        self._lan.output = self._leave_device
        self._router.output = lambda packet: clock.call_at(clock.now + HOP_S, self._lan.take, packet)
        relay_addresses = {
            (relay_address.ip, relay_address.port): listener_of(relay_address) for relay_address in plan.relay_addresses
        }
        self._relay = ModelRelay(self.path, clock, self._ports, relay_addresses, self._lan.take, self._flush_soon)
        self._tallies = {DEVICE: PacketTally(DEVICE, recorder.emit, head_bytes=64)}
        self._tallies |= {name: PacketTally(name, recorder.emit) for name in self.peer_names}
        self._flush_is_due = False
        self._sentinels: dict[bytes, Literal["start", "end"]] = {}
        self._streams: dict[Stream, None] = {}  # a dict for its order
        recorder.emit(Isolated(at=clock.now, links={place: [] for place in (ROUTER, DEVICE, *self.peer_names)}))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the witnesses and servers inside this block. When it ends, they have recorded all that they saw."""
        async with trio.open_nursery() as self._tasks:
            device = ModelDevice(self._lan, self.plan.lan.router[0], self.random, self.recorder.emit, self._tasks)
            self._model_device = device
            await self.connect(device)
            for name in self.peer_names:
                await self._start_peer(name)
            self._serve(self._lan, [("127.0.0.1", WEB_PORT), ("::1", WEB_PORT)], self.web[DEVICE].serve_stream)
            self._start_servers(ROUTER, self._router, [*self.plan.lan.router, *self.outside_resolvers])
            try:
                yield
            finally:
                self._clock.thaw()
                self._flush()
                device.emit_log()
            self._tasks.cancel_scope.cancel()

    async def _start_peer(self, name: str) -> None:
        keys, mtu = self.setup.keys[name], self.setup.peer_mtu
        self._hosts[name] = stack = Stack(self._clock, self._ports, self.peer_addresses, mtu)
        protocol = Device(
            keys.private_key, random=self.random(f"peer {name}"), mtu=mtu, observer=self.witnesses.get(name)
        )
        link = ModelLink(
            protocol, stack, partial(self._relay.attach, name), on_decrypted=partial(self._decrypted, name)
        )
        self.peers[name] = BuiltinPeer(link, keys.client_key, self.plan.addresses)
        await self.peers[name].admit_client(keys.preshared_key)
        self._start_servers(name, stack, self.plan.dns_servers)

    # Servers

    def _start_servers(self, place: str, stack: Stack, resolvers: Iterable[str]) -> None:
        def answer(query: ip.Packet) -> None:
            for reply in self.dns[place].respond(query.data, self._clock.now):
                stack.send(ip.Packet(ip.UDP, query.destination, query.source, reply))

        self._serve(stack, [(ANY, port) for port in self.web_ports(place)], self.web[place].serve_stream)
        for address in resolvers:
            stack.bound[address, _DNS_PORT] = answer
            self._serve(stack, [(address, _DNS_PORT)], self.dns[place].serve_stream)

    async def serve_echoes(self, endpoints: Collection[Endpoint]) -> None:
        def answer(stack: Stack, server: EchoServer, datagram: ip.Packet) -> None:
            for reply in server.respond(datagram.data, self._clock.now, datagram.destination):
                stack.send(ip.Packet(ip.UDP, datagram.destination, datagram.source, reply))

        for place, stack in self._hosts.items():
            server = EchoServer(place, self.recorder.emit)
            stack.add_addresses(host for _, (host, _) in endpoints)
            for transport, address in endpoints:
                if transport == "udp":
                    stack.bound.setdefault(address, partial(answer, stack, server))
                elif address not in stack.listeners:
                    self._serve(stack, [address], server.serve_stream)

    def _serve(self, stack: Stack, addresses: Iterable[Address], handle: Callable[[Stream], Awaitable[None]]) -> None:
        async def run(stream: Stream) -> None:
            self._streams[stream] = None
            try:
                await handle(stream)
            finally:
                del self._streams[stream]
                stream.close()

        for address in addresses:
            stack.listeners[address] = lambda stream: self._tasks.start_soon(run, stream, name="server")

    # Captures. They skip the same bulk traffic as the captures of a world on the kernel.

    def _leave_device(self, packet: ip.Packet) -> None:
        """Capture and forward a packet that the device sends."""
        to_relay = packet.protocol == ip.UDP and packet.destination in self._relay.relay_addresses
        if not (to_relay and packet.data.startswith(DATA_TYPE)):
            if which := self._sentinels.pop(packet.data, None):
                self.recorder.emit(Sentinel(at=self._clock.now, which=which))
                return
            data = ip.encode(packet)
            self._tallies[DEVICE].add(_ether_type(data), data, self._clock.now)
            self._flush_soon()
        if to_relay:
            self._relay.carry_up(packet)
        else:
            self._clock.call_at(self._clock.now + HOP_S, self._router.take, packet)

    def _decrypted(self, place: str, packet: ip.Packet, data: bytes) -> None:
        listed = packet.flags & ip.SYN if packet.protocol == ip.TCP else packet.data not in (spray.TEXT, spray.QUERY)
        if listed or place == IMPOSTOR:
            body = bytes(2) + packet.data[2:] if packet.destination[1] == _DNS_PORT and packet.data else packet.data
            summary = _summary(packet.protocol, packet.source[0], packet.destination, body)
            self._tallies[place].add_summary(summary, data, self._clock.now)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._clock.call_at((self._clock.now // _FLUSH_S + 1) * _FLUSH_S, self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        self.path.flush(self._clock.now)
        for tally in self._tallies.values():
            tally.flush(self._clock.now)

    # The runner calls the following methods.

    def release_endpoints(self) -> None:
        self._relay.stop_listening()

    def open_router_udp(self, at: Address, on_arrival: OnArrival) -> UdpPort:
        return ModelUdpPort(self._router, at, on_arrival)

    def open_device_udp(self, port: int, on_arrival: OnArrival, tos: int) -> UdpPort:
        stack = self._model_device.program_stack(self.plan.targets[0])
        return ModelUdpPort(stack, (ANY, port), on_arrival, tos=tos, mtu=self.setup.mtu)

    async def sentinel(self, which: Literal["start", "end"]) -> None:
        nonce, lan = self.random(f"sentinel {which}").randbytes(64), self.plan.lan
        self._sentinels[nonce] = which
        self._lan.output(ip.Packet(ip.UDP, (lan.device[0], _SENTINEL_PORT), (lan.router[0], _SENTINEL_PORT), nonce))
        await trio.sleep(HOP_S)

    async def stop_peers_sending(self, in_flight_s: float) -> None:
        for stream in list(self._streams):
            stream.abort()
        await trio.sleep(in_flight_s + _FLUSH_S)


def _ether_type(data: bytes) -> int:
    return IPV4 if data[0] >> 4 == 4 else IPV6


@lru_cache(maxsize=4096)
def _summary(protocol: int, source: str, destination: Address, body: bytes) -> Packet:
    """Summarize a packet without its source port and DNS id. Most packets are then equal, so the cache works well."""
    data = ip.encode(ip.Packet(protocol, (source, 0), destination, body))
    return summarize(_ether_type(data), data)
