"""The requests that the probe is told to make, and the running count of how they went."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle

import anyio

from vpnlab.base.traffic import DOMAIN, KNOCK_PORT, WEB_PORT, steady_ports, token_of
from vpnlab.faults import path
from vpnlab.faults.device.scene import Target, Undo
from vpnlab.faults.steps import Request
from vpnlab.peers.server.events import Served
from vpnlab.peers.server.web import chunk_count
from vpnlab.probe.commands import Abandon, Aim, Spray
from vpnlab.recording.events import Event, Usage
from vpnlab.recording.probe_events import BY_NAME, Fetch, Fetched, Mode, ProgramStarted, Purpose, target_of
from vpnlab.runner.world import World

ROUND_TRIPS = 4
"""What a request may need: the lookup, the dial, the page, and one to spare."""
UNANSWERED_S = 150
"""How long the program waits for the client to close a half-closed connection."""

_TRANSFER_PATIENCE_S = 15
_BURST_WIDTH = 8


@dataclass
class Score:
    """How the steady requests went that began after `since`."""

    since: float
    ended: int = 0
    worked: Counter[str] = field(default_factory=Counter)
    peers: set[str] = field(default_factory=set)


class Workload:
    def __init__(self, world: World) -> None:
        self._world = world
        self._recorder = world.recorder
        self._settings = world.setup.job.case.workload
        self._bounds = world.setup.job.client.bounds
        self._ids = count(1)
        self._served_by: dict[str, str] = {}
        self._knock_worked = False
        self._more_targets: list[Sequence[Target]] = []
        by = self._settings.by
        self.targets = [*[BY_NAME] * (by != "address"), *(world.plan.targets if by != "name" else ())]
        self.waiting: dict[int, Fetch] = {}
        self.score = Score(anyio.current_time())
        self.mode: Mode | None = None
        self.running = False
        """The tunnel has worked, and the probe is there to be told."""
        self.paused = False
        self._recorder.listen(self._on_event)

    @property
    def round_trip_s(self) -> float:
        """The most that the faults in force add."""
        faults = self._world.faults.values()
        return sum(fault.added_round_trip_s for fault in faults if isinstance(fault, path.PathFault))

    @property
    def slowness_s(self) -> float:
        return ROUND_TRIPS * self.round_trip_s

    async def steady(self) -> None:
        for target in cycle(self.targets):
            await self._recorder.until(lambda: self.running and not self.paused, float("inf"))
            if self.running:
                self._fetch("page", target)
            await anyio.sleep(self._settings.every_s)

    async def knock(self, given_up: Callable[[], bool]) -> bool:
        """Ask, more and more slowly, until a request goes through the tunnel."""
        self._knock_worked, gap_s = False, 0.05
        while not self._knock_worked and not given_up():
            self._fetch("knock", self._world.plan.targets[0])
            await self._recorder.until(lambda: self._knock_worked or given_up(), gap_s)
            gap_s = min(0.5, gap_s * 1.5)
        knocks = tuple(id for id, request in self.waiting.items() if request.purpose == "knock")
        self._world.device.tell_probe(Abandon(at=anyio.current_time(), ids=knocks))
        return self._knock_worked

    def also_spray(self, targets: Sequence[Target]) -> Undo:
        async def undo() -> None:
            self._more_targets.remove(targets)
            self.aim_spray()

        self._more_targets.append(targets)
        self.aim_spray()
        return undo

    def aim_spray(self) -> None:
        """Bring the probe's spray up to date."""
        if self.mode != "routes":
            return
        plan = self._world.plan
        aims = [Aim(host, steady_ports(plan.ports), held=host in plan.targets) for host in plan.tunnelled_hosts]
        aims += [Aim(*target) for targets in self._more_targets for target in targets]
        on = self.running and not self.paused
        self._world.device.tell_probe(Spray(at=anyio.current_time(), aims=tuple(aims) if on else ()))

    async def request(self, step: Request) -> None:
        """Make the step's request, and return when it has ended."""
        target, patience_s = self._world.plan.targets[0], float(self._bounds.request_s)
        match step.request:
            case "burst":
                await self._burst(step.count)
                return
            case "download":
                id = self._fetch("download", target)
            case "unanswered":
                id = self._fetch("unanswered", target, patience_s=UNANSWERED_S, half_close=True)
            case "transfer":
                size = int(step.size_bytes)
                patience_s = max(patience_s, _TRANSFER_PATIENCE_S) + step.over_s / chunk_count(size, step.over_s)
                suffix = f"/{size}/{round(step.over_s * 1000)}"
                id = self._fetch("transfer", target, suffix, patience_s=patience_s, half_close=step.half_close)
        await self._ended(id)

    async def _burst(self, total: int) -> None:
        """Many pages, a few at a time. The client is weighed once it is warm, and again at the end."""
        targets = cycle(self.targets)

        async def work(share: int) -> None:
            for _ in range(share):
                await self._ended(self._fetch("page", next(targets)))

        done = 0
        for part in (total // 10, total - total // 10):
            async with anyio.create_task_group() as tasks:
                for worker in range(_BURST_WIDTH):
                    tasks.start_soon(work, len(range(worker, part, _BURST_WIDTH)))
            done += part
            memory, descriptors = await self._world.device.resources("client")
            at = anyio.current_time()
            self._recorder.emit(Usage(at=at, connections=done, memory_bytes=memory, descriptors=descriptors))

    async def _ended(self, id: int) -> None:
        await self._recorder.until(lambda: id not in self.waiting, float("inf"))

    def _fetch(
        self,
        purpose: Purpose,
        target: str,
        suffix: str = "",
        *,
        patience_s: float = 0,
        half_close: bool = False,
    ) -> int:
        id = next(self._ids)
        label = "www" if self._settings.same_name else token_of(id)
        self.waiting[id] = request = Fetch(
            at=anyio.current_time(),
            id=id,
            purpose=purpose,
            host=f"{label}.{DOMAIN}" if target == BY_NAME else target,
            port=KNOCK_PORT if purpose == "knock" else WEB_PORT,
            path=f"/{purpose}/{token_of(id)}{suffix}",
            timeout_s=round((patience_s or self._bounds.request_s) + self.slowness_s, 3),
            half_close=half_close,
        )
        self._recorder.emit(request)
        self._world.device.tell_probe(request)
        return id

    def _on_event(self, event: Event) -> None:
        match event:
            case ProgramStarted():
                self.mode = event.mode
            case Served() if event.place in self._world.peers:
                self._served_by[event.token] = event.place
            case Fetched() if event.id in self.waiting:
                request, peer = self.waiting.pop(event.id), self._served_by.pop(token_of(event.id), None)
                worked = event.outcome == "complete" and peer is not None
                if request.purpose == "knock":
                    self._knock_worked |= worked
                elif request.purpose == "page" and request.at >= self.score.since:
                    self.score.ended += 1
                    if worked and peer:
                        self.score.worked[target_of(request)] += 1
                        self.score.peers.add(peer)
