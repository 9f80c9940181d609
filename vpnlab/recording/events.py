"""The lines of a recording: the lab's own events, and the union of all events.

`at` is when a thing began and `until` when it was over. Renaming a tag or a field, or adding a field with no
default, changes the recording's format. Events form no cycles, and `gc=False` keeps the collector from walking a
long recording again and again.
"""

from typing import Any, Literal

from msgspec import Struct, field

from vpnlab.base.untried import Bin, Untried
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.faults.plan import Plan
from vpnlab.peers.script.events import ProtocolEvent
from vpnlab.peers.server.events import Connection, Echoed, Query, Served
from vpnlab.recording.announcements import Announced
from vpnlab.recording.exchange_events import ExchangeEvent
from vpnlab.recording.firewall_events import FirewallEvent
from vpnlab.recording.probe_events import (
    FastSprayed,
    Fetch,
    Fetched,
    ProgramEnded,
    ProgramStarted,
    Receiving,
    Sprayed,
    Surplus,
)
from vpnlab.recording.settings import Bypass, ProgramMoved, Settings, Unsaved, Users
from vpnlab.recording.status import Status
from vpnlab.recording.surroundings_events import SurroundingsEvent
from vpnlab.relay.events import Cleartext, Effect, Handshake, Overflow, Spent, Traffic

FORMAT = 1
WITNESSES = ("probe", "relay", "capture", "peer", "decoys", "device")
"""The witnesses that every recording has, also an old one whose header lists none."""
STOP_MARK = "vpnlab: running the stop command"
RESTART_MARK = "vpnlab: starting the client again"
"""The lab writes these two lines into the client's log."""


class Header(Struct, frozen=True, kw_only=True):
    """The first line."""

    format: int
    case: dict[str, Any]
    client: dict[str, Any]
    via: str
    seed: int
    peer: str
    world: Literal["kernel", "model"]
    config: str | None
    repro: str
    versions: dict[str, str]
    plan: Plan
    witnesses: tuple[str, ...] = WITNESSES
    """The witnesses that this recording has. A check that needs another one is `unsupported`."""
    interactive: bool = field(name="live", default=False)
    """The steps came from a test or a shell, whose own programs may have used the tunnel too."""
    loaded_first: tuple[str, ...] = ()
    """The files of `--firewall` and `--before`."""


