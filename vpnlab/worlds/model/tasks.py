"""The model's tasks and cancel scopes, and the scheduler that holds them.

They follow the rules of trio and anyio: once a scope is cancelled, every wait inside it raises `Cancelled`, and the
outermost cancelled scope catches that. They handle no I/O, threads or signals, so they cost a fraction of trio's.
"""

import heapq
import itertools
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import copy_context
from math import inf
from typing import Any, ClassVar, Self


class Cancelled(BaseException):
    """A wait raises this inside a cancelled scope."""


class Scheduler:
    """Holds the time, the tasks that can run, and the deadlines of the scopes."""

    running: ClassVar["Scheduler"]
    task: "Task"
    """The task whose turn it is."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.runnable: list[Task] = []
        self.unfinished: dict[Task, None] = {}  # a dict for its order
        self.numbers = itertools.count()
        self._deadlines: list[tuple[float, int, Scope]] = []

    def add_deadline(self, scope: "Scope") -> None:
        heapq.heappush(self._deadlines, (scope.expires_at, next(self.numbers), scope))

    def next_deadline(self) -> float:
        """Return the earliest deadline. One that no longer holds stays in the heap until it comes to the top."""
        deadlines = self._deadlines
        while deadlines:
            deadline, _, scope = deadlines[0]
            if scope.expires_at == deadline:
                return deadline
            heapq.heappop(deadlines)
        return inf

    def expire_deadlines(self) -> None:
        deadlines = self._deadlines
        while deadlines and deadlines[0][0] <= self.now:
            deadline, _, scope = heapq.heappop(deadlines)
            if scope.expires_at == deadline:
                scope.cancel()

    def close_unfinished(self) -> None:
        """Unwind the tasks of a run that was cut short. Otherwise the garbage collector would, at any later time."""
        while self.unfinished:
            self.task, _ = self.unfinished.popitem()
            with suppress(Exception):
                self.task.context.run(self.task.coroutine.close)


class Task:
    def __init__(
        self,
        scheduler: Scheduler,
        coroutine: Coroutine[Any, Any, object],
        on_end: Callable[[BaseException | None], None],
        inside: "Scope | None" = None,
    ) -> None:
        """Start a task, which is cancelled with the scope `inside`. `on_end` receives its exception, or None."""
        self.scheduler = scheduler
        self.coroutine = coroutine
        self.context = copy_context()
        self.number = next(scheduler.numbers)
        self.parent: Task | None = inside.task if inside else None
        self.awaits: object = None
        """What the task sleeps on in `wait`, or None."""
        self.scope = Scope()
        """The innermost scope that the task is in."""
        self.scope.attach(self, inside)
        self._on_end = on_end
        self._to_raise: BaseException | None = None
        scheduler.unfinished[self] = None
        scheduler.runnable.append(self)

    def step(self) -> None:
        """Run until the next wait. An exception such as KeyboardInterrupt goes straight to the caller."""
        self.scheduler.task = self
        try:
            if self._to_raise is None:
                foreign = self.context.run(self.coroutine.send, None)
            else:
                to_raise, self._to_raise = self._to_raise, None
                foreign = self.context.run(self.coroutine.throw, to_raise)
        except StopIteration:
            self._end(None)
        except (Exception, Cancelled) as error:
            self._end(error)
        else:
            if foreign is not None:
                self._to_raise = RuntimeError("a task in the model awaited something of another event loop")
                self.resume()

    @types.coroutine
    def wait(self, what: object) -> Generator[None, None, None]:
        """Sleep until `wake(what)`, or until the task is cancelled."""
        self.awaits = what
        if self.scope.cancelled:
            self.interrupt()
        yield

    def wake(self, what: object) -> bool:
        """Wake the task if it still sleeps on `what`, and return whether it did."""
        if self.awaits is not what:
            return False
        self.awaits = None
        self.scheduler.runnable.append(self)
        return True

    def interrupt(self) -> None:
        """Make the task's `wait` raise `Cancelled`, if it is in one."""
        if self.awaits is not None:
            self._to_raise = Cancelled()
            self.wake(self.awaits)

    @types.coroutine
    def suspend(self) -> Generator[None, None, None]:
        """Sleep until `resume`, even if the task is cancelled."""
        yield

    def resume(self) -> None:
        self.scheduler.runnable.append(self)

    def give_way(self) -> Awaitable[None]:
        """Go on in the next batch, even if the task is cancelled."""
        self.resume()
        return self.suspend()

    def _end(self, error: BaseException | None) -> None:
        del self.scheduler.unfinished[self]
        self.scope.detach()
        del self.scope  # without this cycle, the task is freed at once
        self._on_end(error)


class Scope:
    """Behaves like `anyio.CancelScope`, except that `shield` is fixed."""

    task: Task | None = None
    """The task that is in this scope. It is None before and after."""
    expires_at = inf
    """The deadline while it can still cancel something, and otherwise infinity."""
    cancelled = False
    """Whether waits in this scope are cancelled, by this scope or by an outer one."""
    cancelled_caught = False
    _cancel_called = _used = False
    _outer: "Scope | None" = None

    def __init__(self, *, deadline: float = inf, shield: bool = False) -> None:
        self._deadline = deadline
        self._shield = shield
        self._inner: set[Scope] = set()

    def __enter__(self) -> Self:
        if self._used:
            raise RuntimeError("a cancel scope can be entered only once")
        self._used, scheduler = True, Scheduler.running
        task = scheduler.task
        if self._deadline <= scheduler.now:
            self.cancel()
        self.attach(task, task.scope)
        task.scope = self
        self._schedule(task)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        task, outer = self.task, self._outer
        if task is None or outer is None or task.scope is not self:
            raise RuntimeError("cancel scopes must end in the reverse order of their start")
        task.scope = outer
        self.detach()
        if kind is Cancelled and self.cancelled and (self._shield or not outer.cancelled):
            self.cancelled_caught = True
        return self.cancelled_caught

    def attach(self, task: Task, outer: "Scope | None") -> None:
        self.task, self._outer = task, outer
        if outer is not None:
            outer._inner.add(self)
            if outer.cancelled and not self._shield:
                self.cancelled = True

    def detach(self) -> None:
        if self._outer is not None:
            self._outer._inner.remove(self)
        self.task, self._outer, self.expires_at = None, None, inf

    def cancel(self, reason: str | None = None) -> None:
        self._cancel_called, self.expires_at = True, inf
        self._spread()

    @property
    def cancel_called(self) -> bool:
        if (self.task or not self._used) and self._deadline <= Scheduler.running.now:
            self.cancel()
        return self._cancel_called

    @property
    def shield(self) -> bool:
        return self._shield

    @property
    def deadline(self) -> float:
        return self._deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._deadline = deadline
        if self.task:
            self._schedule(self.task)

    def _schedule(self, task: Task) -> None:
        if not self._cancel_called and self.expires_at != self._deadline:
            self.expires_at = self._deadline
            if self._deadline != inf:
                task.scheduler.add_deadline(self)

    def _spread(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if self.task and self.task.scope is self:
                self.task.interrupt()
            for inner in self._inner:  # The order does not matter, because each batch is sorted.
                if not inner._shield:
                    inner._spread()


def current_task() -> Task:
    return Scheduler.running.task


async def checkpoint() -> None:
    """Let the other tasks run, and raise `Cancelled` if this one is cancelled."""
    task = current_task()
    await task.give_way()
    if task.scope.cancelled:
        await task.wait(task)


async def checkpoint_if_cancelled() -> None:
    if Scheduler.running.task.scope.cancelled:
        await checkpoint()
