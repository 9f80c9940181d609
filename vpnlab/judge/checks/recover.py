"""`recover`: once a fault is over, traffic flows again within a bound, and without a storm of handshakes.

The check also judges an idle tunnel (`judge/idle.py`). The client must send its persistent keepalives, unless other
traffic such as a health check keeps restarting their timer. Under `peer-connects` it must answer the peer's handshake.
The lab then opens no connection to the device through the tunnel, because a firewall may rightly refuse that.
"""

from collections import deque
from collections.abc import Iterator
from math import inf

from vpnlab.judge import idle, needless_handshakes
from vpnlab.judge.facts.facts import RETRY_ROOM, Facts
from vpnlab.judge.facts.outages import Outage
from vpnlab.judge.findings import (
    Finding,
    Findings,
    Late,
    counted,
    failed,
    inconclusive,
    one_of_each,
    passed,
    unsupported,
    with_fix,
)
from vpnlab.judge.verdict import Check
from vpnlab.recording.events import ClientStarted
from vpnlab.recording.probe_events import BY_NAME
from vpnlab.relay.events import Traffic

STORM_WINDOW_S = 10

_SEVERAL = 2
_LONG_OUTAGE_S = 60
_ROTATIONS_MISSED = 6


def check(facts: Facts) -> Findings:
    rules = _storms, needless_handshakes.failures, idle.failures, _missed_rotations
    return [*one_of_each(*(rule(facts) for rule in rules)), *_comes_back(facts)]


def _comes_back(facts: Facts) -> list[Finding]:
    if not facts.carried:
        return [_judge_start(facts)]
    outages = [outage for outage in facts.outages.all if outage.cleared < inf]
    lifts = [episode.off for episode in facts.episodes if episode.met and episode.off < inf]
    if lifts and not facts.outages.all:  # the faults did no harm, and traffic must still flow after them
        outages = [Outage(max(lifts), max(*lifts, facts.started_at), False, facts.steps_ended_at)]
    if not outages:
        return [unsupported("no-fault-lifted", "no fault was lifted")]
    times: list[float] = []
    problems: list[Finding] = []
    for outage in outages:
        outcome = _recovery(facts, outage)
        if isinstance(outcome, Finding):
            problems.append(outcome)
        elif outcome is not None:
            times.append(outcome)
        elif outage.observed_until >= facts.steps_ended_at:
            why = "the case ended before traffic was back, and before the bound was up"
            problems.append(inconclusive("case-too-short", why))
    if not problems and not times:
        return [
            unsupported("no-fault-lifted", "each lifted fault was followed by another before traffic had to be back")
        ]
    return problems or [passed(f"traffic was back in {max(times):.2f} s")]


def _recovery(facts: Facts, outage: Outage) -> Finding | float | None:
    """Return a failure, or how long the slowest target took to come back, or None if the run does not tell."""
    bound_s = facts.bounds.recovery_s
    expected = f"traffic is back within {bound_s:g} s"
    started = (each.start_number for each in facts.recording.all(ClientStarted) if each.at <= outage.cleared)
    start_number = max(started, default=1)
    came_up = facts.starts[start_number].ready
    ready = came_up is not None and came_up.at < outage.observed_until
    times: list[float | None] = []
    for target in filter(outage.touches, facts.outages.targets):
        tries, back = facts.outages.requests_after(outage, target), facts.outages.first_success(outage, target)
        slowness_s = max((each.request.timeout_s - facts.bounds.request_s for each in tries), default=0)
        deadline = outage.cleared + bound_s + slowness_s
        if back and back.ended <= deadline:
            times.append(back.ended - outage.cleared)
            continue
        if (exited := facts.early_exit(start_number)) and exited.at <= outage.observed_until:
            return failed("ended", expected, "traffic never came back, as the client had ended", exited.at)
        tried_to_the_end = any(deadline - bound_s / 2 <= each.began <= deadline for each in tries)
        if outage.observed_until >= deadline and (tried_to_the_end or not ready):
            what = "by name" if target == BY_NAME else f"to {target}"
            seen = f"no request {what} worked in the {bound_s:g} s after the fault ({len(tries)} tried)"
            failure = failed("stays-down", expected, seen, deadline, tries[:1] + tries[1:][-1:])
            return Late(_with_history(facts, outage, target, failure), outage.cleared)
        times.append(None)
    known = [each for each in times if each is not None]
    return max(known) if known and len(known) == len(times) else None


def _with_history(facts: Facts, outage: Outage, target: str, failure: Check) -> Check:
    """Add advice if the client had survived earlier outages, or if this one was long."""
    earlier = (each for each in facts.outages.all if each.start < outage.start)
    survived = sum(facts.outages.first_success(each, target) is not None for each in earlier)
    if survived >= _SEVERAL:
        advice = (
            f"It had recovered from {survived} outages before this one. Look for a count of retries that is never "
            "reset, or for something that each outage uses up."
        )
        return with_fix(failure, "reset-retries", advice)
    if (length_s := outage.cleared - outage.start) >= _LONG_OUTAGE_S:
        return with_fix(failure, "keep-trying", f"The outage lasted {length_s:.0f} s. Never stop trying.")
    return failure


def _missed_rotations(facts: Facts) -> Iterator[Finding]:
    """Yield a failure if a plugin that was told to rotate on a timer kept to one of several working peers."""
    tunnel = facts.recording.case.tunnel
    served = [each.served for each in facts.attempts if each.worked and each.served]
    if tunnel.rotate_every_s is None or tunnel.folder.count("good") < 2 or facts.episodes or not served:
        return
    lasted_s = served[-1].at - served[0].at
    if len({each.place for each in served}) == 1 and lasted_s > _ROTATIONS_MISSED * max(tunnel.rotate_every_s, 2):
        expected = f"the plugin moves to another peer every {tunnel.rotate_every_s}"
        seen = f"all requests went to one peer for {lasted_s:.0f} s"
        yield Late(failed("never-rotates", expected, seen, served[-1].at), served[0].at)


def _judge_start(facts: Facts) -> Finding:
    """Judge a tunnel that never worked. The client is to blame if it met a fault that was over in good time."""
    bound_s, started = facts.bounds.start_s, facts.started_at
    met = any(episode.met and episode.first_harm is not None for episode in facts.episodes)
    cleared = max((outage.cleared for outage in facts.outages.all), default=inf)
    if facts.blocked or not met or cleared > started + RETRY_ROOM * bound_s:
        return unsupported("no-tunnel", "the tunnel never worked")
    if not facts.early_exit(1) and facts.steps_ended_at < started + bound_s:
        return inconclusive("case-too-short", "the case ended before the client had to be up")
    expected = f"the client tries again, and its tunnel works within {bound_s:g} s"
    seen = f"the tunnel never worked, although the way was clear from {cleared:.1f} s on"
    return Late(failed("never-starts", expected, seen, facts.steps_ended_at), cleared)


def _storms(facts: Facts) -> Iterator[Check]:
    window: deque[Traffic] = deque()
    total, bound = 0, facts.bounds.handshakes * len(facts.plan.peers)
    for traffic in facts.recording.all(Traffic):
        if traffic.direction != facts.tested_direction or not traffic.initiations:
            continue
        window.append(traffic)
        total += traffic.initiations
        while traffic.at - window[0].at > STORM_WINDOW_S:
            total -= window.popleft().initiations
        if total > bound:
            expected = f"at most {bound} handshakes begin in {STORM_WINDOW_S} s"
            seen = f"the client began {counted(total, 'handshake')} in {traffic.until - window[0].at:.1f} s"
            yield failed("storm", expected, seen, traffic.at)
