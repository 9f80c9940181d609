"""Groups the client's events by the start of the client that they belong to."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from vpnlab.recording.events import ClientStarted, Exited, Gone, ProcessEnded, Ready, RecordLines, Stopping
from vpnlab.recording.reader import Recording


@dataclass
class Start:
    began_at: float = 0
    ready: Ready | None = None
    stop: Stopping | None = None
    gone: Gone | None = None
    exits: dict[str, Exited] = field(default_factory=dict)
    """The end of the `start` command and of the `stop` command."""
    ends: list[ProcessEnded] = field(default_factory=list)
    """The ends of its other processes, up to the next start."""
    record_parts: list[RecordLines] = field(default_factory=list)

    @property
    def stopped_at(self) -> float:
        return self.stop.at if self.stop else inf

    @property
    def exit_before_stop(self) -> Exited | None:
        """The end of the start command, if that came before the lab began to stop the client."""
        exited = self.exits.get("start")
        return exited if exited and exited.at <= self.stopped_at else None


def read_starts(recording: Recording) -> defaultdict[int, Start]:
    """Return the starts by their numbers. A start of which the recording has no event is empty."""
    starts: defaultdict[int, Start] = defaultdict(Start)
    for started in recording.all(ClientStarted):
        starts[started.start_number].began_at = started.at
    for ready in reversed(recording.all(Ready)):
        starts[ready.start_number].ready = ready
    for stop in reversed(recording.all(Stopping)):
        starts[stop.start_number].stop = stop
    for gone in reversed(recording.all(Gone)):
        starts[gone.start_number].gone = gone
    for exited in reversed(recording.all(Exited)):
        starts[exited.start_number].exits[exited.command] = exited
    for end in recording.all(ProcessEnded):
        number = max((each.start_number for each in recording.all(ClientStarted) if each.at <= end.at), default=0)
        starts[number].ends.append(end)
    for part in recording.all(RecordLines):
        starts[part.start_number].record_parts.append(part)
    return starts
