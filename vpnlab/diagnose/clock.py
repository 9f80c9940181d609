"""The time that a diagnosis may take, and work that runs side by side within it."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LIMIT_S = 14.3
"""From the start of the process. The rest of 15 s is for printing and ending."""
_LONGEST_START_S = 3.0
"""A process that is older was something else first, such as a shell that called exec."""


def deadline() -> float:
    age_s = 0.0
    with suppress(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() + LIMIT_S - min(max(age_s, 0), _LONGEST_START_S)


def start(work: Callable[P, T], *args: P.args, **keys: P.kwargs) -> Future[T]:
    """In a daemon thread. An executor's threads are waited for at exit, even if they hang."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args, **keys))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
