"""Two devices joined in memory, on a clock that the test moves."""

import struct
from collections import deque
from ipaddress import ip_address, ip_network
from random import Random

from vpnlab.peers.wireguard import Deliver, Device, Send, public_key

INITIATION, RESPONSE, COOKIE_REPLY, TRANSPORT = 1, 2, 3, 4
ELSEWHERE = ("198.51.100.9", 4000)


def packet(source, destination, payload=b"hello"):
    source, destination = ip_address(source), ip_address(destination)
    if source.version == 4:
        header = struct.pack("!BxH4xBB2x", 0x45, 20 + len(payload), 64, 253)
    else:
        header = struct.pack("!B3xHBB", 0x60, len(payload), 253, 64)
    return header + source.packed + destination.packed + payload


UP = packet("10.9.0.2", "10.9.0.1")
DOWN = packet("10.9.0.1", "10.9.0.2")


def datagram(actions):
    (data,) = [action.data for action in actions if isinstance(action, Send)]
    return data


class End:
    def __init__(self, seed, address):
        self.private_key = Random(f"key {seed}").randbytes(32)
        self.key = public_key(self.private_key)
        self.address = address
        self.device = Device(self.private_key, random=Random(seed))
        self.log = []

    def know(self, other, *ranges, **settings):
        self.device.add_peer(other.key, allowed_ips=map(ip_network, ranges), **settings)

    def times(self, kind):
        return [at for at, action in self.log if isinstance(action, kind)]

    def all(self, kind):
        return [action for _, action in self.log if isinstance(action, kind)]

    def sent_at(self, message_type):
        return [at for at, action in self.log if isinstance(action, Send) and action.data[0] == message_type]

    @property
    def delivered(self):
        return [action.packet for action in self.all(Deliver)]


class Pair:
    def __init__(self, *, keepalive_s=None, preshared_keys=(None, None)):
        self.now = 0.0
        self.cut = False
        self.client = End(1, ("192.0.2.2", 40000))
        self.server = End(2, ("192.0.2.10", 51820))
        self.ends = [self.client, self.server]
        self.client.know(
            self.server,
            "10.9.0.0/24",
            "fd09::/64",
            endpoint=self.server.address,
            keepalive_s=keepalive_s,
            preshared_key=preshared_keys[0],
        )
        self.server.know(self.client, "10.9.0.2/32", "fd09::2/128", preshared_key=preshared_keys[1])

    def connect(self):
        self.carry(self.client, self.initiate())
        self.client.log.clear()
        self.server.log.clear()
        return self

    def initiate(self):
        return self.client.device.initiate(self.server.key, self.now)

    def send(self, end, data):
        self.carry(end, end.device.send_packet(data, self.now))

    def seal(self, end, data):
        """The datagram for a packet, held back."""
        return datagram(end.device.send_packet(data, self.now))

    def to_server(self, data, source=None):
        return self.server.device.receive_datagram(data, source or self.client.address, self.now)

    def to_client(self, data, source=None):
        return self.client.device.receive_datagram(data, source or self.server.address, self.now)

    def carry(self, end, actions):
        waiting = deque((end, action) for action in actions)
        for _ in range(10_000):
            if not waiting:
                return
            end, action = waiting.popleft()
            end.log.append((self.now, action))
            for other in self.ends:
                if isinstance(action, Send) and action.to == other.address and not self.cut:
                    answers = other.device.receive_datagram(action.data, end.address, self.now)
                    waiting.extend((other, answer) for answer in answers)
        raise AssertionError("the devices never fall silent")

    def run_until(self, until):
        for _ in range(10_000):
            due = [end for end in self.ends if end.device.wake_at is not None and end.device.wake_at <= until]
            if not due:
                self.now = until
                return
            end = min(due, key=lambda each: each.device.wake_at)
            self.now = max(self.now, end.device.wake_at)
            self.carry(end, end.device.handle_timer(self.now))
        raise AssertionError("a timer keeps firing")
