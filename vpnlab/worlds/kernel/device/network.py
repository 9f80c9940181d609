"""The device's links, addresses and routes, changed through netlink."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pyroute2 import NetlinkError

from vpnlab.faults.device.controls import Link, Route, Snapshot
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of
from vpnlab.worlds.kernel.network.links import IFA_F_NODAD, IFF_UP, netlink

T = TypeVar("T")


class DeviceNetwork:
    """pyroute2 refuses to work beside an event loop, so one thread stays in the device's namespace and does it all."""

    def __init__(self, network: NetworkNamespace) -> None:
        self._network = network
        self._entered = ExitStack()
        self._thread = ThreadPoolExecutor(1, initializer=self._enter)

    async def set_link(self, name: str, *, up: bool) -> None:
        await self._call(lambda: self._ip.link("set", index=_index(name), state="up" if up else "down"))

    async def remove_link(self, name: str) -> None:
        """A client may remove its second link when it loses the first, so one that is gone is no error."""
        try:
            await self._call(lambda: self._ip.link("del", index=_index(name)))
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise

    async def add_address(self, link: str, address: str) -> None:
        await self._call(partial(self._address, "replace", link, address, flags=IFA_F_NODAD))

    async def remove_address(self, link: str, address: str) -> None:
        await self._call(partial(self._address, "del", link, address))

    async def add_route(self, route: Route) -> None:
        await self._call(partial(self._route, "replace", route))

    async def remove_route(self, route: Route) -> None:
        await self._call(partial(self._route, "del", route))

    async def snapshot(self) -> Snapshot:
        return await self._call(self._snapshot)

    def open_socket(self, family: int, kind: int) -> socket.socket:
        return self._network.socket(family, kind)

    async def _call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except NetlinkError as error:
            raise OSError(error.code, os.strerror(error.code)) from None

    # In the thread

    def _enter(self) -> None:
        self._ip: Any = self._entered.enter_context(netlink(self._network))

    def _address(self, action: str, link: str, address: str, **keys: int) -> None:
        host, _, length = address.partition("/")
        self._ip.addr(action, index=_index(link), address=host, prefixlen=int(length), **keys)

    def _route(self, action: str, route: Route) -> None:
        keys = {
            "dst": None if route.destination.endswith("/0") else route.destination,
            "gateway": route.gateway,
            "oif": route.link and _index(route.link),
            "priority": route.metric,
            "table": route.table,
        }
        self._ip.route(action, family=family_of(route.destination), **{k: v for k, v in keys.items() if v})

    def _snapshot(self) -> Snapshot:
        addresses = list(self._ip.get_addr())
        links = {each["index"]: _link(each, addresses) for each in self._ip.get_links()}
        routes = (each for family in (socket.AF_INET, socket.AF_INET6) for each in self._ip.get_routes(family=family))
        return Snapshot(
            links={link.name: link for link in links.values()},
            routes=tuple(_route(each, links.get(each.get_attr("RTA_OIF"))) for each in routes),
        )


def _index(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        raise OSError(errno.ENODEV, f"the device has no link {name}") from None


def _link(message: Any, addresses: list[Any]) -> Link:
    name, has_ipv6 = message.get_attr("IFLA_IFNAME"), False
    with suppress(OSError):
        has_ipv6 = Path("/proc/sys/net/ipv6/conf", name, "disable_ipv6").read_text().strip() == "0"
    own = (each for each in addresses if each["index"] == message["index"])
    return Link(
        name=name,
        kind=message.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND"),
        up=bool(message["flags"] & IFF_UP),
        carrier=bool(message.get_attr("IFLA_CARRIER")),
        has_ipv6=has_ipv6,
        addresses=tuple(f"{x.get_attr('IFA_LOCAL') or x.get_attr('IFA_ADDRESS')}/{x['prefixlen']}" for x in own),
    )


def _route(message: Any, link: Link | None) -> Route:
    everywhere = "0.0.0.0" if message["family"] == socket.AF_INET else "::"
    return Route(
        destination=f"{message.get_attr('RTA_DST') or everywhere}/{message['dst_len']}",
        gateway=message.get_attr("RTA_GATEWAY"),
        link=link.name if link else None,
        metric=message.get_attr("RTA_PRIORITY") or 0,
        table=message.get_attr("RTA_TABLE"),
    )
