"""Add a connection to the kernel's conntrack table, as if it had begun before the firewall was loaded."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from vpnlab.base.netlink import attribute, request
from vpnlab.firewall.rules import ICMP, TCP
from vpnlab.firewall.way_out import Example
from vpnlab.peers.linux.sockets import family_of
from vpnlab.probe.example_bytes import PING_ID

# From linux/netfilter/nfnetlink_conntrack.h. pyroute2's own calls cannot turn off the check of TCP's window.
_NETFILTER, _NEW, _DELETE = 12, 0x100, 0x102
_CREATE, _NESTED = 0x400, 0x8000
_ORIGINAL, _REPLY, _STATUS, _PROTOCOL_INFO, _TIMEOUT, _MARK = 1, 2, 3, 4, 7, 8
_ANSWERED_AND_CONFIRMED = 0x2 | 0x4 | 0x8
_TCP_ESTABLISHED, _ANY_WINDOW = 3, 0x8


@contextmanager
def established(example: Example) -> Iterator[None]:
    """Track the connection of the packet `example` as established, for the length of the block."""
    sent, answer = _tuple(example, reverse=False), _tuple(example, reverse=True)
    first, second = (answer, sent) if example.reply else (sent, answer)
    parts = [attribute(_NESTED | _ORIGINAL, first), attribute(_NESTED | _REPLY, second)]
    numbers = {_STATUS: _ANSWERED_AND_CONFIRMED, _TIMEOUT: 30, _MARK: example.ct_mark}
    parts += (attribute(kind, number.to_bytes(4)) for kind, number in numbers.items())
    if example.protocol == TCP:
        flags = (attribute(kind, bytes([_ANY_WINDOW] * 2)) for kind in (4, 5))
        state = attribute(_NESTED | 1, attribute(1, bytes([_TCP_ESTABLISHED])), *flags)
        parts.append(attribute(_NESTED | _PROTOCOL_INFO, state))
    forget(example)
    _send_request(example, _NEW, _CREATE, *parts)
    try:
        yield
    finally:
        forget(example)


def forget(example: Example) -> None:
    with suppress(OSError):
        _send_request(example, _DELETE, 0, attribute(_NESTED | _ORIGINAL, _tuple(example, reverse=False)))


def _tuple(example: Example, *, reverse: bool) -> bytes:
    """Encode the addresses and ports that name one direction of the connection."""
    version, order = ip_address(example.source).version, -1 if reverse else 1
    hosts = (example.source, example.destination)[::order]
    addresses = (attribute(at + (1 if version == 4 else 3), ip_address(host).packed) for at, host in enumerate(hosts))
    if example.protocol == ICMP[version]:
        kind = {8: 0, 0: 8, 128: 129, 129: 128}.get(example.icmp_type, 0) if reverse else example.icmp_type
        first, values = 4 if version == 4 else 7, [PING_ID.to_bytes(2), bytes([kind]), bytes([example.icmp_code])]
    else:
        first, values = 2, [port.to_bytes(2) for port in (example.source_port, example.port)[::order]]
    details = (attribute(first + at, value) for at, value in enumerate(values))
    protocol = attribute(_NESTED | 2, attribute(1, bytes([example.protocol])), *details)
    return attribute(_NESTED | 1, *addresses) + protocol


def _send_request(example: Example, kind: int, flags: int, *parts: bytes) -> None:
    body = struct.pack("BBH", family_of(example.source), 0, 0) + b"".join(parts)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as sock:
        if code := request(sock, kind, flags, body):
            raise OSError(code, f"connection tracking refused its connection: {os.strerror(code)}")
