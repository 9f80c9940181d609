"""Finds the tc filters and IPsec policies that can take a packet after the routes and the firewall chose its way.

They are not followed, so each one that is not known to be harmless counts.
"""

import re
from collections.abc import Collection, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network

_ACTION = re.compile(r"action order \d+:\s+(.*)")
_KEEPS_THE_LINK = re.compile(r"(police|gact|skbedit|connmark|ctinfo|csum)\b")
_REDIRECT = re.compile(r"mirred \(Egress Redirect to device (\S+)\)")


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


def outgoing_policies(text: str) -> Iterator[tuple[IPv4Network | IPv6Network, str]]:
    """Yield the destinations and text of each policy that transforms or blocks packets. One with an `if_id` applies
    only to what is routed into its own link, which the routes show."""
    for policy in (" ".join(each.split()) for each in re.split(r"\n(?=\S)", text)):
        found = re.match(r"src \S+ dst (\S+) .*\bdir out\b", policy)
        if found and re.search(r"\b(tmpl|action block)\b", policy) and " if_id " not in policy:
            yield ip_network(found[1], strict=False), f"ip xfrm policy: {policy}"
