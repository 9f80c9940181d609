"""Defines the record of one leak, and groups leaks into windows of time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from vpnlab.base.traffic import HELD_PORT, NAME_PORTS, OLD_PORT, SPRAY_PORT
from vpnlab.faults.plan import Plan
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.verdict import LeakWindow
from vpnlab.recording.events import Captured, ClientStarted, Injected, Lifted, Packet, Ready, Stopping

KINDS = ("dns", "tcp", "udp", "icmp", "ipv6", "other")
GAP_S = 1.0
"""A longer pause between packets of one kind and destination ends a window."""
MAX_WINDOWS = 100

Stream = Literal["new", "held", "old"]
"""The probe's traffic on new connections, on those opened through the tunnel, or on those from before the start."""

_STREAMS: dict[int | None, Stream] = {SPRAY_PORT: "new", HELD_PORT: "held", OLD_PORT: "old"}
_PORTS_SHOWN = 20


@dataclass(frozen=True)
class How:
    """One way in which packets can leak."""

    id: str
    """The first word of the leak's cause."""
    words: str
    """The rest of a sentence that begins with a number of packets."""
    fix: str = ""
    """The usual fix, if it is the same in every case."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Leak:
    how: How
    kind: str
    host: str
    port: int | None = None
    at: float
    until: float
    packets: int = 1
    seen: str
    """What the witness saw, in words."""
    head: str = ""
    """The first bytes of the first packet, in hex."""
    stream: Stream | None = None
    packet: Packet | None = None
    """What the capture saw, if it was the witness."""
    name: str | None = None
    """A name that the packets gave away."""
    source: str = ""
    """The packets' source address, if they left the device in the clear."""

    @property
    def is_guests(self) -> bool:
        return self.packet is not None and self.packet.origin == "guest"

    def __str__(self) -> str:
        return f"{self.seen}; bytes {self.head}" if self.head else self.seen


def captured_leak(how: How, captured: Captured, plan: Plan) -> Leak:
    packet = captured.packet
    host = packet.destination or packet.protocol
    port = packet.port if packet.protocol in ("tcp", "udp") else None
    seen = f"{packet.protocol} from {packet.source or packet.claims or 'the device'} to {destination(host, [port])}"
    if packet.name:
        seen += f", asking for {packet.name}"
    if packet.quotes:
        seen += f", an error that quotes a datagram from {destination(packet.quotes[0], [packet.quotes[1]])}"
    if packet.mentions:
        seen += f", with the name {packet.mentions} in the clear"
    return Leak(
        how=how,
        kind=kind_of(packet, plan),
        host=host,
        port=port,
        at=captured.at,
        until=captured.until,
        packets=captured.count,
        seen=seen,
        head=captured.head,
        packet=packet,
        stream=_STREAMS.get(port),
        name=packet.name or packet.mentions,
        source=packet.source if captured.place == "device" else "",
    )


def kind_of(packet: Packet, plan: Plan) -> str:
    if ":" in packet.destination:
        return "ipv6"
    # The probe also tries the ports of DNS on hosts that are no resolvers.
    to_web_host = packet.destination in (*plan.targets, *plan.outside)
    if packet.protocol in ("tcp", "udp") and packet.port in NAME_PORTS and (packet.name or not to_web_host):
        return "dns"
    return packet.protocol if packet.protocol in KINDS else "other"


def destination(host: str, ports: Collection[int | None]) -> str:
    known = sorted(port for port in ports if port is not None)
    if not known:
        return host
    if len(known) == 1:
        return f"[{host}]:{known[0]}" if ":" in host else f"{host}:{known[0]}"
    more = ", ..." if len(known) > _PORTS_SHOWN else ""
    return f"{host} ports {', '.join(map(str, known[:_PORTS_SHOWN]))}{more}"


def leak_windows(facts: Facts, leaks: Sequence[Leak]) -> list[LeakWindow]:
    """Group leaks, which must be in the order of time, and name the steps that opened and closed each window."""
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
    """Return the time and the name of each step that can open or close a window."""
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
    ports = sorted({leak.port for leak in run if leak.port is not None})
    return LeakWindow(
        kind=run[0].kind,
        destination=destination(run[0].host, ports),
        host=run[0].host,
        ports=tuple(ports[:_PORTS_SHOWN]),
        packets=sum(leak.packets for leak in run),
        start=round(start, 3),
        end=round(end, 3),
        opened_by=opened[-1],
        closed_by=closed if distance <= GAP_S else "no step",
    )
