"""Let tasks wait for a condition on state that callbacks change. Whoever changes the state calls `notify`."""

from collections.abc import Callable
from contextlib import nullcontext

import anyio


class Changes:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def until(self, holds: Callable[[], object], within_s: float | None = None) -> bool:
        """Wait until `holds()` is true or the time is up, and return whether it is true."""
        if holds():
            return True
        with nullcontext() if within_s is None else anyio.move_on_after(within_s):
            while not holds():
                self._event = self._event or anyio.Event()
                await self._event.wait()
        return bool(holds())
