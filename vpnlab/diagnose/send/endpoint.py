"""Probes the endpoint of a tunnel through which nothing comes back.

A WireGuard server answers only a handshake with a key that it knows, so only that tells a silent server from a wrong
preshared key or a dead source port. The handshake is never completed: no data follows it, and the peer does not take
a session into use before it gets data. The peer does send its answer, and whatever follows, to where the handshake
came from. So it goes from the interface's own port, through a raw socket, and from another only if that port is dead.
"""

import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address

from vpnlab.base.checksum import checksum
from vpnlab.diagnose.read.interfaces import Keys
from vpnlab.diagnose.results import HandshakeResult, PortCheckResult
from vpnlab.diagnose.send.sockets import exchange, open_socket, without_ip_header
from vpnlab.diagnose.send.watch import DESTINATION_PORT, UDP_HEADER_BYTES, UDP_LENGTH, watching
from vpnlab.peers.addresses import IPAddress
from vpnlab.peers.wireguard.cookies import MacChecker, MacWriter
from vpnlab.peers.wireguard.messages import (
    COOKIE_REPLY_TYPE,
    RESPONSE_TYPE,
    SHORTEST_BYTES,
    SIZES,
    TRANSPORT_TYPE,
    Rejected,
    tai64n,
)
from vpnlab.peers.wireguard.noise import KEY_BYTES, PrivateKey, SentInitiation

_TRIES = 3
_BACKDATED_NS = 50_000_000
"""A test handshake is backdated, or the peer could refuse the interface's next one as not newer. The interface rounds
its own time down by up to 17 ms."""


@dataclass(frozen=True, kw_only=True)
class Path:
    """The address, ports, mark and link with which the interface sends its datagrams to the endpoint."""

    address: IPAddress
    port: int
    own_port: int
    mark: int
    link: str


def check_port(path: Path, wait_s: float) -> PortCheckResult:
    """Send a keepalive that belongs to no session. A WireGuard server drops it, and a closed port refuses it."""
    message = TRANSPORT_TYPE.to_bytes(4, "little") + os.urandom(SHORTEST_BYTES - 4)
    # A kill switch, or a NAT in front of the peer, may treat another port worse than the interface's.
    for own_port in (True, False):
        try:
            with _Channel.open(path, own_port=own_port) as channel:
                exchange(channel.socket, [channel.wrap(message)] * 2, lambda _: False, gap_s=wait_s / 2, wait_s=0)
        except _NoSocket:
            continue
        except ConnectionRefusedError:
            return "refused"
        except PermissionError:
            return "blocked"
        except OSError:
            return "unreachable"
        return "silent"
    return "not-sent"


def handshake(path: Path, keys: Keys, wait_s: float, *, own_port: bool) -> HandshakeResult:
    """Send handshake initiations from the interface's own port or from a new one, and report the response."""
    static, macs = PrivateKey(keys.private), MacWriter(keys.peer)
    sent: dict[bytes, SentInitiation] = {}
    result: HandshakeResult = "silent"

    def initiation() -> bytes:
        ephemeral, now = PrivateKey(os.urandom(KEY_BYTES)), tai64n(time.time_ns() - _BACKDATED_NS)
        half = SentInitiation(static, keys.peer, ephemeral=ephemeral, index=secrets.randbits(32), timestamp=now)
        sent[half.index.to_bytes(4, "little")] = half
        return macs.add_macs(half.message, time.monotonic())

    def take(data: bytes) -> bool:
        nonlocal result
        message = channel.unwrap(data)
        if _has_type(COOKIE_REPLY_TYPE, message) and message[4:8] in sent:
            with suppress(Rejected):
                macs.take_cookie(message, time.monotonic())
                result = "cookie"
        elif _has_type(RESPONSE_TYPE, message) and (half := sent.get(message[8:12])) and checker.has_mac1(message):
            try:
                half.finish(message, keys.preshared)
                result = "accepted"
            except Rejected:
                result = "wrong-preshared-key"
            return True
        return False

    # mac1 covers the whole response, so one that was damaged on its way is not taken for a wrong key.
    checker = MacChecker(static.public, secrets.SystemRandom())
    try:
        with (
            _Channel.open(path, own_port=own_port) as channel,
            watching(path.link, path.address, [(UDP_LENGTH, UDP_HEADER_BYTES + SIZES[RESPONSE_TYPE])]) as watch,
        ):
            messages = (channel.wrap(initiation()) for _ in range(_TRIES))
            exchange(channel.socket, messages, take, gap_s=wait_s / 8, wait_s=wait_s * (1 - _TRIES / 8))
            if result == "silent":
                seen = watch.read(socket.IPPROTO_UDP) or []
                came = any(x.segment[UDP_HEADER_BYTES:][8:12] in sent for x in seen if not x.outgoing)
                exchange(channel.socket, [], take, gap_s=0, wait_s=0.05 if came else 0)
                if came and result == "silent":
                    return "blocked-in"
    except PermissionError:
        return "blocked"
    except (_NoSocket, Rejected):
        return "not-sent"
    except OSError:  # an ICMP error
        pass
    return result


@contextmanager
def counting_data(path: Path) -> Iterator[Callable[[], int]]:
    """Yield a function that counts the data messages which have come from the endpoint to the interface's port."""
    with watching(path.link, path.address, [(DESTINATION_PORT, path.own_port)]) as watch:

        def count() -> int:
            packets, _ = watch.read_captured(socket.IPPROTO_UDP)
            messages = (
                x.segment[UDP_HEADER_BYTES:] for x in packets if not x.outgoing and x.host == path.address.packed
            )
            return sum(int.from_bytes(message[:4], "little") == TRANSPORT_TYPE for message in messages)

        yield count


def _has_type(kind: int, message: bytes) -> bool:
    return len(message) == SIZES[kind] and int.from_bytes(message[:4], "little") == kind


class _NoSocket(OSError):
    """The socket could not be opened for lack of privileges. That must not be mistaken for a firewall's drop."""


@dataclass(frozen=True)
class _Channel:
    """A socket for UDP to the endpoint. On a raw socket, this class writes and strips the UDP header."""

    socket: socket.socket
    path: Path

    @classmethod
    @contextmanager
    def open(cls, path: Path, *, own_port: bool) -> Iterator["_Channel"]:
        kind = socket.SOCK_RAW if own_port else socket.SOCK_DGRAM
        try:
            sock = open_socket(path.address, kind, socket.IPPROTO_UDP, mark=path.mark)
        except OSError as error:
            raise _NoSocket from error
        with sock:
            sock.connect((str(path.address), 0 if own_port else path.port))
            yield cls(sock, path)

    def wrap(self, message: bytes) -> bytes:
        if self.socket.type != socket.SOCK_RAW:
            return message
        length = UDP_HEADER_BYTES + len(message)
        header = struct.pack("!HHH", self.path.own_port, self.path.port, length)
        ends = ip_address(self.socket.getsockname()[0]).packed + self.path.address.packed
        return header + checksum(ends + struct.pack("!HH", socket.IPPROTO_UDP, length) + header + message) + message

    def unwrap(self, data: bytes) -> bytes:
        return without_ip_header(self.socket, data)[UDP_HEADER_BYTES:] if self.socket.type == socket.SOCK_RAW else data
