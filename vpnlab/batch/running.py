"""Runs many jobs side by side, on the kernel or in the model."""

import traceback
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from vpnlab.base.errors import HostError, InputError
from vpnlab.batch.judging import run_and_judge, unjudged
from vpnlab.batch.recorder import OnLine, Recorder
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.job_files import recording_paths


class Batch:
    """Jobs that have been started. Leaving the `with` block ends what still runs, which is then inconclusive."""

    verdicts: list[Future[Verdict]]
    """In the order of the jobs. One raises HostError if this machine cannot go on."""
    errors: list[str]
    """The files that could not be written so far. Their jobs are judged all the same."""

    def __init__(self, jobs: Sequence[Job], out: Path | None, recorder: Recorder, on_line: OnLine) -> None:
        """The batch owns the recorder, and closes it."""
        self._jobs = jobs
        self._recorder = recorder
        self._pool = ThreadPoolExecutor(recorder.at_once)
        self.errors = []
        run = partial(run_and_judge, recorder=recorder, errors=self.errors, on_line=on_line)
        try:
            paths = recording_paths(jobs, out) if out else [None for _ in jobs]
            futures = {index: self._pool.submit(run, jobs[index], path=paths[index]) for index in recorder.order(jobs)}
        except BaseException:
            self.__exit__()
            raise
        self.verdicts = [futures[index] for index in range(len(jobs))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.stop()
        self._pool.shutdown()
        self._recorder.close()

    def gather(self) -> tuple[list[Verdict], list[str]]:
        """The verdicts and errors, once the batch has ended. If an error left nothing judged, it is raised."""
        raised = [error for future in self.verdicts if (error := future.exception())]
        verdicts = [
            unjudged(job, "inconclusive", "the lab could not run this case") if future.exception() else future.result()
            for job, future in zip(self._jobs, self.verdicts, strict=True)
        ]
        if raised and not any(verdict.result in ("pass", "fail") for verdict in verdicts):
            raise raised[0]
        return verdicts, [*map(describe_error, raised), *self.errors]


def open_batch(
    jobs: Sequence[Job], out: Path | None, *, at_once: int | None = None, on_line: OnLine | None = None
) -> Batch:
    """The recordings are written under `out`, if any. Either all of the jobs are for the model, or none is."""
    return Batch(jobs, out, _recorder_for(jobs, at_once), on_line or (lambda job, line: None))


def _recorder_for(jobs: Sequence[Job], at_once: int | None) -> Recorder:
    """Each world is slow to import, and a run needs only one."""
    if any(job.model for job in jobs):
        from vpnlab.batch.model import ModelRecorder

        return ModelRecorder()
    from vpnlab.batch.kernel import KernelRecorder

    return KernelRecorder(jobs, at_once)


def describe_error(error: BaseException) -> str:
    """What kept a job or a run from its end. An error that nobody expected comes with its traceback."""
    if isinstance(error, HostError | InputError):
        return str(error)
    return f"The lab crashed:\n{''.join(traceback.format_exception(error)).rstrip()}"
