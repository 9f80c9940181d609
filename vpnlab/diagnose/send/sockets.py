"""What the probes share: their sockets, and the loop that sends a few datagrams and waits for the answers."""

import errno
import select
import socket
import time
from collections.abc import Callable, Iterable
from typing import Literal

from vpnlab.peers.addresses import IPAddress

MOST_BYTES = 65535


def open_socket(
    address: IPAddress, kind: int, protocol: int = 0, *, link: str | None = None, mark: int = 0
) -> socket.socket:
    sock = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, kind, protocol)
    try:
        sock.setblocking(False)
        if link:
            name = socket.if_indextoname(int(link)) if link.isdigit() else link
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name.encode())
        if mark:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
    except OSError:
        sock.close()
        raise
    return sock


def why_not_sent(error: OSError) -> Literal["blocked", "no-route"]:
    """The firewall's drop is the one cause for which a send is "not permitted"."""
    return "blocked" if error.errno == errno.EPERM else "no-route"


def exchange(
    sock: socket.socket,
    messages: Iterable[bytes],
    take: Callable[[bytes], bool],
    *,
    gap_s: float,
    wait_s: float,
) -> int:
    """Sends the messages `gap_s` apart, and then waits `wait_s`. Each datagram that comes goes to `take`, until that
    returns True. Returns how many were sent. Raises the OSError of a send, or of an ICMP error."""
    sent = 0
    for message in messages:
        sock.send(message)
        sent += 1
        if _receive(sock, take, gap_s):
            return sent
    _receive(sock, take, wait_s)
    return sent


def _receive(sock: socket.socket, take: Callable[[bytes], bool], wait_s: float) -> bool:
    until = time.monotonic() + wait_s
    while select.select([sock], [], [], max(0, until - time.monotonic()))[0]:
        try:
            if take(sock.recv(MOST_BYTES)):
                return True
        except BlockingIOError:  # its checksum was bad
            pass
        if time.monotonic() > until + wait_s:  # a flood must not hold it, but what is queued by now still counts
            break
    return False


def without_ip_header(sock: socket.socket, data: bytes) -> bytes:
    """Only a raw IPv4 socket gets one."""
    return data[(data[0] & 0xF) * 4 :] if (sock.family, sock.type) == (socket.AF_INET, socket.SOCK_RAW) else data


def checksum(data: bytes) -> bytes:
    """The internet checksum. A sum of 16-bit words with its carries is the remainder modulo 0xFFFF."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)
