"""Records jobs on the kernel, side by side, each in a world of its own."""

import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.programs import search_path_with_tools
from vpnlab.batch.admission import Turns, cores
from vpnlab.batch.recorder import INTERRUPTED, NotRecorded, OnLine, Recorded
from vpnlab.clients.library import require_programs
from vpnlab.jobs.job import Job
from vpnlab.worlds.kernel.device.client_needs import require_needs
from vpnlab.worlds.kernel.device.packages import why_missing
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
        require_needs(job.client)
        require_programs(job.client, job.client_dir, search_path_with_tools())
        if job.peer == "wireguard-go" and shutil.which("wireguard-go", path=search_path_with_tools()) is None:
            raise HostError("--peer wireguard-go needs that program. On Debian: apt install wireguard-go.")


class KernelRecorder:
    def __init__(self, jobs: Sequence[Job], at_once: int | None) -> None:
        require_host(jobs)
        self.at_once = at_once or default_at_once(jobs)
        self._turns = Turns(cores() + 1)
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._stopped = False
        self._launcher = Launcher()

    def order(self, jobs: Sequence[Job]) -> Sequence[int]:
        """Seed by seed, the longest first."""
        return sorted(range(len(jobs)), key=lambda index: (jobs[index].seed, -jobs[index].expected_s))

    def why_unsupported(self, job: Job) -> str | None:
        return job.why_unsupported() or why_missing(job.case.faults, managed=bool(job.client.manager))

    @contextmanager
    def record(self, job: Job, on_line: OnLine) -> Iterator[Recorded]:
        with self._turns.take() as started, self._world(job) as channel:
            try:
                lines = []
                for line in channel.lines(_silence_s(job)):
                    lines.append(line)
                    if _STARTED.match(line):
                        started()
                    on_line(job, line)
                yield Recorded(lines, channel.spool)
            except InputError:  # the caller could not read the lines as a recording
                raise NotRecorded("the lab ended before it had recorded anything") from None

    def stop(self) -> None:
        with self._lock:
            self._stopped = self._turns.closed = True
            for channel in self._channels:
                channel.kill()

    def close(self) -> None:
        self._launcher.close()

    @contextmanager
    def _world(self, job: Job) -> Iterator[Channel]:
        with self._lock:
            if self._stopped:
                raise NotRecorded(INTERRUPTED)
            self._channels.add(channel := self._launcher.open(job))
        try:
            yield channel
        finally:
            with self._lock:
                self._channels.discard(channel)
            channel.close()


def _silence_s(job: Job) -> float:
    steps, bounds = job.case.steps, job.client.bounds
    lengths = (
        getattr(step, name, None) or 0 for step in steps for name in ("hold_s", "within_s", "at_most_s", "over_s")
    )
    return max(lengths, default=0) + bounds.start_s + bounds.recovery_s + bounds.exit_s + _WATCHDOG_S