class LabEvent(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float


# Events about the lab itself


class Isolated(LabEvent, frozen=True, kw_only=True, tag="lab.isolated"):
    """The namespaces were proved fresh, with no link out."""

    links: dict[str, list[str]]


class Stall(LabEvent, frozen=True, kw_only=True, tag="lab.stall"):
    """The lab's event loop did not run."""

    until: float


class Waited(LabEvent, frozen=True, kw_only=True, tag="lab.waited"):
    """The client's and the program's processes waited `seconds` for a CPU core between `at` and `until`."""

    until: float
    seconds: float


class Broke(LabEvent, frozen=True, kw_only=True, tag="lab.error"):
    """The lab itself broke."""

    error: str
    host: bool = False
    """Whether the error means that this machine cannot run any case."""
    bad_input: bool = False
    """No case can run because of a file that the user gave. `host` is then set too."""


class Unstaged(LabEvent, frozen=True, kw_only=True, tag="lab.unsupported"):
    """A fault could not be injected, so the case ended early."""

    reason: str
    id: str = "does-not-apply"
    bin: Bin = "cannot-apply"
    remedy: str = ""

    @classmethod
    def of(cls, untried: Untried, at: float) -> "Unstaged":
        return cls(at=at, reason=untried.text, id=untried.id, bin=untried.bin, remedy=untried.remedy)

    @property
    def untried(self) -> Untried:
        return Untried(id=self.id, bin=self.bin, text=self.reason, remedy=self.remedy)


class End(LabEvent, frozen=True, kw_only=True, tag="lab.end"):
    """The last line. It counts the other lines by type, so that a reader can tell if one is missing."""

    lines: dict[str, int]


# Steps and faults


class StepBegan(LabEvent, frozen=True, kw_only=True, tag="step.start"):
    """A step of the case began."""

    index: int
    text: str


class StepEnded(LabEvent, frozen=True, kw_only=True, tag="step.end"):
    """A step of the case ended."""

    index: int
    problem: str | None = None


class StepsEnded(LabEvent, frozen=True, kw_only=True, tag="steps.end"):
    """The case's steps are over."""

    problem: str | None = None
    background: tuple[str, ...] = ()
    """The jobs that ran in the background, if the case ended with no tunnel up."""


class Injected(LabEvent, frozen=True, kw_only=True, tag="fault.inject"):
    """A fault was turned on."""

    until: float
    id: int
    spec: str


class Lifted(LabEvent, frozen=True, kw_only=True, tag="fault.lift"):
    """A fault was turned off."""

    until: float
    id: int


# The client. Each start has the next `start_number`.


class ClientStarted(LabEvent, frozen=True, kw_only=True, tag="client.start"):
    """The client was started."""

    start_number: int = field(name="life")
    search_domains: tuple[str, ...] = ()
    """The search domains in the device's resolv.conf just before this start."""


class Ready(LabEvent, frozen=True, kw_only=True, tag="client.ready"):
    """A request went through the tunnel."""

    start_number: int = field(name="life")
    wireguard: Literal["kernel", "userspace"]
    processes: int = 0
    daemons: tuple[str, ...] = field(default=(), name="daemon_names")
    """The names of the processes that hold a TUN, listen, or run such a process."""
    tunnel_addresses: tuple[str, ...] = ()
    """The addresses of the client's own interfaces, which need not be those of its config."""
    background: tuple[str, ...] = ()
    """The background jobs of the client or a `--before` script that still ran when the lab stopped waiting."""


class Exited(LabEvent, frozen=True, kw_only=True, tag="client.exit"):
    """The client's start or stop command ended."""

    start_number: int = field(name="life")
    command: Literal["start", "stop"]
    code: int
    """The exit code, or minus the number of the signal that ended it."""
    left_nothing: bool = False
    """After the start command there was neither a process nor an interface."""


class ProcessEnded(LabEvent, frozen=True, kw_only=True, tag="client.process"):
    """A daemon of the client ended, a detached helper ended with a code other than 0, or any process crashed."""

    pid: int
    name: str = ""
    code: int | None
    """The exit code, or minus the number of the signal that ended it. It is null if the kernel did not tell."""
    part: Literal["daemon", "helper"] | None = None
    """Its part in the client when the tunnel came up or the stop began. It is null if it was not running then."""
    detached: bool = False
    """It had no parent in the client."""
    signalled: bool = False
    """The lab had sent it SIGTERM, and it had not lost its interface before that."""


class Stopping(LabEvent, frozen=True, kw_only=True, tag="client.stop"):
    """The lab began to end the client."""

    start_number: int = field(name="life")
    how: Literal["program", "command", "signal", "killed"]
    """The lab ended the `program` that it wraps, ran its stop `command` or sent a `signal`, or a fault `killed` it."""
    processes: int
    daemons: tuple[str, ...] = field(default=(), name="daemon_names")
    """The names of the processes that hold a TUN, listen, or run such a process."""
    tunnel_gone: bool = False
    """The client's tunnel interface was already gone."""
    signal: int = 15
    """The signal that asks the client to end. It is SIGTERM, unless an image names another."""


class Gone(LabEvent, frozen=True, kw_only=True, tag="client.gone"):
    """The client's processes had all ended, or the lab stopped waiting and killed those listed in `left`."""

    start_number: int = field(name="life")
    left: tuple[str, ...] = ()
    tunnels: tuple[str, ...] = ()
    """The client's kernel WireGuard interfaces that were still up. They need no process."""


class Usage(LabEvent, frozen=True, kw_only=True, tag="client.usage"):
    """The memory and descriptors that the client held."""

    connections: int
    memory_bytes: int
    descriptors: int
    """The number of open descriptors. Like `memory_bytes`, it is 0 if it could not be read."""
    more: bool = False
    """The client's usage has grown, so another round of requests follows to show whether it keeps growing."""


class Log(LabEvent, frozen=True, kw_only=True, tag="client.log"):
    """What the client printed. A long log takes several events."""

    text: str


class RecordLines(LabEvent, frozen=True, kw_only=True, tag="client.record"):
    """The client's own record of its connections, with keys hidden. A long one takes several events."""

    start_number: int = field(name="life")
    lines: tuple[str, ...] = ()
    problem: str | None = None
    """What the client did wrong, so that there is no record."""
    unread: str | None = None
    """Why the lab did not read the record."""
    whole: bool = False
    """No line was cut short. It is false in the first release's recordings, which kept only the start of long lines."""


# The device


class Rules(LabEvent, frozen=True, kw_only=True, tag="device.rules"):
    """One reading of the firewall and policy rules."""

    until: float
    loaded: LoadedRules


# Captures


class Packet(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the checks need to know of a frame."""

    protocol: str
    source: str = ""
    destination: str = ""
    port: int | None = None
    """The destination port, or for ICMP the type."""
    source_port: int | None = None
    """The source port, only for a datagram to a DHCP server. For other packets it would prevent grouping equal ones."""
    name: str | None = None
    """The name that a DNS query asks for."""
    mentions: str | None = None
    """A host name elsewhere in the packet: in a TLS hello, an HTTP header, or DNS over TCP or in an ICMP error."""
    bare: bool = False
    """Whether it is a TCP segment to port 53 that holds no data and opens no connection."""
    wireguard: bool = False
    dhcp: bool = False
    """Whether the packet is a request to a DHCP server, in DHCP's own form."""
    marked: bool = False
    """Whether the packet contains the marker text that the probe puts in its traffic."""
    fragment: bool = False
    """Whether the packet is a later fragment, with no ports of its own."""
    quotes: tuple[str, int] | None = None
    """The source of the UDP datagram that an ICMP error is about."""
    claims: str | None = None
    """The address that an ARP reply or a neighbour advertisement claims for its sender."""
    origin: Literal["guest", "answer"] | None = None
    """Set if the packet has a guest's hop limit, source port or tag, or is the device's answer to the outside host."""
    service_port: int | None = None
    """The source port, if `origin` is `answer`."""
    link: str | None = None
    """The link by which the packet left the device, if that is an uplink that a fault added."""
    tag: int | None = None
    """If the packet was sent to test a way out of the firewall, the number of that way out."""


class Captured(LabEvent, frozen=True, kw_only=True, tag="capture.packets"):
    """Equal packets that left the device, or that the peer named in `place` decrypted. Bulk traffic is left out."""

    until: float
    place: str
    packet: Packet
    count: int
    head: str = ""
    """The first bytes of the first packet, in hex."""


class Sentinel(LabEvent, frozen=True, kw_only=True, tag="capture.sentinel"):
    """The capture saw a sentinel: a frame that the lab sends from the device to prove that the capture works."""

    which: Literal["start", "end"]


class Missed(LabEvent, frozen=True, kw_only=True, tag="capture.missed"):
    """A capture dropped frames."""

    place: str
    count: int


class Neighbour(LabEvent, frozen=True, kw_only=True, tag="neighbour"):
    """A host on the LAN sent datagrams to the device's tunnel address, where a service was known to be listening."""

    until: float
    address: str
    sent: int
    received: int


class OldOpened(LabEvent, frozen=True, kw_only=True, tag="old.open"):
    """The lab opened connections around the tunnel before the client's start, and sent data on each."""

    until: float
    tried: int
    opened: int


class OldUsed(LabEvent, frozen=True, kw_only=True, tag="old.send"):
    """Both ends sent data on each of the connections from before the start."""

    until: float
    rounds: int


Event = (
    Isolated | Stall | Waited | Broke | Unstaged | End
    | StepBegan | StepEnded | StepsEnded | Injected | Lifted
    | ClientStarted | Ready | Exited | ProcessEnded | Stopping | Gone | Usage | Log | RecordLines | Status
    | Rules | Settings | Users | Unsaved | Bypass | ProgramMoved | FirewallEvent
    | Announced
    | Captured | Sentinel | Missed | Neighbour | SurroundingsEvent
    | Fetch | Fetched | Receiving | Sprayed | FastSprayed | ProgramStarted | ProgramEnded
    | Surplus | ExchangeEvent
    | Handshake | Traffic | Effect | Spent | Cleartext | Overflow
    | OldOpened | OldUsed
    | Query | Connection | Served | Echoed
    | ProtocolEvent
)  # fmt: skip


def tag_of(event: Struct | type[Struct]) -> str:
    return str(event.__struct_config__.tag)
