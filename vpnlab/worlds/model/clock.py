"""This module gives trio a virtual clock, and makes it run its tasks in a repeatable order.

Trio asks its clock how long to sleep only when no task can run. This clock then jumps to the next thing
that is due, which is a task's deadline or one of the network's callbacks. So the network needs no tasks.

Trio has no public way to order its tasks. Two private settings make trio sort each batch of runnable tasks by
age and pass it to `shuffle`. The clock also looks at trio's queue, to see when a callback has woken a task.
Any release of trio may change these, so they are tried once before the first case.
"""

import gc
import heapq
import itertools
import math
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import cache, partial
from random import Random
from typing import Any

import trio
from trio.lowlevel import Task

from vpnlab.base.errors import HostError

trio_run: Any = sys.modules.get("trio._core._run")

ORIGIN = 1000.0
_BATCH_S = 10e-6
"""Each batch of tasks advances the clock this much, so that a cause comes before its effect in the recording."""
_GC_THRESHOLD = 100_000
"""Most of a case's objects live until it ends, so frequent collections only cost time."""

_SETTINGS = ("_ALLOW_DETERMINISTIC_SCHEDULING", "_r", "GLOBAL_RUN_CONTEXT")
_TESTED_TRIO = "0.35"

_settings_lock = threading.Lock()

Timer = list[Any]
"""A timer holds its due time, a sequence number, the callback (None once cancelled) and its arguments."""


def cancel(timer: Timer | None) -> None:
    if timer is not None:
        timer[2] = None


class Clock(trio.abc.Clock):
    def __init__(self, random: Random, on_error: Callable[[Exception], None]) -> None:
        """`on_error` receives any exception that a callback raises."""
        self.now = ORIGIN
        self._random = random
        self._on_error = on_error
        self._timers: list[Timer] = []
        self._sequence = itertools.count()
        self._frozen: Callable[[], Task | None] | None = None
        self._held: list[Task] = []
        self._over = False

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        async def run_main() -> None:
            try:
                await main()
            finally:
                self._over = True

        ours = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": self}
        with _settings_lock:
            theirs = {name: getattr(trio_run, name) for name in ours}
            thresholds = gc.get_threshold()
            vars(trio_run).update(ours)
            gc.set_threshold(_GC_THRESHOLD)
            try:
                trio.run(run_main, clock=self)
            finally:
                vars(trio_run).update(theirs)
                gc.set_threshold(*thresholds)

    def call_at(self, when: float, callback: Callable[..., object], *arguments: object) -> Timer:
        timer = [when, next(self._sequence), callback, arguments]
        heapq.heappush(self._timers, timer)
        return timer

    def freeze(self, root: Callable[[], Task | None]) -> None:
        """Stop running the task `root()` and its descendants. Their deadlines still pass, as under SIGSTOP."""
        self._frozen = root

    def thaw(self) -> None:
        self._frozen = None

    # Trio calls the following methods.

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self._over or (self._held and self._frozen is None):
            return 0
        timers, runner = self._timers, trio_run.GLOBAL_RUN_CONTEXT.runner
        while timers and (timers[0][0] <= deadline or timers[0][0] <= self.now):
            when, _, callback, arguments = heapq.heappop(timers)
            if callback is None:
                continue
            if when > self.now:
                self.now = when
            try:
                callback(*arguments)
            except Exception as error:
                self._on_error(error)
            deadline = self.now if runner.runq else runner.deadlines.next_deadline()
        if deadline == math.inf:
            raise RuntimeError("every task waits, and nothing is due")
        self.now = max(self.now, deadline)
        return 0

    def shuffle(self, batch: list[Task]) -> None:
        if self._frozen is not None:
            frozen = partial(_is_below, self._frozen())
            self._held += filter(frozen, batch)
            batch[:] = itertools.filterfalse(frozen, batch)
        elif self._held:
            batch += self._held
            self._held.clear()
        if batch:
            self.now += _BATCH_S
            if len(batch) > 1:
                self._random.shuffle(batch)


def require_trio() -> None:
    """Raise HostError if the clock cannot order tasks in the installed trio, because runs would not be repeatable."""
    if not (all(hasattr(trio_run, name) for name in _SETTINGS) and _clock_works()):
        raise HostError(
            f"The model cannot run on trio {trio.__version__}, which lacks the private settings that order its tasks. "
            f"Leave out --model, or install a trio that has them: pip install 'trio=={_TESTED_TRIO}.*'."
        )


@cache
def _clock_works() -> bool:
    try:
        first, again, other = map(_order_of_tasks, (1, 1, 2))
    except Exception:
        return False
    return first == again != other


def _order_of_tasks(seed: int) -> list[int]:
    order: list[int] = []

    async def task(number: int) -> None:
        await trio.sleep(0.001)
        order.append(number)

    async def main() -> None:
        async with trio.open_nursery() as tasks:
            for number in range(12):
                tasks.start_soon(task, number)

    random = Random(seed)
    clock = Clock(random, lambda error: None)
    clock.call_at(ORIGIN + 0.0005, order.append, -1)
    clock.run(main)
    if random.getstate() == Random(seed).getstate():  # Trio's own shuffling could pass the test by chance.
        raise RuntimeError("trio never asked the clock to order its tasks")
    return order


def _is_below(root: Task | None, task: Task) -> bool:
    while task is not root and task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
    return task is root
