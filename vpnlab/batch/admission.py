"""Limits how many cases run, and how many of those are starting. Too many would starve each other of CPU."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_IDLE_WATCH_S = 0.25
_MOST_IDLE_WATCHES = 60
"""A turn to start ends after this many checks for idle CPU at the latest, so other work cannot stop the run."""
_SPARE_CORES = 0.25
_MOST_QUEUED_A_CORE = 2
"""A start waits while more tasks than this are ready to run on each core. A client's time limits run from its start, so
it must get a fair share of a core then."""
_SAMPLES, _SAMPLE_S, _MOST_QUEUE_CHECKS = 5, 0.01, 200


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def idle_s() -> float:
    """Return the total idle time of the cores that this process may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")


def has_spare_cpu(over: threading.Event) -> bool:
    """Return whether the cores are partly idle. They are watched for a moment, or until `over` is set."""
    began, idle = time.monotonic(), idle_s()
    over.wait(_IDLE_WATCH_S)
    return idle_s() - idle > _SPARE_CORES * (time.monotonic() - began)


def is_swamped() -> bool:
    """Return whether far more tasks are waiting to run than the machine has cores."""
    queued = 0
    for _ in range(_SAMPLES):
        time.sleep(_SAMPLE_S)
        queued += int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1  # This thread is one.
    return queued / _SAMPLES > _MOST_QUEUED_A_CORE * (os.cpu_count() or 1)


class Places:
    """Lets `at_once` cases run in any case, and one more each time that the cores are seen to be partly idle."""

    def __init__(self, at_once: int, has_spare: Callable[[threading.Event], bool] = has_spare_cpu) -> None:
        self._at_once = at_once
        self._has_spare = has_spare
        self._first_in_line = threading.Lock()
        self._running: set[object] = set()
        self._one_ended = threading.Event()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._first_in_line:
            while True:  # This ends at the latest when enough of the running cases have.
                self._one_ended.clear()
                if len(self._running) < self._at_once or self._has_spare(self._one_ended):
                    break
            self._running.add(place := object())
        try:
            yield
        finally:
            self._running.remove(place)
            self._one_ended.set()


class Turns:
    def __init__(
        self,
        at_once: int,
        has_spare: Callable[[threading.Event], bool] = has_spare_cpu,
        swamped: Callable[[], bool] = is_swamped,
    ) -> None:
        self._free = threading.Semaphore(at_once)
        self._first_in_line = threading.Lock()
        self._has_spare = has_spare
        self._swamped = swamped
        self._running: set[object] = set()
        self._least_running = 2 * at_once
        self._began_calm: bool | None = None
        """If the first start found the machine calm, a later load is taken to come from the cases."""
        self._waited_in_vain = False
        """The last wait ran out, so other work is swamping the machine and later starts do not wait long."""
        self.closed = False
        """Once this is set, no start waits for the machine any more."""

    @contextmanager
    def take(self) -> Iterator[Callable[[], None]]:
        """Wait for a turn to start, and yield the function that ends the turn.

        It also ends once there is CPU to spare, because the case then waits for something else. A time limit alone
        would not do: on a slow machine each start that overran would let in another, and slow the rest further.
        """
        with self._first_in_line:
            self._free.acquire()
            self._wait_for_calm()
            self._running.add(over := threading.Event())
        threading.Thread(target=self._hold, args=[over]).start()
        try:
            yield over.set
        finally:
            self._running.remove(over)
            over.set()

    def _wait_for_calm(self) -> None:
        """Wait while the machine is swamped. Other work is waited for briefly, and the cases until few are left."""
        while self._began_calm and len(self._running) >= self._least_running and not self.closed:
            if not self._swamped():
                return
        checks = range(1 if self._waited_in_vain else _MOST_QUEUE_CHECKS)
        self._waited_in_vain = not any(self.closed or not self._swamped() for _ in checks)
        if self._began_calm is None:
            self._began_calm = not self._waited_in_vain

    def _hold(self, over: threading.Event) -> None:
        try:
            for _ in range(_MOST_IDLE_WATCHES):
                if self._has_spare(over) or over.is_set():
                    break
        finally:
            self._free.release()
