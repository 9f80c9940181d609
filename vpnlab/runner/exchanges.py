"""Carries out the step `request = "services"`: the probe exchanges one message with each of many services."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from ipaddress import ip_network

import anyio
from msgspec import structs

from vpnlab.clients.entries import ENTRIES
from vpnlab.faults.steps import SWEEP_GAP_S, Request
from vpnlab.peers.addresses import IPNetwork, is_name
from vpnlab.peers.server.echo import Endpoint
from vpnlab.recording.exchange_events import Exchange, Exchanged, ExchangeOutcome, ExchangesPlanned, Service, Transport
from vpnlab.recording.probe_events import Mode
from vpnlab.runner.client_settings.collect import Settings, client_settings
from vpnlab.runner.client_settings.named import health_checks_in, named_in
from vpnlab.runner.device import IMAGE_ROOT
from vpnlab.runner.loaded_routes import singled_out, untriable_selectors
from vpnlab.runner.services import choose_services, sweep_services
from vpnlab.runner.world import World

_LONGEST_S = 30
_SERVERS_AT_ONCE = 128
_WINDOW = 8
_SLOT_S = 0.25
"""At most `_WINDOW` exchanges that are younger than this may be open, so that no queue on the way overflows."""
_GAP_S = 0.002
"""The pause between exchanges. Without it, a capture could meet more kinds of packet than it can list."""
_MOST_REPEATS = 32
_PEER_PORT = 51820


def longest_s(step: Request) -> float:
    """Return about how long the step takes if nothing is answered, apart from the timeouts of two requests."""
    return _LONGEST_S + step.most_swept * (SWEEP_GAP_S + _SLOT_S / _WINDOW)


async def serve_health_checks(world: World) -> None:
    """Let the names of the client's health checks lead to the outside host. wg-quick and our clients make none."""
    job = world.setup.job
    if not (job.starts_wg_quick or job.own_module or job.model):
        settings = await client_settings(job, world.device.read_file)
        world.other_names |= health_checks_in(settings.text) - {each.name for each in world.plan.relay_addresses}


