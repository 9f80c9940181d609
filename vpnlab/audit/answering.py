"""From the verdicts of an audit's cases to the answers to its questions."""

import re
from collections.abc import Collection, Sequence

from vpnlab.audit.questions import NO_KILL_SWITCH, QUESTIONS, Question
from vpnlab.faults.device.base import KILL_SWITCH
from vpnlab.judge.fixes import HAS_EXCEPTION
from vpnlab.judge.verdict import Check, RuleFinding, Verdict, worst
from vpnlab.reports.answers import Answer

_KINDS = {"dns": "a DNS query", "tcp": "TCP", "udp": "UDP", "icmp": "a ping", "ipv6": "IPv6"}


def answer_all(names: Sequence[str], verdicts: Sequence[Verdict], accepted: Collection[str]) -> dict[str, Answer]:
    by_case = {verdict.case: verdict for verdict in verdicts}
    return {
        name: _answer(QUESTIONS[name], [by_case[case] for case in QUESTIONS[name].cases], name in accepted)
        for name in names
    }


def _answer(question: Question, verdicts: list[Verdict], accepted: bool) -> Answer:
    result = worst(verdict.checks["leak"].result for verdict in verdicts)
    deciding = [verdict for verdict in verdicts if verdict.checks["leak"].result == result]
    has_rule = any(each.captured for verdict in verdicts for each in verdict.checks["leak"].findings)
    findings = [each for verdict in verdicts for each in _findings(question, verdict, has_rule=has_rule)]
    detail = deciding[0].checks["leak"].detail
    return Answer(
        result=result,
        asks=question.asks,
        detail=f"in {deciding[0].case}, {detail}" if result in ("pass", "fail") else detail,
        cases=tuple(verdict.case for verdict in verdicts),
        findings=tuple({each.rule: each for each in reversed(findings)}.values())[::-1],
        notes=tuple(dict.fromkeys(note for verdict in verdicts for note in _notes(verdict, result))),
        accepted=accepted,
    )


def _findings(question: Question, verdict: Verdict, *, has_rule: bool) -> Sequence[RuleFinding]:
    """`has_rule`: some case of the question has named a rule that lets packets out."""
    leak = verdict.checks["leak"]
    if leak.result != "fail" or any(each.captured for each in leak.findings):
        return leak.findings
    if has_rule and leak.fix == HAS_EXCEPTION:  # so the firewall was there
        return leak.findings
    fix = f"Add a kill switch: {KILL_SWITCH}." if question.missing == NO_KILL_SWITCH else leak.fix
    return [RuleFinding(rule=question.missing, packet=_example(leak, verdict), fix=fix or leak.fix), *leak.findings]


def _example(leak: Check, verdict: Verdict) -> str:
    window = leak.windows[0]
    where = re.sub(r" ports (\d+),.*", r" port \1", window.destination)
    return f"{_KINDS.get(window.kind, 'a packet')} to {where} (in the case {verdict.case})"


def _notes(verdict: Verdict, result: str) -> list[str]:
    leak = verdict.checks["leak"]
    untried = leak.result in ("unsupported", "inconclusive") and leak.result != result
    # What the reading of the rules set aside stands only in the words of its pass.
    limited = leak.result == "pass" and verdict.case in QUESTIONS["exceptions"].cases
    others = [(name, check) for name, check in verdict.checks.items() if check.result == "fail" and name != "leak"]
    return [
        *[f"{verdict.case} is {leak.result}: {leak.detail}"] * untried,
        *[leak.detail] * limited,
        *(f"{verdict.case} failed {name}, which is no leak: {check.detail}" for name, check in others),
    ]
