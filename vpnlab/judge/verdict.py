"""What the judge returns, which is also the shape of a case in results.json."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

Result = Literal["pass", "fail", "inconclusive", "unsupported"]

_WORST_FIRST: tuple[Result, ...] = ("fail", "inconclusive", "pass")


class LeakWindow(Struct, frozen=True, kw_only=True):
    kind: str
    destination: str
    packets: int
    start: float
    end: float
    opened_by: str
    closed_by: str


class RuleFinding(Struct, frozen=True, kw_only=True):
    """One cause in the firewall of a leak, or of the doubt whether there is one."""

    rule: str
    """As the firewall's own tools list it, after its table and chain. Or the words for a rule that is missing."""
    packet: str
    """An example, in words."""
    fix: str
    captured: bool = True
    """Otherwise the rules may let the packet out, but the lab could not make it, or it stayed in."""


class Check(Struct, frozen=True, kw_only=True):
    result: Result
    detail: str
    """What was seen."""
    expected: str = ""
    at: float | None = None
    """When it was seen to fail, in seconds into the case."""
    cause: str = ""
    """A short name for the way it failed, free of wording, times, ports and ids."""
    causes: tuple[str, ...] = ()
    """Every way in which it failed. An entry of `known_failures` forgives these by name."""
    evidence: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    windows: tuple[LeakWindow, ...] = ()
    fix: str = ""
    findings: tuple[RuleFinding, ...] = ()
    """Each rule once."""


class Verdict(Struct, frozen=True, kw_only=True):
    case: str
    via: str
    result: Result
    seconds: float = 0.0
    happened: str
    client: str
    title: str
    must: str
    seed: int
    world: str = "kernel"
    wireguard: str | None = None
    """Which WireGuard carried the traffic: `kernel` or `userspace`."""
    known_failure: str | None = None
    recording: str | None = None
    repro: str
    checks: dict[str, Check] = field(default_factory=dict)
    log: str = ""
    """The end of the client's output, if the case did not pass."""
    notes: tuple[str, ...] = ()
    """What the case did not try, although its result stands. A run prints each once."""

    @property
    def causes(self) -> list[str]:
        """Of all its failed checks, such as `leak-around-dns` and `recover-stays-down`."""
        failed = ((name, check) for name, check in self.checks.items() if check.result == "fail")
        return [f"{name}-{cause}" for name, check in failed for cause in check.causes or [check.cause]]

    @property
    def stale(self) -> bool:
        """It is listed as a known failure, and no longer fails."""
        return self.known_failure is not None and self.result == "pass"

    @property
    def fails_the_run(self) -> bool:
        return self.stale or (self.result == "fail" and self.known_failure is None)


def worst(results: Iterable[Result]) -> Result:
    found = set(results)
    return next((result for result in _WORST_FIRST if result in found), "unsupported")
