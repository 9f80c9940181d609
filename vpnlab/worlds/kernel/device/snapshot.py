"""Lists the links and routes of the calling thread's network namespace.

The runner asks for these many times in each case, and pyroute2 would take twenty times as long to decode them.
"""

import socket
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vpnlab.base import netlink
from vpnlab.faults.device.controls import Link, Route
from vpnlab.firewall.nft_dump import as_text, attributes
from vpnlab.worlds.kernel.device.mounts import read_or_empty
from vpnlab.worlds.kernel.network.links import IFF_UP

# From linux/rtnetlink.h, linux/if_link.h and linux/if_addr.h.
_GET_LINKS, _LINK_HEAD = 18, struct.Struct("B3xiI4x")
_IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_CARRIER, _IFLA_INFO_KIND = 3, 18, 33, 1
_GET_ADDRESSES, _ADDRESS_HEAD = 22, struct.Struct("BB2xi")
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_GET_ROUTES, _ROUTE_HEAD = 26, struct.Struct("BB10x")
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY, _RTA_TABLE = 1, 4, 5, 6, 15
_EVERYWHERE: dict[int, bytes] = {socket.AF_INET: bytes(4), socket.AF_INET6: bytes(16)}


def read_links() -> dict[int, Link]:
    """Return the links by their index."""
    addresses: defaultdict[int, list[str]] = defaultdict(list)
    for (family, length, index), found in _dump(_GET_ADDRESSES, _ADDRESS_HEAD):
        if family in _EVERYWHERE:
            address = socket.inet_ntop(family, found.get(_IFA_LOCAL) or found[_IFA_ADDRESS])
            addresses[index].append(f"{address}/{length}")
    links = {}
    for (_, index, flags), found in _dump(_GET_LINKS, _LINK_HEAD):
        name, kind = as_text(found[_IFLA_IFNAME]), attributes(found.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND)
        links[index] = Link(
            name=name,
            kind=as_text(kind) if kind else None,
            up=bool(flags & IFF_UP),
            carrier=bool(_number(found, _IFLA_CARRIER)),
            has_ipv6=disable_ipv6(name) == "0",
            addresses=tuple(addresses[index]),
        )
    return links


def read_routes(links: Mapping[int, Link]) -> Iterator[Route]:
    """Yield the routes of all tables, those of IPv4 first."""
    for (family, length), found in _dump(_GET_ROUTES, _ROUTE_HEAD):
        if family in _EVERYWHERE:
            link, gateway = links.get(_number(found, _RTA_OIF)), found.get(_RTA_GATEWAY)
            yield Route(
                destination=f"{socket.inet_ntop(family, found.get(_RTA_DST, _EVERYWHERE[family]))}/{length}",
                gateway=socket.inet_ntop(family, gateway) if gateway else None,
                link=link.name if link else None,
                metric=_number(found, _RTA_PRIORITY),
                table=_number(found, _RTA_TABLE),
            )


def disable_ipv6(link: str) -> str:
    return read_or_empty(f"/proc/sys/net/ipv6/conf/{link}/disable_ipv6").strip()


def _dump(kind: int, head: struct.Struct) -> list[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Return the head and the attributes of each object of a kind, in all address families."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        answers = netlink.ask(sock, kind, bytes(head.size))
    return [(head.unpack_from(answer), attributes(answer[head.size :])) for answer in answers]


def _number(found: Mapping[int, bytes], attribute: int) -> int:
    return int.from_bytes(found.get(attribute, b""), sys.byteorder)
