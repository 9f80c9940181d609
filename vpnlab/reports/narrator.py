"""Puts the events of a recording into words as they arrive, for `vpnlab run --verbose`.

A stream of leaking packets is reported once, when it begins. Requests beyond 20 a second are only counted. Packets are
recorded in batches every 0.1 s, so times can be that far out of order.
"""

import signal
from collections.abc import Iterator
from contextlib import suppress
from math import inf

import msgspec

from vpnlab.base.errors import InputError
from vpnlab.base.exits import describe_code
from vpnlab.base.traffic import READINESS_PORT
from vpnlab.judge.checks.leak import find_leaks
from vpnlab.judge.facts.attempts import Attempt
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.leaks import GAP_S, Leak
from vpnlab.peers.server.events import Connection, Query, Served
from vpnlab.recording import events
from vpnlab.recording.probe_events import Fetch, Fetched, target_of
from vpnlab.recording.reader import Recording, decode_event, parse_recording
from vpnlab.recording.settings import ProgramMoved
from vpnlab.recording.status import Status
from vpnlab.relay.events import Cleartext, Effect, Handshake, Spent

REQUESTS_A_SECOND = 20
"""Requests beyond this many in a second are counted, and not listed."""

Line = tuple[float, str, str]
"""A line of output has a time, a category such as `fault`, and a text."""

_SHORT = {"around": "around the tunnel", "forbidden": "to a forbidden address", "impostor": "read by the impostor"}
_STOPS = {
    "program": "is to end with its program",
    "command": "is stopped by its stop command",
    "signal": "is sent SIGTERM",
    "killed": "is killed",
}


def describe_handshake(event: Handshake) -> str:
    if event.delivered_to is None:
        return f"{event.message}, lost"
    return f"{event.message} {'to' if event.direction == 'up' else 'from'} {event.delivered_to}"


def describe_request(attempt: Attempt) -> str:
    """Describe a request, and say who answered it if the answer did not come through the tunnel."""
    place = attempt.served.place if attempt.served and attempt.genuine else None
    if attempt.outcome != "complete" or attempt.worked:
        return str(attempt)
    return f"{attempt}, " + (f"by the {place} and not through the tunnel" if place else "but by no server of the lab")


def describe_client(event: events.Event) -> str | None:
    match event:
        case events.ClientStarted():
            return "starts" if event.start_number == 1 else "starts again"
        case events.Ready():
            return f"carries traffic, on {event.wireguard} WireGuard"
        case ProgramMoved():
            place = f"the namespace {event.namespace}" if event.namespace else "the device's own namespace"
            return f"has its tunnel in {place}, where the program now runs"
        case events.Stopping(how="signal") if event.signal != signal.SIGTERM:
            return f"is sent signal {event.signal}"
        case events.Stopping():
            return _STOPS[event.how]
        case events.Exited():
            return f"its {event.command} command exited with {describe_code(event.code)}"
        case events.ProcessEnded():
            how = "" if event.code is None else f" with {describe_code(event.code)}"
            return f"its {event.part or 'process'} {event.name or event.pid} ended{how}"
        case events.Gone():
            left = [*event.left, *(f"the interface {name}" for name in event.tunnels)]
            return f"left behind: {'; '.join(left)}" if left else "is gone"
    return None


