"""A tally adds up what happens between two flushes, so that a busy path produces few events."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from vpnlab.faults.path import Datagram, Direction
from vpnlab.relay.events import Cleartext, Effect, Overflow, PathEvent, Traffic

HEAD_BYTES = 64


class TrafficCount(Struct):
    at: float
    packets: int = 0
    size_bytes: int = 0
    initiations: int = 0
    delivered: int = 0
    keepalives: int = 0


class _EffectCount(Struct):
    at: float
    until: float = 0.0
    packets: int = 0
    largest_bytes: int = 0
    family: int = 4


class Tally:
    def __init__(self) -> None:
        self._traffic: dict[tuple[Direction, str], TrafficCount] = {}
        self._effects: dict[tuple[int, str, bool], _EffectCount] = {}
        self._cleartext: dict[str, Cleartext] = {}
        self._overflows: dict[str, Overflow] = {}

    def traffic(self, direction: Direction, target: str, now: float) -> TrafficCount:
        count = self._traffic.get((direction, target))
        if count is None:
            count = self._traffic[direction, target] = TrafficCount(now)
        return count

    def effect(self, fault: int, action: str, harmful: bool, datagram: Datagram) -> None:
        count = self._effects.setdefault((fault, action, harmful), _EffectCount(datagram.at))
        count.until = datagram.at
        count.packets += 1
        count.largest_bytes = max(count.largest_bytes, len(datagram.data))
        count.family = max(count.family, datagram.flow.listener.family)

    def cleartext(self, reason: str, data: bytes, now: float) -> None:
        first = self._cleartext.get(reason) or Cleartext(
            at=now, reason=reason, size_bytes=len(data), head=data[:HEAD_BYTES].hex(), packets=0
        )
        self._cleartext[reason] = replace(first, packets=first.packets + 1)

    def overflow(self, where: str, packets: int, now: float) -> None:
        first = self._overflows.get(where) or Overflow(at=now, packets=0, where=where)
        self._overflows[where] = replace(first, packets=first.packets + packets)

    def events(self, now: float) -> Iterator[PathEvent]:
        for (direction, target), traffic in self._traffic.items():
            yield Traffic(until=now, direction=direction, target=target, **asdict(traffic))
        for (fault, action, harmful), effect in self._effects.items():
            yield Effect(fault=fault, action=action, harmful=harmful, **asdict(effect))
        yield from self._cleartext.values()
        yield from self._overflows.values()
