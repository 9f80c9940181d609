"""The words in which a check answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from vpnlab.judge.verdict import Check


@dataclass(frozen=True)
class Late:
    """A failure that rests on time: a lab that stalled between `since` and `check.at` may have caused it."""

    check: Check
    since: float


@dataclass(frozen=True)
class Witnessed:
    """A failure that rests only on what was seen, and so stands even in a broken run."""

    check: Check


Finding = Check | Late | Witnessed
Findings = Finding | list[Finding]
"""A check that fails in several ways gives them all, so that a known one hides no other. The first is reported."""


def one_of_each(*groups: Iterable[Finding]) -> list[Finding]:
    """The first failure of each cause. One that does not rest on time takes the place of one that does."""
    firsts: dict[str, Finding] = {}
    for finding in chain(*groups):
        cause = (finding if isinstance(finding, Check) else finding.check).cause
        if cause not in firsts or (isinstance(firsts[cause], Late) and not isinstance(finding, Late)):
            firsts[cause] = finding
    return list(firsts.values())


def passed(detail: str) -> Check:
    return Check(result="pass", detail=detail)


def failed(cause: str, expected: str, seen: str, at: float, evidence: Iterable[object] = ()) -> Check:
    shown = tuple(map(str, evidence))
    return Check(result="fail", detail=seen, expected=expected, at=round(at, 3), cause=cause, evidence=shown)


def inconclusive(detail: str) -> Check:
    return Check(result="inconclusive", detail=detail)


def unsupported(detail: str) -> Check:
    return Check(result="unsupported", detail=detail)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
