"""Reads the connections that the kernel tracks. They show which neighbours have this machine as their gateway."""

import socket
import struct
from contextlib import suppress
from functools import cache
from ipaddress import ip_address

from vpnlab.base import netlink
from vpnlab.peers.addresses import IPAddress

_NETFILTER, _GET_CONNECTIONS = 12, 0x101
_FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
_ENDS = {4: struct.Struct("16x4s4x4s"), 6: struct.Struct("16x16s4x16s")}
"""Each answer begins with the source and the destination of the connection's first packet."""


@cache
def tracked_connections(version: int) -> list[tuple[IPAddress, IPAddress]]:
    """Return each source with its destination. There are none without root, or if no firewall rule needs them."""
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as sock:
        answers = netlink.ask(sock, _GET_CONNECTIONS, struct.pack("B3x", _FAMILY[version]))
        return [(ip_address(x), ip_address(to)) for x, to in dict.fromkeys(map(_ENDS[version].unpack_from, answers))]
    return []