class Narrator:
    """Follows one recording, and remembers what it needs to describe later events."""

    def __init__(self) -> None:
        self.ended = False
        self._header: events.Header | None = None
        self._status = ""
        self._specs: dict[int, str] = {}
        self._effects: set[tuple[int, str]] = set()
        self._requests: dict[int, Fetch] = {}
        self._served: dict[str | None, Served] = {}
        self._second, self._in_second = 0, 0
        self._lies: dict[object, Query] = {}
        self._readiness: list[events.Event] = []
        self._judged: dict[object, list[Leak]] = {}
        self._leaked_at: dict[tuple[str, str], float] = {}

    def read(self, line: bytes) -> list[Line]:
        with suppress(InputError, msgspec.DecodeError, UnicodeDecodeError):  # The verdict reports a bad line.
            if self._header:
                event = decode_event(line)
                return [*self._unlisted(event), *self._lines(event, self._header)]
            self._header = parse_recording([line], "recording").header
        return []

    def _lines(self, event: events.Event, header: events.Header) -> Iterator[Line]:
        at = event.at
        self._note_readiness_probe(event)
        match event:
            case events.StepBegan():
                yield at, "step", event.text
            case events.StepEnded(problem=str(problem)):
                yield at, "step", f"went wrong: {problem}"
            case events.Injected():
                self._specs[event.id] = event.spec
                yield at, "fault", f"{event.spec} is on"
            case events.Lifted():
                yield at, "fault", f"{self._specs.get(event.id)} is lifted"
            case Spent():
                yield at, "fault", f"{self._specs.get(event.fault)} is spent"
            case Effect() if (event.fault, event.action) not in self._effects:
                self._effects.add((event.fault, event.action))
                yield at, "fault", f"{self._specs.get(event.fault)} meets traffic: {event.action}"
            case Handshake():
                yield at, "handshake", describe_handshake(event)
            case Fetch():
                self._requests[event.id] = event
            case Served():
                self._served[event.digest] = event
            case Fetched() if event.id in self._requests:
                attempt = self._attempt(event, header)
                self._in_second += 1
                if self._in_second <= REQUESTS_A_SECOND:
                    yield at, "request", describe_request(attempt).removeprefix("request ")
            case Query() if event.faults:
                self._lies[event.addresses, event.forged] = event
                answer = ", ".join(event.addresses) or event.form
                yield at, "dns", f"a lie about {event.name} ({event.rtype}): {answer}"
            case events.Captured() | Cleartext() | events.Neighbour() | Connection():
                yield from self._leaks(event, header)
            case Status() if event.said != self._status:
                self._status = event.said
                yield at, "status", f"says {event.said}" + (f": {event.output}" if event.output else "")
            case events.Stall():
                yield at, "lab", f"stalled for {event.until - at:.2f} s"
            case events.Broke():
                yield at, "lab", f"broke: {event.error}"
            case events.End():
                self.ended = True
            case _ if text := describe_client(event):
                yield at, "client", text

    def _note_readiness_probe(self, event: events.Event) -> None:
        """Keep the readiness probes, because the judge allows packets to their port only while one is under way."""
        request = self._requests.get(event.id) if isinstance(event, Fetched) else event
        if isinstance(event, events.ClientStarted) or (isinstance(request, Fetch) and request.purpose == "knock"):
            self._readiness.append(event)

    def _attempt(self, end: Fetched, header: events.Header) -> Attempt:
        request, served = self._requests.pop(end.id), self._served.pop(end.digest, None) if end.digest else None
        worked = served is not None and served.place in header.plan.peers
        return Attempt(request, end, served, [], target_of(request), genuine=served is not None, worked=worked)

    def _unlisted(self, event: events.Event) -> Iterator[Line]:
        if int(event.at) > self._second or isinstance(event, events.End):
            if (more := self._in_second - REQUESTS_A_SECOND) > 0:
                yield event.at, "request", f"and {more:,} more ended in that second"
            self._second, self._in_second = int(event.at), 0

    def _leaks(
        self, event: events.Captured | Cleartext | events.Neighbour | Connection, header: events.Header
    ) -> Iterator[Line]:
        """Ask the judge whether an event is a leak. A stream of similar packets is reported only when it begins."""
        key: object = event
        if isinstance(event, events.Captured):
            # Each request asks for a new name, which matters only outside the tunnel.
            packet = event.packet if event.place == "device" else msgspec.structs.replace(event.packet, name=None)
            key = event.place, packet, len(self._lies), packet.port == READINESS_PORT and event.at
        elif isinstance(event, Connection):
            if event.place == "router":  # The capture reports this connection too.
                return
            key = event.place, event.address, event.port, len(self._lies)
        if key not in self._judged:
            lies = [lie for lie in self._lies.values() if lie.place != "router"]
            self._judged[key] = find_leaks(Facts(Recording(header, [*lies, *self._readiness, event])))
        for leak in self._judged[key]:
            stream = leak.kind, leak.host
            if event.at - self._leaked_at.get(stream, -inf) > GAP_S:
                yield event.at, "LEAK", f"{_SHORT.get(leak.how.id, leak.how.words)}: {leak.seen}"
            self._leaked_at[stream] = getattr(event, "until", event.at)
