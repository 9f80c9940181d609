"""A `Host` in memory, for running the reference client on trio's virtual clock.

Handshakes and timers are the real protocol's. A dial or a DNS query first makes a round trip through
the tunnel's devices, so it stalls when the tunnel does. After that, streams are plain queues.
"""

import errno
import itertools
import json
import math
import random
import struct
from contextlib import closing, contextmanager, suppress
from ipaddress import ip_network

import anyio
import trio
import trio.testing
from dnslib import QTYPE, RR, DNSRecord

from vpnlab.peers.config import encode_key
from vpnlab.peers.network import send_all
from vpnlab.peers.tunnel.client import Client
from vpnlab.peers.tunnel.options import parse_options
from vpnlab.peers.tunnel.plugins import OneConfig, load_plugin
from vpnlab.peers.wireguard import Deliver, Device, Send, public_key

CLIENT_KEY = bytes(range(32))
WEB = "203.0.113.80"


def on_virtual_clock(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def peer_key(number):
    return bytes([number]) * 32


def peer_section(number, endpoint=None, allowed="0.0.0.0/0, ::/0"):
    return (
        f"[Peer]\nPublicKey = {encode_key(public_key(peer_key(number)))}\n"
        f"Endpoint = {endpoint or f'192.0.2.{number}'}:51820\nAllowedIPs = {allowed}\n"
    )


def config_text(number=1, **peer):
    interface = f"PrivateKey = {encode_key(CLIENT_KEY)}\nAddress = 10.9.0.2/24, fd09::2/64\nDNS = 10.9.0.1\n"
    return f"[Interface]\n{interface}{peer_section(number, **peer)}"


class Queue:
    def __init__(self):
        self._in, self._out = trio.open_memory_channel(math.inf)
        self.put, self.get = self._in.send_nowait, self._out.receive


class End:
    """One end of a connection. It takes at most 1,000 bytes a send."""

    local = ("127.0.0.1", 1)

    def __init__(self):
        self.inbox, self.other, self.closed = Queue(), None, False

    async def receive(self):
        item = await self.inbox.get()
        if isinstance(item, OSError):
            raise item
        if not item:
            self.inbox.put(item)
        return item

    async def send(self, data):
        await trio.lowlevel.checkpoint()
        self.other.inbox.put(data[:1000])
        return len(data[:1000])

    def send_eof(self):
        self.other.inbox.put(b"")

    def close(self):
        if not self.closed:
            self.closed = True
            self.send_eof()

    def abort(self):
        if not self.closed:
            self.closed = True
            self.other.inbox.put(ConnectionResetError(errno.ECONNRESET, "reset"))


def pair():
    one, other = End(), End()
    one.other, other.other = other, one
    return one, other


async def read_all(stream):
    data = b""
    while more := await stream.receive():
        data += more
    return data


async def serve_page(stream):
    stream.other.inbox.put(b"page for " + await stream.receive())
    stream.close()


class Link:
    def __init__(self, host, device, on_notice):
        self.host, self.device, self.on_notice = host, device, on_notice
        self.port, self.closed = next(host.ports), False
        self.echoes = {}
        self._sleep = trio.CancelScope()
        host.tasks.start_soon(self._keep_time)

    def initiate(self, peer):
        self.perform(self.device.initiate(peer, trio.current_time()))

    def rebind(self):
        self.port = next(self.host.ports)

    def close(self):
        self.closed = True

    def perform(self, actions):
        self._sleep.cancel()
        for action in actions:
            if self.closed:
                return
            if isinstance(action, Send):
                self.host.tasks.start_soon(self._carry, action.data, self.port, action.to)
            elif isinstance(action, Deliver):
                self.echoes[action.packet[20:]].set()
            else:
                self.on_notice(action)

    async def round_trip(self, to):
        token = len(self.echoes).to_bytes(4)
        echoed = self.echoes[token] = trio.Event()
        packet = struct.pack("!BxH8x4B4B", 0x45, 24, 10, 9, 0, 2, *map(int, to.split("."))) + token
        while not echoed.is_set():
            self.perform(self.device.send_packet(packet, trio.current_time()))
            with trio.move_on_after(1):
                await echoed.wait()

    async def _carry(self, data, port, to):
        host = self.host
        host.initiations += data[0] == 1
        await trio.sleep(host.delay_s)
        peer = host.peers.get(to[0])
        if peer is None or host.silent or port in host.dead_ports:
            return
        actions = peer.receive_datagram(data, ("192.168.1.10", port), trio.current_time())
        for packet in [action.packet for action in actions if isinstance(action, Deliver)]:
            echo = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            actions += peer.send_packet(echo, trio.current_time())
        await trio.sleep(host.delay_s)
        for action in actions:
            if isinstance(action, Send) and action.to[1] == self.port:
                self.perform(self.device.receive_datagram(action.data, to, trio.current_time()))

    async def _keep_time(self):
        while not self.closed:
            wake_at = self.device.wake_at
            with trio.CancelScope() as self._sleep:
                await trio.sleep_until(math.inf if wake_at is None else wake_at)
                self.perform(self.device.handle_timer(trio.current_time()))


class Network:
    """Through `link`, or around the tunnel without one."""

    def __init__(self, host, link=None):
        self.host, self.link = host, link

    async def connect(self, to):
        (self.host.dialled if self.link else self.host.around).append(to[0])
        if self.link:
            await self.link.round_trip(WEB if ":" in to[0] else to[0])
        if to[0] not in self.host.servers:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        ours, theirs = pair()
        self.host.tasks.start_soon(self._serve, self.host.servers[to[0]], theirs)
        return ours

    async def _serve(self, server, stream):
        try:
            await server(stream)
        except OSError:
            stream.abort()

    def datagrams(self, to):
        if not self.link:
            self.host.around.append(to[0])
        return Dns(self.host, self.link)


class Dns:
    def __init__(self, host, link):
        self.host, self.link = host, link

    def send(self, data):
        self.query = data
        if self.link and not hasattr(self, "answers"):
            self.answers = Queue()
            self.host.tasks.start_soon(self._answer)

    async def _answer(self):
        with trio.move_on_after(10):
            await self.link.round_trip("10.9.0.1")
            reply = DNSRecord.parse(self.query).reply()
            name = str(reply.q.qname)
            for address in self.host.zone.get(name.rstrip("."), []):
                kind = "AAAA" if ":" in address else "A"
                if QTYPE[reply.q.qtype] == kind:
                    reply.add_answer(*RR.fromZone(f"{name} 0 {kind} {address}"))
            self.answers.put(bytes(reply.pack()))

    async def receive(self):
        return await self.answers.get()

    def close(self):
        pass


class Program:
    def __init__(self, host, main):
        self._done, self._scope = trio.Event(), trio.CancelScope()
        host.tasks.start_soon(self._run, host, main)

    async def _run(self, host, main):
        with self._scope:
            self._code = await main(host) or 0
        self._done.set()

    async def wait(self):
        await self._done.wait()
        return self._code

    def send_signal(self, number):
        self._code = 128 + number
        self._scope.cancel()

    def close(self):
        self._scope.cancel()


class FakeHost:
    """Peers 1 to 3 are at 192.0.2.1 to 192.0.2.3. The program is an async function of the host."""

    local = ("127.0.0.1", 1080)

    def __init__(self):
        self.random = random.Random(1)
        self.network, self.sealed_network = Network(self), self
        self.ports = itertools.count(40000)
        self.peers = {f"192.0.2.{number}": self._peer(number) for number in (1, 2, 3)}
        self.delay_s, self.silent, self.dead_ports = 0.01, False, set()
        self.servers, self.zone, self.home_zone = {WEB: serve_page}, {"web.test": [WEB]}, {}
        self.links, self.dialled, self.around, self.warnings, self.started = [], [], [], [], []
        self.initiations, self.lines = 0, None
        self.signals, self._backlog = Queue(), Queue()
        self.accept = self._backlog.get

    def _peer(self, number):
        device = Device(peer_key(number), random=random.Random(number + 1))
        device.add_peer(public_key(CLIENT_KEY), allowed_ips=[ip_network("10.9.0.2/32")])
        return device

    def run(self, program, *flags, config=None, client=Client, beside=None):
        """The client's exit code. `beside` runs from the start, as the world's doing."""
        source = [] if "--tunnel" in flags else ["--wireguard", "wg0.conf"]
        options = parse_options([*source, *flags, "--out", "record", "--", "program"])
        plugin = OneConfig("wg0.conf", config or config_text()) if source else load_plugin(options)
        self._main = program

        async def main():
            with trio.fail_after(3600):
                async with trio.open_nursery() as self.tasks:
                    if beside:
                        self.tasks.start_soon(beside)
                    code = await client(options, plugin, self).run()
                    self.ended_at = trio.current_time()
                    self.tasks.cancel_scope.cancel()
            return code

        return on_virtual_clock(main)

    def fields(self, kind):
        return [line.get("fields") for line in self.lines if line["type"] == kind]

    def facts(self, conn):
        return [line["type"] for line in self.lines if line.get("conn") == conn]

    # What the program does.

    def connect(self):
        ours, theirs = pair()
        self._backlog.put(theirs)
        return ours

    async def socks(self, target=WEB):
        """The proxy's reply code, and the stream."""
        stream = self.connect()
        await send_all(stream, b"\x05\x01\x00")
        assert await stream.receive() == b"\x05\x00"
        await send_all(stream, b"\x05\x01\x00\x03" + bytes([len(target)]) + target.encode() + b"\x00\x50")
        return (await stream.receive())[1], stream

    async def fetch(self, target=WEB, timeout_s=3):
        """Whether a fresh page came."""
        token = b"%d" % self.random.getrandbits(32)
        with trio.move_on_after(timeout_s), suppress(ConnectionResetError):
            code, stream = await self.socks(target)
            with closing(stream):
                if code == 0:
                    await send_all(stream, token)
                    return await read_all(stream) == b"page for " + token
        return False

    async def seconds_to_recover(self, most_s=60):
        start = trio.current_time()
        with trio.move_on_after(most_s):
            while not await self.fetch(timeout_s=0.5):
                await trio.sleep(0.1)
            return trio.current_time() - start
        return math.inf

    # What the client sees.

    def listen(self, at):
        return self

    def close(self):
        pass

    def wall_time(self):
        return 1_700_000_000 + anyio.current_time()

    async def look_up(self, name):
        self.around.append(name)
        await trio.sleep(0.01)
        if name not in self.home_zone:
            raise OSError("Name or service not known")
        return self.home_zone[name]

    @contextmanager
    def open_tunnel(self, config, device, on_notice):
        with closing(Link(self, device, on_notice)) as link:
            link.keys = (config.private_key, config.peers[0].public_key)
            assert link.keys not in [other.keys for other in self.links if not other.closed]
            self.links.append(link)
            yield link, Network(self, link)

    def start_program(self, command, variables):
        self.started.append(trio.current_time())
        self.variables = variables
        return Program(self, self._main if command[0] == "program" else lambda host: trio.sleep_forever())

    async def next_signal(self):
        return await self.signals.get()

    @contextmanager
    def open_record(self, path):
        self.lines = []
        yield lambda line: self.lines.append(json.loads(line))

    def warn(self, message):
        self.warnings.append(message)
