"""The answers of an audit, and their summary for the terminal, lab.md and report.html alike."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from vpnlab.base.text import markdown
from vpnlab.judge.verdict import Result, RuleFinding


class Answer(Struct, frozen=True, kw_only=True):
    result: Result
    """From the check `leak` of its cases alone."""
    asks: str
    detail: str
    cases: tuple[str, ...]
    findings: tuple[RuleFinding, ...] = ()
    notes: tuple[str, ...] = ()
    """Cases that could not be run, and failures of other checks."""
    accepted: bool = False
    """It may fail without failing the audit."""

    @property
    def label(self) -> str:
        return self.result + " (accepted)" * (self.accepted and self.result in ("fail", "inconclusive"))


class Cause(NamedTuple):
    finding: RuleFinding
    questions: list[str]

    @property
    def lines(self) -> list[tuple[str, str]]:
        finding = self.finding
        return [
            ("leaks in" if finding.captured else "unsure in", ", ".join(self.questions)),
            ("example", finding.packet),
            ("fix", finding.fix),
        ]


def causes(answers: Mapping[str, Answer]) -> list[Cause]:
    """Each rule, or missing rule, once."""
    found: dict[str, Cause] = {}
    for name, answer in answers.items():
        for finding in answer.findings:
            cause = found.setdefault(finding.rule, Cause(finding, []))
            if finding.captured and not cause.finding.captured:
                cause = found[finding.rule] = Cause(finding, [])
            if finding.captured == cause.finding.captured and name not in cause.questions:
                cause.questions.append(name)
    return list(found.values())


def remarks(answers: Mapping[str, Answer]) -> list[str]:
    """Why questions stayed open, and their notes. What several share is said once."""
    said: dict[str, list[str]] = {}
    for name, answer in answers.items():
        is_open = answer.result in ("inconclusive", "unsupported") and not answer.findings
        for text in (*[answer.detail] * is_open, *answer.notes):
            said.setdefault(text, []).append(name)
    return [f"{', '.join(names)}: {text}" for text, names in said.items()]


def total(answers: Mapping[str, Answer]) -> str:
    counts = Counter(answer.label for answer in answers.values())
    others = (f"{count} {label.replace('fail', 'failed')}" for label, count in counts.items() if label != "pass")
    return ", ".join([f"{counts['pass']} of {len(answers)} questions passed", *others])


def answers_md(answers: Mapping[str, Answer]) -> Iterator[str]:
    rows = (f"| {name} | {markdown(x.asks)} | {x.label} | {markdown(x.detail)} |" for name, x in answers.items())
    yield "\n".join(["| Question | Does anything go around the tunnel | Result | Seen |", "| --- " * 4 + "|", *rows])
    for number, cause in enumerate(causes(answers), 1):
        lines = (f"- {key}: {markdown(text)}" for key, text in cause.lines)
        yield "\n".join([f"**Cause {number}:** {markdown(cause.finding.rule)}\n", *lines])
    yield from (f"**Note:** {markdown(remark)}" for remark in remarks(answers))
