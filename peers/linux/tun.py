"""Create TUN devices in the thread's current network namespace.

pyroute2 is too slow to import for the reference client, so this uses ioctls. Three small netlink requests do what
ioctls cannot: add addresses that are usable at once, add routes, and turn off the link-local address.
"""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Interface, IPv4Network, IPv6Interface, IPv6Network

from vpnlab.base.netlink import attribute, request

_TUNSETIFF = 0x400454CA
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _SIOCSIFMTU = 0x8913, 0x8914, 0x8922
_IFF_UP, _IFF_TUN, _IFF_NO_PI = 0x1, 0x1, 0x1000
_IFREQ_FLAGS = struct.Struct("16sH22x")
_IFREQ_MTU = struct.Struct("16si20x")

_RTM_SETLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 19, 20, 24
_NLM_F_CREATE, _NLM_F_APPEND = 0x400, 0x800
_IFLA_AF_SPEC, _IFLA_INET6_ADDR_GEN_MODE, _IN6_ADDR_GEN_MODE_NONE = 26, 8, 1
_IFA_LOCAL, _IFA_F_NODAD = 2, 0x2
_RTA_DST, _RTA_OIF = 1, 4
_RT_TABLE_MAIN, _RTPROT_BOOT, _RT_SCOPE_LINK, _RTN_UNICAST = 254, 3, 253, 1
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


def open_tun(
    name: str,
    *,
    mtu: int,
    addresses: Sequence[IPv4Interface | IPv6Interface],
    routes: Sequence[IPv4Network | IPv6Network],
) -> int:
    """Return a non-blocking descriptor that carries bare IP packets. The device is up until that is closed."""
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, _IFREQ_FLAGS.pack(name.encode(), _IFF_TUN | _IFF_NO_PI))
        index = socket.if_nametoindex(name)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
            fcntl.ioctl(netlink, _SIOCSIFMTU, _IFREQ_MTU.pack(name.encode(), mtu))
            with suppress(OSError):  # This fails on a device without IPv6, which needs no such setting.
                _request(netlink, _RTM_SETLINK, _no_link_local(index))
            bring_up(name)
            for address in addresses:
                _request(netlink, _RTM_NEWADDR, _address(index, address))
            for network in routes:
                _request(netlink, _RTM_NEWROUTE, _route(index, network))
    except BaseException:
        os.close(fd)
        raise
    return fd


def bring_up(name: str) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        _, flags = _IFREQ_FLAGS.unpack(fcntl.ioctl(sock, _SIOCGIFFLAGS, _IFREQ_FLAGS.pack(name.encode(), 0)))
        fcntl.ioctl(sock, _SIOCSIFFLAGS, _IFREQ_FLAGS.pack(name.encode(), flags | _IFF_UP))


def _no_link_local(index: int) -> bytes:
    """Build the request that turns off the link-local address, and with it router solicitations."""
    mode = attribute(_IFLA_INET6_ADDR_GEN_MODE, bytes([_IN6_ADDR_GEN_MODE_NONE]))
    return struct.pack("4xi8x", index) + attribute(_IFLA_AF_SPEC, attribute(socket.AF_INET6, mode))


def _address(index: int, address: IPv4Interface | IPv6Interface) -> bytes:
    header = struct.pack("BBBxI", _FAMILIES[address.version], address.network.prefixlen, _IFA_F_NODAD, index)
    return header + attribute(_IFA_LOCAL, address.packed)


def _route(index: int, network: IPv4Network | IPv6Network) -> bytes:
    kind = (_RT_TABLE_MAIN, _RTPROT_BOOT, _RT_SCOPE_LINK, _RTN_UNICAST)
    return (
        struct.pack("BB2x4B4x", _FAMILIES[network.version], network.prefixlen, *kind)
        + attribute(_RTA_DST, network.network_address.packed)
        + attribute(_RTA_OIF, struct.pack("I", index))
    )


def _request(netlink: socket.socket, kind: int, body: bytes) -> None:
    # A route is appended so that the address's own route, which names the source address, stays first.
    number = request(netlink, kind, _NLM_F_CREATE | _NLM_F_APPEND, body)
    if number not in (0, errno.EEXIST):
        raise OSError(number, f"cannot set up the TUN device: {os.strerror(number)}")
