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
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, Self

from msgspec import structs

from vpnlab.base.errors import HostError
from vpnlab.base.interrupts import SIGNALS, signals_blocked
from vpnlab.batch.admission import cores
from vpnlab.batch.judging import run_and_judge
from vpnlab.batch.running import open_batch
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict

_WORTH_A_POOL = 40
"""Fewer model cases are done before a new process has imported the lab."""
_CHUNK = 8
_GC_THRESHOLD = 50_000
"""Most of a case's objects live until it ends, so frequent collections only cost time."""


@dataclass(frozen=True)
class Outcome:
    job: Job
    verdict: Verdict
    recording: bytes
    """Empty if the case passed or did not run."""


class Workers:
    """Use it in a `with` block, which owns the processes."""

    def __init__(self, *, at_once: int | None = None) -> None:
        self._at_once = at_once
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[BaseProcess] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Outcome], None, None]:
        """Each outcome with the index of its job, in any order."""
        if jobs and jobs[0].model:
            yield from enumerate(self._in_model(jobs))
        elif jobs:
            yield from self._live(jobs)

    def run_all(self, jobs: Sequence[Job]) -> list[Outcome]:
        """In the order of the jobs."""
        outcomes = dict(self.run(jobs))
        return [outcomes[index] for index in range(len(jobs))]

    def _live(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        lines: defaultdict[int, list[bytes]] = defaultdict(list)
        with open_batch(
            jobs, None, at_once=self._at_once, on_line=lambda job, line: lines[id(job)].append(line)
        ) as batch:
            indexes = {future: index for index, future in enumerate(batch.verdicts)}
            for future in as_completed(indexes):
                index, verdict = indexes[future], future.result()
                yield index, _outcome(jobs[index], verdict, b"".join(lines.pop(id(jobs[index]), ())))

    def _in_model(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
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
                yield _outcome(job, *result)
        except BrokenProcessPool:
            for process in self._processes:
                process.kill()  # the pool sends SIGTERM, which they ignore
            raise HostError("A process of the hunt was killed. If memory is short, lower --jobs.") from None


def _modelled_from_table(sent: tuple[type[Job], dict[str, Any]]) -> tuple[Verdict, bytes]:
    """A pickled case would spell its defaults out, and so not give the very same recording."""
    kind, table = sent
    return _modelled(kind.from_table(table))


def _modelled(job: Job) -> tuple[Verdict, bytes]:
    from vpnlab.batch.model import ModelRecorder  # trio is slow to import, and a live hunt does without

    lines: list[bytes] = []
    verdict = run_and_judge(job, ModelRecorder(), path=None, errors=[], on_line=lambda _, line: lines.append(line))
    return verdict, b"" if verdict.result == "pass" else b"".join(lines)


def _outcome(job: Job, verdict: Verdict, recording: bytes) -> Outcome:
    verdict = structs.replace(verdict, recording=None)
    return Outcome(job, verdict, recording if verdict.result in ("fail", "inconclusive") else b"")


def _start_worker() -> None:
    """A worker leaves the signals to the hunt, and ends with it even if that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(_GC_THRESHOLD)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
