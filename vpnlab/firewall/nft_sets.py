"""The sets and maps of one nftables table, as conditions on the key that a rule looks up."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from vpnlab.firewall.nft_dump import CATCH_ALL, CONSTANT, FILLED_BY_RULES, INTERVAL, INTERVAL_END, TIMEOUT, Element, Set
from vpnlab.firewall.nft_registers import Range, Value, in_ranges, one_of
from vpnlab.firewall.rules import ALWAYS, NEVER, Condition, Not, Read, Unknown, all_of, among, any_of, changing_set

_Entry = tuple[Element, Range]
_BRIEF_MS = 10_000
"""A set whose elements stay longer than this may be one that a person or a program fills."""
_HOSTS = {Read("source"), Read("destination"), Read("protocol")}
_PORTS = {Read("source_port"), Read("port")}


class Sets:
    def __init__(self, sets: Mapping[str, Set], written: Collection[str], from_lo: Mapping[str, set[Value]]) -> None:
        """`written` names the sets that rules add to or delete from as packets pass.

        `from_lo` has those of them that only egress chains of `lo` write, each with the key that all those rules write.
        """
        self.by_name = sets
        self._written = written
        self.from_lo = {name: keys for name, keys in from_lo.items() if _is_brief(sets[name])}
        self.written_keys: defaultdict[str, set[Value]] = defaultdict(set)
        """The keys that the rules read so far put into each set."""
        self._members: dict[tuple[str, Value], Condition] = {}

    def may_change(self, name: str) -> bool:
        """Return whether time or packets change the set. An empty one counts, as a program may fill it."""
        found = self.by_name[name]
        if name in self._written or found.flags & (TIMEOUT | FILLED_BY_RULES):
            return True
        is_empty = all(each.flags & INTERVAL_END for each in found.elements)
        return (is_empty and not found.flags & CONSTANT) or any(each.conditional for each in found.elements)

    def has_catch_all(self, name: str) -> bool:
        return any(each.flags & CATCH_ALL for each in self.by_name[name].elements)

    def member(self, name: str, key: Value) -> Condition:
        """Return the condition that the key is in the set.

        It is cached, because many rules may look up one large set.
        """
        if (name, key) not in self._members:
            found = self.by_name[name]
            entries = list(_entries(found))
            member = ALWAYS if self.has_catch_all(name) else _matching(found, key, entries)
            if self.may_change(name):
                lasting = [entry for entry in entries if not entry[0].expires]
                member = changing_set(f"@{name}", member, _matching(found, key, lasting))
                if key in self.from_lo.get(name, ()):  # it lists what the device itself has just sent
                    member = all_of(Not(all_of(among("unnoted", 1), _names_flow(key))), member)
            self._members[name, key] = member
        return self._members[name, key]

    def branches(self, name: str, key: Value) -> Iterator[tuple[Condition, bytes]]:
        """Yield each value that the map holds now, with the condition under which it gives that value."""
        found, by_data = self.by_name[name], defaultdict(list)
        for entry in _entries(found):
            by_data[entry[0].data].append(entry)
        conditions = {data: _matching(found, key, entries) for data, entries in by_data.items()}
        yield from ((condition, bytes.fromhex(data)) for data, condition in conditions.items())
        for element in found.elements:
            if element.flags & CATCH_ALL:
                yield Not(any_of(*conditions.values())), bytes.fromhex(element.data)


def _is_brief(found: Set) -> bool:
    return 0 < found.timeout_ms <= _BRIEF_MS and all(x.expires and x.timeout_ms <= _BRIEF_MS for x in found.elements)


def _names_flow(key: Value) -> Condition:
    """Return the condition that the key holds all that tells one flow from another. A later fragment has no ports."""
    whole = Counter(byte.source for byte in key if byte.mask == 0xFF)
    reads = {source.read for source, count in whole.items() if source and count == source.size}
    return NEVER if _HOSTS - reads else among("fragment", 1) if _PORTS - reads else ALWAYS


def _entries(found: Set) -> Iterator[_Entry]:
    """Yield each element but the catch-all, with its first and its last key."""
    elements = [(each, bytes.fromhex(each.key)) for each in found.elements if not each.flags & CATCH_ALL]
    if not found.flags & INTERVAL or len(found.field_bytes) > 1:
        yield from ((each, (key, bytes.fromhex(each.last) or key)) for each, key in elements)
        return
    # A range is two elements: its first key, and the key after its last. That one may be the next range's first.
    elements.sort(key=lambda pair: (pair[1], not pair[0].flags & INTERVAL_END))
    starts = [*(int.from_bytes(key) for _, key in elements), 1 << 8 * found.key_bytes]
    for (element, key), (start, following) in zip(elements, pairwise(starts), strict=True):
        if not element.flags & INTERVAL_END and following > start:
            yield element, (key, bytes.fromhex(element.last) or (following - 1).to_bytes(found.key_bytes))


def _matching(found: Set, key: Value, entries: Sequence[_Entry]) -> Condition:
    ranges = [ends for _, ends in entries]
    if all(first == last for first, last in ranges):
        return one_of(key, [first for first, _ in ranges])
    parts, start = [], 0
    for size in found.field_bytes or [found.key_bytes]:
        parts.append(slice(start, start + size))
        start += size + 3 & ~3
    return in_ranges(key, parts, ranges) if start >= found.key_bytes else Unknown()
