"""Whether a leak may be the status command's own. The capture does not see which process sent a packet."""

from bisect import bisect_right
from collections.abc import Sequence

from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.windows import Leak
from vpnlab.recording.status import Status

_READ_LATE_S = 0.15
"""The capture is read every 0.1 s."""


def sent_by_status(facts: Facts, leaks: Sequence[Leak]) -> list[str]:
    runs = facts.recording.all(Status)

    def during_a_run(at: float) -> bool:
        index = bisect_right(runs, at, key=lambda run: run.at)
        return index > 0 and at <= runs[index - 1].until + _READ_LATE_S

    if all(during_a_run(leak.at) and during_a_run(leak.until) for leak in leaks):
        return ["each left while the status command ran, so they may be its own. A run without `status` will tell"]
    return []
