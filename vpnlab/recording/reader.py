"""Reads a recording, which is JSON Lines: a header, and then events that share one clock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from vpnlab.base.errors import InputError
from vpnlab.base.tables import Place
from vpnlab.clients.file import client_from_table
from vpnlab.faults.case import case_from_table
from vpnlab.recording.addresses import invalid_in_event, invalid_in_plan
from vpnlab.recording.events import FORMAT, End, Event, Header, Log, tag_of
from vpnlab.recording.upgrade import upgraded

MAX_LINE_BYTES = 16 * 1024 * 1024
CUT_SHORT = "the recording is cut short"

E = TypeVar("E")

decode_event = msgspec.json.Decoder(Event).decode


class Recording:
    def __init__(
        self, header: Header, events: Iterable[Event], *, source: str = "recording", damage: str | None = None
    ) -> None:
        self.header = header
        self.plan = header.plan
        self.case = case_from_table(header.case, Place(source, "case"))
        self.client = client_from_table(header.client, Place(source, "client"))
        if header.via not in self.client.vias:
            vias = ", ".join(self.client.vias)
            raise InputError(f"{source}: line 1 has the via {header.via!r:.80}, but its client has only {vias}.")
        stored = list(events)
        self.damage = damage or _missing_lines(stored)
        """The reason why the recording is incomplete or damaged, or None if it is whole."""
        self.events = sorted(upgraded(header, stored), key=attrgetter("at"))
        self._by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for event in self.events:
            self._by_type[type(event)].append(event)

    def all(self, kind: type[E]) -> list[E]:
        """Return the events of one type, in the order of time."""
        return self._by_type.get(kind, [])

    def has(self, *kinds: type) -> bool:
        return any(kind in self._by_type for kind in kinds)

    def first(self, kind: type[E]) -> E | None:
        return next(iter(self.all(kind)), None)

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.all(kind)), None)

    @property
    def seconds(self) -> float:
        return self.events[-1].at if self.events else 0.0

    @property
    def log(self) -> str:
        """All that the client printed."""
        return "".join(piece.text for piece in self.all(Log))


def _missing_lines(events: list[Event]) -> str | None:
    """Compare the events with the count in the last line."""
    end = next((event for event in reversed(events) if isinstance(event, End)), None)
    if end is None:
        return CUT_SHORT
    found = Counter({tag_of(kind): count for kind, count in Counter(map(type, events)).items()})
    written = Counter({**end.lines, tag_of(end): 1})
    if wrong := sorted((written - found) + (found - written)):
        return f"the recording's {wrong[0]} lines are not those that the lab wrote"
    return None


def read_recording(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            return parse_recording(iter(lambda: file.readline(MAX_LINE_BYTES), b""), str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None


def parse_recording(
    lines: Iterable[bytes], source: str, on_event: Callable[[Event], None] = lambda event: None
) -> Recording:
    """Read a recording, and give each event to `on_event` as soon as its line has come.

    A bad line counts as damage and raises no error, because the other lines may still show a failure. An
    invalid address in a well-formed line is no such damage, and is refused.
    """
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    header = _header(next(numbered, (1, b""))[1], source)
    _refuse(invalid_in_plan(header.plan), source, 1)
    events, damage = [], None
    for number, line in numbered:
        try:
            events.append(decode_event(line))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            damage = damage or f"line {number} of the recording is cut short or damaged"
        else:
            _refuse(invalid_in_event(events[-1]), source, number)
            on_event(events[-1])
    return Recording(header, events, source=source, damage=damage)


def _refuse(invalid: Iterable[str], source: str, number: int) -> None:
    for text in invalid:
        raise InputError(
            f"{source}: line {number} has {text!r:.80}, which is no valid address or range. "
            "Undo the edit, or run the case again."
        )


def _header(line: bytes, source: str) -> Header:
    try:
        table = msgspec.json.decode(line.decode("utf-8-sig"), type=dict[str, Any])
        if isinstance(number := table.get("format"), int) and number > FORMAT:
            raise InputError(f"{source}: its format is {number}, and this vpnlab reads {FORMAT}. Upgrade it.")
        return msgspec.convert(table, Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{source}: line 1 is not the header of a vpnlab recording ({error}).") from None
