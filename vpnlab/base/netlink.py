"""Make the few netlink requests for which pyroute2 is too slow, or has no call."""

import os
import socket
import struct
from collections.abc import Iterator

_HEADER = struct.Struct("IHH8x")
_REQUEST, _ACK, _ERROR, _DONE = 0x1, 0x4, 2, 3
DUMP = 0x300


def attribute(kind: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def request(netlink: socket.socket, kind: int, flags: int, body: bytes) -> int:
    """Send one request, and return the kernel's error number, which is 0 on success."""
    netlink.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | _ACK | flags) + body)
    return -int(struct.unpack_from("i", netlink.recv(4096), _HEADER.size)[0])


def ask(netlink: socket.socket, kind: int, body: bytes, flags: int = DUMP) -> list[bytes]:
    """Return the body of each message of the answer, or raise OSError."""
    netlink.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags) + body)
    answers = []
    for answer_kind, answer in _messages(netlink):
        if answer_kind in (_ERROR, _DONE):
            if code := -struct.unpack_from("i", answer)[0]:
                raise OSError(code, os.strerror(code))
            break
        answers.append(answer)
        if flags != DUMP:
            break
    return answers


def _messages(netlink: socket.socket) -> Iterator[tuple[int, bytes]]:
    while data := netlink.recv(1 << 16):
        at = 0
        while at < len(data):
            size, kind, _ = _HEADER.unpack_from(data, at)
            yield kind, data[at + _HEADER.size : at + size]
            at += size + 3 & ~3
