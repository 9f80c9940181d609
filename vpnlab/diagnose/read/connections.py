"""Reads the kernel's tracked connections and counters. They show whether neighbours use this machine as a gateway."""

import socket
import struct
from contextlib import suppress
from functools import cache
from ipaddress import ip_address

from vpnlab.base import netlink
from vpnlab.diagnose.read.system import lines_of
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


def has_forwarded(version: int, link: str) -> bool:
    """Return whether the kernel may have forwarded a packet: in IPv6 to this link, and in IPv4 to any."""
    if version == 6:
        return ["Ip6OutForwDatagrams", "0"] not in map(str.split, lines_of(f"/proc/net/dev_snmp6/{link}"))
    return ("ForwDatagrams", "0") not in zip(*map(str.split, lines_of("/proc/net/snmp")[:2]), strict=False)
