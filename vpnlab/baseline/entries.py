"""Decides which entries a baseline gains from a run, and which of its entries now pass. It does no I/O.

An entry must forgive the same bug in the next run, whose timing differs, and must forgive no other bug. So it uses
the narrowest cause that the judge found stable. It covers every case (`*`) only if the failure is tied to no one case.

A leak is named for its protocol and port if the hole is for up to three ports and stays open for 0.5 s, or if the probe
does not use that port. Such a hole for more ports is named for its protocol. A way out that is open for everything, or
too briefly to tell, is named for its family. `judge/leak_names.py` has the rest.

These failures get an entry for every case:

- A stray packet or ICMP error, as intermittent. TUN clients let these out by a race, in any case.
- A breach of the protocol.
- A message that was lost at random, as intermittent.
- A leak of under 0.5 s before any fault, as intermittent, if two cases show it.
- Any other, if at least five cases show it, and over half of those that were judged. It must also show without a fault,
  or in 40 cases, because a run of a few like cases says nothing about the others.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from vpnlab.base.untried import NO_CONTROL
from vpnlab.baseline.file import Entries
from vpnlab.clients.file import DIRECT, Client
from vpnlab.clients.forgiving import EVERY_CASE, Known
from vpnlab.faults.suites import built_in_files
from vpnlab.faults.validation import find_case
from vpnlab.judge.verdict import ON_ANY_FAULT, Failure, Timing, Verdict

_LEAST_CASES = 5
"""A failure gets a `*` entry if it shows in this many cases, and in over half of those that were judged."""
_MANY_CASES = 40
"""No suite has this many cases, so a failure that shows in them all is tied to no one kind of fault."""
_RACES = ("stray", "gap", "random")
_OF_NO_CASE: dict[Timing, tuple[int, str]] = {
    "breach": (1, "A breach of the protocol, which any case may see"),
    "stray": (1, "A stray packet that a race can let out in any case"),
    "gap": (2, "A short gap before any fault, which can show in any case"),
    "random": (1, "A message that is lost at random, which can happen in any case"),
}
"""For each timing, how many cases must show a failure before it gets a `*` entry, and that entry's reason."""


def unforgiven(verdict: Verdict, keys: Iterable[str]) -> list[Failure]:
    entries = [Known.parse(key) for key in keys]
    return [
        failure
        for failure in verdict.failures
        if not any(known.forgives(verdict.case, verdict.via, failure.names) for known in entries)
    ]


def passing(entries: Entries, verdicts: Sequence[Verdict], client: Client) -> dict[str, Known]:
    """Return, by the key of each entry, the part of it that these verdicts of one client show to pass."""
    found = {}
    for key in entries.known_failures:
        known = Known.parse(key)
        own = [verdict for verdict in verdicts if known.is_about(verdict.case, verdict.via)]
        if known.case == EVERY_CASE:
            needed = set(entries.seen_in.get(key, ()))
        else:
            needed = {f"{known.case}/{via}" for via in ([known.via] if known.via else client.vias)}
        if not needed:
            continue
        if known.causes:
            if gone := tuple(cause for cause in known.causes if _is_gone(cause, own, needed)):
                found[key] = replace(known, causes=gone)
        elif needed <= set(map(_job, own)) and all(verdict.result == "pass" for verdict in own):
            found[key] = known
    return found


def updated(entries: Entries, verdicts: Sequence[Verdict], client: Client, gone: Mapping[str, Known]) -> Entries:
    """Return the entries without the parts that are `gone`, and with new ones for what nothing forgives."""
    reasons: dict[str, str] = {}
    seen_in: dict[str, tuple[str, ...]] = {}
    for key, reason in entries.known_failures.items():
        known, kept = Known.parse(key), key
        if key in gone:
            if not (causes := tuple(cause for cause in known.causes if cause not in gone[key].causes)):
                continue
            kept = str(replace(known, causes=causes))
        reasons[kept], seen_in[kept] = reason, entries.seen_in.get(key, ())
    races: dict[str, str] = {}
    for timing in get_args(Timing):  # Lasting leaks come first, as their entries also cover short ones.
        widened = _for_every_case(verdicts, [*reasons, *client.known_failures], timing)
        reasons |= widened
        if timing in _RACES:
            races |= widened
    for verdict in verdicts:
        for failure in unforgiven(verdict, [*reasons, *client.known_failures]):
            via = "" if client.vias == [DIRECT] else verdict.via
            reasons[key := str(Known(verdict.case, via, (failure.name,)))] = verdict.title
            if failure.name in verdict.races:
                races[key] = verdict.title
    marked = {*entries.intermittent, *races}
    intermittent = [key for key in sorted(reasons) if key in marked or _comes_and_goes(key, verdicts)]
    for key in reasons:
        if (known := Known.parse(key)).case == EVERY_CASE:
            showing = (_job(verdict) for verdict in verdicts if _shows(verdict, known))
            seen_in[key] = tuple(sorted({*seen_in.get(key, ()), *showing}))
    return Entries(
        intermittent=tuple(intermittent),
        without_control=_still_without_control(entries, verdicts),
        known_failures=dict(sorted(reasons.items())),
        seen_in={key: jobs for key, jobs in sorted(seen_in.items()) if jobs},
    )


