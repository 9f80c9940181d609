"""Turns to start a case. Starting takes CPU, and too many starts at once would starve the cases that are running."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_LOOK_S = 0.5
_LOOKS = 30
"""A machine that other work keeps busy slows the starts, and does not stop them."""
_SPARE_CORES = 0.25
_MOST_QUEUED_A_CORE = 2
"""A client's bounds run from its start, so it must get a fair part of a core then."""
_SAMPLES, _SAMPLE_S, _QUEUE_LOOKS = 5, 0.01, 200


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def idle_s() -> float:
    """How long the cores that this process may use have had nothing to do, added up."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")


def has_spare_cpu(over: threading.Event) -> bool:
    """Watch the machine for a moment, or until `over`."""
    began, idle = time.monotonic(), idle_s()
    over.wait(_LOOK_S)
    return idle_s() - idle > _SPARE_CORES * (time.monotonic() - began)


def is_swamped() -> bool:
    """Whether far more tasks want to run, over a moment, than the machine has cores."""
    queued = 0
    for _ in range(_SAMPLES):
        time.sleep(_SAMPLE_S)
        queued += int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1  # less this thread
    return queued / _SAMPLES > _MOST_QUEUED_A_CORE * (os.cpu_count() or 1)


class Turns:
    def __init__(
        self,
        at_once: int,
        look: Callable[[threading.Event], bool] = has_spare_cpu,
        swamped: Callable[[], bool] = is_swamped,
    ) -> None:
        self._free = threading.Semaphore(at_once)
        self._first_in_line = threading.Lock()
        self._look = look
        self._swamped = swamped
        self._waited_in_vain = False
        """Other work keeps the machine swamped, so the next starts need not wait for that to end."""
        self.closed = False
        """Once set, nobody waits for the machine any more."""

    @contextmanager
    def take(self) -> Iterator[Callable[[], None]]:
        """Wait for a turn, and give the function that ends it.

        It also ends once there is CPU to spare, because the case then waits for something else. A time limit alone
        would not do: on a slow machine each start that overran would let in another, and slow the rest further.
        """
        with self._first_in_line:
            self._free.acquire()
            looks = range(1 if self._waited_in_vain else _QUEUE_LOOKS)
            self._waited_in_vain = not any(self.closed or not self._swamped() for _ in looks)
        over = threading.Event()
        threading.Thread(target=self._hold, args=[over]).start()
        try:
            yield over.set
        finally:
            over.set()

    def _hold(self, over: threading.Event) -> None:
        try:
            for _ in range(_LOOKS):
                if self._look(over) or over.is_set():
                    break
        finally:
            self._free.release()
