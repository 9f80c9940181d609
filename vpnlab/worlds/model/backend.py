"""An anyio backend on the model's tasks. It has only the parts of anyio that the lab's shared code uses.

Anyio has no public way to add a backend, so `require_anyio` enters this module in a private table of anyio's.
"""

import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any, Self

import sniffio

from vpnlab.base.errors import HostError
from vpnlab.worlds.model.tasks import (
    Cancelled,
    Scheduler,
    Scope,
    Task,
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
)

_NAME = "vpnlab-model"
_TESTED_ANYIO = "4.17"


def require_anyio() -> None:
    """Enter this backend in anyio's table, or raise HostError if the installed anyio has no such table."""
    try:
        import_module("anyio._core._eventloop").loaded_backends[_NAME] = sys.modules[__name__]
    except (ImportError, AttributeError):
        raise HostError(
            f"The model cannot run on anyio {version('anyio')}, which lacks the private table of backends. "
            f"Leave out --model, or install an anyio that has it: pip install 'anyio=={_TESTED_ANYIO}.*'."
        ) from None


@contextmanager
def serving_anyio() -> Iterator[None]:
    """Make anyio use this backend in this thread."""
    require_anyio()
    before, sniffio.thread_local.name = sniffio.thread_local.name, _NAME
    try:
        yield
    finally:
        sniffio.thread_local.name = before


class TaskGroup:
    def __init__(self) -> None:
        self.cancel_scope = Scope()
        self._children = 0
        self._errors: list[Exception] = []
        self._cancelled = self._open = False
        self._waiting: Task | None = None

    async def __aenter__(self) -> Self:
        self.cancel_scope.__enter__()
        self._open = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or isinstance(error, Exception | Cancelled):
            self._note(error)
            await self._children_ended()
        else:  # The whole run is being cut short, as by KeyboardInterrupt.
            return self.cancel_scope.__exit__(kind, error, None)
        caught = self.cancel_scope.__exit__(Cancelled if self._cancelled else None, None, None)
        if self._errors:
            raise ExceptionGroup("errors in a task group", self._errors)
        if self._cancelled and not caught:
            raise Cancelled
        return True

    def start_soon(
        self, function: Callable[..., Coroutine[Any, Any, object]], *arguments: object, name: object = None
    ) -> None:
        if not self._open:
            raise RuntimeError("the task group is not open")
        Task(Scheduler.running, function(*arguments), self._child_ended, self.cancel_scope)
        self._children += 1

    async def start(self, function: Callable[..., Coroutine[Any, Any, object]], *arguments: object) -> object:
        status = _TaskStatus()
        self.start_soon(partial(function, task_status=status), *arguments)
        await status.event.wait()
        return status.value

    async def _children_ended(self) -> None:
        task = current_task()
        if self._children:
            self._waiting = task
            await task.suspend()
        else:
            self._open = False
            await task.give_way()

    def _child_ended(self, error: BaseException | None) -> None:
        self._children -= 1
        self._note(error)
        if self._waiting and not self._children:
            self._open = False
            self._waiting.resume()

    def _note(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._errors.append(error)
            self.cancel_scope.cancel()
        elif error is not None:
            self._cancelled = True


class Event:
    def __init__(self) -> None:
        self._is_set = False
        self._waiting: list[Task] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        while self._waiting:
            self._waiting.pop().wake(self)

    async def wait(self) -> None:
        if self._is_set:
            await checkpoint()
        else:
            self._waiting.append(task := current_task())
            await task.wait(self)


class _TaskStatus:
    def __init__(self) -> None:
        self.event = Event()
        self.value: object = None

    def started(self, value: object = None) -> None:
        self.value = value
        self.event.set()


class Semaphore:
    def __init__(self, value: int, **_: object) -> None:
        self._value = value
        self._waiting: deque[tuple[Task, object]] = deque()

    async def acquire(self) -> None:
        await checkpoint_if_cancelled()
        task = current_task()
        if self._value:
            self._value -= 1
            await task.give_way()
        else:
            self._waiting.append((task, place := object()))
            await task.wait(place)

    def release(self) -> None:
        while self._waiting:
            task, place = self._waiting.popleft()
            if task.wake(place):
                return
        self._value += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


# Anyio calls the following names.

create_cancel_scope = Scope
create_task_group = TaskGroup
create_event = Event
create_semaphore = Semaphore


def current_time() -> float:
    return Scheduler.running.now


def cancelled_exception_class() -> type[BaseException]:
    return Cancelled


async def sleep(delay_s: float) -> None:
    if delay_s <= 0:
        await checkpoint()
    else:
        with Scope(deadline=Scheduler.running.now + delay_s) as scope:
            await current_task().wait(scope)
