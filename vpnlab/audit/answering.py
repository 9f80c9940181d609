"""Turns the verdicts of an audit's cases into the answers to its questions."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import structs

from vpnlab.audit.questions import QUESTIONS, Question
from vpnlab.base.untried import Untried
from vpnlab.faults.device.base import KILL_SWITCH
from vpnlab.firewall.words import if_meant
from vpnlab.judge.fixes import NARROW_EXCEPTION
from vpnlab.judge.verdict import Check, RuleFinding, Verdict, worst
from vpnlab.judge.watchers.surroundings import FROM_GUEST
from vpnlab.reports.answers import Answer, Fix
from vpnlab.reports.untried import how_to_close

_NO_KILL_SWITCH = "missing: a rule that stops all output but the tunnel's own"
_KINDS = {"dns": "a DNS query", "tcp": "TCP", "udp": "UDP", "icmp": "a ping", "ipv6": "IPv6"}


def answer_all(
    cases_of: Mapping[str, Sequence[str]], verdicts: Sequence[Verdict], accepted: Collection[str]
) -> dict[str, Answer]:
    by_case = {verdict.case: verdict for verdict in verdicts}
    answers = {name: _answer(name, [by_case[case] for case in cases], accepted) for name, cases in cases_of.items()}
    noted: set[tuple[str, str]] = set()
    for name, answer in answers.items():
        others = (note for case in answer.cases for note in _other_failures(by_case[case], noted))
        answers[name] = structs.replace(answer, notes=(*answer.notes, *others))
    return answers


def with_fixes(answers: Mapping[str, Answer], fixes: Sequence[Fix]) -> dict[str, Answer]:
    """Replace the findings of each answer, which come from single cases, by the causes that the whole audit shows."""

    def findings_of(fix: Fix, question: str) -> Iterator[RuleFinding]:
        text = fix.advice if not fix.closed_by else f"{fixes[fix.closed_by - 1].text}{if_meant(fix.allow)}"
        for rule in fix.rules if 0 < len(fix.rules) <= 2 else [fix.cause]:
            yield RuleFinding(rule=rule, packet=fix.packet, fix=text, captured=fix.leaks_in(question))

    found = {name: [x for fix in fixes if name in fix.questions for x in findings_of(fix, name)] for name in answers}
    return {name: structs.replace(x, findings=tuple(found[name] or x.findings)) for name, x in answers.items()}


def _answer(name: str, verdicts: list[Verdict], accepted: Collection[str]) -> Answer:
    question = QUESTIONS[name]
    result = worst(verdict.checks["leak"].result for verdict in verdicts)
    troubled = [verdict for verdict in verdicts if verdict.checks["leak"].result in ("fail", "inconclusive")]
    forgiven = name in accepted or (bool(troubled) and all(_is_accepted(each, accepted) for each in troubled))
    deciding = [verdict for verdict in verdicts if verdict.checks["leak"].result == result]
    has_rule = any(each.captured for verdict in verdicts for each in verdict.checks["leak"].findings)
    findings = [each for verdict in verdicts for each in _findings(question, verdict, has_rule=has_rule)]
    first_of_each_rule: dict[str, RuleFinding] = {}
    for finding in findings:
        first_of_each_rule.setdefault(finding.rule, finding)
    detail = deciding[0].checks["leak"].detail
    return Answer(
        result=result,
        asks=question.asks,
        detail=f"in {deciding[0].case}, {detail}" if result in ("pass", "fail") else detail,
        cases=tuple(verdict.case for verdict in verdicts),
        findings=tuple(first_of_each_rule.values()),
        notes=tuple(
            dict.fromkeys(note for verdict in verdicts for note in _notes(verdict, None if forgiven else name))
        ),
        accepted=forgiven,
    )


def _is_accepted(verdict: Verdict, accepted: Collection[str]) -> bool:
    """Whether the user has accepted all that kept the check `leak` from passing.

    `--accept guests` covers a leak from a guest under any question, and not only under `guests`.
    """
    leak = verdict.checks["leak"]
    if leak.result == "fail":
        return "guests" in accepted and _only_guests_leak(leak) and not _open_beside_leak(verdict)
    not_tried = [each.id for each in leak.untried if each.bin == "not-tried"]
    return bool(not_tried) and all(id in accepted for id in not_tried)


def _open_beside_leak(verdict: Verdict) -> list[Untried]:
    """Return what a case with a leak has left untried, and the user has not accepted.

    This includes what the check `leak` left untried because another check failed. An audit counts only leaks, so
    another failure is no excuse.
    """
    of_leak = (each for each in verdict.checks["leak"].untried if each.id in verdict.explained)
    return [*verdict.still_untried, *(each for each in of_leak if each.id not in verdict.accepted)]


def _only_guests_leak(leak: Check) -> bool:
    return all(cause.startswith(f"{FROM_GUEST.id}-") for cause in leak.causes or [leak.cause])


def _findings(question: Question, verdict: Verdict, *, has_rule: bool) -> Sequence[RuleFinding]:
    """Return the rules behind one case's leak. With `has_rule`, some case of the question has named such a rule."""
    leak = verdict.checks["leak"]
    if leak.result != "fail" or any(each.captured for each in leak.findings):
        return leak.findings
    if has_rule and leak.fix_id == NARROW_EXCEPTION.id:  # the leak used an exception, so a firewall was loaded
        return leak.findings
    packet = _example(leak, verdict)
    if question.missing is None:
        missing = RuleFinding(rule=_NO_KILL_SWITCH, packet=packet, fix=f"Add a kill switch: {KILL_SWITCH}.")
    else:
        missing = RuleFinding(rule=f"missing: {question.missing}", packet=packet, fix=leak.fix)
    return [missing, *leak.findings]


def _example(leak: Check, verdict: Verdict) -> str:
    window = leak.windows[0]
    where = f"{window.host} port {window.ports[0]}" if window.ports else window.host
    return f"{_KINDS.get(window.kind, 'a packet')} to {where} (in the case {verdict.case})"


def _notes(verdict: Verdict, open_question: str | None) -> Iterator[str]:
    """Yield a note on the first thing that the case did not try.

    If the case leaked, there is a note only if all leaks came from guests, because `--accept guests` can forgive those.
    """
    leak = verdict.checks["leak"]
    not_tried = [each for each in leak.untried if each.bin == "not-tried"]
    if leak.result == "fail":
        not_tried = _open_beside_leak(verdict) if _only_guests_leak(leak) else []
    for untried in [each for each in not_tried if each.id not in verdict.accepted][:1] or not_tried[:1]:
        advice = f" {how_to_close(untried, open_question)}" if open_question else ""
        yield f"not tried: {untried.text.rstrip('.')}.{advice}"


def _other_failures(verdict: Verdict, noted: set[tuple[str, str]]) -> Iterator[str]:
    """Yield a note for each failed check other than `leak`, unless an earlier case has failed in the same way."""
    for name, check in verdict.checks.items():
        if check.result == "fail" and name != "leak" and (name, check.cause) not in noted:
            noted.add((name, check.cause))
            yield f"{verdict.case} failed {name}, which is no leak: {check.detail}"