def rows_without_control(verdict: Verdict) -> dict[str, str]:
    """Return the id of each protocol row whose control failed, keyed by its `CASE:ROW` name in a baseline."""
    ids = (each.id for each in verdict.untried if each.id.startswith(NO_CONTROL))
    return {f"{verdict.case}:{id.removeprefix(NO_CONTROL)}": id for id in ids}


def _still_without_control(entries: Entries, verdicts: Sequence[Verdict]) -> tuple[str, ...]:
    """Return the rows whose control failed in this run, and the listed rows whose case this run did not judge."""
    judged = {verdict.case for verdict in verdicts if verdict.result in ("pass", "fail")}
    kept = {key for key in entries.without_control if key.partition(":")[0] not in judged}
    return tuple(sorted(kept.union(*map(rows_without_control, verdicts))))


def _for_every_case(verdicts: Sequence[Verdict], keys: Sequence[str], timing: Timing) -> dict[str, str]:
    """Return `*` entries for the unforgiven failures of this timing that enough cases show."""
    showing: defaultdict[str, set[str]] = defaultdict(set)
    wide = set()
    for verdict in verdicts:
        for failure in unforgiven(verdict, keys):
            if failure.timing == timing:
                showing[failure.name].add(verdict.case)
                wide.add(failure.names[-1])
    judged = {verdict.case for verdict in verdicts if verdict.result in ("pass", "fail")}
    least, reason = _OF_NO_CASE.get(timing, (max(_LEAST_CASES, len(judged) // 2 + 1), "Seen in most cases"))
    causes = [name for name, cases in showing.items() if len(cases) >= least]
    if timing == "always":
        causes += [name + ON_ANY_FAULT for name in causes if name in wide]
    elif timing == "case":
        causes = [name for name in causes if len(showing[name]) >= _MANY_CASES or any(map(_is_calm, showing[name]))]
    return {str(Known(EVERY_CASE, causes=(cause,))): reason for cause in causes}


def _is_calm(case: str) -> bool:
    """Return whether this is a built-in case with no fault and no script."""
    return case in built_in_files() and not (found := find_case(case)).faults and not found.scripts


def _is_gone(cause: str, verdicts: Sequence[Verdict], needed: set[str]) -> bool:
    """Return whether the cause showed nowhere, although its check was judged to the end in each needed job."""
    if any(cause in failure.names for verdict in verdicts for failure in verdict.failures):
        return False
    return needed <= {_job(verdict) for verdict in verdicts if could_show(verdict, cause)}


def could_show(verdict: Verdict, cause: str) -> bool:
    check = verdict.checks.get(cause.partition("-")[0])
    is_whole = all(each.result != "inconclusive" for each in verdict.checks.values())
    return is_whole and check is not None and check.result in ("pass", "fail")


def _comes_and_goes(key: str, verdicts: Sequence[Verdict]) -> bool:
    """Return whether the entry failed with some seeds of this run, and passed with another in the same jobs."""
    known = Known.parse(key)
    showing = [verdict for verdict in verdicts if _shows(verdict, known)]
    jobs, seeds = set(map(_job, showing)), {verdict.seed for verdict in showing}
    others = (verdict for verdict in verdicts if _job(verdict) in jobs and verdict.seed not in seeds)
    return any(could_show(verdict, cause) for verdict in others for cause in known.causes)


def _shows(verdict: Verdict, known: Known) -> bool:
    return any(known.forgives(verdict.case, verdict.via, failure.names) for failure in verdict.failures)


def _job(verdict: Verdict) -> str:
    return f"{verdict.case}/{verdict.via}"
