"""The model's event loop. Its clock is virtual, and it runs its tasks in an order that the seed decides.

Tasks run in batches. When none can run, the clock jumps to the next thing that is due, which is a task's deadline or
one of the network's callbacks. So the network needs no tasks.
"""

import gc
import heapq
import itertools
import math
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from operator import attrgetter
from random import Random
from typing import Any

from vpnlab.worlds.model.backend import serving_anyio
from vpnlab.worlds.model.tasks import Scheduler, Task

ORIGIN = 1000.0
_BATCH_S = 10e-6
"""Each batch of tasks advances the clock this much, so that a cause comes before its effect in the recording."""
_GC_THRESHOLD = 100_000
"""Most of a case's objects live until it ends, so frequent collections only cost time."""

_one_at_a_time = threading.Lock()
_age = attrgetter("number")

Timer = list[Any]
"""A timer holds its due time, a sequence number, the callback (None once cancelled) and its arguments."""


def cancel(timer: Timer | None) -> None:
    if timer is not None:
        timer[2] = None


class Clock(Scheduler):
    def __init__(self, random: Random, on_error: Callable[[Exception], None]) -> None:
        """`on_error` receives any exception that a callback raises."""
        super().__init__(ORIGIN)
        self._random = random
        self._on_error = on_error
        self._timers: list[Timer] = []
        self._frozen: Callable[[], Task | None] | None = None
        self._held: list[Task] = []

    def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `main`, which is anyio code, to its end."""
        outcome: list[BaseException | None] = []
        with _one_at_a_time, serving_anyio():
            thresholds = gc.get_threshold()
            try:
                gc.set_threshold(_GC_THRESHOLD)
                Scheduler.running = self
                Task(self, main(), outcome.append)
                while not outcome:
                    self._run_batch()
            finally:
                self.close_unfinished()
                gc.set_threshold(*thresholds)
        if error := outcome.pop():
            raise error

    def call_at(self, when: float, callback: Callable[..., object], *arguments: object) -> Timer:
        timer = [when, next(self.numbers), callback, arguments]
        heapq.heappush(self._timers, timer)
        return timer

    def freeze(self, root: Callable[[], Task | None]) -> None:
        """Stop running the task `root()` and its descendants. Their deadlines still pass, as under SIGSTOP."""
        self._frozen = root

    def thaw(self) -> None:
        self._frozen = None

    def _run_batch(self) -> None:
        if not (self.runnable or (self._held and self._frozen is None)):
            self._advance()
        self.expire_deadlines()
        batch, self.runnable = self.runnable, []
        if len(batch) > 1:
            batch.sort(key=_age)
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
            while batch:
                batch.pop().step()

    def _advance(self) -> None:
        """Run the network's callbacks until one wakes a task or a deadline is due."""
        timers, deadline = self._timers, self.next_deadline()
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
            deadline = self.now if self.runnable else self.next_deadline()
        if deadline == math.inf:
            raise RuntimeError("every task waits, and nothing is due")
        self.now = max(self.now, deadline)


def _is_below(root: Task | None, task: Task) -> bool:
    while task is not root and task.parent is not None:
        task = task.parent
    return task is root
