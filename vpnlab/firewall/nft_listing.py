"""What only the plain `nft list ruleset` tells: each rule as people read it, and what the JSON gets wrong or omits."""

import re
from dataclasses import dataclass, field

_QUOTED = re.compile(r'"[^"]*"')
_COUNTS = re.compile(r"counter packets \d+ bytes \d+")
_HANDLE = re.compile(r" # handle \d+$")
_DEVICES = re.compile(r" devices? (?:= \{(.*?)\}|(\S+)) priority ")

TableKey = tuple[str, str]
ChainKey = tuple[str, str, str]


@dataclass
class Listing:
    rules: dict[ChainKey, list[str]] = field(default_factory=dict)
    devices: dict[ChainKey, list[str]] = field(default_factory=dict)
    dormant: set[TableKey] = field(default_factory=set)


def read_listing(text: str) -> Listing:
    listing, depth = Listing(), 0
    table: TableKey = "", ""
    chain: ChainKey | None = None
    for raw in text.splitlines():
        line = _HANDLE.sub("", raw.strip())
        words = line.split()
        if not words or line.startswith("#"):
            continue
        if depth == 0 and words[0] == "table" and len(words) > 2:
            table = words[1], words[2]
        elif depth == 1:
            chain = (*table, words[1]) if words[0] == "chain" and len(words) > 1 else None
            if chain:
                listing.rules[chain] = []
            elif words[0] == "flags" and "dormant" in line:
                listing.dormant.add(table)
        elif chain and depth == 2 and words[0] == "type":
            if found := _DEVICES.search(line):
                listing.devices[chain] = [name.strip(' "') for name in (found[1] or found[2]).split(",")]
        elif chain and depth == 2 and words[0] not in ("}", "comment"):
            listing.rules[chain].append(_COUNTS.sub("counter", line))
        elif chain and depth > 2 and listing.rules[chain]:
            listing.rules[chain][-1] += f" {line}"
        bare = _QUOTED.sub("", line)
        depth += bare.count("{") - bare.count("}")
    return listing
