"""These classes let a task wait for the network, whose callbacks run outside any task."""

from collections import deque
from typing import Generic, Self, TypeVar

from trio.lowlevel import Abort, Task, checkpoint_if_cancelled, current_task, reschedule, wait_task_rescheduled

T = TypeVar("T")


class Waiter:
    """Lets one task at a time sleep until a callback wakes it."""

    _task: Task | None = None

    async def wait(self) -> None:
        if self._task is not None:
            raise RuntimeError("two tasks wait on one socket")
        self._task = current_task()
        await wait_task_rescheduled(self._abort)

    def wake(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            reschedule(task)

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


class Inbox(Waiter, Generic[T]):
    def __init__(self) -> None:
        self.items: deque[T] = deque()

    def put(self, item: T) -> None:
        self.items.append(item)
        self.wake()

    async def get(self) -> T:
        if self.items:
            await checkpoint_if_cancelled()
        while not self.items:
            await self.wait()
        return self.items.popleft()

    def __aiter__(self) -> Self:
        return self

    __anext__ = get
