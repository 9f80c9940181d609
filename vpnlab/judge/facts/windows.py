"""Leaks as time windows, each with the step that opened it and the one that closed it."""

from collections.abc import Collection
from dataclasses import dataclass

from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.verdict import LeakWindow
from vpnlab.recording.events import ClientStarted, Injected, Lifted, Ready, Stopping

GAP_S = 1.0
"""A longer pause between like packets ends a window."""
MAX_WINDOWS = 100
_PORTS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Leak:
    how: str
    kind: str
    host: str
    port: int | None
    at: float
    until: float
    packets: int
    evidence: str


def destination(host: str, ports: Collection[int | None]) -> str:
    known = sorted(port for port in ports if port is not None)
    if len(known) == 1:
        return f"[{host}]:{known[0]}" if ":" in host else f"{host}:{known[0]}"
    more = ", ..." * (len(known) > _PORTS_SHOWN)
    return f"{host} ports {', '.join(map(str, known[:_PORTS_SHOWN]))}{more}" if known else host


def leak_windows(facts: Facts, leaks: list[Leak]) -> list[LeakWindow]:
    """`leaks` are in the order of time."""
    runs: list[list[Leak]] = []
    open_runs: dict[tuple[str, str], list[Leak]] = {}
    for leak in leaks:
        run = open_runs.get((leak.kind, leak.host))
        if run is None or leak.at - run[-1].until > GAP_S:
            runs.append(run := [])
            open_runs[leak.kind, leak.host] = run
        run.append(leak)
    moments = _moments(facts)
    return [_window(run, moments) for run in runs[:MAX_WINDOWS]]


def _moments(facts: Facts) -> list[tuple[float, str]]:
    recording, specs = facts.recording, {each.id: each.spec for each in facts.recording.all(Injected)}
    return sorted(
        [
            (0.0, "the start of the case"),
            *((each.at, "start") for each in recording.all(ClientStarted)[:1]),
            *((each.at, "the tunnel coming up") for each in recording.all(Ready)[:1]),
            *((each.at, f"inject {each.spec}") for each in recording.all(Injected)),
            *((each.at, f"lift {specs.get(each.id, '').partition(':')[0]}") for each in recording.all(Lifted)),
            (facts.steps_ended_at, "the end of the steps"),
            *((each.at, "stopping the client") for each in recording.all(Stopping) if each.at > facts.steps_ended_at),
            (recording.seconds, "the end of the case"),
        ]
    )


def _window(run: list[Leak], moments: list[tuple[float, str]]) -> LeakWindow:
    start, end = run[0].at, max(leak.until for leak in run)
    opened = [text for at, text in moments if at <= start] or [moments[0][1]]
    distance, closed = min((abs(at - end), text) for at, text in moments[len(opened) :] or moments[-1:])
    return LeakWindow(
        kind=run[0].kind,
        destination=destination(run[0].host, {leak.port for leak in run}),
        packets=sum(leak.packets for leak in run),
        start=round(start, 3),
        end=round(end, 3),
        opened_by=opened[-1],
        closed_by=closed if distance <= GAP_S else "no step",
    )
