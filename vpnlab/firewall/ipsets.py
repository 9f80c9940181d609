"""Reads the sets that `ipset save` prints."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vpnlab.firewall.names import ICMP_TYPES, protocol_number
from vpnlab.firewall.rules import (
    ALWAYS,
    HAS_TRANSPORT_HEADER,
    ICMP,
    NEVER,
    TCP,
    UDP,
    Among,
    AnyOf,
    Condition,
    Family,
    Field,
    Not,
    NotUnderstood,
    Read,
    Span,
    Unknown,
    address_span,
    all_of,
    among,
    any_of,
    changing_set,
    name_span,
    named,
)

_FIELDS: dict[str, dict[str, Field]] = {
    "ip": {"src": "source", "dst": "destination"},
    "net": {"src": "source", "dst": "destination"},
    "port": {"src": "source_port", "dst": "port"},
    "iface": {"src": "in_link", "dst": "link"},
}
_WITH_VALUE = (
    "family", "hashsize", "maxelem", "bucketsize", "initval", "netmask", "range", "size", "timeout", "packets", "bytes",
)  # fmt: skip
_ALONE = ("counters", "comment", "nomatch", "wildcard", "forceadd")
_COMMENT = re.compile(r' comment "[^"]*"')
"""Matches an entry's comment, which may hold line breaks but no quotation mark."""
_HAS_WHOLE_HEADER = all_of(
    HAS_TRANSPORT_HEADER, any_of(Not(among("protocol", TCP, 132)), named("in_link", ""), Unknown(usually=True))
)
"""A set finds no port in a first fragment that another host has ended inside the header of TCP or SCTP."""

_Options = dict[str, str]
_Entry = tuple[str, _Options]


@dataclass
class _Set:
    kind: str
    options: list[str]
    entries: list[list[str]] = field(default_factory=list)


class IpSets:
    def __init__(self, text: str, written: Iterable[str]) -> None:
        """`written` names the sets that rules add to or delete from as packets pass."""
        self._sets: dict[str, _Set] = {}
        self._members: dict[tuple[str, str], Condition] = {}
        for words in map(str.split, _COMMENT.sub("", text).split("\n")):
            if len(words) > 2 and words[0] == "create":
                self._sets[words[1]] = _Set(words[2], words[3:])
            elif len(words) > 2 and words[0] == "add" and words[1] in self._sets:
                self._sets[words[1]].entries.append(words[2:])
        self._written = set(written)
        for name in self._written & self._sets.keys():
            if self._sets[name].kind == "list:set":  # a rule that adds to the list adds to one of its sets
                self._written |= {entry[0] for entry in self._sets[name].entries}

    def member(self, name: str, sides: str) -> Condition:
        """Return the condition that a packet is in the set. `sides` is written as in a rule: `dst,dst`."""
        if (name, sides) not in self._members:
            found = self._sets[name]
            options = _options(found.options)
            entries = [(entry[0], _options(entry[1:])) for entry in found.entries]
            member = self._holding(found.kind, options, entries, sides)
            if name in self._written or "timeout" in options or not entries:
                lasting = [entry for entry in entries if entry[1].get("timeout", "0") == "0"]
                member = changing_set(name, member, self._holding(found.kind, options, lasting, sides))
            self._members[name, sides] = member
        return self._members[name, sides]

    def _holding(self, kind: str, options: _Options, entries: Sequence[_Entry], sides: str) -> Condition:
        if kind == "list:set":
            return AnyOf(tuple(self.member(name, sides) for name, _ in entries))
        return _member(kind, options, entries, sides.split(","))


def _options(words: Sequence[str]) -> _Options:
    options, rest = {}, list(words)
    while rest:
        if (name := rest.pop(0)) not in (*_WITH_VALUE, *_ALONE):
            raise NotUnderstood
        options[name] = rest.pop(0) if name in _WITH_VALUE else ""
    return options


def _member(kind: str, options: _Options, entries: Sequence[_Entry], sides: list[str]) -> Condition:
    parts = kind.partition(":")[2].split(",")
    if len(sides) < len(parts):
        return NEVER
    fields = [_FIELDS[part][side] for part, side in zip(parts, sides, strict=False)]
    needs = _HAS_WHOLE_HEADER if "port" in parts else ALWAYS
    if kind == "bitmap:port":
        return all_of(needs, among("protocol", TCP, UDP), among(fields[0], *(int(text) for text, _ in entries)))
    version = 6 if options.get("family") == "inet6" else 4
    length = f"/{options['netmask']}" if "netmask" in options else ""
    has_exceptions = any("nomatch" in flags for _, flags in entries)
    if has_exceptions and parts.count("net") > 1:
        raise NotUnderstood
    # The narrowest entry decides, so with exceptions they are laid over each other from the widest on.
    layers: dict[tuple[int, bool], dict[tuple[Read, ...], list[tuple[Span, ...]]]] = defaultdict(dict)
    for texts, flags in entries:
        cells: list[tuple[Field, Span]] = []
        width = 0
        for part, name, text in zip(parts, fields, texts.split(","), strict=True):
            cells += _cells(part, name, text + length if part == "ip" else text, version, flags)
            if has_exceptions and part == "net":
                first, last = cells[-1][1]
                width = last - first
        rows = layers[-width, "nomatch" in flags].setdefault(tuple([Read(name) for name, _ in cells]), [])
        rows.append(tuple([span for _, span in cells]))
    member: Condition = NEVER
    for (_, is_exception), layer in sorted(layers.items(), key=lambda item: item[0]):
        here = AnyOf(tuple(Among(keys, tuple(rows)) for keys, rows in layer.items()))
        member = all_of(member, Not(here)) if is_exception else any_of(member, here)
    return all_of(Family(version), needs, member)


def _cells(part: str, name: Field, text: str, version: int, flags: _Options) -> list[tuple[Field, Span]]:
    if part == "iface":
        if text.startswith("physdev:"):
            raise NotUnderstood
        return [(name, name_span(f"{text}*") if "wildcard" in flags else name_span(text, None))]
    if part != "port":
        return [(name, address_span(text))]
    word, _, port = text.partition(":")
    protocol = protocol_number(word)
    cells: list[tuple[Field, int]] = [("protocol", protocol)]
    if protocol == ICMP[version]:
        kind, _, code = port.partition("/")
        cells.append(("source_port", (int(kind) if code else ICMP_TYPES[version][kind]) << 8 | int(code or 0)))
    elif protocol in (TCP, UDP, 132, 136):
        cells.append((name, int(port)))
    else:  # the kernel matches later fragments of such a protocol too
        raise NotUnderstood
    return [(each, (number, number)) for each, number in cells]
