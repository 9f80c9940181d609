"""Finds races by replays: new ones in an update, and known ones in a case for which the baseline does not list them.

A race that shows after one kind of fault can show in any case with that fault, and the run that wrote the baseline
will not have seen it in all of them. But a new bug in such a case may have the same cause. Running the case again tells
the two apart: the bug comes back, and the race seldom does. Leaks are never forgiven in this way.
"""

from collections.abc import Callable, Sequence

from msgspec import structs

from vpnlab.baseline.entries import could_show, unforgiven
from vpnlab.baseline.file import Entries
from vpnlab.clients.forgiving import Known
from vpnlab.faults.case import Case
from vpnlab.faults.device.base import DeviceFault
from vpnlab.faults.suites import built_in_files
from vpnlab.faults.validation import find_case
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict

REPLAYS = 4
"""With fewer, a race that strikes one time in three would fail every other run of a dozen like cases."""
_REPLAYS_IN_UPDATE = 2

Replay = Callable[[], Verdict]


def with_known_races(verdict: Verdict, case: Case, entries: Entries, keys: Sequence[str], replay: Replay) -> Verdict:
    """Mark the failures that `keys` do not forgive, if all are known races and are gone in a replay.

    That replay also tries what such a race cut short, so a listed race is replayed too if it left something untried.
    """
    names = tuple(dict.fromkeys(failure.name for failure in unforgiven(verdict, keys)))
    if not names and not verdict.still_untried:
        return verdict
    known = _known_races(entries, case)
    if not (known.issuperset(names) if names else known.intersection(verdict.causes)):
        return verdict
    for _ in range(REPLAYS):
        again = replay()
        left = {failure.name for failure in unforgiven(again, keys)}
        if not left <= set(names):
            return verdict
        if not left and again.result in ("pass", "fail") and not again.leaves_run_open:
            tried = {each.id for each in verdict.still_untried} - {each.id for each in again.untried}
            return structs.replace(verdict, races=names, explained=(*verdict.explained, *sorted(tried)))
    return verdict


def with_new_races(verdict: Verdict, job: Job, keys: Sequence[str], replay: Replay) -> Verdict:
    """Mark the failures that an update will add and that are gone in a replay. A long case is not worth the wait."""
    new = (each.name for each in unforgiven(verdict, keys) if each.timing == "case")
    names = [name for name in dict.fromkeys(new) if not name.startswith("leak-")]
    if not names or not job.case.faults or job.is_long:
        return verdict
    for _ in range(_REPLAYS_IN_UPDATE):
        again = replay()
        if gone := tuple(name for name in names if name not in again.causes and could_show(again, name)):
            return structs.replace(verdict, races=gone)
    return verdict


def _known_races(entries: Entries, case: Case) -> set[str]:
    """Return the intermittent causes of the built-in cases whose faults are of this case's kind."""
    listed = (Known.parse(key) for key in entries.intermittent if key in entries.known_failures)
    built_in = (known for known in listed if known.case in built_in_files())
    alike = (known for known in built_in if _kind_of_faults(find_case(known.case)) == _kind_of_faults(case))
    return {cause for known in alike for cause in known.causes if not cause.startswith("leak-")}


def _kind_of_faults(case: Case) -> set[str]:
    """Return the kinds of the case's faults. All cases in which the uplink changes count as one kind."""
    if any(isinstance(fault, DeviceFault) and fault.effects.changes_uplink for fault in case.faults):
        return {"uplink-change"}
    return {fault.kind for fault in case.faults}
