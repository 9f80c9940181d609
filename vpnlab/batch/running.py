"""Running many jobs, on the kernel or in the model: the way in, and what both have in common."""

import os
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, Self

from vpnlab.base.check_names import CHECKS
from vpnlab.base.errors import HostError, InputError
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Check, Result, Verdict

OnLine = Callable[[Job, bytes], None]
"""Is given each line of each recording, from any thread."""


class Running(Protocol):
    """Jobs that have been started. Leaving the `with` block ends what still runs, which is then inconclusive."""

    verdicts: list[Future[Verdict]]
    """In the order of the jobs. One raises HostError if this machine cannot go on."""
    errors: list[str]
    """The files that could not be written so far. Their jobs are judged all the same."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...


def open_batch(
    jobs: Sequence[Job], out: Path | None, *, at_once: int | None = None, on_line: OnLine | None = None
) -> Running:
    """The recordings are written under `out`, if any. Either all of the jobs are for the model, or none is."""
    if any(job.model for job in jobs):
        from vpnlab.batch.model import ModelBatch

        return ModelBatch(jobs, out, at_once=at_once, on_line=on_line)
    from vpnlab.batch.kernel import Batch

    return Batch(jobs, out, at_once=at_once, on_line=on_line)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def unjudged(job: Job, result: Result, reason: str) -> Verdict:
    """The verdict of a case that has no recording."""
    return Verdict(
        case=job.case.id,
        via=job.via,
        result=result,
        happened=f"Not run: {reason}." if result == "unsupported" else f"{reason[:1].upper()}{reason[1:]}.",
        world="model" if job.model else "kernel",
        client=job.client.name,
        title=job.case.title,
        must=job.case.must,
        seed=job.seed,
        known_failure=job.client.known_failure(job.case.id, job.via),
        repro=job.repro,
        checks=dict.fromkeys(CHECKS, Check(result=result, detail=reason)),
    )


def describe_error(error: BaseException) -> str:
    """What kept a job or a run from its end. An error that nobody expected comes with its traceback."""
    if isinstance(error, HostError | InputError):
        return str(error)
    return f"The lab crashed:\n{''.join(traceback.format_exception(error)).rstrip()}"
