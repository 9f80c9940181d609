"""These classes let a task wait for the network, whose callbacks run outside any task."""

from collections import deque
from collections.abc import Awaitable
from typing import Generic, Self, TypeVar

from vpnlab.worlds.model.tasks import Task, checkpoint_if_cancelled, current_task

T = TypeVar("T")


class Waiter:
    """Lets one task at a time sleep until a callback wakes it."""

    _task: Task | None = None

    def wait(self) -> Awaitable[None]:
        if self._task is not None and self._task.awaits is self:
            raise RuntimeError("two tasks wait on one socket")
        self._task = task = current_task()
        return task.wait(self)

    def wake(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            task.wake(self)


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
