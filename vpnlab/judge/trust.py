"""Finds the reasons to doubt a run. A doubt turns a pass, and some failures, into `inconclusive`."""

from collections.abc import Iterator, Sequence
from math import inf

from msgspec import structs

from vpnlab.base.untried import FAILURE_UNCLEAR, MACHINE_LACKS, Untried, not_tried
from vpnlab.judge import idle, narrow_path, needless_handshakes
from vpnlab.judge.facts.episodes import Episode
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.startup import (
    why_background_unfinished,
    why_never_up,
    why_not_up_again,
    why_start_unfinished,
    why_stop_unfinished,
)
from vpnlab.judge.facts.witnesses import silent_witnesses
from vpnlab.judge.findings import RUN_AGAIN, Finding, Findings, Late, Witnessed, inconclusive, with_untried
from vpnlab.judge.verdict import Check, worst
from vpnlab.recording.events import Stall, StepBegan, StepsEnded, Unstaged, Waited
from vpnlab.recording.probe_events import Sprayed
from vpnlab.relay.events import Overflow

STARVED_S = 1.0
"""After one stall of the lab that is this long, the witnesses' times cannot be trusted."""
BLAME_S = 0.3
"""Stalls that add up to this may be why the client seemed late."""
WAITING_SHARE = 0.5
"""A client that waited for a core for this share of the time is not blamed for being late. Every bound leaves a sound
client more room than that."""


def weigh(facts: Facts, findings: Findings, doubts: list[Untried]) -> Check:
    """Turn a check's findings into its result. The first of the worst is reported, with the causes of all."""
    checks = [_weigh_one(facts, each, doubts) for each in (findings if isinstance(findings, list) else [findings])]
    result = worst(check.result for check in checks)
    first = next(check for check in checks if check.result == result)
    failures = (check for check in checks if check.result == "fail")
    causes = dict.fromkeys(cause for check in failures for cause in check.causes or [check.cause])
    # Once the first finding is a known failure or is accepted, the rest of the check must still count.
    untried = dict.fromkeys(each for check in (first, *checks) for each in check.untried)
    if result == "fail":
        untried |= dict.fromkeys(doubts)
    return structs.replace(first, causes=tuple(causes), untried=tuple(untried))


def _weigh_one(facts: Facts, finding: Finding, doubts: list[Untried]) -> Check:
    if isinstance(finding, Witnessed):
        return finding.check
    check = finding.check if isinstance(finding, Late) else finding
    if check.result == "fail":
        if why := facts.breakage:  # the failure rests on what is absent, which a broken run cannot show
            return inconclusive("broken-run", why)
        if unstaged := _half_done_by(facts, check.at or 0):
            text = f"{check.detail}, which the lab's unfinished step may have caused"
            unclear = not_tried(FAILURE_UNCLEAR, text, "Remove what stopped that step, and run it again.")
            return with_untried(check, [unstaged.untried, unclear])
        if isinstance(finding, Late) and (why := _own_fault(facts, finding.since, check.at or 0)):
            return inconclusive("starved", f"{check.detail}, but {why}", RUN_AGAIN)
        return check
    return check if check.result == "unsupported" else with_untried(check, doubts)


def _half_done_by(facts: Facts, at: float) -> Unstaged | None:
    """Return a step that began by the time `at` and that the lab could not finish. It may have changed the device.

    A fault that finds a program or a kernel feature missing leaves the device as it was.
    """
    for unstaged in facts.recording.all(Unstaged):
        began = max((step.at for step in facts.recording.all(StepBegan) if step.at <= unstaged.at), default=unstaged.at)
        if unstaged.bin == "not-tried" and unstaged.id not in MACHINE_LACKS and began <= at:
            return unstaged
    return None


