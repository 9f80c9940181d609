"""Runs jobs in the model, one after the other, and judges each recording."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from vpnlab.batch.running import OnLine, unjudged
from vpnlab.jobs.job import Job
from vpnlab.judge.judge import judge
from vpnlab.judge.verdict import Verdict
from vpnlab.recording.reader import parse_recording
from vpnlab.reports.job_files import recording_paths, write_job_files
from vpnlab.worlds.model.run import record, why_unmodelled


class ModelBatch:
    """`Running` in the model."""

    def __init__(
        self,
        jobs: Sequence[Job],
        out: Path | None,
        *,
        at_once: int | None = None,
        on_line: OnLine | None = None,
    ) -> None:
        """`at_once` changes nothing: a case in the model never waits, so one thread is as fast as many."""
        self._on_line = on_line
        self._stopped = False
        self._pool = ThreadPoolExecutor(1)
        self.errors: list[str] = []
        paths = recording_paths(jobs, out) if out else [None for _ in jobs]
        try:
            self.verdicts: list[Future[Verdict]] = [
                self._pool.submit(self._run, job, path) for job, path in zip(jobs, paths, strict=True)
            ]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._pool.shutdown()

    def _run(self, job: Job, path: Path | None) -> Verdict:
        if reason := job.why_unsupported() or why_unmodelled(job):
            return unjudged(job, "unsupported", reason)
        if self._stopped:
            return unjudged(job, "inconclusive", "the run was interrupted before this case")
        lines = record(job)
        recording = parse_recording(lines, str(path or job.case.id))
        kept = write_job_files(path, recording, lines, self.errors)
        if self._on_line:
            for line in lines:
                self._on_line(job, line)
        return judge(recording, kept)
