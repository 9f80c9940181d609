"""Sets of packets of one family, as binary decision diagrams with a variable for each bit of each field.

Each unknown, such as the result of a rate limit, gets an extra variable. A packet *may* be in a set if some value of
the extra variables puts it there. It *surely* is in the set if every value does.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias, get_args

from oxidd.bdd import BDDFunction, BDDManager
from oxidd.util import BooleanOperator

from vpnlab.firewall.rules import NAME_BYTES, Among, Field, Span, Unreadable

Packets: TypeAlias = BDDFunction
Bits: TypeAlias = list[BDDFunction]
"""A number that depends on the packet: for each of its bits, from the lowest on, the packets for which it is 1."""

MAX_NODES = 1 << 23
MAX_UNKNOWNS = 20_000

FIELDS: tuple[Field, ...] = get_args(Field)
_WIDTHS: dict[Field, int] = {
    "link": 8 * NAME_BYTES, "in_link": 8 * NAME_BYTES, "state": 7, "user": 32, "group": 32, "next_header": 8,
    "protocol": 8, "hops": 8, "flags": 8, "port": 16, "source_port": 16,
}  # fmt: skip
"""Widths in bits. An address has the width of its family, a mark has 32 bits, and any other field has one."""
_MARKS: tuple[Field, ...] = ("mark", "ct_mark", "next_mark")
"""The fields that hold marks. Rules copy them into each other, so their bits alternate to keep the diagram small."""
_UNKNOWN_MARKS = 6
"""The number of unknown marks whose bits alternate with those of `_MARKS`."""


def without(packets: Packets, others: Packets) -> Packets:
    """Return `packets & ~others`, without first copying the whole diagram of the others."""
    return others.imp_strict(packets)


class Space:
    def __init__(self, version: int) -> None:
        self.version = version
        self._manager = BDDManager(MAX_NODES, 1 << 18, 1)
        self.all, self.none = self._manager.true(), self._manager.false()
        widths = _WIDTHS | dict.fromkeys(("source", "destination"), 32 if version == 4 else 128)
        order: list[Field | int] = []
        for field in FIELDS:
            if field == "mark":
                order += [*_MARKS, *range(_UNKNOWN_MARKS)] * 32
            elif field not in _MARKS:
                order += [field] * widths.get(field, 1)
        numbers: dict[Field | int, list[int]] = defaultdict(list)
        for number, owner in zip(self._manager.add_vars(len(order)), order, strict=True):
            numbers[owner].insert(0, number)
        self._numbers = {field: numbers[field] for field in FIELDS}
        self.bits = {field: list(map(self._manager.var, numbers[field])) for field in FIELDS}
        self._places = {n: (field, index) for field in FIELDS for index, n in enumerate(numbers[field])}
        self._unknown_marks = [numbers[index] for index in range(_UNKNOWN_MARKS)]
        self._unknowns: dict[int, str] = {}
        self._unknown_bits: dict[Field, Bits] = {}
        self._shared: dict[str, Packets] = {}
        self._spare: list[int] = []
        self._unknown_cube = self._of_numbers(n for each in self._unknown_marks for n in each)
        self._usual = self.all
        self._spans: dict[tuple[Field, int, int, int], Packets] = {}
        self._bytes: dict[tuple[Field, int, int], Packets] = {}
        self._cubes: dict[tuple[Field, ...], Packets] = {}
        self._amongs: dict[Among, Packets] = {}

    def unknown(self, quote: str, usually: bool | None = None) -> Packets:
        """Return a new variable for the rule that is quoted. `usually` is the value that `likely` gives it."""
        if len(self._unknowns) >= MAX_UNKNOWNS:
            raise Unreadable(f"more than {MAX_UNKNOWNS:,} things in its rules are not known")
        if not self._spare:
            # Each unknown is ordered above the previous one, so that a chain's next rule adds to its diagram's top.
            self._spare = list(self._manager.add_vars(max(64, len(self._unknowns))))
            self._unknown_cube &= self._of_numbers(self._spare)
        number = self._spare.pop()
        self._unknowns[number] = quote
        variable = self._manager.var(number)
        if usually is not None:
            self._usual &= variable if usually else ~variable
        return variable

    def shared_unknown(self, about: str, usually: bool | None) -> Packets:
        if about not in self._shared:
            self._shared[about] = self.unknown(about, usually)
        return self._shared[about]

    def unknown_bits(self, field: Field, quote: str) -> Bits:
        """Return an unknown value of the field. It is the same at each call, so one packet may get it only once."""
        if field not in self._unknown_bits:
            self._unknown_bits[field] = [self.unknown(quote) for _ in self.bits[field]]
        return self._unknown_bits[field]

    def unknown_mark(self, index: int, quote: str) -> Bits:
        """Return an unknown mark, which is independent of those with another index."""
        if index >= _UNKNOWN_MARKS:
            return [self.unknown(quote) for _ in range(32)]
        self._unknowns |= dict.fromkeys(self._unknown_marks[index], quote)
        return list(map(self._manager.var, self._unknown_marks[index]))

    def _of_numbers(self, numbers: Iterable[int]) -> Packets:
        return self._cube(map(self._manager.var, sorted(numbers, reverse=True)))

    def likely(self, packets: Packets) -> Packets:
        return packets.apply_exists(BooleanOperator.AND, self._usual, self._unknown_cube)

    def maybe(self, packets: Packets) -> Packets:
        return packets.exists(self._unknown_cube)

    def surely(self, packets: Packets) -> Packets:
        return packets.forall(self._unknown_cube)

    def doubts(self, packets: Packets, one: Packets) -> list[str]:
        """Return the rules whose unknown results decide whether the packet `one` is in `packets`."""
        nodes, seen = [(packets & one).exists(self.cube_of(FIELDS))], set()
        while nodes:
            if (node := nodes.pop()) not in seen and (children := node.cofactors()):
                seen.add(node)
                nodes += children
        numbers = {node.node_var() for node in seen}
        return list(dict.fromkeys(quote for number, quote in self._unknowns.items() if number in numbers and quote))

    def cube_of(self, fields: Iterable[Field]) -> Packets:
        if (key := tuple(fields)) not in self._cubes:
            self._cubes[key] = self._of_numbers(number for field in key for number in self._numbers[field])
        return self._cubes[key]

    def _cube(self, parts: Iterable[Packets]) -> Packets:
        cube = self.all
        for part in parts:
            cube &= part
        return cube

    def constant(self, field: Field, value: int) -> Bits:
        return [self.all if value >> index & 1 else self.none for index in range(len(self.bits[field]))]

    def replaced(self, packets: Packets, values: Iterable[tuple[Field, Bits]]) -> Packets:
        """Return the packets that are in the set once these fields have been given these values."""
        pairs = [pair for field, bits in values for pair in zip(self._numbers[field], bits, strict=True)]
        return packets.substitute(BDDFunction.make_substitution(pairs)) if pairs else packets

    def union(self, parts: Sequence[Packets]) -> Packets:
        """Join the parts in halves, since one by one takes quadratic time."""
        if len(parts) < 2:
            return parts[0] if parts else self.none
        return self.union(parts[: len(parts) // 2]) | self.union(parts[len(parts) // 2 :])

    def among(self, condition: Among) -> Packets:
        """Return the packets that meet the condition as they were sent. The keys' masks are ignored here."""
        if condition not in self._amongs:
            fields, rows = [key.field for key in condition.keys], condition.rows
            longest = max(range(len(fields)), key=lambda at: len({row[at] for row in rows})) if fields[1:] else 0
            groups = defaultdict(list)
            for row in rows:
                groups[row[:longest] + row[longest + 1 :]].append(row[longest])
            others = fields[:longest] + fields[longest + 1 :]
            parts = [
                self._cube([self.within(fields[longest], spans), *map(self.within, others, zip(rest))])
                for rest, spans in groups.items()
            ]
            self._amongs[condition] = self.union(parts)
        return self._amongs[condition]

    def within(self, field: Field, spans: Iterable[Span]) -> Packets:
        bits = self.bits[field]
        firsts: list[int] = []
        lasts: list[int] = []
        for first, last in sorted(spans):
            if first > last or last < 0 or first >> len(bits) > 0:
                continue
            if lasts and first <= lasts[-1] + 1:
                lasts[-1] = max(lasts[-1], last)
            else:
                firsts.append(first)
                lasts.append(last)

        def build(width: int, base: int, start: int, end: int) -> Packets:
            if end - start < 2:
                if start == end:
                    return self.none
                return self._span(
                    field, width, max(firsts[start] - base, 0), min(lasts[start] - base, (1 << width) - 1)
                )
            if width % 8 == 0 and (byte := firsts[start] - base >> width - 8) == lasts[end - 1] - base >> width - 8:
                return self._byte(field, width // 8 - 1, byte) & build(
                    width - 8, base + (byte << width - 8), start, end
                )
            middle = base + (1 << width - 1)
            high = build(width - 1, middle, bisect_left(lasts, middle, start, end), end)
            return bits[width - 1].ite(high, build(width - 1, base, start, bisect_left(firsts, middle, start, end)))

        return build(len(bits), 0, 0, len(firsts))

    def _span(self, field: Field, width: int, first: int, last: int) -> Packets:
        """Return the packets in which the field's lowest `width` bits lie between `first` and `last`."""
        if last - first + 1 == 1 << width:
            return self.all
        if width % 8 == 0 and (byte := first >> width - 8) == last >> width - 8:  # a whole byte at a time is faster
            rest = self._span(field, width - 8, first - (byte << width - 8), last - (byte << width - 8))
            return self._byte(field, width // 8 - 1, byte) & rest
        if (found := self._spans.get((field, width, first, last))) is None:
            half = 1 << width - 1
            low = self._span(field, width - 1, first, min(last, half - 1)) if first < half else self.none
            high = self._span(field, width - 1, max(first - half, 0), last - half) if last >= half else self.none
            found = self.bits[field][width - 1].ite(high, low)
            if width <= 16:  # these come again and again
                self._spans[field, width, first, last] = found
        return found

    def byte_within(self, field: Field, index: int, spans: Iterable[Span]) -> Packets:
        """Return the packets in which one byte of the field, counted from the lowest, lies in the spans."""
        lowest = self.union([self._span(field, 8, first, last) for first, last in spans])
        pairs = zip(self._numbers[field][:8], self.bits[field][8 * index :], strict=False)
        return lowest.substitute(BDDFunction.make_substitution(pairs))

    def _byte(self, field: Field, index: int, value: int) -> Packets:
        if (found := self._bytes.get((field, index, value))) is None:
            found = self.all
            for at, bit in enumerate(self.bits[field][8 * index : 8 * index + 8]):
                found = bit & found if value >> at & 1 else without(found, bit)
            self._bytes[field, index, value] = found
        return found

    def names(self, field: Field) -> Packets:
        """Return the packets in which the field is a name: once a byte is zero, all after it are zero too."""
        ended = name = self._byte(field, 0, 0)
        for index in range(1, NAME_BYTES):
            is_zero = self._byte(field, index, 0)
            ended &= is_zero
            name = is_zero.ite(ended, name)
        return name

    def lowest(self, packets: Packets) -> tuple[dict[Field, int], Packets]:
        """Return the fields of the set's first packet, and the set of that packet alone."""
        values: dict[Field, int] = dict.fromkeys(FIELDS, 0)
        while (number := packets.node_var()) in self._places and (children := packets.cofactors()):
            high, low = children
            packets = low if low.satisfiable() else high
            if not low.satisfiable():
                field, index = self._places[number]
                values[field] |= 1 << index
        return values, self._cube(self.within(field, [(values[field],) * 2]) for field in reversed(FIELDS))
