"""Tracks the packets' fields at one point on their way out, each as a function of the packet as it was sent."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import TypeAlias

from vpnlab.firewall.routing import Routing
from vpnlab.firewall.rules import (
    NO_EXTENSION,
    AddressType,
    AllOf,
    Among,
    AnyOf,
    Condition,
    Family,
    Field,
    Not,
    Read,
    Unknown,
    among,
    any_of,
)
from vpnlab.firewall.sets import Bits, Packets, Space

Value: TypeAlias = list[tuple[Packets, Bits]]
"""A field's value by cases: disjoint sets that together cover all packets, each with the field's bits for that set."""

_MAX_CASES = 64
_OF_GUESTS_ON_UPLINK: tuple[Field, ...] = "on_uplink", "tag", "label", "unnoted"


class Header:
    def __init__(self, space: Space, routing: Routing) -> None:
        self.space = space
        self.routing = routing
        plain = space.within("next_header", [(NO_EXTENSION, NO_EXTENSION)])
        self.values: dict[Field, Value] = {
            "next_header": [(plain, space.bits["protocol"]), (~plain, space.bits["next_header"])],
            **{field: [(space.all, space.constant(field, 0))] for field in _OF_GUESTS_ON_UPLINK},
        }
        """The fields that rules see differently from the packet as it was sent."""
        self.forgotten: dict[Field, Packets] = {}
        """For each of these fields, the packets for which any test of it may be true or false."""
        self.own_source = space.none
        """The packets whose source is an address of the device, even if it has no such address now."""
        self.given_source_port = space.none
        """The packets for which a rule of NAT has named the source port."""

    def with_values(self, values: Mapping[Field, Bits]) -> "Header":
        other = Header(self.space, self.routing)
        other.values, other.own_source = dict(self.values), self.own_source
        for field, bits in values.items():
            other.set(field, bits)
        return other

    def set(self, field: Field, bits: Bits) -> None:
        self.values[field] = [(self.space.all, bits)]

    def read(self, key: Read) -> Value:
        plain = [(self.space.all, self.space.bits[key.field])]
        value = plain if key.original else self.values.get(key.field, plain)
        if (key.mask, key.xor) == (-1, 0):
            return value

        def masked(bits: Bits) -> Bits:
            kept = (bit if key.mask >> index & 1 else self.space.none for index, bit in enumerate(bits))
            return [~bit if key.xor >> index & 1 else bit for index, bit in enumerate(kept)]

        return [(packets, masked(bits)) for packets, bits in value]

    def write(self, field: Field, value: Value, packets: Packets) -> None:
        cases: dict[tuple[Packets, ...], Packets] = {}
        for where, parts in ((packets, value), (~packets, self.read(Read(field)))):
            for some, bits in parts:
                if (some := some & where).satisfiable():
                    cases[tuple(bits)] = cases.get(tuple(bits), self.space.none) | some
        self.values[field] = [(some, list(bits)) for bits, some in cases.items()]
        if len(cases) > _MAX_CASES:  # with so many cases, one diagram for each bit is smaller
            width = len(self.space.bits[field])
            self.set(
                field, [self.space.union([some & bits[at] for bits, some in cases.items()]) for at in range(width)]
            )

    def differing(self, field: Field, value: Value) -> Packets:
        changes = xor(value, self.read(Read(field)))
        return self.space.union([packets & self.space.union(bits) for packets, bits in changes])

    def meeting(self, condition: Condition, quote: str = "") -> Packets:
        """Return the packets that meet the condition. Reports name the rule `quote` for any part that is unknown."""
        space = self.space
        match condition:
            case Among():
                return self._among(condition, quote)
            case AllOf(conditions):
                packets = space.all
                for each in conditions:
                    packets &= self.meeting(each, quote)
                    if packets == space.none:  # the rest may be about the other family
                        break
                return packets
            case AnyOf(conditions):
                return space.union([self.meeting(each, quote) for each in conditions])
            case Not(inner):
                return ~self.meeting(inner, quote)
            case Family(version):
                return space.all if version == space.version else space.none
            case AddressType(field, types):
                return space.union([self._of_type(field, kind, quote) for kind in types])
            case Unknown(usually, about, is_shared):
                return space.shared_unknown(about, usually) if is_shared else space.unknown(about or quote, usually)

    def _among(self, condition: Among, quote: str) -> Packets:
        space, keys = self.space, condition.keys
        if len(keys) > 1 and len({key.field for key in keys}) < len(keys):
            return space.unknown(quote)
        packets = space.among(condition)
        if differing := [key for key in keys if key.mask != -1 or key.xor or key.field in self.values]:
            packets = self._read_as(packets, differing)
        for key in keys:
            if key.field in self.forgotten:
                packets = self.forgotten[key.field].ite(space.unknown(quote), packets)
        return packets

    def as_it_is(self, packets: Packets, fields: Iterable[Field]) -> Packets:
        """Return the packets that are in the set when these fields are read as rewritten so far, and not as sent."""
        return self._read_as(packets, [Read(field) for field in fields if field in self.values])

    def _read_as(self, packets: Packets, keys: list[Read]) -> Packets:
        parts = []
        for cases in product(*map(self.read, keys)):
            some = self.space.replaced(packets, [(key.field, bits) for key, (_, bits) in zip(keys, cases, strict=True)])
            for where, _ in cases:
                some &= where
            parts.append(some)
        return self.space.union(parts)

    def _of_type(self, field: Field, kind: str, quote: str) -> Packets:
        space, known = self.space, self.routing.address_types
        if kind == "unicast" and space.version == 6:
            # For nftables, a unicast address has a route and is not the device's. For iptables, it is not multicast.
            return ~self.meeting(among(field, *known["multicast"])) & space.unknown(quote, usually=True)
        if kind == "unicast":
            packets = ~self.meeting(any_of(*(among(field, *spans) for spans in known.values())))
        else:
            packets = self.meeting(among(field, *known.get(kind, ())))
        if spans := self.routing.of_uncertain_type:
            packets = self.meeting(among(field, *spans)).ite(space.unknown(quote), packets)
        if field == "source":
            packets = self.own_source.ite(space.all if kind == "local" else space.none, packets)
        return packets


def xor(one: Value, other: Value) -> Value:
    pairs = ((these & those, zip(a, b, strict=True)) for these, a in one for those, b in other)
    return [(packets, [a ^ b for a, b in bits]) for packets, bits in pairs if packets.satisfiable()]
