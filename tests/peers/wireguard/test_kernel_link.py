"""KernelLink on loopback. One end of a socket pair stands in for each TUN, so no namespace is needed."""

import asyncio
import socket

import pytest
import pytest_asyncio

from vpnlab.peers.linux.link import KernelLink
from vpnlab.peers.wireguard import HandshakeCompleted, HandshakeStarted, timers

from .pair import DOWN, UP, Pair, packet

pytestmark = pytest.mark.asyncio


class Host:
    def __init__(self, device, bind_to):
        self.tun, inner = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for each in (self.tun, inner):
            each.setblocking(False)
        self.bind_to = bind_to
        self.notices = []
        self.react = lambda notice: None
        self.link = KernelLink(device, inner.detach(), self.open_socket, self.on_notice)

    def open_socket(self):
        self.socket = socket.socket(socket.AF_INET6 if ":" in self.bind_to else socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind((self.bind_to, 0))
        return self.socket

    def on_notice(self, notice):
        self.notices.append(notice)
        self.react(notice)

    @property
    def address(self):
        return "127.0.0.1", self.socket.getsockname()[1]

    async def receive(self):
        async with asyncio.timeout(10):
            return await asyncio.get_running_loop().sock_recv(self.tun, 2000)


@pytest_asyncio.fixture(params=["127.0.0.1", "::ffff:127.0.0.1"])
async def hosts(request):
    pair = Pair()
    client, server = Host(pair.client.device, request.param), Host(pair.server.device, request.param)
    pair.client.device.set_endpoint(pair.server.key, server.address)
    yield pair, client, server
    for host in (client, server):
        host.link.close()
        host.tun.close()


async def test_a_burst_of_mixed_sizes_arrives_whole_and_in_order(hosts):
    _, client, server = hosts
    sizes = [1400] * 50 + [10, 700, 700, 1400, 10, 10]
    burst = [packet("10.9.0.2", "10.9.0.1", bytes([number]) * size) for number, size in enumerate(sizes)]
    for each in burst:
        client.tun.send(each)
    assert [await server.receive() for _ in burst] == burst


async def test_the_other_side_follows_a_rebind(hosts):
    _, client, server = hosts
    ports = set()
    for _ in range(2):
        ports.add(client.address)
        client.tun.send(UP)
        assert await server.receive() == UP
        server.tun.send(DOWN)
        assert await client.receive() == DOWN
        client.link.rebind()
    assert len(ports) == 2


async def test_a_failed_send_is_retried_by_the_timer(hosts, monkeypatch):
    monkeypatch.setattr(timers, "REKEY_TIMEOUT", 0.01)
    pair, client, server = hosts
    pair.client.device.set_endpoint(pair.server.key, ("127.0.0.1", 0))  # the kernel refuses port 0
    client.react = lambda _: pair.client.device.set_endpoint(pair.server.key, server.address)
    client.tun.send(UP)
    assert await server.receive() == UP
    assert client.notices[:2] == [HandshakeStarted(pair.server.key, attempt) for attempt in (1, 2)]


async def test_a_replaced_device_takes_over(hosts):
    pair, client, server = hosts
    client.tun.send(UP)
    await server.receive()
    server.link.device = Pair().server.device
    client.link.initiate(pair.server.key)
    done = asyncio.Event()
    server.react = lambda notice: isinstance(notice, HandshakeCompleted) and done.set()
    await asyncio.wait_for(done.wait(), 10)
    pair.server.device.remove_peer(pair.client.key)
    server.tun.send(DOWN)
    assert await client.receive() == DOWN


async def test_closing_from_a_notice_releases_the_tun_and_the_socket(hosts):
    pair, client, _ = hosts
    client.react = lambda _: client.link.close()
    client.link.initiate(pair.server.key)
    assert await client.receive() == b""
    assert client.socket.fileno() == -1