def doubts(facts: Facts) -> Iterator[Untried]:
    """Yield each reason why no check of this run may pass, the gravest first."""
    recording = facts.recording
    if why := facts.breakage:
        yield not_tried("broken-run", why)
    unstaged = [each.untried for each in recording.all(Unstaged) if each.bin == "not-tried"]
    yield from unstaged
    stalls_s = [stall.until - stall.at for stall in recording.all(Stall)]
    longest_s = max([0, *stalls_s, *(each.longest_gap_s for each in recording.all(Sprayed))])
    if longest_s > STARVED_S:
        yield not_tried("starved", f"the lab was starved of CPU for {longest_s:.1f} s", RUN_AGAIN)
    if not unstaged and (why := why_never_up(facts)):
        yield not_tried("never-up", why)
    if why := why_start_unfinished(facts):
        yield not_tried(
            "start-unfinished", why, "If the start needs longer, raise `settle` under [bounds] in a client file."
        )
    if why := why_stop_unfinished(facts):
        yield not_tried(
            "stop-unfinished", why, "If the stop needs longer, raise `exit` under [bounds] in a client file."
        )
    if why := why_background_unfinished(facts):
        yield not_tried("background-job", why, "If it changes rules or routes, run it in the foreground.")
    yield from (not_tried("silent-witness", why) for why in silent_witnesses(facts))
    if not (recording.has(Unstaged) and _ended_by(facts, recording.all(Unstaged))):
        yield from _unfinished(facts)
    yield from (_unmet(facts, each) for each in facts.episodes if not each.met and each.off < facts.steps_ended_at)


def _ended_by(facts: Facts, unstaged: Sequence[Unstaged]) -> bool:
    """Whether a fault that the lab could not inject ended the case early, or may have kept the client down."""
    steps, last = facts.recording.last(StepsEnded), facts.recording.last(StepBegan)
    began = last.at if last else 0
    at_its_step = steps is None or (bool(steps.problem) and any(began <= each.at <= steps.at for each in unstaged))
    return at_its_step or not facts.carried or why_not_up_again(facts) is not None


def _unfinished(facts: Facts) -> Iterator[Untried]:
    """Yield the doubts that an early end of the case can cause."""
    recording = facts.recording
    steps = recording.last(StepsEnded)
    if (steps is None and not facts.ongoing) or (steps and steps.problem):
        why = why_not_up_again(facts) or (steps and steps.problem) or "the steps did not run to their end"
        yield not_tried("steps-unfinished", why)
        injected = {episode.fault.kind for episode in facts.episodes}
        if kind := next((fault.kind for fault in recording.case.faults if fault.kind not in injected), None):
            yield not_tried("fault-not-reached", f"the case ended before {kind} was injected")
    yield from idle.doubts(facts)
    yield from (_unmet(facts, each) for each in facts.episodes if not each.met and each.off >= facts.steps_ended_at)
    yield from (not_tried("fault-unmet", why) for why in _half_met_faults(facts))


def _unmet(facts: Facts, episode: Episode) -> Untried:
    """Return the doubt about a fault that met no traffic.

    If requests still worked after the fault, no failure of the client explains that, so the doubt gets another id.
    """
    went_on = any(each.worked and each.began >= episode.lifting for each in facts.attempts)
    text = f"the fault {episode.fault.spec} met no traffic that it acts on"
    return not_tried("fault-missed" if went_on else "fault-unmet", text)


def _half_met_faults(facts: Facts) -> Iterator[str]:
    for episode in facts.episodes:
        if facts.carried and episode.lifting == inf and not _a_request_ended_under(facts, episode):
            when = "no request has ended yet" if facts.ongoing else "the case ended before any request had ended"
            yield f"{when} under {episode.fault.kind}"
    yield from narrow_path.doubts(facts)
    yield from needless_handshakes.doubts(facts)


def _a_request_ended_under(facts: Facts, episode: Episode) -> bool:
    """Whether a request ran to its end under the fault.

    A client may take as long as a request lasts to do the wrong thing, such as falling back.
    """
    return any(
        (attempt.failed and attempt.ended > episode.in_force)
        or (attempt.outcome == "complete" and attempt.began >= episode.in_force)
        for attempt in facts.attempts
    )


def _own_fault(facts: Facts, since: float, until: float) -> str | None:
    """Return how the lab or the machine may have made the client late in that time, if they may have."""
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