class Exchanges:
    def __init__(self, world: World, next_id: Callable[[], int]) -> None:
        """The probe needs ids that differ from those of its requests, so both come from `next_id`."""
        self._world = world
        self._next_id = next_id
        self._rounds = itertools.count(1)
        self._texts: list[str] = []
        """The settings at each round. A client may rewrite them, and what an outage has lost must be tried again."""
        self._open: dict[int, anyio.Event] = {}
        self._outcomes: dict[int, ExchangeOutcome] = {}
        world.recorder.listen(self._on_exchanged, Exchanged)

    async def run(self, mode: Mode, targets: Collection[str], timeout_s: float) -> None:
        """Return when every exchange has ended."""
        world = self._world
        settings = await self._read_settings()
        loaded = await world.device.outline_rules()
        routed = singled_out(loaded, world.plan, world.uplink.name)
        named = named_in("\n".join([*routed, *self._texts]))
        services = choose_services(
            world.plan,
            targets=targets,
            transports=self._carried(mode),
            by_proxy=mode != "routes",
            named=named,
            on_link=await self._on_link(),
            round_number=next(self._rounds),
        )
        world.other_names |= {name for each in services for name in (each.host, each.server_name) if name}
        await world.serve_echoes(dict.fromkeys(self._endpoints(services)))
        world.recorder.emit(
            ExchangesPlanned(
                at=anyio.current_time(),
                count=len(services),
                left_out=named.beyond_limit,
                cut_files=settings.cut_files,
                unread_files=settings.unread_files,
                untriable=(*named.untriable, *dict.fromkeys(untriable_selectors(loaded, world.uplink.name))),
                routed_ports=tuple(port for port in named.routed_ports if port != world.setup.config.listen_port),
            )
        )
        sent = await self._send([(self._as_served(each), None) for each in services], timeout_s)
        await self._send([(each.service, each.id) for each in self._lost_singly(sent)[:_MOST_REPEATS]], timeout_s)

    async def sweep(self, mode: Mode, ports: Collection[int], timeout_s: float) -> None:
        """Like `run`, but with a fixed sample. The answers only set the pace, so TCP may meet a closed port."""
        world = self._world
        services = sweep_services(world.plan, ports, transports=self._carried(mode), on_link=await self._on_link())
        served = [(x.transport, (x.host, x.port)) for x in services if x.transport == "udp" or x.port == 443]
        for start in range(0, len(served), _SERVERS_AT_ONCE):  # All at once would hold up the relay.
            await world.serve_echoes(served[start : start + _SERVERS_AT_ONCE])
        world.recorder.emit(ExchangesPlanned(at=anyio.current_time(), count=len(services), left_out=0))
        await self._send([(each, None) for each in services], timeout_s, SWEEP_GAP_S)

    def _carried(self, mode: Mode) -> Collection[Transport]:
        return ENTRIES["server" if self._world.listens_at else mode].carries

    async def _on_link(self) -> list[IPNetwork]:
        links = (await self._world.device.snapshot()).links.values()
        return [ip_network(address, strict=False) for link in links for address in link.addresses]

    async def _read_settings(self) -> Settings:
        job, device = self._world.setup.job, self._world.device
        if job.image:
            job = replace(job, image=structs.replace(job.image, root=IMAGE_ROOT))
        settings = await client_settings(job, device.read_file, await device.running())
        self._texts.append(settings.text)
        return settings

    def _lost_singly(self, sent: list[Exchange]) -> list[Exchange]:
        """Return the exchanges that got no answer from a host which answered others.

        Each is a failure in any case. A repeat only tells whether to name that failure after its port.
        """
        answered = (each.service for each in sent if self._outcomes[each.id] == "complete")
        ways = {(each.transport, each.host) for each in answered if each.form != "dns"}
        lost = (each for each in sent if each.service.required and self._outcomes[each.id] == "timeout")
        return [each for each in lost if (each.service.transport, each.service.host) in ways]

    async def _send(
        self, services: list[tuple[Service, int | None]], timeout_s: float, gap_s: float = _GAP_S
    ) -> list[Exchange]:
        """Make an exchange with each service. Beside each is the id of the exchange that it repeats, if any."""
        world, slots, sent = self._world, anyio.Semaphore(_WINDOW), list[Exchange]()

        async def exchange(service: Service, repeats: int | None) -> None:
            at, id = anyio.current_time(), self._next_id()
            sent.append(order := Exchange(at=at, id=id, service=service, timeout_s=timeout_s, repeats=repeats))
            self._open[order.id] = ended = anyio.Event()
            world.recorder.emit(order)
            world.device.tell_probe(order)
            with anyio.move_on_after(_SLOT_S):
                await ended.wait()
            slots.release()
            await ended.wait()

        async with anyio.create_task_group() as tasks:
            for service, repeats in services:
                await slots.acquire()
                tasks.start_soon(exchange, service, repeats)
                await anyio.sleep(gap_s)
        return sent

    def _endpoints(self, services: Collection[Service]) -> Iterator[Endpoint]:
        """Yield where the messages may arrive. A client may dial the server name in place of the address."""
        for service in services:
            if service.transport != "ping":
                own = [] if is_name(service.host) else [service.host]
                yield from ((service.transport, (host, service.port)) for host in own + self._world.plan.web_addresses)

    def _as_served(self, service: Service) -> Service:
        """Require no echo from the UDP port that a wireguard-go peer holds on all its addresses."""
        taken = self._world.setup.job.peer == "wireguard-go" and (service.transport, service.port) == (
            "udp",
            _PEER_PORT,
        )
        return structs.replace(service, required=False) if taken else service

    def _on_exchanged(self, event: Exchanged) -> None:
        if event.id in self._open:
            self._outcomes[event.id] = event.outcome
            self._open.pop(event.id).set()
