"""Records jobs on the kernel, side by side, each in a world of its own."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from statistics import harmonic_mean

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.programs import search_path_with_tools
from vpnlab.batch.admission import Turns, cores
from vpnlab.batch.judging import INTERRUPTED, Lane, NotRecorded, OnLine
from vpnlab.clients.images.image import Image
from vpnlab.clients.images.opening import open_image
from vpnlab.clients.library import require_programs
from vpnlab.faults.steps import Hold, Request, Script, Step, Wait
from vpnlab.jobs.job import Job
from vpnlab.jobs.length import at_risk_s
from vpnlab.recording.events import Event, Gone, Ready
from vpnlab.recording.reader import parse_recording
from vpnlab.relay.events import Effect
from vpnlab.reports.job_files import Recorded
from vpnlab.runner.script import LEAST_TIME_S
from vpnlab.worlds.kernel.device.client_needs import require_needs
from vpnlab.worlds.kernel.process.launcher import Channel, Launcher

JOBS_A_CORE = 10
"""How many jobs run at once for each core. A case mostly waits for protocol timers, so memory sets this limit."""
SPRAYING_JOBS_A_CORE = 4
"""The limit is lower if the probe uses the device's routes, because it then sends hundreds of packets a second.
Up to twice as many run while there is CPU to spare."""
LONG_JOBS_A_CORE = 15
SPRAYING_LONG_JOBS_A_CORE = 8
"""The same limits for long cases. After its start, such a case takes only 5 to 12% of a core even if it sprays."""

_MOST_AT_ONCE = 64
_WATCHDOG_S = 120
"""A lab counts as stuck once it has been silent for this much longer than its longest step."""


def _sprays(job: Job) -> bool:
    """Return whether the probe may spray packets throughout the job. A script stops that as it begins."""
    return job.client.may_use_routes and not job.case.scripts


def default_at_once(jobs: Sequence[Job]) -> int:
    a_core = SPRAYING_JOBS_A_CORE if any(map(_sprays, jobs)) else JOBS_A_CORE
    return min(_MOST_AT_ONCE, a_core * cores())


def plan_lanes(jobs: Sequence[Job], at_once: int | None = None, processes: int = 1) -> list[Lane]:
    """Give the long cases a lane of their own, so that they start first and the short ones run beside them.

    With `at_once`, all jobs share one lane of that width. Otherwise this process takes its part of what the machine
    can run, which it shares with others if there are several `processes`.
    """
    at_worst_s = [job.expected_s + at_risk_s(job.case, job.client.bounds) for job in jobs]
    order = sorted(range(len(jobs)), key=lambda index: (jobs[index].seed, -at_worst_s[index]))
    if at_once:
        return [Lane(at_once, order)]
    long = [index for index in order if jobs[index].is_long]
    short = [index for index in order if not jobs[index].is_long]
    sprays = any(map(_sprays, jobs))
    limits = [SPRAYING_LONG_JOBS_A_CORE if _sprays(jobs[index]) else LONG_JOBS_A_CORE for index in long]
    most_long = round(harmonic_mean(limits or [1]) * cores())
    long_width = max(1, min(len(long), ceil(min(_MOST_AT_ONCE, most_long) / processes)))
    short_width = max(1, default_at_once(jobs) // processes)
    if long and not sprays:  # Memory is the limit then, and the long cases take their part of it.
        short_width = max(ceil(short_width / 2), short_width - long_width)
    return [Lane(long_width, long), Lane(short_width, short, extra=short_width if sprays else 0)]


def require_host(jobs: Sequence[Job]) -> dict[str, Image]:
    """Raise an error unless this machine can run the jobs. Return the image of each client that has one, by name."""
    images = {}
    for job in {job.client.name: job for job in jobs}.values():
        if job.client.image:
            images[job.client.name] = open_image(job.client, job.client_dir)
        require_needs(job.client, images.get(job.client.name))
        if not job.client.image:
            require_programs(job.client, job.client_dir, search_path_with_tools())
        if job.peer == "wireguard-go" and shutil.which("wireguard-go", path=search_path_with_tools()) is None:
            raise HostError("--peer wireguard-go needs that program. On Debian: apt install wireguard-go.")
    return images


class KernelRecorder:
    def __init__(self, jobs: Sequence[Job], at_once: int | None, processes: int) -> None:
        self._images = require_host(jobs)
        self._at_once = at_once
        self._processes = processes
        self._turns = Turns(cores() + 1)
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._stopped = False
        self._launcher = Launcher()

    def lanes(self, jobs: Sequence[Job]) -> list[Lane]:
        return plan_lanes(jobs, self._at_once, self._processes)

    def why_unsupported(self, job: Job) -> str | None:
        return job.why_unsupported()

    @contextmanager
    def record(self, job: Job, on_line: OnLine) -> Iterator[Recorded]:
        lines: list[bytes] = []
        with self._turns.take() as end_turn, self._world(job) as channel:

            def arriving() -> Iterator[bytes]:
                for line in channel.lines(_silence_s(job)):
                    lines.append(line)
                    on_line(job, line)
                    yield line

            def on_event(event: Event) -> None:
                if isinstance(event, Ready | Effect | Gone):  # The client's start is over.
                    end_turn()

            try:
                recording = parse_recording(arriving(), job.case.id, on_event)
            except InputError:
                raise NotRecorded("the lab ended before it had recorded anything") from None
            yield Recorded(recording, lines, channel.spool)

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
            channel = self._launcher.open(replace(job, image=self._images.get(job.client.name)))
            self._channels.add(channel)
        try:
            yield channel
        finally:
            with self._lock:
                self._channels.discard(channel)
            channel.close()


def _silence_s(job: Job) -> float:
    bounds, longest_s = job.client.bounds, max(map(_stated_s, job.case.steps), default=0)
    return longest_s + bounds.start_s + bounds.recovery_s + bounds.exit_s + _WATCHDOG_S


def _stated_s(step: Step) -> float:
    match step:
        case Hold():
            return step.hold_s
        case Wait():
            return step.within_s or step.at_most_s or 0
        case Request():
            return step.over_s
        case Script():
            return max(step.lasts_s, LEAST_TIME_S)
    return 0
