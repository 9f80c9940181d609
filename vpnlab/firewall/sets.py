"""Sets of packets of one family, as binary decision diagrams with a variable for each bit of each field.

What is not known gets a variable of its own, which no packet has. A packet may be in a set if it is for some value of
those variables, and it surely is if it is for all.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias, get_args

from oxidd.bdd import BDDFunction, BDDManager

from vpnlab.firewall.rules import NAME_BYTES, Among, Field, Span, Unreadable

Packets: TypeAlias = BDDFunction
Bits: TypeAlias = list[BDDFunction]
"""A number that depends on the packet: for each of its bits, from the lowest on, the packets for which it is 1."""

MAX_NODES = 1 << 23
MAX_UNKNOWNS = 20_000

FIELDS: tuple[Field, ...] = get_args(Field)
_WIDTHS: dict[Field, int] = {
    "link": 8 * NAME_BYTES, "in_link": 8 * NAME_BYTES, "state": 7, "reply": 1, "dnat": 1, "snat": 1, "socket": 1,
    "mark": 32, "ct_mark": 32, "next_ct_mark": 32, "user": 32, "group": 32, "protocol": 8, "hops": 8, "flags": 8,
    "icmp_type": 8, "icmp_code": 8, "port": 16, "source_port": 16,
}  # fmt: skip
_MARKS: tuple[Field, ...] = ("mark", "ct_mark", "next_ct_mark")
"""Rules copy these into each other, which stays small only if their bits take turns in the diagram."""


def without(packets: Packets, others: Packets) -> Packets:
    """As `packets & ~others`, which would first copy the whole diagram of the others."""
    return others.imp_strict(packets)


class Space:
    def __init__(self, version: int) -> None:
        self.version = version
        self._manager = BDDManager(MAX_NODES, 1 << 18, 1)
        self.all, self.none = self._manager.true(), self._manager.false()
        widths = {field: _WIDTHS.get(field, 32 if version == 4 else 128) for field in FIELDS}
        order: list[Field] = []
        for field in FIELDS:
            order += _MARKS * 32 if field == "mark" else () if field in _MARKS else [field] * widths[field]
        self._numbers: dict[Field, list[int]] = defaultdict(list)
        for number, field in zip(self._manager.add_vars(len(order)), order, strict=True):
            self._numbers[field].insert(0, number)
        self.bits = {field: [self._manager.var(n) for n in numbers] for field, numbers in self._numbers.items()}
        self._unknowns: dict[int, str] = {}
        self._spare: list[int] = []
        self._unknown_cube = self.all
        self._spans: dict[tuple[Field, int, int, int], Packets] = {}
        self._amongs: dict[Among, Packets] = {}

    def unknown(self, quote: str) -> Packets:
        """A new variable, for the rule that is quoted."""
        if len(self._unknowns) >= MAX_UNKNOWNS:
            raise Unreadable(f"more than {MAX_UNKNOWNS:,} things in its rules are not known")
        if not self._spare:
            # Each stands above the one before it, so that a chain of rules grows at the top of its diagram.
            self._spare = list(self._manager.add_vars(max(64, len(self._unknowns))))
            self._unknown_cube &= self._cube(self._manager.var(number) for number in reversed(self._spare))
        number = self._spare.pop()
        self._unknowns[number] = quote
        return self._manager.var(number)

    def maybe(self, packets: Packets) -> Packets:
        return packets.exists(self._unknown_cube)

    def surely(self, packets: Packets) -> Packets:
        return packets.forall(self._unknown_cube)

    def doubts(self, packets: Packets, one: Packets) -> list[str]:
        """The rules on which it depends whether that one packet is in the set."""
        nodes, seen = [(packets & one).exists(self.cube_of(FIELDS))], set()
        while nodes:
            if (node := nodes.pop()) not in seen and (children := node.cofactors()):
                seen.add(node)
                nodes += children
        numbers = {node.node_var() for node in seen}
        return list(dict.fromkeys(quote for number, quote in self._unknowns.items() if number in numbers and quote))

    def cube_of(self, fields: Iterable[Field]) -> Packets:
        return self._cube(self._cube(self.bits[field]) for field in fields)

    def _cube(self, parts: Iterable[Packets]) -> Packets:
        cube = self.all
        for part in parts:
            cube &= part
        return cube

    def constant(self, field: Field, value: int) -> Bits:
        return [self.all if value >> index & 1 else self.none for index in range(len(self.bits[field]))]

    def replaced(self, packets: Packets, values: Iterable[tuple[Field, Bits]]) -> Packets:
        """The packets that are in the set once these fields have been given these values."""
        pairs = [pair for field, bits in values for pair in zip(self._numbers[field], bits, strict=True)]
        return packets.substitute(BDDFunction.make_substitution(pairs)) if pairs else packets

    def union(self, parts: Sequence[Packets]) -> Packets:
        """In halves, since one by one takes quadratic time."""
        if len(parts) < 2:
            return parts[0] if parts else self.none
        return self.union(parts[: len(parts) // 2]) | self.union(parts[len(parts) // 2 :])

    def among(self, condition: Among) -> Packets:
        """By the plain fields, whatever masks its keys have."""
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
            middle = base + (1 << width - 1)
            high = build(width - 1, middle, bisect_left(lasts, middle, start, end), end)
            return bits[width - 1].ite(high, build(width - 1, base, start, bisect_left(firsts, middle, start, end)))

        return build(len(bits), 0, 0, len(firsts))

    def _span(self, field: Field, width: int, first: int, last: int) -> Packets:
        """Of the field's lowest bits."""
        if last - first + 1 == 1 << width:
            return self.all
        if (found := self._spans.get((field, width, first, last))) is None:
            half = 1 << width - 1
            low = self._span(field, width - 1, first, min(last, half - 1)) if first < half else self.none
            high = self._span(field, width - 1, max(first - half, 0), last - half) if last >= half else self.none
            found = self.bits[field][width - 1].ite(high, low)
            if width <= 16 or field in ("link", "in_link"):  # these come again and again
                self._spans[field, width, first, last] = found
        return found

    def lowest(self, packets: Packets) -> tuple[dict[Field, int], Packets]:
        """The fields of the set's first packet, and the set of that packet alone."""
        values: dict[Field, int] = dict.fromkeys(FIELDS, 0)
        places = {n: (field, index) for field, numbers in self._numbers.items() for index, n in enumerate(numbers)}
        while (number := packets.node_var()) in places and (children := packets.cofactors()):
            high, low = children
            packets = low if low.satisfiable() else high
            if not low.satisfiable():
                field, index = places[number]
                values[field] |= 1 << index
        return values, self._cube(self.within(field, [(values[field],) * 2]) for field in reversed(FIELDS))
