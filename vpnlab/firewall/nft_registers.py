"""What the registers of nftables hold while a rule runs, and the conditions that comparing them amounts to.

The kernel loads bytes of the packet into registers, masks them and compares them with constants. Here each byte of a
register says which byte of which field it is, so one comparison may span several fields, just as it does in the kernel.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from vpnlab.firewall.rules import (
    ALWAYS,
    NEVER,
    AllOf,
    Among,
    AnyOf,
    Condition,
    Field,
    Read,
    Span,
    Unknown,
    among,
    exact_if,
)

Order: TypeAlias = Literal["big", "little"]
HOST: Order = sys.byteorder


@dataclass(frozen=True, eq=False)
class Source:
    """A number that a rule can load. `read` names its field, or `test` tests it. With neither, it is unknown."""

    size: int
    read: Read | None = None
    test: Callable[[int, int], Condition] | None = None
    """A function that takes a mask and a value, and gives the condition that the masked number equals the value."""
    known_if: Condition | None = None
    """For the packets that do not meet this, the number is not known."""


class Byte(NamedTuple):
    """The value `byte & mask ^ xor`, where `byte` is byte number `index_` of the source, counted from the lowest."""

    source: Source | None
    index_: int = 0
    mask: int = 0xFF
    xor: int = 0


Value: TypeAlias = tuple[Byte, ...]
Range: TypeAlias = tuple[bytes, bytes]
UNKNOWN = Byte(Source(1))


def constant(data: bytes) -> Value:
    return tuple(Byte(None, 0, 0, each) for each in data)


def loaded(source: Source, order: Order = "big") -> Value:
    value = tuple(Byte(source, index) for index in range(source.size))
    return value if order == "little" else value[::-1]


def field(name: Field, size: int, order: Order = "big") -> Value:
    return loaded(Source(size, Read(name)), order)


def as_constant(value: Value) -> bytes | None:
    return None if any(byte.mask for byte in value) else bytes(byte.xor for byte in value)


def masked(value: Value, mask: bytes, xor: bytes) -> Value:
    return tuple(
        Byte(byte.source, byte.index_, byte.mask & keep, byte.xor & keep ^ flip)
        for byte, keep, flip in zip(value, mask, xor, strict=True)
    )


def equal(value: Value, data: bytes) -> Condition:
    wanted: dict[Source, tuple[int, int]] = {}
    for byte, expected in zip(value, data, strict=True):
        if (expected ^ byte.xor) & ~byte.mask:
            return NEVER
        if byte.source and byte.mask:
            mask, number = wanted.get(byte.source, (0, 0))
            if mask & byte.mask << 8 * byte.index_:  # the same bits are compared twice
                return Unknown()
            wanted[byte.source] = mask | byte.mask << 8 * byte.index_, number | (expected ^ byte.xor) << 8 * byte.index_
    parts = tuple(_where_known([source], _test(source, mask, number)) for source, (mask, number) in wanted.items())
    return parts[0] if len(parts) == 1 else AllOf(parts)


def _test(source: Source, mask: int, number: int) -> Condition:
    if source.test:
        return source.test(mask, number)
    if source.read is None:
        return Unknown()
    free = (1 << 8 * source.size) - 1 & ~mask
    if free & free + 1 == 0:  # only the lowest bits are free, as in a prefix
        return among(source.read, (number, number | free))
    return among(source.read._replace(mask=mask), number)


def _where_known(sources: Iterable[Source], condition: Condition) -> Condition:
    premises = tuple(source.known_if for source in sources if source.known_if)
    return exact_if(AllOf(premises), condition) if premises else condition


class Number(NamedTuple):
    """Consecutive bytes of one field in a register, read as a number in big-endian or little-endian order."""

    source: Source
    read: Read
    order: Order
    shift: int

    def span(self, first: bytes, last: bytes) -> Span:
        return int.from_bytes(first, self.order) << self.shift, int.from_bytes(last, self.order) << self.shift


def as_number(value: Value) -> Number | None:
    source, indexes = value[0].source, [byte.index_ for byte in value]
    if source is None or source.read is None or any(byte.source is not source for byte in value):
        return None
    rising = list(range(min(indexes), min(indexes) + len(value)))
    if indexes not in (rising, rising[::-1]):
        return None
    mask = sum(byte.mask << 8 * byte.index_ for byte in value)
    xor = sum(byte.xor << 8 * byte.index_ for byte in value)
    read = source.read._replace(mask=-1 if mask == (1 << 8 * source.size) - 1 else mask, xor=xor)
    return Number(source, read, "big" if indexes == rising[::-1] else "little", 8 * rising[0])


def one_of(value: Value, keys: Sequence[bytes]) -> Condition:
    """Return the condition that the value equals one of the keys."""
    ends = [at for at in range(1, len(value)) if value[at].source is not value[at - 1].source]
    parts = [slice(start, end) for start, end in zip([0, *ends], [*ends, len(value)], strict=True)]
    condition = in_ranges(value, parts, list(zip(keys, keys, strict=True)))
    return AnyOf(tuple(equal(value, key) for key in keys)) if condition == Unknown() and len(keys) < 256 else condition


def in_ranges(value: Value, parts: Sequence[slice], ranges: Sequence[Range]) -> Condition:
    """Return the condition that the value is in one of the ranges. Each of its `parts` is compared separately."""
    numbers: list[tuple[slice, Number]] = []
    for part in parts:
        if (fixed := as_constant(value[part])) is not None:
            ranges = [(first, last) for first, last in ranges if first[part] <= fixed <= last[part]]
        elif number := as_number(value[part]):
            # The kernel compares byte by byte, so a range of a number in the reverse order is no range of that number.
            if number.order == "little" and any(first[part] != last[part] for first, last in ranges):
                return Unknown()
            numbers.append((part, number))
        elif any(any(first[part]) or min(last[part]) < 0xFF for first, last in ranges):  # else any value is in them
            return Unknown()
    if not numbers:
        return ALWAYS if ranges else NEVER
    columns = [[number.span(first[part], last[part]) for first, last in ranges] for part, number in numbers]
    condition = Among(tuple(number.read for _, number in numbers), tuple(zip(*columns, strict=True)))
    return _where_known((number.source for _, number in numbers), condition)


class Registers:
    def __init__(self, content: Sequence[Byte] = ()) -> None:
        self._bytes = list(content or [UNKNOWN] * 80)

    def copy(self) -> "Registers":
        return Registers(self._bytes)

    def read(self, register: int, size: int) -> Value:
        start = _offset(register)
        return tuple(self._bytes[start : start + size])

    def write(self, register: int, value: Value) -> None:
        """Store the value. Like the kernel, pad it with zeros to a multiple of four bytes."""
        start, padded = _offset(register), value + _ZEROS[: -len(value) % 4]
        self._bytes[start : start + len(padded)] = padded

    def write_unknown(self, register: int) -> None:
        """Mark this register and all later ones as unknown, since an unknown value may have any length."""
        start = _offset(register)
        self._bytes[start:] = [UNKNOWN] * (len(self._bytes) - start)


_ZEROS = constant(bytes(3))


def _offset(register: int) -> int:
    """Return the register's offset.

    Registers 1 to 4 hold 16 bytes each, and those from 8 on name the same memory in steps of 4 bytes.
    """
    return 16 * register if register <= 4 else 4 * (register - 4)
