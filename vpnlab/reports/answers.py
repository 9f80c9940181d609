"""Holds the answers of an audit, and sums them up for the terminal, lab.md and report.html alike."""

from collections import Counter
from collections.abc import Mapping
from difflib import SequenceMatcher

from msgspec import Struct, structs

from vpnlab.firewall.words import if_meant
from vpnlab.judge.verdict import Result, RuleFinding

_SHORTEST_REPEAT = 4
_COUNTED_AS = {"fail": "failed", "fail (accepted)": "failed (accepted)"}


class Answer(Struct, frozen=True, kw_only=True):
    """The answer to one question of an audit."""

    result: Result
    """The answer, which comes only from the `leak` check of the question's cases."""
    asks: str
    detail: str
    cases: tuple[str, ...]
    findings: tuple[RuleFinding, ...] = ()
    notes: tuple[str, ...] = ()
    """What was not tried, and the failures of other checks."""
    accepted: bool = False
    """The user has accepted this question, so its failure does not fail the audit."""

    @property
    def label(self) -> str:
        forgiven = self.accepted and self.result in ("fail", "inconclusive")
        return f"{self.result} (accepted)" if forgiven else self.result


class Edit(Struct, frozen=True, kw_only=True):
    """A change to one file. The line numbers of all edits are those of the files as they were audited."""

    file: str
    line: int | None = None
    """The number of the line to replace, or None to add to the end of the file."""
    old: str | None = None
    new: tuple[str, ...]
    option: str | None = None
    """If the file is a new one, the option that gives it to the audit."""

    @property
    def heading(self) -> str:
        if self.option:
            return f"Write {self.file}, and give it with {self.option}:"
        if self.line is None:
            return f"Add to the end of {self.file}:"
        return f"In {self.file}, line {self.line}:"

    @property
    def diff(self) -> list[str]:
        """The edit as a diff: `-` starts a removed line, `+` an added one, and a space one that stays."""
        gone = [] if self.old is None or self.old in self.new else [f"- {self.old}"]
        return gone + [f"{' ' if line == self.old else '+'} {line}" for line in self.new]

    def diff_after(self, earlier: "Edit") -> list[str]:
        """Return `diff`, with each long run of lines that `earlier` also adds replaced by a reference to that edit.

        This keeps the rules for IPv6 from repeating those for IPv4.
        """
        lines = self.diff
        for _, start, size in reversed(
            SequenceMatcher(None, earlier.diff, lines, autojunk=False).get_matching_blocks()
        ):
            if size >= _SHORTEST_REPEAT and lines[start].startswith("+"):
                first = lines[start][2:].strip()
                lines[start : start + size] = [f"  (the same {size} lines as in {earlier.file}, from `{first}` on)"]
        return lines


class Fix(Struct, frozen=True, kw_only=True):
    """One cause of leaks, and the change that closes it."""

    id: str
    """The kind of cause: `no-kill-switch`, `family-open`, `not-always-loaded`, `ufw-stock-rules`, `rule`,
    `guests-unfiltered`, `rewrite`, `rule-not-understood`, `guests-on-uplink`, `address-exposed` or `other`.
    """
    cause: str
    rules: tuple[str, ...] = ()
    """The loaded rules that are to blame, as their own tool lists them."""
    questions: tuple[str, ...]
    """The audit's questions in which this cause leaks or may leak."""
    unsure_in: tuple[str, ...] = ()
    """The subset of `questions` in which this cause may leak, but no leaked packet was captured."""
    packet: str
    """An example of a packet that leaks, in words."""
    captured: bool = True
    """Whether a packet was shown to get out. If not, the analysis only says that one may."""
    text: str
    """What to do."""
    edits: tuple[Edit, ...] = ()
    """The changes to the user's files. Apply them from the last line up."""
    closed_by: int | None = None
    """The number, counted from 1, of the fix whose edits close this cause too."""
    allow: tuple[str, ...] = ()
    """The `--allow` values with which the user can declare the rule's traffic intended."""

    def leaks_in(self, question: str) -> bool:
        return self.captured and question not in self.unsure_in

    @property
    def advice(self) -> str:
        return self.text + if_meant(self.allow)

    @property
    def lines(self) -> list[tuple[str, str]]:
        lines = [
            ("leaks in", ", ".join(name for name in self.questions if self.leaks_in(name))),
            ("unsure in", ", ".join(name for name in self.questions if not self.leaks_in(name))),
            ("example", self.packet),
            ("fix", self.advice),
        ]
        return [(key, text) for key, text in lines if text]


def fixes_of(answers: Mapping[str, Answer]) -> list[Fix]:
    """Turn each distinct finding into a `Fix` with its questions. Reports use this if an audit worked out no fixes."""
    found: dict[str, Fix] = {}
    for name, answer in answers.items():
        for each in answer.findings:
            fix = found.get(each.rule)
            if not fix or (each.captured and not fix.captured):
                found[each.rule] = Fix(
                    id="rule",
                    cause=each.rule,
                    questions=(name,),
                    packet=each.packet,
                    captured=each.captured,
                    text=each.fix,
                )
            elif each.captured == fix.captured and name not in fix.questions:
                found[each.rule] = structs.replace(fix, questions=(*fix.questions, name))
    return list(found.values())


def remarks(answers: Mapping[str, Answer]) -> list[str]:
    """List the notes, and the reasons why questions have no answer. A text that several share is listed once."""
    said: dict[str, list[str]] = {}
    for name, answer in answers.items():
        unanswered = answer.result == "unsupported"
        for text in (answer.detail, *answer.notes) if unanswered else answer.notes:
            said.setdefault(text, []).append(name)
    return [f"{', '.join(names)}: {text}" for text, names in said.items()]


def total(answers: Mapping[str, Answer]) -> str:
    counts = Counter(answer.label for answer in answers.values())
    others = (f"{count} {_COUNTED_AS.get(label, label)}" for label, count in counts.items() if label != "pass")
    return ", ".join([f"{counts['pass']} of {len(answers)} questions passed", *others])
