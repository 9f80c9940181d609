"""The fields of all packets at one moment of their way, each as a function of the packet as it was sent."""

from collections.abc import Mapping

from vpnlab.firewall.routing import Routing
from vpnlab.firewall.rules import (
    AddressType,
    AllOf,
    Among,
    AnyOf,
    Condition,
    Family,
    Field,
    Not,
    Read,
    among,
    any_of,
)
from vpnlab.firewall.sets import Bits, Packets, Space


class Header:
    def __init__(self, space: Space, routing: Routing, values: Mapping[Field, Bits] | None = None) -> None:
        self.space = space
        self.routing = routing
        self.values = dict(values or {})
        """Only the fields that differ from the packet as it was sent."""
        self.own_source = False
        """The device sent it, so whatever its source is, that is an address of the device."""

    def with_values(self, values: Mapping[Field, Bits]) -> "Header":
        other = Header(self.space, self.routing, {**self.values, **values})
        other.own_source = self.own_source
        return other

    def read(self, key: Read) -> Bits:
        plain = self.space.bits[key.field]
        bits = plain if key.original else self.values.get(key.field, plain)
        if (key.mask, key.xor) == (-1, 0):
            return bits
        kept = (bit if key.mask >> index & 1 else self.space.none for index, bit in enumerate(bits))
        return [~bit if key.xor >> index & 1 else bit for index, bit in enumerate(kept)]

    def write(self, field: Field, bits: Bits, packets: Packets) -> Packets:
        """Returns those of the packets that it changes."""
        pairs = list(zip(bits, self.read(Read(field)), strict=True))
        self.values[field] = [old if new == old else packets.ite(new, old) for new, old in pairs]
        return packets & self.space.union([new ^ old for new, old in pairs])

    def meeting(self, condition: Condition, quote: str = "") -> Packets:
        """The packets that meet the condition. `quote` is the rule to name if that is not known."""
        space = self.space
        match condition:
            case Among(keys):
                if len({key.field for key in keys}) < len(keys):
                    return space.unknown(quote)
                differing = [key for key in keys if key != Read(key.field) or key.field in self.values]
                return space.replaced(space.among(condition), [(key.field, self.read(key)) for key in differing])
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
        return space.unknown(quote)

    def _of_type(self, field: Field, kind: str, quote: str) -> Packets:
        known = self.routing.address_types
        if kind == "unicast" and self.space.version == 6:  # nftables and iptables draw this line differently
            multicast = self.meeting(among(field, *known["multicast"]))
            plain = ~multicast & ~self._of_type(field, "local", quote)
            return plain | (~multicast & self.space.unknown(quote))
        if field == "source" and self.own_source:
            return self.space.all if kind == "local" else self.space.none
        if kind == "unicast":
            return ~self.meeting(any_of(*(among(field, *spans) for spans in known.values())))
        return self.meeting(among(field, *known.get(kind, ())))
