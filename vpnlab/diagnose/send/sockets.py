"""Helpers that the probes share: opening a socket, and sending a few datagrams and waiting for the answers."""

import errno
import select
import socket
import time
from collections.abc import Callable, Iterable
from typing import Literal

from vpnlab.peers.addresses import IPAddress

MOST_BYTES = 65535


def open_socket(
    to: IPAddress, kind: int, protocol: int = 0, *, link: str = "", mark: int = 0, port: int = 0, wait_s: float = 0
) -> socket.socket:
    """Open a socket for an address, and connect it if a port is given. It blocks for at most `wait_s`."""
    sock = socket.socket(socket.AF_INET if to.version == 4 else socket.AF_INET6, kind, protocol)
    try:
        sock.settimeout(wait_s)
        if link:
            name = socket.if_indextoname(int(link)) if link.isdigit() else link
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name.encode())
        if mark:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        if port:
            sock.connect((str(to), port))
    except OSError:
        sock.close()
        raise
    return sock


def why_not_sent(error: OSError) -> Literal["blocked", "no-route"]:
    """Classify a failed send. Only a drop by the firewall makes a send fail with EPERM."""
    return "blocked" if error.errno == errno.EPERM else "no-route"


def exchange(
    sock: socket.socket,
    messages: Iterable[bytes],
    take: Callable[[bytes], bool],
    *,
    gap_s: float,
    wait_s: float,
    read: Callable[[], bytes] | None = None,
) -> int:
    """Send the messages `gap_s` apart, wait `wait_s` more, and return how many were sent.

    Each datagram that arrives is passed to `take`, and the exchange ends when that returns True. A failed send or an
    ICMP error raises OSError. `read` replaces a plain `recv`.
    """

    def take_next() -> bool:
        return take(read() if read else sock.recv(MOST_BYTES))

    sent = 0
    for message in messages:
        sock.send(message)
        sent += 1
        if _receive(sock, take_next, gap_s):
            return sent
    _receive(sock, take_next, wait_s)
    return sent


def _receive(sock: socket.socket, take_next: Callable[[], bool], wait_s: float) -> bool:
    until = time.monotonic() + wait_s
    while select.select([sock], [], [], max(0, until - time.monotonic()))[0]:
        try:
            if take_next():
                return True
        except BlockingIOError:  # its checksum was bad
            pass
        if time.monotonic() > until + wait_s:  # read what is already queued, but do not let a flood keep us here
            break
    return False


def without_ip_header(sock: socket.socket, data: bytes) -> bytes:
    """Strip the IP header, which only a raw IPv4 socket receives."""
    return data[(data[0] & 0xF) * 4 :] if (sock.family, sock.type) == (socket.AF_INET, socket.SOCK_RAW) else data
