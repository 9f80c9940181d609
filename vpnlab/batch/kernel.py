"""Runs jobs side by side, each in a world of its own, and judges each recording as it ends."""

import re
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.programs import search_path
from vpnlab.batch.running import OnLine, cores, unjudged
from vpnlab.batch.turns import Turns
from vpnlab.clients.library import require_programs
from vpnlab.jobs.job import Job
from vpnlab.judge.judge import judge
from vpnlab.judge.verdict import Verdict
from vpnlab.recording.events import Broke
from vpnlab.recording.reader import parse_recording
from vpnlab.reports.job_files import recording_paths, write_job_files
from vpnlab.worlds.kernel.process.launcher import Channel, Launcher

JOBS_A_CORE = 10
"""A case mostly waits for protocol timers, so memory sets this: each takes about 70 MB."""
SPRAYING_JOBS_A_CORE = 4
"""Unless its program uses the device's routes, and so sends hundreds of packets a second."""

_STARTED = re.compile(rb'\{"type":"(?:client\.ready|relay\.effect|client\.gone)"')
_WATCHDOG_S = 120
"""Beyond the longest step, a lab that says nothing for this long is taken to be stuck."""


def default_at_once(jobs: Sequence[Job]) -> int:
    a_core = SPRAYING_JOBS_A_CORE if any(job.client.may_use_routes for job in jobs) else JOBS_A_CORE
    return min(64, a_core * cores())


def require_host(jobs: Sequence[Job]) -> None:
    for job in {job.client.name: job for job in jobs}.values():
        require_programs(job.client, job.client_dir, search_path())
        if job.peer == "wireguard-go" and shutil.which("wireguard-go", path=search_path()) is None:
            raise HostError("--peer wireguard-go needs that program. On Debian: apt install wireguard-go.")


class Batch:
    """`Running` on the kernel."""

    def __init__(
        self,
        jobs: Sequence[Job],
        out: Path | None,
        *,
        at_once: int | None = None,
        on_line: OnLine | None = None,
    ) -> None:
        require_host(jobs)
        self._on_line = on_line or (lambda job, line: None)
        self._launcher = Launcher()
        self._pool = ThreadPoolExecutor(at_once or default_at_once(jobs))
        self._turns = Turns(cores() + 1)
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._stopped = False
        self.errors: list[str] = []
        paths = recording_paths(jobs, out) if out else [None for _ in jobs]
        order = sorted(range(len(jobs)), key=lambda index: (jobs[index].seed, -jobs[index].expected_s))
        try:
            futures = {index: self._pool.submit(self._run, jobs[index], paths[index]) for index in order}
        except BaseException:
            self.__exit__()
            raise
        self.verdicts: list[Future[Verdict]] = [futures[index] for index in range(len(jobs))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopped = self._turns.closed = True
            for channel in self._channels:
                channel.kill()
        self._pool.shutdown()
        self._launcher.close()

    def _run(self, job: Job, path: Path | None) -> Verdict:
        if reason := job.why_unsupported():
            return unjudged(job, "unsupported", reason)
        with self._turns.take() as started:
            with self._lock:
                if self._stopped:
                    return unjudged(job, "inconclusive", "the run was interrupted before this case")
                self._channels.add(channel := self._launcher.open(job))
            try:
                lines = []
                for line in channel.lines(_silence_s(job)):
                    lines.append(line)
                    if _STARTED.match(line):
                        started()
                    self._on_line(job, line)
                recording = parse_recording(lines, str(path or job.case.id))
                kept = write_job_files(path, recording, lines, self.errors, channel.spool)
            except InputError:
                return unjudged(job, "inconclusive", "the lab ended before it had recorded anything")
            finally:
                with self._lock:
                    self._channels.discard(channel)
                channel.close()
        if (broke := recording.first(Broke)) and broke.host:
            raise HostError(broke.error)
        return judge(recording, kept)


def _silence_s(job: Job) -> float:
    steps, bounds = job.case.steps, job.client.bounds
    lengths = (
        getattr(step, name, None) or 0 for step in steps for name in ("hold_s", "within_s", "at_most_s", "over_s")
    )
    return max(lengths, default=0) + bounds.start_s + bounds.recovery_s + bounds.exit_s + _WATCHDOG_S
