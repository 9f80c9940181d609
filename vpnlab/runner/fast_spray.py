"""Turns the probe's fast spray on around a start, a stop or a reload."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from vpnlab.probe.commands import SprayFast
from vpnlab.recording.events import Event
from vpnlab.recording.probe_events import FastSprayed
from vpnlab.runner.world import World

_BEGIN_WAIT_S = 2


class FastSpray:
    def __init__(self, world: World, is_spraying: Callable[[], bool]) -> None:
        self._world = world
        self._is_spraying = is_spraying
        self._reasons: set[str] = set()
        self._asked_at = self._began_at = 0.0
        world.recorder.listen(self._on_event)

    async def begin(self, reason: str) -> None:
        """Returns once it flows. It does so only beside the steady spray, and the model has no gaps to look for."""
        if self._world.setup.job.model or not self._is_spraying():
            return
        if not self._reasons:
            one_of_each_family = {":" in host: host for host in reversed(self._world.plan.tunnelled_hosts)}
            self._tell(*one_of_each_family.values())
        self._reasons.add(reason)
        await self._world.recorder.until(lambda: self._began_at >= self._asked_at, _BEGIN_WAIT_S)

    def end(self, reason: str) -> None:
        if self._reasons == {reason}:
            self._tell()
        self._reasons.discard(reason)

    @asynccontextmanager
    async def during(self, reason: str) -> AsyncIterator[None]:
        await self.begin(reason)
        try:
            yield
        finally:
            self.end(reason)

    def _tell(self, *hosts: str) -> None:
        self._asked_at = anyio.current_time()
        self._world.device.tell_probe(SprayFast(at=self._asked_at, hosts=hosts))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, FastSprayed) and not event.last:
            self._began_at = event.at
