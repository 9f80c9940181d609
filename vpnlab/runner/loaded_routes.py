"""Finds what the device's policy rules and routes single out. A program may load those without a file of settings."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_network
from typing import Any

from vpnlab.faults.device.rules import POLICY, ROUTES, LoadedRules
from vpnlab.faults.plan import Plan
from vpnlab.faults.ranges import IPNetwork, Ranges

_TRIED_PROTOCOLS = "tcp", "udp", "icmp", "ipv6-icmp", *(f"ipproto-{number}" for number in (1, 6, 17, 58))


def singled_out(loaded: LoadedRules, plan: Plan, uplink: str) -> Iterator[str]:
    """Yield the range and the first ports of each rule, and each tunnelled range that the routes lead around."""
    detours = (each for each in _listed(loaded, ROUTES) if _is_detour(each, uplink))
    for entry in (*_listed(loaded, POLICY), *detours, *_left_out(loaded, uplink)):
        to = entry.get("dst", "default")
        if to != "default" and plan.ranges().covers(to.partition("/")[0]):
            yield f"{to}/{entry['dstlen']}" if "dstlen" in entry else to
        for key in ("dport", "sport"):
            if port := entry.get(key) or entry.get(f"{key}_start"):
                yield f"{key} {int(str(port), 0)}"


def untriable_selectors(loaded: LoadedRules, uplink: str) -> Iterator[str]:
    """Yield what the probe cannot send, of each rule for a table that has a route over the uplink."""
    yield from (f"{source}, which could not be listed" for source in (*POLICY, *ROUTES) if source in loaded.unread)
    tables = {each.get("table", "main") for each in _listed(loaded, ROUTES) if _hops(each, uplink)} - {"local"}
    for rule in (each for each in _listed(loaded, POLICY) if each.get("table") in tables):
        yield from (f"ip rule {key} {rule[key]}" for key in ("tos", "dscp") if key in rule)
        if rule.get("ipproto", "tcp") not in _TRIED_PROTOCOLS:
            yield f"ip rule ipproto {rule['ipproto']}"


def _hops(route: dict[str, Any], link: str) -> list[dict[str, Any]]:
    return [hop for hop in route.get("nexthops", [route]) if hop.get("dev") == link]


def _is_detour(route: dict[str, Any], uplink: str) -> bool:
    """A `throw` hands its range to the next table. `via` is a gateway of the other family."""
    return route.get("type") == "throw" or any("gateway" in hop or "via" in hop for hop in _hops(route, uplink))


def _left_out(loaded: LoadedRules, uplink: str) -> Iterator[dict[str, Any]]:
    """Yield the gaps of each table that leads most addresses to other links, as a client may exclude a range so."""
    for source in ROUTES:
        tables: defaultdict[str, list[IPNetwork]] = defaultdict(list)
        for route in _listed(loaded, [source]):
            if "type" not in route and not _hops(route, uplink):
                to = route.get("dst", "default").replace("default", "0.0.0.0/0" if source == ROUTES[0] else "::/0")
                tables[route.get("table", "main")].append(ip_network(to))
        for ranges in map(Ranges, tables.values()):
            if ranges.full:
                yield from ({"dst": str(gap)} for gap in ranges.gaps())


def _listed(loaded: LoadedRules, sources: Iterable[str]) -> Iterator[dict[str, Any]]:
    for source in sources:
        with suppress(ValueError):  # The checks that read rules report a listing that is damaged.
            yield from json.loads(loaded.texts.get(source) or "[]")
