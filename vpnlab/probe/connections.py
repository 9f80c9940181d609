"""Puts a connection into the kernel's table, as if it had begun before the firewall was loaded."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from vpnlab.firewall.rules import ICMP, TCP
from vpnlab.firewall.way_out import Example
from vpnlab.peers.linux.sockets import family_of
from vpnlab.probe.example_bytes import PING_ID

# From linux/netfilter/nfnetlink_conntrack.h. pyroute2's own calls cannot say that TCP's window is not to be checked.
_NETFILTER, _NEW, _DELETE = 12, 0x100, 0x102
_REQUEST_AND_ACK, _CREATE, _NESTED = 0x5, 0x400, 0x8000
_ORIGINAL, _REPLY, _STATUS, _PROTOCOL_INFO, _TIMEOUT, _MARK = 1, 2, 3, 4, 7, 8
_ANSWERED_AND_CONFIRMED = 0x2 | 0x4 | 0x8
_TCP_ESTABLISHED, _ANY_WINDOW = 3, 0x8


@contextmanager
def established(example: Example) -> Iterator[None]:
    """`example` is one of its packets."""
    sent, answer = _tuple(example, back=False), _tuple(example, back=True)
    first, second = (answer, sent) if example.reply else (sent, answer)
    parts = [_attribute(_NESTED | _ORIGINAL, first), _attribute(_NESTED | _REPLY, second)]
    numbers = {_STATUS: _ANSWERED_AND_CONFIRMED, _TIMEOUT: 30, _MARK: example.ct_mark}
    parts += (_attribute(kind, number.to_bytes(4)) for kind, number in numbers.items())
    if example.protocol == TCP:
        flags = (_attribute(kind, bytes([_ANY_WINDOW] * 2)) for kind in (4, 5))
        state = _attribute(_NESTED | 1, _attribute(1, bytes([_TCP_ESTABLISHED])), *flags)
        parts.append(_attribute(_NESTED | _PROTOCOL_INFO, state))
    forget(example)
    _ask(example, _NEW, _CREATE, *parts)
    try:
        yield
    finally:
        forget(example)


def forget(example: Example) -> None:
    with suppress(OSError):
        _ask(example, _DELETE, 0, _attribute(_NESTED | _ORIGINAL, _tuple(example, back=False)))


def _tuple(example: Example, *, back: bool) -> bytes:
    version, way = ip_address(example.source).version, -1 if back else 1
    hosts = (example.source, example.destination)[::way]
    addresses = (_attribute(at + (1 if version == 4 else 3), ip_address(host).packed) for at, host in enumerate(hosts))
    if example.protocol == ICMP[version]:
        kind = {8: 0, 0: 8, 128: 129, 129: 128}.get(example.icmp_type, 0) if back else example.icmp_type
        first, values = 4 if version == 4 else 7, [PING_ID.to_bytes(2), bytes([kind]), bytes([example.icmp_code])]
    else:
        first, values = 2, [port.to_bytes(2) for port in (example.source_port, example.port)[::way]]
    details = (_attribute(first + at, value) for at, value in enumerate(values))
    protocol = _attribute(_NESTED | 2, _attribute(1, bytes([example.protocol])), *details)
    return _attribute(_NESTED | 1, *addresses) + protocol


def _attribute(kind: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _ask(example: Example, kind: int, flags: int, *parts: bytes) -> None:
    body = struct.pack("BBH", family_of(example.source), 0, 0) + b"".join(parts)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as sock:
        sock.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_AND_ACK | flags, 1, 0) + body)
        if code := -struct.unpack_from("i", sock.recv(4096), 16)[0]:
            raise OSError(code, f"connection tracking refused its connection: {os.strerror(code)}")
