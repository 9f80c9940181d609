"""Finds what the device's policy rules and routes single out. A program may load those without a file of settings."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from vpnlab.faults.device.rules import POLICY, ROUTES, LoadedRules
from vpnlab.faults.plan import Plan

_TRIED_PROTOCOLS = "tcp", "udp", "icmp", "ipv6-icmp", *(f"ipproto-{number}" for number in (1, 6, 17, 58))


def singled_out(loaded: LoadedRules, plan: Plan, uplink: str) -> Iterator[str]:
    """Yield the range and the first ports of each rule, and each tunnelled range that has a route over the uplink."""
    detours = (each for each in _listed(loaded, ROUTES) if each.get("dev") == uplink and "gateway" in each)
    for entry in (*_listed(loaded, POLICY), *detours):
        to = entry.get("dst", "default")
        if to != "default" and plan.ranges().covers(to.partition("/")[0]):
            yield f"{to}/{entry['dstlen']}" if "dstlen" in entry else to
        for key in ("dport", "sport"):
            if port := entry.get(key) or entry.get(f"{key}_start"):
                yield f"{key} {int(str(port), 0)}"


def untriable_selectors(loaded: LoadedRules, uplink: str) -> Iterator[str]:
    """Yield what the probe cannot send, of each rule for a table that has a route over the uplink."""
    tables = {each.get("table", "main") for each in _listed(loaded, ROUTES) if each.get("dev") == uplink} - {"local"}
    for rule in (each for each in _listed(loaded, POLICY) if each.get("table") in tables):
        yield from (f"ip rule {key} {rule[key]}" for key in ("tos", "dscp") if key in rule)
        if rule.get("ipproto", "tcp") not in _TRIED_PROTOCOLS:
            yield f"ip rule ipproto {rule['ipproto']}"


def _listed(loaded: LoadedRules, sources: Iterable[str]) -> Iterator[dict[str, Any]]:
    for source in sources:
        with suppress(ValueError):  # The checks that read rules report a listing that is damaged.
            yield from json.loads(loaded.texts.get(source) or "[]")
