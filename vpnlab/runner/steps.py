"""Takes the steps of a case, one after the other."""

from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import suppress
from itertools import count

import anyio
from anyio.abc import TaskGroup, TaskStatus

from vpnlab.faults import device, dns, path
from vpnlab.faults.device.client import ClientFrozen
from vpnlab.faults.device.controls import CannotApply, Unstageable
from vpnlab.faults.device.scene import Scene, Undo
from vpnlab.faults.device.system import OwnAcceptRules
from vpnlab.faults.fault import Fault, Impact
from vpnlab.faults.steps import Do, Hold, Inject, Lift, Request, Script, Step, Wait
from vpnlab.faults.validation import why_not_injectable
from vpnlab.peers.server.events import Query
from vpnlab.recording.events import Injected, Lifted, StepBegan, StepEnded, StepsEnded, Unstaged
from vpnlab.recording.probe_events import Fetch, Receiving
from vpnlab.relay.events import Effect, Handshake
from vpnlab.runner import exchanges
from vpnlab.runner.cores import watch_waits
from vpnlab.runner.driver import Driver
from vpnlab.runner.script import Scripts
from vpnlab.runner.status import StatusWatch
from vpnlab.runner.system import System
from vpnlab.runner.ways_out import WaysOut
from vpnlab.runner.workload import UNANSWERED_S, Score, Workload
from vpnlab.runner.world import World

_MARGIN_S = 1
_OTHER_TARGETS_S = 1.5
"""After one target works, a step waits this long for the others, so that `recover` can judge them too."""
_BURST_S_EACH = 0.02

_Counted = Effect | Query | Fetch | Receiving | Handshake


async def each(steps: Iterable[Step]) -> AsyncIterator[Step]:
    for step in steps:
        yield step


async def run_steps(world: World, steps: AsyncIterable[Step]) -> None:
    """Take the steps between the two sentinel frames. A failed step ends a case, but not an interactive world."""
    emit, job = world.recorder.emit, world.setup.job
    await exchanges.serve_health_checks(world)
    await world.sentinel("start")
    async with anyio.create_task_group() as tasks:
        runner = _Runner(world, tasks)
        indexes, problem = count(), None
        async for step in steps:
            index = next(indexes)
            emit(StepBegan(at=anyio.current_time(), index=index, text=str(step)))
            try:
                problem = await runner.take(step)
            except Unstageable as reason:
                problem = str(reason)
                if not job.interactive:
                    emit(Unstaged.of(reason.untried, anyio.current_time()))
            emit(StepEnded(at=anyio.current_time(), index=index, problem=problem))
            if problem and not job.interactive:
                break
        await runner.let_requests_end()
        background = await runner.jobs_not_waited_for()
        emit(StepsEnded(at=anyio.current_time(), problem=None if job.interactive else problem, background=background))
        await runner.finish()
        tasks.cancel_scope.cancel()
    if world.uplink.dropped:
        with suppress(OSError):  # the client has taken the link away, and the sentinel will show that
            await world.device.set_link(world.uplink.name, up=True)
    await world.sentinel("end")


