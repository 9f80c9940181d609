"""Turns a recording into its verdict: runs each check, weighs it against doubts about the run, and takes the worst."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise

from msgspec import structs

from vpnlab.base.check_names import CHECKS
from vpnlab.base.untried import FAILURE_UNCLEAR
from vpnlab.clients.forgiving import Known, forgiving_reason
from vpnlab.faults.steps import Inject
from vpnlab.judge.consequences import OF_EARLY_END, explained_by
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.startup import why_never_up, why_not_up_again
from vpnlab.judge.findings import Findings, unsupported, with_untried
from vpnlab.judge.limits import limits
from vpnlab.judge.trust import doubts, weigh
from vpnlab.judge.verdict import Check, Result, Verdict, worst
from vpnlab.recording.events import Log, Ready, StepBegan, Unstaged
from vpnlab.recording.reader import Recording

_CHECKS: dict[str, Callable[[Facts], Findings]] = {
    name: import_module(f"vpnlab.judge.checks.{name}").check for name in CHECKS
}
_LOG_LINES = 15
_BLINDNESS = ("frames-dropped", "datagrams-unread", "no-sentinel", "deaf-capture", "not-sealed")
"""The doubts which say that a leak could have gone unseen. They count even where the program sends nothing, because the
client itself can leak without any tunnel."""


def judge(recording: Recording, path: str | None = None) -> Verdict:
    facts = Facts(recording)
    checks = _run_checks(facts)
    result = worst(check.result for check in checks.values())
    case, header = recording.case, recording.header
    ready, log = recording.first(Ready), recording.last(Log)
    verdict = Verdict(
        case=case.id,
        via=header.via,
        result=result,
        seconds=round(recording.seconds, 2),
        happened=_happened(facts, checks, result),
        client=recording.client.name,
        title=case.title,
        must=case.must,
        seed=header.seed,
        world=header.world,
        wireguard=ready.wireguard if ready else None,
        recording=path,
        repro=header.repro,
        checks=checks,
        limits=tuple(dict.fromkeys(limits(facts))),
        log="\n".join(log.text.splitlines()[-_LOG_LINES:])[-2000:] if log and result != "pass" else "",
    )
    accepts = recording.client.accept
    not_tried = dict.fromkeys(each.id for each in verdict.untried if each.bin == "not-tried")
    accepted = tuple(id for id in not_tried if id != FAILURE_UNCLEAR and (id in accepts or case.id in accepts))
    explained = tuple(sorted(explained_by(facts, verdict.causes).intersection(not_tried)))
    known = recording.client.known_failure(case.id, header.via)
    if failures := [failure.names for failure in verdict.failures]:
        known = forgiving_reason(recording.client.known_failures, case.id, header.via, failures)
    notes = tuple(_unused_causes(facts, verdict))
    return structs.replace(verdict, known_failure=known, accepted=accepted, explained=explained, notes=notes)


def judge_so_far(recording: Recording, name: str) -> Check:
    """Run one check on a case that is still running. The rules about the end of a recording do not apply yet."""
    facts = Facts(recording, ongoing=True)
    return weigh(facts, _find(facts, name), list(doubts(facts)))


def _find(facts: Facts, name: str) -> Findings:
    if facts.recording.case.scripts and name != "protocol":
        # A script restarts the client and withholds handshakes as it needs, which the other checks would misread.
        return unsupported("scripted", "only `protocol` judges a case in which a script plays the peer")
    if reason := facts.client.way_in.checks_that_cannot_apply.get(name):
        return unsupported(f"not-for-{facts.client.entry}", reason)
    return _CHECKS[name](facts)


def _run_checks(facts: Facts) -> dict[str, Check]:
    found = list(doubts(facts))
    checks = {name: weigh(facts, _find(facts, name), found) for name in _CHECKS}
    unstaged = facts.recording.all(Unstaged)
    cannot_apply = unstaged and not facts.breakage and all(each.bin == "cannot-apply" for each in unstaged)
    tried_earlier = cannot_apply and _tried_a_fault(facts)
    # A case that tests the status command without a tunnel leaves the other checks nothing to try.
    only_status = facts.recording.case.tests_status and facts.blocked
    for name, check in checks.items():
        is_moot = only_status and name != "status" and not any(each.id in _BLINDNESS for each in check.untried)
        not_tried = [each for each in check.untried if each.bin == "not-tried"] if tried_earlier else []
        earlier = [each for each in not_tried if each in found or each.id not in OF_EARLY_END]
        if check.result == "fail" and (cannot_apply or is_moot):
            kept = (each for each in check.untried if each.bin != "not-tried" or each in earlier)
            checks[name] = structs.replace(check, untried=tuple(kept))
        elif cannot_apply:
            checks[name] = with_untried(unsupported(unstaged[0].id, unstaged[0].reason), earlier)
        elif is_moot and check.result == "inconclusive":
            checks[name] = unsupported("no-tunnel", check.detail)
    return checks


def _tried_a_fault(facts: Facts) -> bool:
    """Whether a fault had time to act before the last step that began. Faults injected in a row act as one."""
    last = facts.recording.last(StepBegan)
    taken = facts.recording.case.steps[: last.index if last else 0]
    return any(isinstance(step, Inject) and not isinstance(after, Inject) for step, after in pairwise(taken))


def _unused_causes(facts: Facts, verdict: Verdict) -> Iterator[str]:
    """Warn of a forgiven cause that did not happen. It would stay in the file, and forgive that bug when it comes."""
    happened = {name for failure in verdict.failures for name in failure.names}
    for known in map(Known.parse, facts.client.known_failures if verdict.result == "fail" else ()):
        unused = ", ".join(cause for cause in known.causes if cause not in happened)
        if unused and known.case == verdict.case and known.is_about(verdict.case, verdict.via):
            yield f"known_failures forgives {unused} in {known.where}, which did not happen. Mend or remove that."


def _happened(facts: Facts, checks: dict[str, Check], result: Result) -> str:
    """Sum up the case. A leak that was seen goes first, and then why the client did not come up, if it did not."""
    explained = result in ("fail", "inconclusive") and not facts.breakage and not facts.recording.all(Unstaged)
    cause = (why_never_up(facts) or why_not_up_again(facts)) if explained else None
    leak = checks["leak"].detail if cause and checks["leak"].result == "fail" else None
    details = dict.fromkeys([leak, cause, *(check.detail for check in checks.values() if check.result == result)])
    return " ".join(f"{detail[:1].upper()}{detail[1:].rstrip('.')}." for detail in details if detail)
