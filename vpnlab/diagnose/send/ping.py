"""Sends ICMP echo requests."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from vpnlab.base.checksum import checksum
from vpnlab.diagnose.results import ProbeResult, Series
from vpnlab.diagnose.send.sockets import MOST_BYTES, exchange, open_socket, why_not_sent, without_ip_header
from vpnlab.peers.addresses import IPAddress

SMALL_BYTES = 84

_REQUEST, _REPLY = {4: 8, 6: 128}, {4: 0, 6: 129}
_HEADER_BYTES = {4: 28, 6: 48}
_IP_MTU_DISCOVER, _IP_PMTUDISC_DONT = 10, 0
_IP_RECVFRAGSIZE = 25


def ping(address: IPAddress, wait_s: float) -> ProbeResult:
    """Ping the address until the first answer comes or the time is up."""
    try:
        sock = _open(address)
    except OSError:
        return "not-sent"
    try:
        with sock:
            answered = _echo(sock, address, [SMALL_BYTES] * 6, enough=1, gap_s=wait_s / 8, wait_s=wait_s / 4)
    except OSError as error:
        return why_not_sent(error)
    return "answered" if answered else "silent"


def ping_series(address: IPAddress, sizes: Sequence[int], *, gap_s: float, wait_s: float) -> list[Series]:
    """Return one series for each size, in the order of `sizes`, or none if the pings could not all be sent."""
    with suppress(OSError), _open(address) as sock:
        answered = _echo(sock, address, sizes, enough=len(sizes), gap_s=gap_s, wait_s=wait_s)
        fragments = {size: [fragment for each, fragment in answered if each == size] for size in sizes}
        return [
            Series(
                address=address,
                kind="ping",
                sent=sizes.count(size),
                answered=len(each),
                size_bytes=size,
                fragment_bytes=max(each, default=0),
            )
            for size, each in fragments.items()
        ]
    return []


def _open(address: IPAddress) -> socket.socket:
    protocol = socket.IPPROTO_ICMP if address.version == 4 else socket.IPPROTO_ICMPV6
    try:
        sock = open_socket(address, socket.SOCK_DGRAM, protocol)
    except PermissionError:  # the user's groups are not in net.ipv4.ping_group_range
        sock = open_socket(address, socket.SOCK_RAW, protocol)
    if address.version == 4:  # allow fragments: a link that fragments or reports its MTU is not a black hole
        sock.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IP_PMTUDISC_DONT)
        with suppress(OSError):  # before Linux 4.10
            sock.setsockopt(socket.IPPROTO_IP, _IP_RECVFRAGSIZE, 1)
    return sock


def _echo(
    sock: socket.socket, address: IPAddress, sizes: Sequence[int], *, enough: int, gap_s: float, wait_s: float
) -> list[tuple[int, int]]:
    """Send the requests. Return the size of each answered one, with that of its answer's largest fragment or 0."""
    version, token = address.version, os.urandom(8)
    answered: dict[int, tuple[int, int]] = {}
    fragment_bytes = 0

    def request(number: int, size: int) -> bytes:
        # The kernel fills in the checksum for IPv6.
        head, rest = bytes([_REQUEST[version], 0]), token[:2] + number.to_bytes(2)
        rest += token.ljust(size - _HEADER_BYTES[version], b"\0")
        return head + checksum(head + rest) + rest

    def read() -> bytes:
        nonlocal fragment_bytes
        data, notes, _, _ = sock.recvmsg(MOST_BYTES, socket.CMSG_SPACE(4))
        fragment_bytes = int.from_bytes(notes[0][2], sys.byteorder) if notes else 0
        return data

    def take(data: bytes) -> bool:
        reply = without_ip_header(sock, data)
        number = int.from_bytes(reply[6:8])
        if reply[8:16] == token and reply[0] == _REPLY[version] and number < len(sizes):
            answered[number] = sizes[number], fragment_bytes
        return len(answered) >= enough

    sock.connect((str(address), 0))
    exchange(sock, (request(*each) for each in enumerate(sizes)), take, gap_s=gap_s, wait_s=wait_s, read=read)
    return list(answered.values())
