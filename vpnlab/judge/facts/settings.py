"""The snapshots of the device as lists of items that can be compared: no counters, handles or empty built-in chains."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vpnlab.faults.device.rules import IPSET, IPTABLES, POLICY, LoadedRules, nft_objects, quote_nft_rule
from vpnlab.recording.events import Rules
from vpnlab.recording.reader import Recording
from vpnlab.recording.settings import Settings

FIREWALL = "firewall"

_CHANGING = {"handle", "packets", "bytes", "used", "used_unit", "expires", "last"}
_IPTABLES_TABLES = ("filter", "nat", "mangle", "raw", "security")
_IPSET_CHANGING = re.compile(r" (?:initval|hashsize|packets|bytes) \S+|(?<=\S) timeout \d+")


@dataclass(frozen=True)
class Item:
    kind: str
    key: str
    text: str = field(compare=False)
    ordered_in: str = field(default="", compare=False)
    """The list, such as a chain, in which its place matters."""


@dataclass(frozen=True)
class State:
    taken: Settings
    items: list[Item]
    unread: list[str]


def read_states(recording: Recording) -> list[State]:
    states = []
    for taken in recording.all(Settings):
        items = [Item(k, x, x, "resolv.conf" * x.startswith("nameserver")) for k, xs in taken.lines.items() for x in xs]
        readings = [each.loaded for each in recording.all(Rules) if each.until <= taken.at]
        unread = list(readings[-1].unread.values()) if readings else ["the rules were not read"]
        try:
            items += [item for loaded in readings[-1:] for item in _rule_items(loaded)]
        except ValueError:
            unread.append("the loaded rules are not valid JSON")
        states.append(State(taken, items, unread))
    return states


def _rule_items(loaded: LoadedRules) -> Iterator[Item]:
    saved: set[tuple[str, str, str]] = set()
    for source in IPTABLES:
        yield from _iptables(source, loaded.texts.get(source, ""), saved)
    yield from _nft(loaded, saved)
    for line in loaded.texts.get(IPSET, "").splitlines():
        yield Item(FIREWALL, text := f"ipset {_IPSET_CHANGING.sub('', line)}", text)
    for source, family in zip(POLICY, ("IPv4", "IPv6"), strict=True):
        for rule in json.loads(loaded.texts.get(source) or "[]"):
            words = (key if value is None else f"{key} {value}" for key, value in rule.items())
            yield Item("policy rule", text := f"{family} {' '.join(words)}", text)


def _iptables(source: str, text: str, saved: set[tuple[str, str, str]]) -> Iterator[Item]:
    """Adds to `saved` the chains that nft lists too. A table and its built-in chains stay once they have been used."""
    program, table = source.removesuffix("-nft"), ""
    for line in text.splitlines():
        if line.startswith("*"):
            table = line[1:]
        elif line.startswith(":"):
            chain, policy = line[1:].split()[:2]
            if source.endswith("-nft"):
                saved.add(("ip6" if "6" in source else "ip", table, chain))
            if policy != "ACCEPT":
                words = f"{program} -t {table} " + (f"-N {chain}" if policy == "-" else f"-P {chain} {policy}")
                yield Item(FIREWALL, words, words)
        elif line.startswith("-A "):
            words = f"{program} -t {table} {line}"
            yield Item(FIREWALL, words, words, f"{program} -t {table} {line.split()[1]}")


def _nft(loaded: LoadedRules, saved: set[tuple[str, str, str]]) -> Iterator[Item]:
    for kind, each in nft_objects(loaded):
        family, table = each.get("family", ""), each.get("table", each.get("name", ""))
        chain = each.get("name") if kind == "chain" else each.get("chain")
        if (family, table, chain) in saved or (
            kind == "table" and family in ("ip", "ip6") and table in _IPTABLES_TABLES
        ):
            continue
        key = json.dumps([kind, _steady({k: v for k, v in each.items() if k != "elem"})], sort_keys=True)
        if kind == "rule":
            yield Item(FIREWALL, key, f"nft rule {quote_nft_rule(loaded, each)}", f"nft chain {family} {table} {chain}")
            continue
        name = f"{family} {table}" + f" {each.get('name')}" * (kind != "table")
        yield Item(FIREWALL, key, f"nft {kind} {name}" + (f", policy {each['policy']}" if "policy" in each else ""))
        if "dynamic" not in each.get("flags", ()):  # traffic fills those
            for element in each.get("elem", ()):
                yield Item(FIREWALL, text := f"nft element {name} {json.dumps(_steady(element))}", text)


def _steady(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _steady(each) for key, each in value.items() if key not in _CHANGING}
    return [_steady(each) for each in value] if isinstance(value, list) else value
