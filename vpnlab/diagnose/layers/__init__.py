"""Each layer, such as DNS or routing, has a function that turns the `Observations` into a `Layer`, with no I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_MOST_LISTED = 4


@dataclass(frozen=True)
class Finding:
    answer: str
    evidence: tuple[str, ...]
    alike: tuple[str, ...] = ()
    """The ids in `ALIKES` of the causes that would look the same from this machine."""
    fix: str | None = None
    """Replaces the answer's usual fix where that does not fit."""


@dataclass
class Layer:
    detail: str
    findings: list[Finding] = field(default_factory=list)
    gap: str | None = None
    """What could not be checked and might hide a fault. With a gap, the answer is never `healthy`."""
    alike: tuple[str, ...] = ()
    """The ids of the causes that the gap may hide."""
    tried: bool = True
    is_needed: bool = True
    """Whether `healthy` needs the result `ok` from this layer."""
    caveat: str | None = None
    """What `healthy` does not cover. It goes into the summary."""
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        if self.findings:
            return "fault"
        if not self.tried:
            return "untried"
        return "unsure" if self.gap else "ok"


def fault(answer: str, detail: str, *more: str, alike: Iterable[str] = (), fix: str | None = None) -> Layer:
    return Layer(detail, [Finding(answer, (detail, *more), tuple(alike), fix)])


def untried(why: str, *, gap: str | None = None) -> Layer:
    return Layer(why, gap=gap, tried=False)


def needless(why: str) -> Layer:
    """Return a layer that does not apply to this machine or target. Any other untried one rules out `healthy`."""
    return Layer(why, tried=False, is_needed=False)


def listed(items: Iterable[object]) -> str:
    """Join the distinct items with commas, and cut a long list short."""
    words = list(dict.fromkeys(map(str, items)))
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
