"""Starts, stops and kills the client, and finds out by traffic when its tunnel works."""

from collections.abc import Callable
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from vpnlab.probe.commands import Quit
from vpnlab.recording.events import ClientStarted, Event, Exited, Gone, Ready, Stopping
from vpnlab.recording.probe_events import ProgramEnded, ProgramStarted
from vpnlab.runner.workload import Workload
from vpnlab.runner.world import World

_PROBE_WAIT_S = 10
_KILL_WAIT_S = 2
_LATE_S = 0.25
"""Watched for past a bound, so that the judge sees it missed."""


class Driver:
    def __init__(self, world: World, workload: Workload, tasks: TaskGroup) -> None:
        self._world = world
        self._recorder = world.recorder
        self._workload = workload
        self._tasks = tasks
        self._client = world.setup.job.client
        self._wrapper = self._client.entry == "wrapper"
        self._codes: dict[str, int] = {}
        self._probe_up = False
        self._starting = anyio.CancelScope()
        self.life = 0
        self.alive = False
        """It was started, and the lab has not ended it."""
        self.ready = False
        self.ended_early = False
        self._recorder.listen(self._on_event)

    @property
    def exited(self) -> bool:
        return "start" in self._codes

    async def start(self) -> None:
        """Returns once the command runs. `ready` follows."""
        if self._wrapper:
            await self._end_probe()
        elif not self._probe_up:
            self._world.device.start_probe()
            if not await self._recorder.until(lambda: self._probe_up, _PROBE_WAIT_S):
                raise RuntimeError("the probe did not start")
        self.life += 1
        self._codes = {}
        self.alive, self.ended_early = True, False
        self._recorder.emit(ClientStarted(at=anyio.current_time(), life=self.life))
        self._world.device.start_client(self.life)
        self._starting = anyio.CancelScope()
        self._tasks.start_soon(self._find_ready, self._starting)

    async def kill(self) -> None:
        if self.alive:
            self._begin_stop("killed")
            await self._sweep()

    async def stop(self) -> None:
        """Stop the client as its file says."""
        if self._client.stop:
            self._begin_stop("command")
            self._world.device.run_stop_command(self.life)
        else:
            self._begin_stop("signal")
            self._world.device.signal_client("SIGTERM")
        await self._see_off("stop" if self._client.stop else "start")

    async def finish(self) -> None:
        """End the program, and then the client."""
        self._starting.cancel()
        if not self.alive:
            await self._end_probe()
        elif not self._wrapper:
            await self._end_probe()
            await self._world.hush_peers(self._workload.round_trip_s)
            await self.stop()
        elif self._probe_up or self.exited:
            self._begin_stop("program")
            await self._end_probe()
            await self._see_off("start")
        else:
            await self.stop()

    async def _find_ready(self, scope: anyio.CancelScope) -> None:
        with scope:
            await self._recorder.until(lambda: self._probe_up or self.ended_early, float("inf"))
            if self.ended_early or not await self._workload.knock(lambda: self.ended_early):
                return
            # A start command that ends may still be adding routes and firewall rules.
            await self._recorder.until(lambda: self.exited, self._settle_s)
            if self.ended_early:
                return
            wireguard = await self._world.wireguard_kind()
            self.ready = self._workload.running = True
            self._workload.aim_spray()
            self._recorder.emit(Ready(at=anyio.current_time(), life=self.life, wireguard=wireguard))

    @property
    def _settle_s(self) -> float:
        if self._client.bounds.settle_s is not None:
            return self._client.bounds.settle_s
        return 0 if self._client.entry != "routes" else 3 if self._client.stop else 0.5

    def _begin_stop(self, how: Literal["program", "command", "signal", "killed"]) -> None:
        self._starting.cancel()
        self.alive = self.ready = False
        processes = len(self._world.device.client_processes())
        self._recorder.emit(Stopping(at=anyio.current_time(), life=self.life, how=how, processes=processes))

    async def _end_probe(self) -> None:
        self._workload.running = False
        if self._probe_up:
            self._world.device.tell_probe(Quit(at=anyio.current_time()))
            await _poll(lambda: not self._world.device.probe_running(), _PROBE_WAIT_S)
            await self._recorder.until(lambda: not self._probe_up, _LATE_S)
            self._probe_up = False

    async def _see_off(self, command: str) -> None:
        deadline = anyio.current_time() + self._client.bounds.exit_s + _LATE_S
        await self._recorder.until(lambda: command in self._codes, deadline - anyio.current_time())
        await _poll(lambda: not self._world.device.client_processes(), deadline - anyio.current_time())
        left = tuple(self._world.device.client_processes()[:10])
        self._recorder.emit(Gone(at=anyio.current_time(), life=self.life, left=left))
        await self._sweep()

    async def _sweep(self) -> None:
        def swept() -> bool:
            self._world.device.signal_client("SIGKILL")
            return not self._world.device.client_processes()

        await _poll(swept, _KILL_WAIT_S)
        await self._recorder.until(lambda: self.exited, _KILL_WAIT_S)
        self._world.device.collect(self.life)

    def _on_event(self, event: Event) -> None:
        match event:
            case ProgramStarted() | ProgramEnded():
                self._probe_up = isinstance(event, ProgramStarted)
            case Exited() if event.life == self.life:
                self._codes[event.command] = event.code
                if self.alive and event.command == "start":
                    no_proxy = self._client.proxy is not None and not self._world.device.client_processes()
                    self.ended_early = self._wrapper or event.code != 0 or no_proxy


async def _poll(condition: Callable[[], bool], timeout_s: float) -> None:
    """The kernel gives no word when the last of another process's descendants is gone."""
    gap_s = 0.005
    with anyio.move_on_after(timeout_s):
        while not condition():
            await anyio.sleep(gap_s)
            gap_s = min(0.1, gap_s * 1.5)
