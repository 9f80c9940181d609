"""What the judge returns, which is also the shape of a case in results.json."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from vpnlab.base.untried import Untried

Result = Literal["pass", "fail", "inconclusive", "unsupported"]

Timing = Literal["always", "case", "breach", "stray", "gap", "random"]
"""How a failure shows, which decides how wide its entry in a baseline is.

It shows all the time, through its own case, as a breach of the protocol that any case may see, as a stray packet, in a
short gap before any fault, or as a loss at random.
"""

ON_ANY_FAULT = "-on-*"
"""At the end of a leak's cause, this stands for whichever fault brought it on."""

AT_RANDOM = "-at-random"
"""This ends the cause of a lost message whose service answered when it was tried again."""

_WORST_FIRST: tuple[Result, ...] = ("fail", "inconclusive", "pass")


class LeakWindow(Struct, frozen=True, kw_only=True):
    """A stretch of time in which packets of one kind leaked to one host."""

    kind: str
    destination: str
    """The host and its ports, in words."""
    host: str = ""
    ports: tuple[int, ...] = ()
    """The lowest 20 of the ports."""
    packets: int
    start: float
    end: float
    opened_by: str
    closed_by: str


class RuleFinding(Struct, frozen=True, kw_only=True):
    """A rule of the firewall that caused a leak, or that leaves it in doubt whether there is one."""

    rule: str
    """Its table, its chain and the rule as the firewall's own tool lists it, or a description of a missing rule."""
    packet: str
    """An example of a packet that it lets out, in words."""
    fix: str
    captured: bool = True
    """False if the rules may let the packet out, but the lab could not make it, or it stayed in."""


class Failure(Struct, frozen=True, kw_only=True):
    """One way in which a case failed, as known failures and baselines name it."""

    name: str
    """The narrowest name that the same bug is likely to have in the next run."""
    names: tuple[str, ...]
    """All the names that forgive it, from narrow to wide."""
    timing: Timing = "case"


class RowResult(Struct, frozen=True, kw_only=True):
    """How the implementation did on one row of the protocol, in one role."""

    id: str
    number: int
    """The row's number in docs/protocol.md, or 0 for a user's row."""
    role: Literal["initiator", "responder"]
    level: Literal["M", "S"]
    source: str
    requirement: str
    result: Result | Literal["warning"]
    detail: str = ""
    at: float | None = None
    packet: int | None = None
    """The number of the frame that shows a breach, if the run made a capture."""

    def __str__(self) -> str:
        where = f"packet {self.packet}" if self.packet else f"at {self.at or 0:.2f} s"
        return f"row {self.id} ({self.source}): as the {self.role}, {self.detail} ({where})"


class Check(Struct, frozen=True, kw_only=True):
    """The result of one check in one case."""

    result: Result
    detail: str
    """What was seen."""
    expected: str = ""
    """What should have been, if it failed."""
    at: float | None = None
    """When it was seen to fail, in seconds into the case."""
    cause: str = ""
    """A short name for the way it failed, free of wording, times, ports and ids."""
    causes: tuple[str, ...] = ()
    """Every way in which it failed. An entry of `known_failures` forgives these by name."""
    failures: tuple[Failure, ...] = ()
    """Each cause with its narrower names and its timing. Only `leak` has these."""
    evidence: tuple[str, ...] = ()
    """The first evidence of a failure, or what a pass rests on."""
    kinds: tuple[str, ...] = ()
    """The kinds of a leak: `dns`, `tcp`, `udp`, `icmp`, `ipv6` (any IPv6) or `other`."""
    windows: tuple[LeakWindow, ...] = ()
    """Up to 100 stretches of time in which packets leaked."""
    fix: str = ""
    """The usual remedy."""
    fix_id: str = ""
    """A stable name for that remedy."""
    findings: tuple[RuleFinding, ...] = ()
    """The rules of the firewall that are to blame, each once."""
    rows: tuple[RowResult, ...] = ()
    """The rows of the protocol that a script ran, and any others that were breached."""
    untried: tuple[Untried, ...] = ()
    """What this check did not try. It gives the reason for an `inconclusive` or `unsupported` too."""


class Verdict(Struct, frozen=True, kw_only=True):
    """The result of one case, for one client, via and seed."""

    case: str
    via: str
    result: Result
    """The result of its worst check."""
    seconds: float = 0.0
    happened: str
    """The outcome in words."""
    client: str
    title: str
    must: str
    """What must happen, in the words of the case."""
    seed: int
    world: str = "kernel"
    """Where it ran: `kernel` or `model`."""
    wireguard: str | None = None
    """Which WireGuard carried the traffic: `kernel` or `userspace`."""
    known_failure: str | None = None
    """The reason that the client file or the baseline gives for forgiving it."""
    new_causes: tuple[str, ...] | None = None
    """The causes of a failure that the baseline does not forgive, or None if no baseline was asked."""
    races: tuple[str, ...] = ()
    """The causes that were gone in a replay, and that the baseline now lists as intermittent in this or a like case."""
    recording: str | None = None
    """The recording's path, if it was kept."""
    repro: str
    """The command that replays it."""
    checks: dict[str, Check] = field(default_factory=dict)
    """The checks by name. Older results lack `clean`, `status` or `protocol`."""
    log: str = ""
    """The end of the client's output, if the case did not pass."""
    notes: tuple[str, ...] = ()
    """Warnings about the client file. They change no result."""
    limits: tuple[Untried, ...] = ()
    """What the case as a whole did not try, because of the kind of client."""
    accepted: tuple[str, ...] = ()
    """The ids of the things that were not tried, and that the user has accepted."""
    explained: tuple[str, ...] = ()
    """The ids of the things that were not tried because of one of its failures."""

    @property
    def untried(self) -> list[Untried]:
        """All that the case and its checks did not try, each once."""
        by_checks = (each for check in self.checks.values() for each in check.untried)
        return list(dict.fromkeys([*by_checks, *self.limits]))

    @property
    def still_untried(self) -> list[Untried]:
        """What applies, was not tried, and was not accepted. What only follows from a failure does not count."""
        excused = *self.accepted, *self.explained
        return [each for each in self.untried if each.bin == "not-tried" and each.id not in excused]

    @property
    def leaves_run_open(self) -> bool:
        """Whether it keeps the run from exiting with 0, even if it fails in no new way."""
        return bool(self.still_untried) or (self.result == "inconclusive" and not self.accepted)

    @property
    def causes(self) -> list[str]:
        """The causes of all its failed checks, such as `leak-around-dns` and `recover-stays-down`."""
        failed = ((name, check) for name, check in self.checks.items() if check.result == "fail")
        return [f"{name}-{cause}" for name, check in failed for cause in check.causes or [check.cause]]

    @property
    def failures(self) -> list[Failure]:
        """Each way in which it failed, with the names that forgive it."""
        found: list[Failure] = []
        for name, check in self.checks.items():
            causes = [f"{name}-{cause}" for cause in check.causes or [check.cause]] if check.result == "fail" else []
            timing: Timing = "breach" if check.rows else "case"
            found += check.failures or [
                Failure(name=cause, names=(cause,), timing="random" if cause.endswith(AT_RANDOM) else timing)
                for cause in causes
            ]
        return found

    @property
    def stale(self) -> bool:
        """Whether it is listed as a known failure, and no longer fails."""
        return self.known_failure is not None and self.result == "pass"

    @property
    def fails_the_run(self) -> bool:
        return self.stale or (self.result == "fail" and self.known_failure is None)


def worst(results: Iterable[Result]) -> Result:
    found = set(results)
    return next((result for result in _WORST_FIRST if result in found), "unsupported")
