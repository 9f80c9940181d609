"""Asks the kernel where the calling thread's network namespace has tc filters."""

import socket
import struct
from collections.abc import Iterator

from vpnlab.base import netlink

_GET_QDISCS, _GET_CLASSES, _GET_FILTERS, _TC_HEAD = 38, 42, 46, struct.Struct("4xiII4x")
_CLSACT, _CLSACT_PLACES = 0xFFFFFFF1, ((0xFFFFFFF2, "ingress"), (0xFFFFFFF3, "egress"))


def filter_places() -> Iterator[tuple[str, int, str]]:
    """Yield the link, the parent's handle and the direction of each place that has tc filters. This needs no tc."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        for qdisc in netlink.ask(sock, _GET_QDISCS, _TC_HEAD.pack(0, 0, 0)):
            index, handle, parent = _TC_HEAD.unpack_from(qdisc)
            if not handle:
                continue
            classes = netlink.ask(sock, _GET_CLASSES, _TC_HEAD.pack(index, 0, handle))
            places = [(each, "egress") for each in (handle, *(_TC_HEAD.unpack_from(found)[1] for found in classes))]
            for place, direction in _CLSACT_PLACES if parent == _CLSACT else places:
                if netlink.ask(sock, _GET_FILTERS, _TC_HEAD.pack(index, 0, place)):
                    yield socket.if_indextoname(index), place, direction
