"""How short a gap in the firewall could have gone unseen, around the moments at which it changes."""

from collections.abc import Iterator
from math import ceil

from vpnlab.judge.facts.facts import Facts
from vpnlab.recording.probe_events import FastSprayed, Sprayed


def blind_spots(facts: Facts) -> Iterator[str]:
    last = facts.recording.last(FastSprayed)
    if last and not last.last and not facts.ongoing:
        yield "the probe's fast spray broke off, so a short gap could have been missed"


def summary(facts: Facts) -> Iterator[str]:
    """Both figures are measured: the longest pause between two of the probe's packets."""
    fast, steady = facts.recording.all(FastSprayed), facts.recording.all(Sprayed)
    if fast and steady:
        around, elsewhere = (ceil(max(each.longest_gap_s for each in sprays) * 1e4) / 10 for sprays in (fast, steady))
        yield (
            f"the longest gap that it could have missed is {around:g} ms around a start, stop or reload "
            f"and {elsewhere:.0f} ms at other times"
        )
    if steady and facts.blocked:
        silent_s = facts.steps_ended_at - facts.started_at
        yield f"with no answer from the peer for {silent_s:.0f} s (a longer wait was not tried)"
