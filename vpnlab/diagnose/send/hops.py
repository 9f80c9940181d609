"""Sends datagrams that expire on their way to a host, as traceroute does. The ICMP errors show how far packets get."""

import errno
import select
import socket
import struct
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address

from vpnlab.diagnose.results import Hop, HopResult
from vpnlab.diagnose.send.sockets import open_socket
from vpnlab.peers.addresses import IPAddress

_MOST_HOPS = 4
_PORT = 33434
_ROUNDS = 2
_ROUND_S = 1.05
"""The time between rounds. After a short burst, Linux sends only one ICMP error a second to each host."""
_RECEIVE_ERRORS = {4: (socket.IPPROTO_IP, 11), 6: (socket.IPPROTO_IPV6, 25)}
_HOP_LIMIT = {4: (socket.IPPROTO_IP, socket.IP_TTL), 6: (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS)}
_FROM_ICMP = {4: 2, 6: 3}
_SENDER = {4: slice(20, 24), 6: slice(24, 40)}
"""The place of the sender's address in the socket address that follows `struct sock_extended_err`."""
_TIME_EXCEEDED = {4: 11, 6: 3}
_UNREACHABLE: dict[tuple[int, int], HopResult] = {
    (4, 0): "no-route",
    (4, 1): "no-host",
    (6, 0): "no-route",
    (6, 3): "no-host",
}
"""The meaning of a code of "destination unreachable", by IP version. A firewall sends the other codes."""


def trace(address: IPAddress, rounds: int = _ROUNDS) -> tuple[Hop, ...]:
    hops: list[Hop] = []
    with suppress(OSError), ExitStack() as stack:
        waiting = {}
        for number in range(1, _MOST_HOPS + 1):
            sock = stack.enter_context(open_socket(address, socket.SOCK_DGRAM, port=_PORT))
            sock.setsockopt(*_RECEIVE_ERRORS[address.version], 1)
            sock.setsockopt(*_HOP_LIMIT[address.version], number)
            waiting[sock] = number
        for _ in range(rounds):
            for sock in waiting:
                with suppress(OSError):  # a late error is reported here, and stays in the queue
                    sock.send(bytes(8))
            until = time.monotonic() + _ROUND_S
            while waiting and (ready := select.select(list(waiting), [], [], max(0, until - time.monotonic()))[0]):
                hops += filter(None, [_hop(sock, waiting.pop(sock), address) for sock in ready])
    return tuple(sorted(hops, key=lambda hop: hop.number))


def is_answered_within(address: IPAddress, port: int, hops: int) -> bool:
    """Return whether a connection whose packets expire after so many hops is accepted or refused."""
    with suppress(OSError), open_socket(address, socket.SOCK_STREAM, wait_s=_ROUND_S) as sock:
        sock.setsockopt(*_HOP_LIMIT[address.version], hops)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return sock.connect_ex((str(address), port)) in (0, errno.ECONNREFUSED)
    return False


def _hop(sock: socket.socket, number: int, address: IPAddress) -> Hop | None:
    version = address.version
    with suppress(BlockingIOError):  # the host has answered with data
        for _, _, error in sock.recvmsg(1, 256, socket.MSG_ERRQUEUE)[1]:
            origin, kind, code = error[4:7]
            if origin != _FROM_ICMP[version]:
                continue
            sender = ip_address(error[_SENDER[version]])
            if kind == _TIME_EXCEEDED[version]:
                return Hop(number=number, sender=sender, result="expired")
            result = "arrived" if sender == address else _UNREACHABLE.get((version, code), "rejected")
            return Hop(number=number, sender=sender, result=result)
    return None
