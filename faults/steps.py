"""The steps of a case. In a file, each is a table that starts with one verb."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from vpnlab.base.errors import suggest
from vpnlab.base.tables import Place, expect_table, read_struct, to_table
from vpnlab.base.units import Duration, Size
from vpnlab.faults.catalog import FAULTS, read_fault
from vpnlab.faults.fault import Fault

MAX_TRANSFER = Size(50_000_000)

SWEEP_GAP_S = 0.025
"""The pause between a sweep's messages. At full speed it would take a whole core from the other cases."""
_MOST_SWEPT_HOSTS = 1100


class _Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    def table(self) -> dict[str, Any]:
        return to_table(self)

    def __str__(self) -> str:
        (verb, subject), *keys = self.table().items()
        details = ", ".join(f"{key}={value}" for key, value in keys)
        return f"{verb} {subject}".removeprefix("do ") + (f" ({details})" if details else "")


class Do(_Step, frozen=True, kw_only=True):
    """Start the client, pause or resume the program's steady traffic, or test the loaded firewall for ways out.

    `try-forwarding` tests the firewall only with packets that other hosts send through the device.
    """

    do: Literal["start", "pause", "resume", "try-firewall", "try-forwarding"]


class Inject(_Step, frozen=True, kw_only=True):
    fault: Fault

    def table(self) -> dict[str, Any]:
        return {"inject": self.fault.kind, **to_table(self.fault)}


class Lift(_Step, frozen=True, kw_only=True):
    """Lift the faults of one kind, or `all`."""

    lift: str

    def covers(self, fault: Fault) -> bool:
        return self.lift in ("all", fault.kind)


class Hold(_Step, frozen=True, kw_only=True):
    """Let a fixed time pass. This is for cases in which the length of a fault matters."""

    hold_s: Duration = field(name="hold")


class Wait(_Step, frozen=True, kw_only=True):
    """Wait for events. If `within` runs out, the case cannot go on. If `at_most` runs out, the next step begins."""

    wait: Literal["worked", "ended", "handshake", "session", "effect", "data", "finished", "peers", "exit", "status"]
    count: Annotated[int, Meta(ge=1, le=100_000)] = 1
    within_s: Duration | None = field(name="within", default=None)
    at_most_s: Duration | None = field(name="at_most", default=None)

    def __post_init__(self) -> None:
        if self.within_s is not None and self.at_most_s is not None:
            raise ValueError("has both within and at_most. Keep one.")
        if self.wait == "status" and (self.within_s, self.at_most_s) != (None, None):
            raise ValueError("lasts as long as the client's status bound, so it takes no within or at_most.")


class Request(_Step, frozen=True, kw_only=True):
    """Begin a request in addition to the program's steady ones. `wait = "finished"` waits for its end."""

    request: Literal["download", "transfer", "unanswered", "burst", "services"]
    size_bytes: Size = field(name="size", default=Size(1000_000))
    over_s: Duration = field(name="over", default=Duration(0))
    half_close: bool = False
    upload_bytes: Size = field(name="upload", default=Size(0))
    until_close: bool = False
    """The answer gives no length, so only the server's close ends it."""
    count: Annotated[int, Meta(ge=100, le=20_000)] = 1000
    rest_s: Duration = field(name="rest", default=Duration(140))
    """The pause before a burst's last round, in which the client can free memory. Closed connections linger for a
    minute, and Go collects garbage every two minutes."""
    sweep: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """If set, the services are a fixed sample of ports and addresses, with this distance between the high ports."""

    def __post_init__(self) -> None:
        if not 1 <= self.size_bytes <= MAX_TRANSFER:
            raise ValueError(f"has size {self.size_bytes}, but it must be from 1B to {MAX_TRANSFER}.")
        if self.upload_bytes > MAX_TRANSFER:
            raise ValueError(f"has upload {self.upload_bytes}, but it must be at most {MAX_TRANSFER}.")
        if (self.upload_bytes or self.until_close) and self.request != "transfer":
            raise ValueError('has upload or until_close, which only request = "transfer" takes.')
        if self.sweep and self.request != "services":
            raise ValueError('has sweep, which only request = "services" takes.')

    @property
    def swept_ports(self) -> list[int]:
        return [port for port in range(1, 65536) if port < 1024 or port % self.sweep == 0] if self.sweep else []

    @property
    def most_swept(self) -> int:
        """How many messages the sweep sends at most: two to each port, and one to each host."""
        return 2 * len(self.swept_ports) + _MOST_SWEPT_HOSTS if self.sweep else 0


class Script(_Step, frozen=True, kw_only=True):
    """Let the scripted peer run these rows of the protocol. The ordinary peer does not come back afterwards."""

    script: tuple[str, ...]
    role: Literal["initiator", "responder"] = "responder"
    """The part that the implementation under test plays in the handshakes."""
    lasts_s: Duration = field(name="lasts", default=Duration(10))
    """About how long the rows take. It only decides when the case starts, and whether `--quick` runs it."""
    file: str | None = None
    """A Python file with more rows, relative to the case's file."""
    source: str = ""
    """The text of that file, which is filled in when the case is read."""

    def __post_init__(self) -> None:
        if not self.script:
            raise ValueError("names no row. Put the ids of rows into script.")

    def __str__(self) -> str:
        return f"script {', '.join(self.script)} (role={self.role})"


Step = Do | Inject | Lift | Hold | Wait | Request | Script

_STRUCTS: Mapping[str, type[Step]] = {
    "do": Do,
    "lift": Lift,
    "hold": Hold,
    "wait": Wait,
    "request": Request,
    "script": Script,
}
_VERBS = ["inject", *_STRUCTS]


def read_step(value: object, place: Place) -> Step:
    table = dict(expect_table(value, place))
    verbs = [key for key in table if key in _VERBS]
    if len(verbs) > 1:
        raise place.error(f"has both {verbs[0]} and {verbs[1]}. Give each its own [[steps]].")
    if not verbs:
        raise place.error(f"does not say what to do. {suggest(next(iter(table), ''), _VERBS)}")
    if verbs == ["inject"]:
        return Inject(fault=read_fault(table.pop("inject"), table, place))
    step: Step = read_struct(_STRUCTS[verbs[0]], table, place)
    if isinstance(step, Lift) and step.lift not in ("all", *FAULTS):
        raise place.at("lift").wrong(step.lift, f"no fault has that name. {suggest(step.lift, FAULTS)}")
    return step
