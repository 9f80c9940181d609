"""Finds what the device's policy rules and routes single out. A program may load those without a file of settings."""

import json
from collections.abc import Iterator
from contextlib import suppress

from vpnlab.faults.device.rules import POLICY, ROUTES, LoadedRules
from vpnlab.faults.plan import Plan


def singled_out(loaded: LoadedRules, plan: Plan, uplink: str) -> Iterator[str]:
    """Yield the range and the first port of each rule, and each tunnelled range that has a route over the uplink."""
    for source in (*POLICY, *ROUTES):
        with suppress(ValueError):  # The checks that read rules report a listing that is damaged.
            for entry in json.loads(loaded.texts.get(source) or "[]"):
                is_detour = source in POLICY or (entry.get("dev") == uplink and "gateway" in entry)
                to = entry.get("dst", "default")
                if is_detour and to != "default" and plan.ranges().covers(to.partition("/")[0]):
                    yield f"{to}/{entry['dstlen']}" if "dstlen" in entry else to
                if port := entry.get("dport") or entry.get("dport_start"):
                    yield f"dport {int(str(port), 0)}"
