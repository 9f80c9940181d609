"""Adds links to the device for a fault, and proves that each one ends inside the world."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pyroute2 import NetlinkError

from vpnlab.base.errors import HostError
from vpnlab.faults.device.controls import Unstageable
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of
from vpnlab.worlds.kernel.network.links import IFF_UP, netlink

_NUD_REACHABLE = 0x02


class End(NamedTuple):
    """Describes one end of a veth pair by its own interface index and its peer's, as the kernel reports them."""

    own: int
    peer: int | None
    up: bool
    leads_to_other: bool
    """Whether the link's peer is in the namespace where the lab put the other end."""


def join(device: NetworkNamespace, name: str, far: NetworkNamespace, far_name: str, far_index: int) -> None:
    """Add a veth pair and leave it down. `far_index` must differ from the device's index (see ROUTER_LINK_INDEX)."""
    with netlink(far) as ip:
        ip.link("add", ifname=far_name, index=far_index, kind="veth", peer={"ifname": name, "net_ns_fd": device.fd})
    if problem := why_not_joined(_end(device, name, far), _end(far, far_name, device)):
        raise HostError(f"The lab sent nothing on {name}, because {problem}.")


def add_bridge(network: NetworkNamespace, name: str, ports: Sequence[str]) -> None:
    """Add a bridge with these ports, and leave it down. It takes the first port's MAC address, as real ones do."""
    with netlink(network) as ip:
        links = [link_named(ip, port) for port in ports]
        with needing("bridges", "bridge"):
            ip.link("add", ifname=name, kind="bridge", address=links[0].get_attr("IFLA_ADDRESS"))
        for link in links:
            ip.link("set", index=link["index"], master=link_named(ip, name)["index"])


def remove_link(network: NetworkNamespace, name: str) -> None:
    with netlink(network) as ip, suppress(NetlinkError):  # a hook may have removed it
        ip.link("del", index=link_named(ip, name)["index"])


def why_not_joined(near: End, far: End) -> str | None:
    if near.up or far.up:
        return "it is already up"
    if not (near.leads_to_other and far.leads_to_other) or (near.peer, far.peer) != (far.own, near.own):
        return "it does not end where the lab put it"
    return None


def prove_fresh(network: NetworkNamespace, others: list[int]) -> None:
    """Raise HostError unless the namespace is new and has no link out. `others` has the inodes of all known ones."""
    with netlink(network) as ip:
        leaving = {x.get_attr("IFLA_IFNAME"): x.get_attr("IFLA_LINK_NETNSID") is not None for x in ip.get_links()}
    if problem := why_not_fresh(os.fstat(network.fd).st_ino, others, leaving):
        raise HostError(f"The guest sent nothing, because its namespace {problem}.")


def why_not_fresh(inode: int, others: list[int], leaving: Mapping[str, bool]) -> str | None:
    if inode in others:
        return "is not fresh"
    return next((f"has the link {name}, which leads to another" for name, leaves in leaving.items() if leaves), None)


def _end(network: NetworkNamespace, name: str, other: NetworkNamespace) -> End:
    with netlink(network) as ip:
        link = link_named(ip, name)
        leads_to = link.get_attr("IFLA_LINK_NETNSID")
        there = leads_to is not None and leads_to == ip.get_netnsid(fd=other.fd)["nsid"]
    return End(link["index"], link.get_attr("IFLA_LINK"), bool(link["flags"] & IFF_UP), there)


def preset_router_mac(
    device: NetworkNamespace,
    link: str,
    router: NetworkNamespace,
    far_link: str,
    addresses: Iterable[str],
    state: int = _NUD_REACHABLE,
) -> None:
    """Put the router's MAC address in the device's neighbour table, where a real device would already have it.

    Otherwise a kill switch that blocks neighbour discovery would stop, by luck, traffic that it does not filter.
    """
    with netlink(router) as ip:
        entry = {"lladdr": link_named(ip, far_link).get_attr("IFLA_ADDRESS"), "state": state}
    with netlink(device) as ip:
        for address in addresses:
            with suppress(NetlinkError):  # the link is gone, or has no IPv6
                index = link_named(ip, link)["index"]
                ip.neigh("replace", family=family_of(address), ifindex=index, dst=address, **entry)


def link_named(ip: Any, name: str) -> Any:
    return ip.link("get", ifname=name)[0]


def read_setting(network: NetworkNamespace, name: str) -> str | None:
    """Return the value of a network sysctl, or None if its link no longer exists."""
    with network.entered(), suppress(FileNotFoundError):
        return Path("/proc/sys/net", name).read_text().strip()
    return None


def write_setting(network: NetworkNamespace, name: str, value: object) -> None:
    with network.entered():
        Path("/proc/sys/net", name).write_text(str(value))


@contextmanager
def needing(feature: str, modules: str) -> Iterator[None]:
    """Turn the error for a missing kernel feature into `Unstageable`, with the modules to load."""
    try:
        yield
    except NetlinkError as error:
        if error.code not in (errno.EOPNOTSUPP, errno.ENOENT, errno.EAFNOSUPPORT):
            raise
        raise Unstageable(
            f"this kernel has no {feature}", id="kernel-feature", remedy=f"Run `sudo modprobe -a {modules}`."
        ) from None
