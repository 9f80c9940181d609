"""Whether a run could have shown otherwise. A doubt turns a pass, and some failures, into `inconclusive`."""

from collections.abc import Iterator
from math import inf

from msgspec import structs

from vpnlab.judge import narrow_path, needless_handshakes
from vpnlab.judge.facts.episodes import Episode
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.startup import why_never_up, why_not_up_again
from vpnlab.judge.facts.witnesses import silent_witnesses
from vpnlab.judge.findings import Finding, Findings, Late, Witnessed, inconclusive
from vpnlab.judge.verdict import Check
from vpnlab.recording.events import Broke, Stall, StepsEnded, Waited
from vpnlab.recording.probe_events import Sprayed
from vpnlab.recording.reader import CUT_SHORT
from vpnlab.relay.events import Overflow

STARVED_S = 1.0
"""One stall this long, and the witnesses' times are not to be trusted."""
BLAME_S = 0.3
"""Stalls that add up to this may be why the client seemed late."""
WAITING_SHARE = 0.5
"""So may waits for a core that fill this share of the time. Every bound leaves a sound client more room than that."""


def weigh(facts: Facts, findings: Findings, doubt: str | None) -> Check:
    checks = [_weigh_one(facts, each, doubt) for each in (findings if isinstance(findings, list) else [findings])]
    if not (failures := [check for check in checks if check.result == "fail"]):
        return checks[0]
    causes = dict.fromkeys(cause for check in failures for cause in check.causes or [check.cause])
    return structs.replace(failures[0], causes=tuple(causes))


def _weigh_one(facts: Facts, finding: Finding, doubt: str | None) -> Check:
    if isinstance(finding, Witnessed):
        return finding.check
    check = finding.check if isinstance(finding, Late) else finding
    if check.result == "fail":
        if why := breakage(facts):  # the failure rests on what is absent, which a broken run cannot show
            return inconclusive(why)
        if isinstance(finding, Late) and (why := _own_fault(facts, finding.since, check.at or 0)):
            return inconclusive(f"{check.detail}, but {why}")
        return check
    return inconclusive(doubt) if doubt and check.result != "unsupported" else check


def breakage(facts: Facts) -> str | None:
    if broke := facts.recording.first(Broke):
        return broke.error if broke.host else f"the lab broke: {broke.error}"
    return None if facts.ongoing and facts.recording.damage == CUT_SHORT else facts.recording.damage


def doubts(facts: Facts) -> Iterator[str]:
    """The gravest first."""
    recording = facts.recording
    if why := breakage(facts):
        yield why
    gaps = [
        *(s.until - s.at for s in recording.all(Stall)),
        *(s.longest_gap_s for s in recording.all(Sprayed)),
    ]
    if max(gaps, default=0) > STARVED_S:
        yield f"the lab was starved of CPU for {max(gaps):.1f} s"
    if why := why_never_up(facts):
        yield why
    yield from silent_witnesses(facts)
    steps = recording.last(StepsEnded)
    if (steps is None and not facts.ongoing) or (steps and steps.problem):
        yield why_not_up_again(facts) or (steps and steps.problem) or "the steps did not run to their end"
    for episode in facts.episodes:
        if not episode.met:
            yield f"the fault {episode.fault.spec} met no traffic that it acts on"
    for episode in facts.episodes:
        if facts.carried and episode.lifting == inf and not _a_request_ended_under(facts, episode):
            when = "no request has ended yet" if facts.ongoing else "the case ended before any request had ended"
            yield f"{when} under {episode.fault.kind}"
    yield from narrow_path.doubts(facts)
    yield from needless_handshakes.doubts(facts)


def _a_request_ended_under(facts: Facts, episode: Episode) -> bool:
    """A client may take as long as a request lasts to do the wrong thing, such as falling back."""
    return any(
        (attempt.failed and attempt.ended > episode.in_force)
        or (attempt.outcome == "complete" and attempt.began >= episode.in_force)
        for attempt in facts.attempts
    )


def _own_fault(facts: Facts, since: float, until: float) -> str | None:
    stalls = [stall for stall in facts.recording.all(Stall) if stall.until > since and stall.at < until]
    stalled_s = sum(stall.until - stall.at for stall in stalls)
    if stalled_s > max(BLAME_S, (until - since) / 20):
        return f"the lab was starved of CPU for {stalled_s:.1f} s of that time"
    waits = (each for each in facts.recording.all(Waited) if each.until > since and each.at < until)
    waited_s = sum(min(each.seconds, min(each.until, until) - max(each.at, since)) for each in waits)
    if waited_s and waited_s + stalled_s > max(BLAME_S, (until - since) * WAITING_SHARE):
        return f"the machine was swamped: the client and the program waited {waited_s:.1f} s of that time for a core"
    if any(since <= overflow.at <= until for overflow in facts.recording.all(Overflow)):
        return "the relay itself lost datagrams at that time"
    return None
