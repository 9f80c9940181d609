"""One hunt, or one shard of it: run the cases, gather the failed checks by fingerprint, shrink and save."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from vpnlab.base.errors import InputError
from vpnlab.base.interrupts import Interrupts
from vpnlab.base.output import noting, write_bytes
from vpnlab.base.text import plain
from vpnlab.batch.running import describe_error
from vpnlab.hunt import files
from vpnlab.hunt.fingerprint import fingerprints
from vpnlab.hunt.generator import hunt_jobs
from vpnlab.hunt.report import Finding, Hunt, Report, Shard, Untold
from vpnlab.hunt.shrink import Lead, gives, shrink
from vpnlab.hunt.workers import Outcome, Workers
from vpnlab.jobs.job import Job

MODEL_TRIES = 200
LIVE_TRIES = 24
_HITS_KEPT = 5


@dataclass(frozen=True)
class _Hit:
    number: int
    outcome: Outcome

    @property
    def size(self) -> tuple[int, float, int]:
        job = self.outcome.job
        return len(job.case.faults), job.expected_s, self.number


class _Tally:
    def __init__(self) -> None:
        self.results: Counter[str] = Counter()
        self.unsupported: Counter[str] = Counter()
        self.untold: list[Untold] = []
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.hits: dict[str, list[_Hit]] = {}
        """The smallest few for each fingerprint."""

    def add(self, number: int, outcome: Outcome) -> None:
        verdict = outcome.verdict
        self.results[verdict.result] += 1
        if verdict.result == "unsupported":
            self.unsupported[verdict.happened] += 1
        elif verdict.result == "inconclusive":
            self.untold.append(Untold(number=number, why=verdict.happened, repro=verdict.repro))
        for fingerprint in fingerprints(verdict, outcome.job.client):
            self.numbers[fingerprint].append(number)
            hits = [*self.hits.get(fingerprint, ()), _Hit(number, outcome)]
            self.hits[fingerprint] = sorted(hits, key=lambda hit: hit.size)[:_HITS_KEPT]


def jobs_of(hunt: Hunt, shard: Shard) -> list[Job]:
    numbers = hunt.numbers(shard)
    return hunt_jobs(
        hunt.seed,
        numbers,
        client=hunt.client,
        model=hunt.model,
        config=hunt.config,
        machine=hunt.machine,
        version=hunt.generator,
    )


def run_hunt(
    hunt: Hunt,
    shard: Shard,
    workers: Workers,
    out: Path,
    interrupts: Interrupts,
    *,
    most_tries: int | None = None,
    on_case: Callable[[Outcome], None] = lambda outcome: None,
) -> Report:
    """Writes the report and its findings under `out`. After a signal or an error, those are what it had so far."""
    began, numbers = time.monotonic(), hunt.numbers(shard)
    try:
        with interrupts.allowed():
            jobs = jobs_of(hunt, shard)
    except InputError:
        raise
    except BaseException:
        with files.fresh_folder(out):  # only a hunt that is refused leaves the earlier report
            raise
    tally, interrupted = _Tally(), False
    leads: dict[str, tuple[int, Lead]] = {}
    errors: list[str] = []

    def follow(fingerprint: str, hit: _Hit, *other_seeds: int) -> None:
        arguments = plain(str(files.case_path(out, fingerprint))), *hunt.target
        leads[fingerprint] = hit.number, Lead(fingerprint, hit.outcome, arguments, (hit.outcome.job.seed, *other_seeds))

    def run_cases() -> None:
        with closing(workers.run(jobs)) as outcomes:
            for index, outcome in outcomes:
                tally.add(numbers[index], outcome)
                on_case(outcome)
                # The model gives the same recording again, but a live run does not.
                if (
                    outcome.verdict.result == "inconclusive"
                    and outcome.recording
                    and (hunt.cases == 1 or not hunt.model)
                ):
                    with noting(errors):
                        write_bytes(files.inconclusive_path(out, outcome.job.case.id), outcome.recording)

    def shrink_findings() -> None:
        for fingerprint, hits in tally.hits.items() if hunt.model else ():
            # One that also fails with other dice does not hang on luck, and so is likely to fail live too.
            again = workers.run_all([replace(hit.outcome.job, seed=hit.outcome.job.seed + 1) for hit in hits])
            for hit, run in reversed(list(zip(hits, again, strict=True))):
                if gives(run, fingerprint):
                    follow(fingerprint, hit, run.job.seed)
        usual_tries = MODEL_TRIES if hunt.model else LIVE_TRIES
        shrink(
            [lead for _, lead in leads.values()], workers, most_tries=usual_tries if most_tries is None else most_tries
        )

    with files.fresh_folder(out):
        try:
            try:
                with interrupts.allowed():
                    run_cases()
            finally:
                for fingerprint, hits in sorted(tally.hits.items()):
                    follow(fingerprint, hits[0])
            with interrupts.allowed():
                shrink_findings()
        except KeyboardInterrupt:
            interrupted = True
        except Exception as error:
            if not tally.results["pass"] + tally.results["fail"]:
                raise
            errors.append(describe_error(error))
        report = Report(
            hunt=hunt,
            shard=shard,
            seconds=round(time.monotonic() - began, 2),
            interrupted=interrupted,
            passed=tally.results["pass"],
            failed=tally.results["fail"],
            inconclusive=sorted(tally.untold, key=lambda untold: untold.number),
            unsupported=dict(sorted(tally.unsupported.items())),
            findings=[_finding(lead, number, tally.numbers[name]) for name, (number, lead) in leads.items()],
            errors=tuple(errors),
        )
        return files.write_report(report, {name: lead.best.recording for name, (_, lead) in leads.items()}, out)


def _finding(lead: Lead, origin: int, numbers: list[int]) -> Finding:
    job = lead.job(lead.best.job.case, lead.best.job.seed)
    known = job.client.known_failure(lead.fingerprint, job.via)
    return Finding(
        fingerprint=lead.fingerprint,
        numbers=sorted(numbers),
        shrunk_from=origin,
        smallest=lead.smallest,
        faults=[fault.spec for fault in job.case.faults],
        case=job.case.table(),
        verdict=structs.replace(lead.best.verdict, case=job.case.id, repro=job.repro, known_failure=known),
    )
