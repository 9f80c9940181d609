"""Starts, stops and kills the client, and finds out by traffic when its tunnel works."""

import re
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from vpnlab.faults.device import DeviceFault
from vpnlab.faults.device.controls import Link, Namespace, Role, Signal, Started, Unstageable
from vpnlab.faults.device.network import RESOLV_CONF
from vpnlab.probe.commands import Quit
from vpnlab.recording.events import ClientStarted, Event, Exited, Gone, Ready, Stopping, Unstaged
from vpnlab.recording.probe_events import ProgramEnded, ProgramStarted
from vpnlab.recording.settings import ProgramMoved
from vpnlab.runner.commands import ClientCommands
from vpnlab.runner.device import CONFIG_DIR
from vpnlab.runner.inspector import Inspector
from vpnlab.runner.workload import Workload
from vpnlab.runner.world import World

_WG_QUICK_UP = re.compile(r"^\S*bash \S*/wg-quick up ")
_BACKGROUND_WAIT = 0.5
"""The lab waits for background jobs until this share of a bound has passed."""
_PROBE_WAIT_S = 10
_KILL_WAIT_S = 2
_DAEMONS_WAIT = 0.8
"""Once this share of the exit bound has passed, every process of the client that is left gets SIGTERM."""
_LOOK_AGAIN_S = 0.1
_LATE_S = 0.25
"""The lab watches for this long after a bound, so that the judge can see that the bound was missed."""


