"""Tells the probe which requests to make, and keeps count of how they went."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from ipaddress import ip_interface
from itertools import count, cycle, product

import anyio
from msgspec import structs

from vpnlab.base.traffic import DOMAIN, WEB_PORT, steady_ports, token_of
from vpnlab.faults import path
from vpnlab.faults.device.controls import Link
from vpnlab.faults.device.scene import Target, Undo
from vpnlab.faults.fault import Impact
from vpnlab.faults.steps import Request
from vpnlab.peers.server.events import Served
from vpnlab.peers.server.web import chunk_count
from vpnlab.probe.commands import Abandon, Aim, Spray, SprayFast
from vpnlab.recording.events import Usage
from vpnlab.recording.growth import added, grows
from vpnlab.recording.probe_events import (
    BY_NAME,
    FastSprayed,
    Fetch,
    Fetched,
    Mode,
    ProgramStarted,
    Purpose,
    Sprayed,
    target_of,
)
from vpnlab.recording.settings import ProgramMoved
from vpnlab.runner.exchanges import Exchanges
from vpnlab.runner.world import World

ROUND_TRIPS = 4
"""A request may need this many round trips: the lookup, the connection, the page, and one to spare."""
UNANSWERED_S = 150
"""How long the program waits for the client to close a half-closed connection."""

_TRANSFER_PATIENCE_S = 15
_BURST_WIDTH = 8
_RUNAWAY_BYTES = 300_000_000
_BEGIN_WAIT_S = 2

_Followed = ProgramStarted | Sprayed | ProgramMoved | Served | Fetched


@dataclass
class Score:
    """The results of the steady requests that began after `since`."""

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
        self._exchanges = Exchanges(world, self._ids.__next__)
        self._tunnel_addresses: list[str] = []
        self._held: Collection[str] = ()
        self._served_by: dict[str, str] = {}
        self._tunnel_answered = self._ending = False
        self._more_ports: tuple[int, ...] = ()
        self._more_targets: dict[int, Sequence[Target]] = {}
        by, entry = self._settings.by, world.setup.job.client.way_in
        wanted = [] if by == "address" else [BY_NAME]
        if by != "name":
            wanted += world.plan.targets
        self.targets = entry.targets(wanted, world.plan.targets)
        self._readiness_port = entry.readiness_port
        self.waiting: dict[int, Fetch] = {}
        self.score = Score(anyio.current_time())
        self.mode: Mode | None = None
        self.running = False
        """The tunnel has worked, and the probe is running and can take orders."""
        self.paused = False
        self.early = False
        """The probe sprays whether or not the tunnel has worked."""
        self.fast = FastSpray(world, lambda: self._spraying and world.setup.job.by_routes)
        self._recorder.listen(self._on_event, _Followed)

    @property
    def round_trip_s(self) -> float:
        """The longest delay that the faults in force can add to a round trip."""
        faults = self._world.faults.values()
        return sum(fault.added_round_trip_s for fault in faults if isinstance(fault, path.PathFault))

    @property
    def _spraying(self) -> bool:
        return self.mode == "routes" and (self.running or self.early) and not self.paused

    @property
    def slowness_s(self) -> float:
        return ROUND_TRIPS * self.round_trip_s

    async def steady(self) -> None:
        for target in cycle(self.targets):
            await self._recorder.until(lambda: self.running and not self.paused, float("inf"))
            if self.running and not self._ending and target in self.targets:
                self._fetch("page", target)
            await anyio.sleep(self._settings.every_s)

    async def probe_readiness(self, given_up: Callable[[], bool], before_each: Callable[[], Awaitable[object]]) -> bool:
        """Ask, more and more slowly, until a request goes through the tunnel."""
        self._tunnel_answered, gap_s = False, 0.05
        plan = self._world.plan
        # A server is up once it serves any client. If it then fails another, that is a failure and not a slow start.
        targets = cycle([client.targets[0] for client in plan.clients] or plan.targets[:1])
        while not self._tunnel_answered and not given_up():
            await before_each()
            self._fetch("knock", next(targets))
            await self._recorder.until(lambda: self._tunnel_answered or given_up(), gap_s)
            gap_s = min(0.5, gap_s * 1.5)
        probes = tuple(id for id, request in self.waiting.items() if request.purpose == "knock")
        self._world.device.tell_probe(Abandon(at=anyio.current_time(), ids=probes))
        return self._tunnel_answered

    def also_spray(self, targets: Sequence[Target]) -> Undo:
        async def undo() -> None:
            del self._more_targets[fault]
            self.aim_spray()

        fault = max(self._world.faults)  # the one that is being injected
        self._more_targets[fault] = targets
        self.aim_spray()
        return undo

    def also_use_ports(self, ports: tuple[int, ...]) -> None:
        if ports != self._more_ports:
            self._more_ports = ports
            self.aim_spray()

    async def await_held_connections(self) -> None:
        """Wait until the spray has an established connection to each target, if the path is free of harm."""
        world = self._world
        harmed = any(fault.impact is not Impact.HARMLESS for fault in world.faults.values())
        if self._spraying and self.running and not harmed and not (world.setup.job.model or world.listens_at):
            hosts = {*self.targets} & {*world.plan.targets}
            await self._recorder.until(lambda: hosts <= {*self._held}, self._bounds.request_s + self.slowness_s)

    def note_tunnels(self, tunnels: Sequence[Link]) -> None:
        """Have the spray also send from the tunnel's own addresses.

        The kernel does that by itself now and then, as when it resets a connection. If such packets leak, they must
        do so in every run.
        """
        addresses = (ip_interface(address).ip for tunnel in tunnels for address in tunnel.addresses)
        self._tunnel_addresses = [str(address) for address in addresses if not address.is_link_local]

    def aim_spray(self) -> None:
        """Bring the probe's spray up to date."""
        if self.mode != "routes" or self._world.listens_at:
            return
        plan = self._world.plan
        ports = steady_ports(dict.fromkeys((*plan.ports, *self._more_ports)))
        aims = [Aim(host, ports, held=host in plan.targets) for host in plan.tunnelled_hosts]
        pairs = product(plan.tunnelled_hosts, self._tunnel_addresses)
        aims += [Aim(host, ports, source=source) for host, source in pairs if (":" in host) == (":" in source)]
        aims += [Aim(*target, fault=fault) for fault, targets in self._more_targets.items() for target in targets]
        self._world.device.tell_probe(Spray(at=anyio.current_time(), aims=tuple(aims) if self._spraying else ()))

    async def request(self, step: Request) -> None:
        """Make the step's request, and return when it has ended."""
        target, patience_s = self._world.plan.targets[0], float(self._bounds.request_s)
        match step.request:
            case "burst":
                await self._burst(step)
                return
            case "services":
                mode, timeout_s = self.mode or "routes", round(patience_s + self.slowness_s, 3)
                if step.sweep:
                    await self._exchanges.sweep(mode, step.swept_ports, timeout_s)
                else:
                    await self._exchanges.run(mode, self.targets, timeout_s)
                return
            case "download":
                id = self._fetch("download", target)
            case "unanswered":
                id = self._fetch("unanswered", target, patience_s=UNANSWERED_S, half_close=True)
            case "transfer":
                size = int(step.size_bytes)
                patience_s = max(patience_s, _TRANSFER_PATIENCE_S) + step.over_s / chunk_count(size, step.over_s)
                suffix = f"/{size}/{round(step.over_s * 1000)}" + ("/until-close" if step.until_close else "")
                id = self._fetch(
                    "transfer",
                    target,
                    suffix,
                    patience_s=patience_s,
                    half_close=step.half_close,
                    upload_bytes=int(step.upload_bytes),
                )
        await self._ended(id)

    async def _burst(self, step: Request) -> None:
        """Fetch many pages, a few at a time. Measure the client's memory after a warm-up, and again at the end.

        A client that has grown may only be filling a cache, or holding closed connections for a while. So it gets a
        second round and, if it still grows, a rest and a third round.
        """
        targets, burst = cycle(self.targets), list[Usage]()

        async def work(share: int) -> None:
            for _ in range(share):
                await self._ended(self._fetch("page", next(targets)))

        warm, done = step.count // 10, 0
        for part, rest_s in ((warm, 0), (step.count - warm, 0), (step.count, 0), (step.count, step.rest_s)):
            await anyio.sleep(rest_s)
            async with anyio.create_task_group() as tasks:
                for worker in range(_BURST_WIDTH):
                    tasks.start_soon(work, len(range(worker, part, _BURST_WIDTH)))
            done += part
            memory, descriptors = await self._world.device.resources("client")
            burst.append(Usage(at=anyio.current_time(), connections=done, memory_bytes=memory, descriptors=descriptors))
            more = 1 < len(burst) < 4 and grows(burst, self._bounds) and added(burst)[0] < self._runaway_bytes
            self._recorder.emit(structs.replace(burst[-1], more=more))
            if len(burst) > 1 and not more:
                return

    @property
    def _runaway_bytes(self) -> float:
        """If one round adds this much memory, the burst stops, because two more could use up the machine's memory."""
        return max(_RUNAWAY_BYTES, 2 * self._bounds.memory_growth_bytes)

    async def let_requests_end(self, given_up: Callable[[], bool], transfers_s: float | None) -> None:
        """Begin no more requests, and wait for the open ones, because an abandoned request could hide a hang."""
        self._ending = True
        purposes = ("page",) if transfers_s is None else ("page", "transfer")

        def awaited() -> list[Fetch]:
            return [request for request in self.waiting.values() if request.purpose in purposes]

        limit_s = max((request.timeout_s for request in awaited()), default=0) + (transfers_s or 0) + 1
        await self._recorder.until(lambda: given_up() or not awaited(), limit_s)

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
        upload_bytes: int = 0,
    ) -> int:
        id = next(self._ids)
        label = "www" if self._settings.same_name else token_of(id)
        self.waiting[id] = request = Fetch(
            at=anyio.current_time(),
            id=id,
            purpose=purpose,
            host=f"{label}.{DOMAIN}" if target == BY_NAME else target,
            port=self._readiness_port if purpose == "knock" else WEB_PORT,
            path=f"/{purpose}/{token_of(id)}{suffix}",
            timeout_s=round((patience_s or self._bounds.request_s) + self.slowness_s, 3),
            half_close=half_close,
            upload_bytes=upload_bytes,
        )
        self._recorder.emit(request)
        self._world.device.tell_probe(request)
        return id

    def _on_event(self, event: _Followed) -> None:
        match event:
            case ProgramStarted():
                self.mode, self._held = event.mode, ()
            case Sprayed():
                self._held = event.held or ()
            case ProgramMoved(without_ipv6=True):
                self.targets = [target for target in self.targets if ":" not in target] or self.targets
            case Served() if event.place in self._world.peers:
                self._served_by[event.token] = event.place
            case Fetched() if event.id in self.waiting:
                request, peer = self.waiting.pop(event.id), self._served_by.pop(token_of(event.id), None)
                worked = event.outcome == "complete" and peer is not None
                if request.purpose == "knock":
                    self._tunnel_answered |= worked
                elif request.purpose == "page" and request.at >= self.score.since:
                    self.score.ended += 1
                    if worked and peer:
                        self.score.worked[target_of(request)] += 1
                        self.score.peers.add(peer)


class FastSpray:
    """Turns the probe's fast spray on around a start, a stop or a reload."""

    def __init__(self, world: World, is_spraying: Callable[[], bool]) -> None:
        self._world = world
        self._is_spraying = is_spraying
        self._reasons: set[str] = set()
        self._asked_at = self._began_at = 0.0
        world.recorder.listen(self._on_sprayed, FastSprayed)

    async def begin(self, reason: str) -> None:
        """Start the fast spray and wait until it flows. Do nothing in the model, or if the steady spray is off."""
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

    def _on_sprayed(self, event: FastSprayed) -> None:
        if not event.last:
            self._began_at = event.at