class _Runner:
    def __init__(self, world: World, tasks: TaskGroup) -> None:
        self._world = world
        self._job = world.setup.job
        self._recorder = world.recorder
        self._tasks = tasks
        self._workload = Workload(world)
        self._driver = Driver(world, self._workload, tasks)
        self._ways_out = WaysOut(world, self._driver)
        self._status = StatusWatch(world, self._driver)
        self._scripts = Scripts(world, self._driver, self._workload)
        self._scene = Scene(
            plan=world.plan,
            device=world.device,
            uplink=world.uplink,
            client=self._driver,
            program=self._workload,
            system=System(world, self._driver, self._workload),
            ways_out=self._ways_out,
            lan=world,
            announcer=world.announcer,
            surroundings=world.surroundings,
        )
        self._undo: dict[int, Undo] = {}
        self._fault_ids = count(1)
        self._effects: Counter[int] = Counter()
        self._seen: Counter[str] = Counter()
        self._requests_open = 0
        self._requests_s = 0.0
        self._disturbed = False
        self._recorder.listen(self._on_event, _Counted)
        tasks.start_soon(self._workload.steady)
        tasks.start_soon(watch_waits, world)
        tasks.start_soon(self._status.run)

    async def take(self, step: Step) -> str | None:
        """Take one step, and return what went wrong, if anything did."""
        match step:
            case Do(do="start"):
                if self._driver.start_number:
                    return "the client is already started"
                await self._driver.start()
            case Do(do="try-firewall"):
                await self._ways_out.try_as_it_is()
            case Do(do="try-forwarding"):
                await self._ways_out.try_forwarding()
            case Do():
                self._workload.paused = step.do == "pause"
                self._workload.aim_spray()
            case Hold():
                await anyio.sleep(step.hold_s)
            case Inject():
                if await self._lacks_uplink(step.fault):
                    away = f"the client has moved {self._world.uplink.name} into another namespace"
                    return f"{away}, so the lab could not try {step.fault.kind}"
                await self._inject(step.fault)
            case Lift():
                ids = [id for id, fault in self._world.faults.items() if step.covers(fault)]
                if not ids and step.lift != "all":
                    return f"{step.lift} is not on"
                for id in reversed(ids):
                    await self._lift(id)
            case Request():
                return await self._begin(step)
            case Script():
                await self._until(lambda: self._driver.ready, self._patience_s)
                return await self._scripts.run(step)
            case Wait(wait="status"):
                return await self._status.outlast_bound(step.count)
            case Wait():
                return await self._wait(step)
        return None

    async def let_requests_end(self) -> None:
        """Wait for the open requests, unless the path is cut. They can only fail then, and the client must cope."""
        if self._driver.alive and not any(fault.impact is Impact.CUTS for fault in self._world.faults.values()):
            await self._status.last_answer()
            transfers_s = None if self._job.interactive else self._requests_s
            await self._workload.let_requests_end(lambda: self._driver.ended_early, transfers_s)

    async def jobs_not_waited_for(self) -> tuple[str, ...]:
        """Return the background jobs that still run, or none if the tunnel is up: its start has reported those."""
        if self._driver.ready:
            return ()
        return await self._driver.wait_for_background_jobs(anyio.current_time() + _MARGIN_S)

    async def finish(self) -> None:
        await self._status.end()
        for id, fault in list(self._world.faults.items()):
            if isinstance(fault, device.DeviceFault) and fault.effects.client == "frozen":
                await self._lift(id)
        if not self._world.has(OwnAcceptRules):  # the rules that it would blame are the lab's own
            await self._ways_out.finish()
        await self._driver.finish()

    async def _lacks_uplink(self, fault: Fault) -> bool:
        """Return whether the fault needs the uplink and the client has moved it, so that the fault would miss."""
        if not isinstance(fault, device.DeviceFault) or fault.effects.ends_client or isinstance(fault, ClientFrozen):
            return False
        return self._world.uplink.name not in (await self._world.device.snapshot()).links

    async def _inject(self, fault: Fault) -> None:
        in_force, started = list(self._world.faults.values()), self._driver.start_number > 0
        reason = self._job.why_not_staged(fault)
        if reason := reason or why_not_injectable(fault, self._job.case, in_force, started=started):
            raise CannotApply(reason)
        if isinstance(fault, device.DeviceFault) and fault.effects.way_around and not fault.proof.exceptions:
            await self._ways_out.learn_ports()
            self._workload.also_use_ports(self._ways_out.ports)
        if isinstance(fault, device.DeviceFault) and fault.effects.way_around:
            await self._workload.await_held_connections()
        id, began = next(self._fault_ids), anyio.current_time()
        await self._world.inject(id, fault)
        if isinstance(fault, device.DeviceFault):
            try:
                async with self._driver.inspector.around(id, fault):
                    self._undo[id] = await fault.inject(self._scene)
            except Unstageable:
                await self._world.lift(id)
                raise
        self._disturbed = True
        self._recorder.emit(Injected(at=began, until=anyio.current_time(), id=id, spec=fault.spec))

    async def _lift(self, id: int) -> None:
        fault = self._world.faults[id]
        if isinstance(fault, device.DeviceFault) and fault.effects.ends_client and not self._world.has(OwnAcceptRules):
            await self._ways_out.name_rules()  # the next start may load other rules
        began = anyio.current_time()
        await self._world.lift(id)
        if undo := self._undo.pop(id, None):
            async with self._driver.inspector.around(id, fault):
                await undo()
        self._recorder.emit(Lifted(at=began, until=anyio.current_time(), id=id))

    async def _begin(self, step: Request) -> str | None:
        async def run(task_status: TaskStatus[None]) -> None:
            task_status.started()  # the request is made before the next step, even if that is the end
            await self._workload.request(step)
            self._requests_open -= 1
            self._recorder.wake()

        if not await self._until(lambda: self._workload.running, self._patience_s):
            return f"the tunnel never worked, so no {step.request} could begin"
        self._requests_open += 1
        lengths_s = {
            "unanswered": UNANSWERED_S,
            "services": exchanges.longest_s(step),
            "burst": 3 * step.count * _BURST_S_EACH + step.rest_s,
        }
        self._requests_s = max(self._requests_s, lengths_s.get(step.request, step.over_s))
        await self._tasks.start(run)
        return None

    @property
    def _patience_s(self) -> float:
        """How long a step waits by default, which is long enough for the judge to see that a bound was missed."""
        bounds = self._job.client.bounds
        bound_s = max(bounds.start_s, bounds.recovery_s + bounds.request_s) if self._disturbed else bounds.start_s
        return bound_s + self._workload.slowness_s + _MARGIN_S

    async def _wait(self, step: Wait) -> str | None:
        workload, seen, driver = self._workload, self._seen, self._driver
        score = workload.score = Score(anyio.current_time())
        before, latest = seen.copy(), max(self._world.faults, default=0)
        any_target = self._job.case.workload.any_target

        def all_targets_worked() -> bool:
            # The targets can change during the wait, when the program follows its tunnel into a namespace.
            return len(score.worked) >= len(workload.targets)

        def worked() -> bool:
            return score.worked.total() >= step.count and driver.ready and (any_target or all_targets_worked())

        conditions: dict[str, Callable[[], bool]] = {
            "worked": worked,
            "ended": lambda: score.ended >= step.count,
            "peers": lambda: len(score.peers) >= step.count,
            "handshake": lambda: seen["initiation"] - before["initiation"] >= step.count,
            "session": lambda: seen["session"] - before["session"] >= step.count,
            "effect": lambda: self._effects[latest] >= step.count,
            "data": lambda: seen["data"] > 0,
            "finished": lambda: not self._requests_open,
            "exit": lambda: driver.exited,
        }
        limit_s = self._patience_s
        if step.wait in ("worked", "ended"):
            limit_s += max(step.count, len(workload.targets)) * self._job.case.workload.every_s
        elif step.wait == "finished":
            limit_s += self._requests_s
        elif step.wait == "exit":
            limit_s = self._job.client.bounds.start_s + _MARGIN_S
        limit_s = next(each for each in (step.at_most_s, step.within_s, limit_s) if each is not None)
        happened = await self._until(conditions[step.wait], limit_s)
        if step.wait == "data":
            seen["data"] = 0
        if happened and step.wait == "worked":
            await self._until(all_targets_worked, _OTHER_TARGETS_S)
            await self._status.catch_up()
        if happened or step.at_most_s is not None:
            return None
        if driver.ended_early:
            return f"the client ended during the step `{step}`"
        return f"the step `{step}` ran out after {limit_s:.0f} s"

    async def _until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        await self._recorder.until(lambda: condition() or self._driver.ended_early, limit_s)
        return condition()

    def _on_event(self, event: _Counted) -> None:
        match event:
            case Effect():
                self._effects[event.fault] += event.packets
            case Query():
                self._effects.update(event.faults)
            case Fetch():
                faults = self._world.faults.items()
                self._effects.update(id for id, f in faults if not isinstance(f, path.PathFault | dns.DnsFault))
            case Receiving():
                self._seen["data"] += 1
            case Handshake(message="initiation", direction="up"):
                self._seen["initiation"] += 1
            case Handshake(message="response") if event.delivered_to:
                self._seen["session"] += 1
