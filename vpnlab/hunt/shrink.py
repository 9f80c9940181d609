"""Shrinks findings. They go in step, so that live ones share each batch's wait for the protocol's timers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from msgspec import structs

from vpnlab.faults.case import Case
from vpnlab.hunt.fingerprint import fingerprints
from vpnlab.hunt.simpler import simpler
from vpnlab.hunt.workers import Outcome, Workers
from vpnlab.jobs.job import Job

_WIDTH = 4
"""Cases tried at a time for one finding."""


@dataclass
class Lead:
    """A fingerprint, and the simplest run so far that gave it."""

    fingerprint: str
    best: Outcome
    arguments: tuple[str, ...]
    """Those of `vpnlab run` that will choose its saved case."""
    seeds: tuple[int, ...]
    """A simpler case must give the fingerprint with each."""
    smallest: bool = False
    """No simpler case is left to try."""
    tries: int = 0
    in_vain: set[Case] = field(default_factory=set)

    def job(self, case: Case, seed: int) -> Job:
        saved = structs.replace(case, id=self.fingerprint)
        return replace(self.best.job, case=saved, seed=seed, arguments=self.arguments, hunted=False)

    def propose(self, most_tries: int) -> list[Case]:
        cases = (structs.replace(case, id=self.fingerprint) for case in simpler(self.best.job.case))
        fresh = dict.fromkeys(case for case in cases if case not in self.in_vain)
        self.smallest = not fresh
        chosen = list(islice(fresh, min(_WIDTH, most_tries - self.tries)))
        self.tries += len(chosen)
        return chosen


def gives(outcome: Outcome, fingerprint: str) -> bool:
    return fingerprint in fingerprints(outcome.verdict, outcome.job.client)


def shrink(leads: Sequence[Lead], workers: Workers, *, most_tries: int) -> None:
    while trials := [(lead, case) for lead in leads for case in lead.propose(most_tries)]:
        outcomes = iter(workers.run_all([lead.job(case, seed) for lead, case in trials for seed in lead.seeds]))
        improved = set()
        for lead, case in trials:
            runs = list(islice(outcomes, len(lead.seeds)))
            if not all(gives(run, lead.fingerprint) for run in runs):
                lead.in_vain.add(case)
            elif lead.fingerprint not in improved:
                lead.best = runs[0]
                improved.add(lead.fingerprint)
