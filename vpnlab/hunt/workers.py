"""Runs the jobs of a hunt: live in batches, or in the model on a pool of processes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from msgspec import structs

from vpnlab.base.errors import HostError
from vpnlab.base.interrupts import SIGNALS, signals_blocked
from vpnlab.batch.admission import cores
from vpnlab.batch.judging import run_and_judge
from vpnlab.batch.running import open_batch
from vpnlab.hunt.report import fingerprints
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict

_WORTH_A_POOL = 40
"""With fewer model cases than this, they finish before a new process could import the lab."""
_CHUNK = 8
_GC_THRESHOLD = 50_000
"""Most of a case's objects live until it ends, so frequent collections only cost time."""


@dataclass(frozen=True)
class JudgedRun:
    job: Job
    verdict: Verdict
    recording: bytes
    """The recording is empty if the case passed or did not run."""

    def gives(self, fingerprint: str) -> bool:
        return fingerprint in fingerprints(self.verdict, self.job.client)


class Workers(AbstractContextManager["Workers"]):
    """Runs jobs. Use it in a `with` block, which ends its processes."""

    def __init__(self, *, at_once: int | None = None) -> None:
        self._at_once = at_once
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[BaseProcess] = set()

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, JudgedRun], None, None]:
        """Yield each job's index and its run, in any order."""
        if jobs:
            yield from enumerate(self._in_model(jobs)) if jobs[0].model else self._live(jobs)

    def run_all(self, jobs: Sequence[Job]) -> list[JudgedRun]:
        """Return the runs in the order of the jobs."""
        runs = dict(self.run(jobs))
        return [runs[index] for index in range(len(jobs))]

    def _live(self, jobs: Sequence[Job]) -> Iterator[tuple[int, JudgedRun]]:
        lines: defaultdict[int, list[bytes]] = defaultdict(list)
        with open_batch(
            jobs, None, at_once=self._at_once, on_line=lambda job, line: lines[id(job)].append(line)
        ) as batch:
            indexes = {future: index for index, future in enumerate(batch.verdicts)}
            for future in as_completed(indexes):
                index, verdict = indexes[future], future.result()
                yield index, _judged_run(jobs[index], verdict, b"".join(lines.pop(id(jobs[index]), ())))

    def _in_model(self, jobs: Sequence[Job]) -> Iterator[JudgedRun]:
        workers, many = self._at_once or cores(), len(jobs) >= _WORTH_A_POOL
        if self._pool is None and workers > 1 and many:
            with signals_blocked():
                self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        try:
            if self._pool is None:
                results: Iterator[tuple[Verdict, bytes]] = map(_modelled, jobs)
            else:
                tables = ((type(job), job.table()) for job in jobs)
                others = set(multiprocessing.active_children())
                with signals_blocked():
                    results = self._pool.map(_modelled_from_table, tables, chunksize=_CHUNK if many else 1)
                self._processes |= set(multiprocessing.active_children()) - others
            for job, result in zip(jobs, results, strict=True):
                yield _judged_run(job, *result)
        except BrokenProcessPool:
            for process in self._processes:
                process.kill()  # the pool sends SIGTERM, which they ignore
            raise HostError("A process of the hunt was killed. If memory is short, lower --jobs.") from None


def _modelled_from_table(sent: tuple[type[Job], dict[str, Any]]) -> tuple[Verdict, bytes]:
    """Run a job that was sent as a table. Pickling would write out the defaults, and so change the recording."""
    kind, table = sent
    result = _modelled(kind.from_table(table))
    gc.collect(0)  # Freeing a case's world costs a third as much while it is still in the processor's cache.
    return result


def _modelled(job: Job) -> tuple[Verdict, bytes]:
    from vpnlab.batch.model import ModelRecorder  # trio is slow to import, and a live hunt does without

    lines: list[bytes] = []
    verdict = run_and_judge(job, ModelRecorder(), path=None, errors=[], on_line=lambda _, line: lines.append(line))
    return verdict, b"" if verdict.result == "pass" else b"".join(lines)


def _judged_run(job: Job, verdict: Verdict, recording: bytes) -> JudgedRun:
    verdict = structs.replace(verdict, recording=None)
    return JudgedRun(job, verdict, recording if verdict.result in ("fail", "inconclusive") else b"")


def _start_worker() -> None:
    """Make a worker ignore signals, which the hunt handles, and exit when the hunt does, even after SIGKILL."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(_GC_THRESHOLD)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
