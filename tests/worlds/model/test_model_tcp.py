import errno
import itertools
from random import Random

import dpkt
import pytest
import trio

from vpnlab.peers.network import send_all
from vpnlab.worlds.model import ip
from vpnlab.worlds.model.clock import ORIGIN, Clock
from vpnlab.worlds.model.sockets import ModelNetwork
from vpnlab.worlds.model.stack import Stack

MTU = 1280


class Wire:
    """Two hosts. `delays` gives, for each packet, the delay of each copy that arrives."""

    def __init__(self, addresses=("192.0.2.1", "192.0.2.2")):
        self.clock, ports = Clock(Random(0), pytest.fail), itertools.count(40000)
        one, other = (Stack(self.clock, ports, [address], MTU) for address in addresses)
        one.output, other.output = (lambda packet: self._carry(packet, other)), (lambda p: self._carry(p, one))
        self.client, self.to = ModelNetwork(one), (addresses[1], 80)
        self.listener = ModelNetwork(other).listen(self.to)
        self.delays = lambda: [0.01]
        self.sent = []

    def _carry(self, packet, stack):
        data = ip.encode(packet)
        self.sent.append((round(self.clock.now - ORIGIN, 1), data))
        for delay_s in self.delays():
            self.clock.call_at(self.clock.now + delay_s, stack.take, ip.decode(data))

    async def pair(self):
        return await self.client.connect(self.to), await self.listener.accept()


async def read_all(stream):
    data = b""
    while more := await stream.receive():
        data += more
    return data


@pytest.mark.parametrize("addresses", [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")])
@pytest.mark.parametrize("seed", range(4))
def test_bytes_arrive_intact_through_loss_reordering_and_duplicates(addresses, seed):
    wire, random = Wire(addresses), Random(seed)
    wire.delays = lambda: [random.uniform(0.001, 0.05) for _ in range(random.choice([0, 1, 1, 1, 2]))]
    body = random.randbytes(200_000)

    async def echo():
        stream = await wire.listener.accept()
        await send_all(stream, await read_all(stream))
        stream.close()

    async def main():
        async with trio.open_nursery() as tasks:
            tasks.start_soon(echo)
            stream = await wire.client.connect(wire.to)
            await send_all(stream, body)
            stream.send_eof()
            assert await read_all(stream) == body

    wire.clock.run(main)
    assert max(len(data) for _, data in wire.sent) == MTU
    first = (dpkt.ip6.IP6 if ":" in addresses[0] else dpkt.ip.IP)(wire.sent[0][1]).data
    assert (first.dport, first.flags) == (80, dpkt.tcp.TH_SYN)


def test_a_dial_into_silence_is_retried_as_linux_does_and_then_times_out():
    wire = Wire()
    wire.delays = list

    async def main():
        with pytest.raises(TimeoutError):
            await wire.client.connect(wire.to)

    wire.clock.run(main)
    assert [at for at, _ in wire.sent] == [0, 1, 2, 3, 4, 5, 7, 11, 19, 35, 67]


def test_unanswered_data_backs_off_and_arrives_once_the_path_is_back():
    wire = Wire()

    async def main():
        ours, theirs = await wire.pair()
        wire.delays, wire.sent = list, []
        await send_all(ours, b"hello")
        await trio.sleep(10)
        wire.delays = lambda: [0.01]
        assert await theirs.receive() == b"hello"

    wire.clock.run(main)
    times = [at for at, data in wire.sent if data.endswith(b"hello")]
    assert times == pytest.approx([0, 0.2, 0.7, 1.6, 3.3, 6.8, 13.9], abs=0.11)


def test_a_reset_never_looks_like_the_end_of_the_stream():
    wire = Wire()

    async def main():
        ours, theirs = await wire.pair()
        await send_all(theirs, b"half")
        theirs.abort()
        with pytest.raises(ConnectionResetError):
            await read_all(ours)

    wire.clock.run(main)


def test_the_end_does_not_overtake_lost_data():
    wire = Wire()

    async def main():
        ours, theirs = await wire.pair()
        fates = iter([[]])
        wire.delays = lambda: next(fates, [0.01])
        await send_all(theirs, b"all of it")
        theirs.close()
        assert await read_all(ours) == b"all of it"

    wire.clock.run(main)


@pytest.mark.parametrize(
    ("to", "number", "leaves"),
    [
        (("192.0.2.2", 81), errno.ECONNREFUSED, True),
        (("127.0.0.1", 80), errno.ECONNREFUSED, False),
        (("::ffff:127.0.0.1", 80), errno.ECONNREFUSED, False),
        (("0.0.0.0", 80), errno.ECONNREFUSED, False),
        (("233.252.0.1", 80), errno.ENETUNREACH, False),
        (("2001:db8::2", 80), errno.ENETUNREACH, False),
    ],
)
def test_a_dial_fails_as_it_does_on_linux(to, number, leaves):
    wire = Wire()

    async def main():
        with pytest.raises(OSError) as raised:
            await wire.client.connect(to)
        assert raised.value.errno == number

    wire.clock.run(main)
    assert bool(wire.sent) == leaves
