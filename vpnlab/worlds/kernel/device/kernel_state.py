"""Asks the kernel for nftables rules, tc filters, the kinds and stacking of links, and sysctls that affect leaks.

All are those of the calling thread's network namespace.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from vpnlab.base import netlink
from vpnlab.base.tc import filter_places
from vpnlab.faults.device.rules import (
    FIRST_FREE_PORT,
    IPV6_ON_LINK,
    IPV6_ON_NEW_LINKS,
    MISLISTED,
    NFT_KERNEL,
    OVERLAYS,
    SELECTORS,
    SOURCE_ROUTING,
    STACKS,
    SYSCTLS,
    TC,
)
from vpnlab.firewall.nft_dump import Dump, DumpBuilder, as_text, attributes
from vpnlab.worlds.kernel.device.legacy_tables import mislisted_tables

_NETLINK_NETFILTER, _NFTABLES = 12, 10 << 8
_GET_TABLES, _GET_CHAINS, _GET_RULES, _GET_SETS, _GET_ELEMENTS, _GET_GENERATION = 1, 4, 7, 10, 13, 16
_GET_LINKS, _LINK_HEAD, _UP = 18, struct.Struct("4xII4x"), 0x1
_LINK_NAME, _LINK_PARENT, _LINK_MASTER, _LINK_INFO, _PARENT_IS_ELSEWHERE, _LINK_KIND = 3, 5, 10, 18, 37, 1
_NO_OVERLAYS = (
    "", "bond", "bridge", "dummy", "ifb", "ipvlan", "ipvtap", "macvlan", "macvtap", "team", "tun", "veth", "vlan",
    "vrf", "wireguard",
)  # fmt: skip
"""The kinds of link that are known not to be unencrypted tunnels, whose outer packets the device would route."""
_GET_POLICY, _POLICY_HEAD_BYTES, _POLICY_PRIORITY = 34, 12, 6
_ALWAYS_LISTED = {*range(25), 28, 29}
"""The policy rule attributes that every version of `ip` lists, plus the port masks, which the lab does not use."""
_MOST_TRIES = 5
_PRIVILEGED_PORTS = 1024
_SYSCTLS = (
    "ipv4/tcp_fwmark_accept",
    "ipv?/fwmark_reflect",
    "ipv4/conf/*/route_localnet",
    "ipv4/conf/*/bc_forwarding",
    "ipv?/conf/*/mc_forwarding",
    *SOURCE_ROUTING,
)


def read_kernel_state(highest_link_index: int = 0) -> dict[str, str]:
    """Return what the kernel reports, as text by source name. Raise OSError if the kernel does not give its rules."""
    root = Path("/proc/sys/net")
    switched_on = [path for pattern in _SYSCTLS for path in root.glob(pattern) if path.read_text().strip() != "0"]
    sysctls = sorted(str(path.relative_to(root)) for path in switched_on)
    sysctls += _with_ipv6(root)
    if (port := int((root / FIRST_FREE_PORT.rstrip("=")).read_text())) < _PRIVILEGED_PORTS:
        sysctls.append(f"{FIRST_FREE_PORT}{port}")
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        links = netlink.ask(sock, _GET_LINKS, _LINK_HEAD.pack(0, 0))
        policy = netlink.ask(sock, _GET_POLICY, bytes(_POLICY_HEAD_BYTES))
    return {
        NFT_KERNEL: msgspec.json.encode(structs.replace(_steady_dump(), highest_index=highest_link_index)).decode(),
        SYSCTLS: "\n".join(sysctls),
        MISLISTED: "\n".join(mislisted_tables()),
        TC: "\n".join(sorted({f"{link} {direction}" for link, _, direction in filter_places()})),
        OVERLAYS: "\n".join(_overlays(links)),
        STACKS: "\n".join(_stacks(links)),
        SELECTORS: "\n".join(_with_new_selectors(policy)),
    }


def _with_ipv6(root: Path) -> list[str]:
    """Return one line if new links get IPv6, or else a line for each link that has IPv6 on."""

    def switched_on(links: str) -> list[str]:
        paths = root.glob(f"ipv6/conf/{links}/disable_ipv6")
        return sorted(path.parent.name for path in paths if path.read_text().strip() == "0")

    return [IPV6_ON_NEW_LINKS] if switched_on("default") else [IPV6_ON_LINK + name for name in switched_on("*")]


def _with_new_selectors(policy: Sequence[bytes]) -> Iterator[str]:
    """Yield the version and priority of each policy rule with a selector, such as `dscp`, that an older `ip` omits."""
    for rule in (each for each in policy if each[0] in (socket.AF_INET, socket.AF_INET6)):
        if (found := attributes(rule[_POLICY_HEAD_BYTES:])).keys() - _ALWAYS_LISTED:
            priority = int.from_bytes(found.get(_POLICY_PRIORITY, b""), sys.byteorder)
            yield f"{4 if rule[0] == socket.AF_INET else 6} {priority}"


def _overlays(links: Sequence[bytes]) -> Iterator[str]:
    """Yield each link that is up, and that may wrap its packets in others without encrypting them."""
    for link in links:
        found = attributes(link[_LINK_HEAD.size :])
        kind = as_text(attributes(found.get(_LINK_INFO, b"")).get(_LINK_KIND, b""))
        if _LINK_HEAD.unpack_from(link)[1] & _UP and kind not in _NO_OVERLAYS:
            yield as_text(found[_LINK_NAME])


def _stacks(links: Sequence[bytes]) -> Iterator[str]:
    """Yield each pair of an upper link and its port or parent in this namespace, as in `br0 eth0`."""
    by_index = {_LINK_HEAD.unpack_from(link)[0]: attributes(link[_LINK_HEAD.size :]) for link in links}
    names = {index: as_text(found[_LINK_NAME]) for index, found in by_index.items()}
    for index, found in by_index.items():
        parent, master = (int.from_bytes(found.get(each, b""), sys.byteorder) for each in (_LINK_PARENT, _LINK_MASTER))
        if parent in names and parent != index and _PARENT_IS_ELSEWHERE not in found:
            yield f"{names[index]} {names[parent]}"
        if master in names:
            yield f"{names[master]} {names[index]}"


def _steady_dump() -> Dump:
    """Dump the rules of nftables. That takes several requests, so it is repeated if the rules changed meanwhile."""
    links = {index: os.fsencode(name).decode(errors="replace") for index, name in socket.if_nameindex()}
    try:
        sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    except OSError as error:
        if error.errno != errno.EPROTONOSUPPORT:
            raise
        return Dump(links)
    with sock:
        for _ in range(_MOST_TRIES):
            if (before := _generation(sock)) is None:
                return Dump(links)
            try:
                dump = _dump(sock, links)
            except (KeyError, FileNotFoundError):  # a table or a set came or went
                continue
            if _generation(sock) == before:
                return dump
    raise OSError(errno.EAGAIN, "the rules kept changing")


def _generation(sock: socket.socket) -> bytes | None:
    """Return nftables' generation counter, which rises with each change, or None if this kernel has no nftables."""
    try:
        return _ask(sock, _GET_GENERATION, flags=0)[0][1][1]
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def _dump(sock: socket.socket, links: dict[int, str]) -> Dump:
    builder = DumpBuilder(links)
    for kind, add in (_GET_TABLES, builder.add_table), (_GET_CHAINS, builder.add_chain), (_GET_RULES, builder.add_rule):
        for family, found in _ask(sock, kind):
            add(family, found)
    for family, found in _ask(sock, _GET_SETS):
        builder.add_set(family, found)
        for _, elements in _ask(
            sock, _GET_ELEMENTS, family, netlink.attribute(1, found[1]) + netlink.attribute(2, found[2])
        ):
            builder.add_elements(family, elements)
    return builder.dump


def _ask(
    sock: socket.socket, kind: int, family: int = 0, body: bytes = b"", flags: int = netlink.DUMP
) -> list[tuple[int, dict[int, bytes]]]:
    """Return the family and the attributes of each message in the answer."""
    answers = netlink.ask(sock, _NFTABLES | kind, struct.pack("BBH", family, 0, 0) + body, flags)
    return [(answer[0], attributes(answer[4:])) for answer in answers]
