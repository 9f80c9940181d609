"""Sets up the links, addresses and routes of a world, and proves that no link leads out of it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute

from vpnlab.base.errors import HostError
from vpnlab.faults.device.uplink import DEFAULT_NAME
from vpnlab.faults.plan import LINK_LOCAL_V6, Lan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of

ROUTER_LINK, PEER_LINK = "lan0", "tun0"
DEVICE_MAC = "02:00:00:00:00:10"
LOOPBACK_INDEX = 1
ROUTER_LINK_INDEX = 1000
"""This differs from the index of the device's end. With equal indexes, Linux may take a second to notice the carrier.
"""
IFF_UP, IFA_F_NODAD = 0x1, 0x2

NUD_PERMANENT = 0x80
_SETTINGS = {
    "ipv4/conf/{}/rp_filter": 0,
    "ipv4/conf/{}/accept_source_route": 0,
    "ipv4/conf/{}/forwarding": 0,
    "ipv4/conf/{}/arp_ignore": 0,
    "ipv6/conf/{}/disable_ipv6": 0,
    "ipv6/conf/{}/accept_dad": 0,
    "ipv6/conf/{}/accept_ra": 0,
    "ipv6/conf/{}/use_tempaddr": 0,
}


@contextmanager
def netlink(network: NetworkNamespace) -> Iterator[Any]:
    """Open a netlink socket in the namespace. pyroute2 refuses to do so in a thread with a running event loop."""
    with network.entered(), IPRoute() as ip:
        yield ip


def give_new_namespaces_small_tcp_tables() -> None:
    """Give each namespace that is made from this one a table of TCP connections of its own. This needs Linux 6.1.

    Otherwise they share the host's, which the kernel walks in full for each look at /proc/net/tcp.
    """
    with suppress(OSError):
        Path("/proc/sys/net/ipv4/tcp_child_ehash_entries").write_text("16384")


def reset_settings(network: NetworkNamespace) -> None:
    """Set fixed values for the sysctls that a new namespace inherits from the host, so that verdicts are portable."""
    with network.entered():
        for setting, value in _SETTINGS.items():
            for scope in ("all", "default"):
                Path("/proc/sys/net", setting.format(scope)).write_text(str(value))


def send_every_icmp_error(network: NetworkNamespace) -> None:
    """Turn off the kernel's rate limit on ICMP errors. With it, a leak in an ICMP error would show only by chance."""
    with network.entered():
        for setting in ("ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"):
            Path("/proc/sys/net", setting).write_text("0")


def join(router: NetworkNamespace, device: NetworkNamespace, uplink: str) -> None:
    with netlink(router) as ip:
        far_end = {"ifname": uplink, "net_ns_fd": device.fd, "address": DEVICE_MAC}
        ip.link("add", ifname=ROUTER_LINK, index=ROUTER_LINK_INDEX, kind="veth", peer=far_end)


def prove_isolated(networks: Mapping[str, NetworkNamespace], callers: int, uplink: str) -> dict[str, list[str]]:
    """Raise HostError unless the namespaces are sealed, and return the names of each one's links.

    Call it before any link is up. `callers` is the inode of the caller's network namespace.
    """
    inodes = [callers, *(os.fstat(network.fd).st_ino for network in networks.values())]
    found = {}
    for place, network in networks.items():
        with netlink(network) as ip:
            found[place] = [_describe(link) for link in ip.get_links()]
    if problem := why_not_isolated(inodes, found, uplink):
        raise HostError(f"The lab sent nothing, because its namespaces are not sealed: {problem}.")
    return {place: [link["name"] for link in links] for place, links in found.items()}


def why_not_isolated(
    inodes: list[int], found: Mapping[str, list[dict[str, Any]]], uplink: str = DEFAULT_NAME
) -> str | None:
    """Say why the namespaces are not sealed, if so. Idle stubs that Linux adds, such as sit0, are harmless."""
    if len(set(inodes)) < len(inodes):
        return "one of them is not fresh"
    links = [(place, link) for place, links in found.items() for link in links]
    for place, link in links:
        if link["up"]:
            return f"{link['name']} in the {place} is already up"
    ends = {(place, link["name"]): link for place, link in links if link["leaves"]}
    router, device = ends.pop(("router", ROUTER_LINK), None), ends.pop(("device", uplink), None)
    for place, name in ends:
        return f"{name} in the {place} leads to another namespace"
    if not router or not device or (router["peer"], device["peer"]) != (device["index"], router["index"]):
        return "the device's link does not end at the router"
    return None


def _describe(link: Any) -> dict[str, Any]:
    return {
        "name": link.get_attr("IFLA_IFNAME"),
        "index": link["index"],
        "up": bool(link["flags"] & IFF_UP),
        "peer": link.get_attr("IFLA_LINK"),
        "leaves": link.get_attr("IFLA_LINK_NETNSID") is not None,
    }


def add_addresses(ip: Any, index: int, addresses: Iterable[str], *, on_lan: bool = False) -> None:
    for address in addresses:
        ip.addr("replace", index=index, address=address, prefixlen=_prefix(address, on_lan), flags=IFA_F_NODAD)


def _prefix(address: str, on_lan: bool) -> int:
    return (64 if on_lan else 128) if ":" in address else (24 if on_lan else 32)


def set_up_hosts(network: NetworkNamespace, addresses: Iterable[str]) -> None:
    with netlink(network) as ip:
        ip.link("set", index=LOOPBACK_INDEX, state="up")
        add_addresses(ip, LOOPBACK_INDEX, addresses)


def set_up_router(network: NetworkNamespace, lans: Iterable[Lan]) -> None:
    with netlink(network) as ip:
        addresses = [*(address for lan in lans for address in lan.router), LINK_LOCAL_V6]
        add_addresses(ip, ROUTER_LINK_INDEX, addresses, on_lan=True)
        ip.link("set", index=ROUTER_LINK_INDEX, state="up")


def route_to_device(router: NetworkNamespace, address: str) -> None:
    with netlink(router) as ip:
        ip.route("replace", dst=str(ip_network(address)), oif=ROUTER_LINK_INDEX)
        neighbour = {"dst": address, "lladdr": DEVICE_MAC, "state": NUD_PERMANENT}
        ip.neigh("replace", family=family_of(address), ifindex=ROUTER_LINK_INDEX, **neighbour)


def route_via_device(router: NetworkNamespace, addresses: Iterable[str], lan: Lan) -> None:
    """Route the addresses to the device as their gateway, so that a server there needs no masquerade."""
    with netlink(router) as ip:
        for address in addresses:
            gateway = lan.device[1] if ":" in address else lan.device[0]
            ip.route("replace", dst=str(ip_network(address)), gateway=gateway, oif=ROUTER_LINK_INDEX)


def drop_packets_to(network: NetworkNamespace, addresses: Iterable[str]) -> None:
    with netlink(network) as ip:
        for address in addresses:
            ip.route("replace", dst=str(ip_network(address)), type="blackhole")