class Driver:
    def __init__(self, world: World, workload: Workload, tasks: TaskGroup) -> None:
        self._world = world
        self._device = world.device
        self._recorder = world.recorder
        self._commands = ClientCommands(world.device, world.setup, world.recorder)
        self._workload = workload
        self._tasks = tasks
        self._client = world.setup.job.client
        self._wrapper = self._client.way_in.runs_program
        self._codes: dict[str, int] = {}
        self._probe_up = self._had_tunnel = False
        self._starting = anyio.CancelScope()
        self.tunnel_names: set[str] = set()
        """The names of the interfaces that have carried the client's traffic."""
        self._earlier_links: set[str] = set()
        """The names of the links that existed before the client's first start."""
        self._namespace: Namespace | None = None
        self.inspector = Inspector(world)
        self.start_number = 0
        self.alive = False
        """The client was started, and the lab has not ended it."""
        self.ready = False
        self.ended_early = False
        self._recorder.listen(self._on_event)

    @property
    def exited(self) -> bool:
        return "start" in self._codes

    @property
    def probe_up(self) -> bool:
        return self._probe_up

    @property
    def program_moved(self) -> bool:
        """Whether the program was moved into the namespace in which the client has put its tunnel."""
        return self._namespace is not None

    async def start(self, *, find_ready: bool = True) -> None:
        """Start the client and return once its command runs. `ready` is set later, when the tunnel works."""
        if self._wrapper:
            await self._end_probe()
        else:
            await self.start_program()
        if not self.start_number:
            self._earlier_links = set((await self._device.snapshot()).links)
        await self.inspector.before_start(self.start_number + 1)
        domains = await self._search_domains()
        await self._workload.fast.begin("start")
        self.start_number += 1
        self._codes = {}
        self.alive, self.ended_early, self._had_tunnel = True, False, False
        self._recorder.emit(
            ClientStarted(at=anyio.current_time(), start_number=self.start_number, search_domains=domains)
        )
        process = await self._commands.start(self.start_number)
        self._tasks.start_soon(self._note_exit, process, self.start_number, "start")
        self._tasks.start_soon(self._limit_fast_spray, self.start_number)
        self._starting = anyio.CancelScope()
        if find_ready:
            self._tasks.start_soon(self._find_ready, self._starting)

    async def _search_domains(self) -> tuple[str, ...]:
        try:
            text = (await self._device.read_file(RESOLV_CONF)).decode(errors="replace")
        except OSError:
            return ()
        lines = (line.split() for line in text.splitlines())
        return tuple(domain for words in lines if words[:1] in (["search"], ["domain"]) for domain in words[1:])

    async def _limit_fast_spray(self, start_number: int) -> None:
        """End the fast spray of a start that hangs, because it costs much CPU. The steady spray goes on."""
        await anyio.sleep(self._client.bounds.start_s)
        if start_number == self.start_number:
            self._workload.fast.end("start")

    async def restart_for_script(self) -> float:
        """Stop the client and start it again, with no readiness probes. Return the time of the start."""
        if self._wrapper:
            await self._end_probe()
        await self.stop()
        started_at = anyio.current_time()
        await self.start(find_ready=False)
        await self._let_start_finish()
        self._workload.fast.end("start")
        await self._world.until_listening()
        await self._follow_tunnel()
        return started_at

    async def start_program(self) -> None:
        """Start the probe if it is not running, for a client that does not run the program itself."""
        if not self._probe_up:
            await self._commands.start_probe(self._namespace.name if self._namespace else None)
            if not await self._recorder.until(lambda: self._probe_up, _PROBE_WAIT_S):
                raise RuntimeError("the probe did not start")

    async def kill(self) -> None:
        if self.alive:
            await self._begin_stop("killed")
            await self._kill_and_collect()

    async def stop(self) -> None:
        """Stop the client as its file says."""
        await self._workload.fast.begin("stop")
        if self._client.stop:
            await self._begin_stop("command")
            process = await self._commands.stop(self.start_number)
            self._tasks.start_soon(self._note_exit, process, self.start_number, "stop")
            await self._wait_for_end("stop", anyio.current_time())
        else:
            await self._begin_stop("signal")
            since = anyio.current_time()
            await self._device.terminate(_DAEMONS_WAIT * self._client.bounds.exit_s, start_runs=not self.exited)
            await self._wait_for_end("start", since)
        self._workload.fast.end("stop")

    async def kernel_tunnels(self) -> list[str]:
        tunnels = await self._tunnels()
        return [each.name for each in tunnels if each.kind == "wireguard" and each.name not in self._earlier_links]

    async def write_configs(self) -> None:
        await self._commands.write_configs(self.start_number)

    async def remove_configs(self) -> None:
        await self._device.remove_folder(CONFIG_DIR)

    async def finish(self) -> None:
        """End the program, and then the client."""
        self._starting.cancel()
        await self.inspector.before_end()
        if not self.alive:
            await self._end_probe()
        elif not self._wrapper:
            await self._end_probe()
            await self._world.stop_peers_sending(self._workload.round_trip_s)
            await self.stop()
        elif self._probe_up or self.exited:
            await self._begin_stop("program")
            await self._end_probe()
            await self._wait_for_end("start", anyio.current_time())
        else:
            await self.stop()

    async def _find_ready(self, scope: anyio.CancelScope) -> None:
        began = anyio.current_time()
        with scope:
            await self._recorder.until(lambda: self._probe_up or self.ended_early, float("inf"))
            if self._world.listens_at and not await self._reach_server():
                return
            if self.ended_early or not await self._probe_readiness():
                return
            await self._let_start_finish()
            background = await self.wait_for_background_jobs(began + self._background_wait_s)
            if self.ended_early or (await self._follow_tunnel() and not await self._probe_readiness()):
                return
            if self._world.restoring:
                await self._world.restoring.order_policy()
            await self._world.serve_chosen_resolvers()
            await self.inspector.client_up()
            tunnels = await self._tunnels()
            self.tunnel_names |= {tunnel.name for tunnel in tunnels}
            self._workload.note_tunnels(tunnels)
            self._had_tunnel = bool(tunnels) and (self._world.setup.job.by_routes or self._client.way_in.serves)
            wireguard: Literal["kernel", "userspace"] = "userspace"
            if any(tunnel.kind == "wireguard" for tunnel in tunnels):
                wireguard = "kernel"
            processes, daemons = await self._device.census()
            self._workload.fast.end("start")
            self.ready = self._workload.running = True
            self._workload.aim_spray()
            self._recorder.emit(
                Ready(
                    at=anyio.current_time(),
                    start_number=self.start_number,
                    wireguard=wireguard,
                    processes=processes,
                    daemons=daemons,
                    tunnel_addresses=tuple(each.partition("/")[0] for tunnel in tunnels for each in tunnel.addresses),
                    background=background,
                )
            )

    async def _let_start_finish(self) -> None:
        """Wait for a start command that ends, since it may still be adding routes and firewall rules."""
        await self._recorder.until(lambda: self.exited, self._settle_s)
        while not self.exited and await self._wg_quick_runs():
            await self._recorder.until(lambda: self.exited, _LOOK_AGAIN_S)

    async def _wg_quick_runs(self) -> bool:
        """Return whether wg-quick is still at work. It ends after its last hook, however long that takes."""
        return any(_WG_QUICK_UP.search(command) for command in await self._device.processes("client"))

    @property
    def _background_wait_s(self) -> float:
        """How long to wait for background jobs. The program waits too, so a sound client must be left time to keep its
        bounds."""
        bounds, must_recover = self._client.bounds, self._world.faults or self.start_number > 1
        return _BACKGROUND_WAIT * (min(bounds.start_s, bounds.recovery_s) if must_recover else bounds.start_s)

    async def wait_for_background_jobs(self, deadline: float) -> tuple[str, ...]:
        """Wait for background jobs, which may change rules or routes. Return up to 10 that outlast the deadline."""
        while self._world.setup.job.by_routes:
            jobs = await self._device.background_jobs(start_runs=not self.exited)
            if not jobs or anyio.current_time() >= deadline:
                return tuple(jobs[:10])
            await anyio.sleep(_LOOK_AGAIN_S)
        return ()

    async def _reach_server(self) -> bool:
        """Connect the lab's clients to the server. Return False if the case cannot be staged with this server."""
        try:
            await self._world.until_listening()
        except Unstageable as reason:
            self.ended_early = True  # so that no step waits for it
            self._recorder.emit(Unstaged.of(reason.untried, anyio.current_time()))
            return False
        await self._world.connect_clients(lambda: self.ended_early, self._workload.round_trip_s)
        return True

    async def _probe_readiness(self) -> bool:
        return await self._workload.probe_readiness(lambda: self.ended_early, self._follow_tunnel)

    async def _follow_tunnel(self) -> bool:
        """If the client has put its tunnel into another namespace, start the program anew there, as its user would."""
        if not self._world.setup.job.by_routes or not (self._namespace or await self._device.namespaces()):
            return False
        if await self._tunnel_namespace() == self._namespace:
            return False
        await self._recorder.until(lambda: self.exited, self._settle_s)  # it may still write a resolv.conf there
        if self.ended_early or (namespace := await self._tunnel_namespace()) == self._namespace:
            return False
        held = {address.partition("/")[0] for tunnel in await self._tunnels() for address in tunnel.addresses}
        lost = {":" in address for address in self._world.plan.addresses if address not in held}
        name, without_ipv6 = (namespace.name, lost == {True}) if namespace else (None, False)
        with anyio.CancelScope(shield=True):
            early, self._namespace = self._workload.early, namespace
            await self._end_probe()
            self._recorder.emit(ProgramMoved(at=anyio.current_time(), namespace=name, without_ipv6=without_ipv6))
            await self.start_program()
            self._workload.early = early
            self._workload.aim_spray()
        return True

    async def _tunnel_namespace(self) -> Namespace | None:
        """Return the tunnel's namespace, or None for the device's own. With no tunnel, return the program's."""
        if not (namespaces := [tunnel.namespace for tunnel in await self._tunnels()]):
            return self._namespace
        return None if None in namespaces else namespaces[0]

    async def _tunnels(self) -> list[Link]:
        return (await self._device.snapshot()).tunnels(self._world.plan.addresses)

    @property
    def _settle_s(self) -> float:
        if self._client.bounds.settle_s is not None:
            return self._client.bounds.settle_s
        return self._client.way_in.settle_s(has_stop=bool(self._client.stop))

    async def _begin_stop(self, how: Literal["program", "command", "signal", "killed"]) -> None:
        self._starting.cancel()
        self._workload.fast.end("start")
        self.alive = self.ready = False
        expects_tunnel = self._had_tunnel or (
            self._client.way_in.by_routes and not await self._device.processes("client")
        )
        gone = expects_tunnel and not await self._tunnels()
        processes, daemons = await self._device.census()
        at, number = anyio.current_time(), self._world.setup.job.stop_signal
        self._recorder.emit(
            Stopping(
                at=at,
                start_number=self.start_number,
                how=how,
                processes=processes,
                daemons=daemons,
                tunnel_gone=gone,
                signal=number,
            )
        )

    async def _end_probe(self) -> None:
        self._workload.running = self._workload.early = False
        self._workload.fast.end("start")
        if self._probe_up:
            self._device.tell_probe(Quit(at=anyio.current_time()))
            await self._wait_until_gone("program", _PROBE_WAIT_S)
            await self._recorder.until(lambda: not self._probe_up, _LATE_S)
            self._probe_up = False

    async def _wait_for_end(self, command: str, since: float) -> None:
        deadline = since + self._client.bounds.exit_s + _LATE_S
        await self._recorder.until(lambda: command in self._codes, deadline - anyio.current_time())
        await self._wait_until_gone("client", deadline - anyio.current_time())
        left = tuple(await self._device.processes("client"))[:10]
        if not left:  # The start command has ended too, but word of that may still be on its way.
            await self._recorder.until(lambda: self.exited, deadline - anyio.current_time())
        at = anyio.current_time()
        while (tunnels := await self.kernel_tunnels()) and anyio.current_time() < deadline:
            await anyio.sleep(_LOOK_AGAIN_S)  # a daemon of the system may still be removing it
            at = anyio.current_time()
        self._recorder.emit(Gone(at=at, start_number=self.start_number, left=left, tunnels=tuple(tunnels)))
        await self._kill_and_collect()
        await self.inspector.client_stopped()

    async def _kill_and_collect(self) -> None:
        await self._wait_until_gone("client", _KILL_WAIT_S, sending="SIGKILL")
        await self._recorder.until(lambda: self.exited, _KILL_WAIT_S)
        await self._commands.collect_record(self.start_number)

    async def _wait_until_gone(self, role: Role, timeout_s: float, sending: Signal | None = None) -> None:
        """Poll until the role has no process. The kernel does not report the end of another process's descendants."""
        gap_s = 0.005
        with anyio.move_on_after(timeout_s):
            while True:
                if sending:
                    await self._device.signal(role, sending)
                if not await self._device.processes(role):
                    return
                await anyio.sleep(gap_s)
                gap_s = min(0.1, gap_s * 1.5)

    async def _note_exit(self, process: Started, start_number: int, command: Literal["start", "stop"]) -> None:
        code = await process.wait()
        at, left_nothing = anyio.current_time(), False
        if start_number == self.start_number and self.alive and command == "start":
            left_nothing = await self._nothing_is_left()
            if self._client.stop:  # its setup is done, unlike that of a client which forks a daemon
                self._workload.fast.end("start")
            self.ended_early = self._wrapper or ((code != 0 or left_nothing) and not self._tunnel_is_removed)
        if start_number == self.start_number:
            self._codes[command] = code
        self._recorder.emit(
            Exited(at=at, start_number=start_number, command=command, code=code, left_nothing=left_nothing)
        )

    @property
    def _tunnel_is_removed(self) -> bool:
        """Whether a fault has taken the tunnel's interface away. The client may then exit, and the case goes on."""
        faults = self._world.faults.values()
        return any(isinstance(each, DeviceFault) and each.effects.client == "loses-tunnel" for each in faults)

    async def _nothing_is_left(self) -> bool:
        """Return whether the client is gone. One with a stop command may live on in the kernel or in a daemon."""
        if self._wrapper or await self._device.processes("client"):
            return False
        return self._client.proxy is not None or not (self._client.stop or await self._tunnels())

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ProgramStarted | ProgramEnded):
            self._probe_up = isinstance(event, ProgramStarted)
