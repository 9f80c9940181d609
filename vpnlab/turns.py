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


class Turns:
    def __init__(self, at_once: int, look: Callable[[threading.Event], bool] = has_spare_cpu) -> None:
        self._free = threading.Semaphore(at_once)
        self._look = look

    @contextmanager
    def take(self) -> Iterator[Callable[[], None]]:
        """Wait for a turn, and give the function that ends it.

        It also ends once there is CPU to spare, because the case then waits for something else. A time limit alone
        would not do: on a slow machine each start that overran would let in another, and slow the rest further.
        """
        self._free.acquire()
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
