"""Finds the tc filters and IPsec policies that can take a packet after the routes and the firewall chose its way.

They are not followed, so each one that is not known to be harmless counts.
"""

import re
import socket
import struct
from collections.abc import Collection, Iterator
from ipaddress import ip_network

from vpnlab.peers.addresses import IPNetwork
from vpnlab.peers.linux import netlink

_GET_QDISCS, _GET_CLASSES, _GET_FILTERS, _TC_HEAD = 38, 42, 46, struct.Struct("4xiII4x")
_CLSACT, _CLSACT_PLACES = 0xFFFFFFF1, ((0xFFFFFFF2, "ingress"), (0xFFFFFFF3, "egress"))
_ACTION = re.compile(r"action order \d+:\s+(.*)")
_KEEPS_THE_LINK = re.compile(r"(police|gact|skbedit|connmark|ctinfo|csum)\b")
_REDIRECT = re.compile(r"mirred \(Egress Redirect to device (\S+)\)")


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


def diverting_filters(text: str, shapers: Collection[str], *, marks: bool = False) -> Iterator[str]:
    """Yield each BPF program, and each action that may change a packet's way. With `marks`, one that marks it counts.

    The `shapers` are the ifb links, which hand a packet back to the link that it came from.
    """
    yield from re.findall(r"(?m)^filter .*?\b(bpf .*handle .*\S)", text)
    for action in _ACTION.findall(text):
        redirect = _REDIRECT.match(action)
        is_harmless = _KEEPS_THE_LINK.match(action) or (redirect and redirect[1] in shapers)
        if not is_harmless or (marks and re.search(r"mark\b", action)):
            yield action.strip()


def outgoing_policies(text: str) -> Iterator[tuple[IPNetwork, str]]:
    """Yield the destinations and text of each policy that transforms or blocks packets. One with an `if_id` applies
    only to what is routed into its own link, which the routes show."""
    for policy in (" ".join(each.split()) for each in re.split(r"\n(?=\S)", text)):
        found = re.match(r"src \S+ dst (\S+) .*\bdir out\b", policy)
        if found and re.search(r"\b(tmpl|action block)\b", policy) and " if_id " not in policy:
            yield ip_network(found[1], strict=False), f"ip xfrm policy: {policy}"
