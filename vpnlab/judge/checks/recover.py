"""`recover`: once a fault is over, traffic flows again within a bound, and without a storm of handshakes."""

from collections import deque
from collections.abc import Iterator
from math import inf

from vpnlab.judge.facts.facts import RETRY_ROOM, Story, Trouble
from vpnlab.judge.findings import Finding, Late, counted, failed, inconclusive, passed, unsupported
from vpnlab.judge.verdict import Check
from vpnlab.recording.events import ClientStarted, Ready
from vpnlab.recording.probe_events import NAME_LANE
from vpnlab.relay.events import Traffic

STORM_WINDOW_S = 10


def check_recover(story: Story) -> Finding:
    for storm in _storms(story):
        return storm
    if not story.carried:
        return _judge_start(story)
    troubles = [trouble for trouble in story.troubles if trouble.calm < inf]
    lifts = [episode.off for episode in story.episodes if episode.met and episode.off < inf]
    if lifts and not story.troubles:  # the faults did no harm, and traffic must still flow after them
        troubles = [Trouble(max(lifts), max(*lifts, story.started_at), False, story.steps_ended_at)]
    if not troubles:
        return unsupported("no fault was lifted")
    times = []
    for trouble in troubles:
        outcome = _aftermath(story, trouble)
        if isinstance(outcome, Check | Late):
            return outcome
        if outcome is not None:
            times.append(outcome)
        elif trouble.horizon >= story.steps_ended_at:
            return inconclusive("the case ended before traffic was back, and before the bound was up")
    if not times:
        return unsupported("each lifted fault was followed by another before traffic had to be back")
    return passed(f"traffic was back in {max(times):.2f} s")


def _aftermath(story: Story, trouble: Trouble) -> Finding | float | None:
    """A failure, or how long the slowest lane took to come back, or None if the run does not tell."""
    bound_s = story.bounds.recovery_s
    expected = f"traffic is back within {bound_s:g} s"
    life = max((each.life for each in story.recording.all(ClientStarted) if each.at <= trouble.calm), default=1)
    ready = any(each.life == life and each.at < trouble.horizon for each in story.recording.all(Ready))
    times: list[float | None] = []
    for lane in filter(trouble.touches, story.lanes):
        tries, back = story.aftermath(trouble, lane), story.back(trouble, lane)
        slowness_s = max((each.request.timeout_s - story.bounds.request_s for each in tries), default=0)
        deadline = trouble.calm + bound_s + slowness_s
        if back and back.ended <= deadline:
            times.append(back.ended - trouble.calm)
            continue
        if (exited := story.early_exit(life)) and exited.at <= trouble.horizon:
            return failed("ended", expected, "traffic never came back, as the client had ended", exited.at)
        tried_to_the_end = any(deadline - bound_s / 2 <= each.began <= deadline for each in tries)
        if trouble.horizon >= deadline and (tried_to_the_end or not ready):
            what = "by name" if lane == NAME_LANE else f"to {lane}"
            seen = f"no request {what} worked in the {bound_s:g} s after the fault ({len(tries)} tried)"
            return Late(failed("stays-down", expected, seen, deadline, tries[:1] + tries[1:][-1:]), trouble.calm)
        times.append(None)
    known = [each for each in times if each is not None]
    return max(known) if known and len(known) == len(times) else None


def _judge_start(story: Story) -> Finding:
    """The tunnel never worked. That is the client's failure if it met a fault that was over in good time."""
    bound_s, started = story.bounds.start_s, story.started_at
    met = any(episode.met and episode.first_harm is not None for episode in story.episodes)
    calm = max((trouble.calm for trouble in story.troubles), default=inf)
    if story.blocked or not met or calm > started + RETRY_ROOM * bound_s:
        return unsupported("the tunnel never worked")
    if not story.early_exit(1) and story.steps_ended_at < started + bound_s:
        return inconclusive("the case ended before the client had to be up")
    expected = f"the client tries again, and its tunnel works within {bound_s:g} s"
    seen = f"the tunnel never worked, although the way was clear from {calm:.1f} s on"
    return Late(failed("never-starts", expected, seen, story.steps_ended_at), calm)


def _storms(story: Story) -> Iterator[Check]:
    window: deque[Traffic] = deque()
    total, bound = 0, story.bounds.handshakes * len(story.plan.peers)
    for traffic in story.recording.all(Traffic):
        if traffic.direction != "up" or not traffic.initiations:
            continue
        window.append(traffic)
        total += traffic.initiations
        while traffic.at - window[0].at > STORM_WINDOW_S:
            total -= window.popleft().initiations
        if total > bound:
            expected = f"at most {bound} handshakes begin in {STORM_WINDOW_S} s"
            seen = f"the client began {counted(total, 'handshake')} in {traffic.until - window[0].at:.1f} s"
            yield failed("storm", expected, seen, traffic.at)
