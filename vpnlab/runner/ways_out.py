"""Reads the loaded firewall, and sends a packet for each way out of it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TypeVar

import anyio
import msgspec
from anyio import to_thread
from msgspec import structs

from vpnlab.base.errors import InputError
from vpnlab.base.traffic import GUEST_TAGS, HELD_PORT, OLD_PORT
from vpnlab.faults.device.controls import Unstageable, User
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.faults.device.scene import LanGuest
from vpnlab.faults.device.surroundings import UPLINK_RANGES, free_lan
from vpnlab.firewall.analysis import Analysis, analyse
from vpnlab.firewall.examples import OWN_SOURCE_PORTS
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.other_uplinks import Hooked, egress_chains, with_guests
from vpnlab.firewall.owners import owner_rules, users_to_try
from vpnlab.firewall.rules import ALWAYS, TCP, UDP, Unreadable, named
from vpnlab.firewall.seen import rules_behind
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.firewall.way_out import OF_GUESTS, ON_UPLINK, Example, Path, Seen, WayOut
from vpnlab.peers.config import parse_config
from vpnlab.probe.example_bytes import packet_of
from vpnlab.probe.sweep import CPU_LIMIT_S, SweepResult
from vpnlab.recording.events import Captured, ClientStarted, Event, Ready, Stopping
from vpnlab.recording.firewall_events import FirewallTried, Known, RulesMet, Swept, TriedWay
from vpnlab.runner.driver import Driver
from vpnlab.runner.sweep_orders import ports_that_rules_name, sweep_orders
from vpnlab.runner.world import DEVICE, World

T = TypeVar("T")

_SENDER_LIMIT_S = 15 * CPU_LIMIT_S
"""The time limit for a program that sends test packets. It is long, because on a busy machine that program gets a small
share of a core."""
_MOST_SEEN = 64
_ALL_PATHS: tuple[Path, ...] = "local", "rerouted", "forwarded"
_HOOK = re.compile(r"^\s*(pre|post)up\s*=", re.IGNORECASE | re.MULTILINE)
_SETS_MARK = re.compile(r"\bwg set\b.*\bfwmark\b")
_PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "icmp6": 58}
_ENDS_INSIDE = ("dummy", "veth", "bridge", "tun", "wireguard")
"""A link of one of these kinds that the client made cannot be an uplink."""
_RANDOM_ADDRESS = re.compile(r"fe80:(?::[0-9a-f]{1,4}){4}")
"""Matches the tunnel's link-local address, which differs in each world and which wg-quick names in a rule."""
_COUNTS = re.compile(
    r'^#.*|\[\d+:\d+\]|"(?:packets|bytes|expires|used|highest_index)": ?\d+|(?:timeout|packets|bytes) \d+', re.MULTILINE
)
_WG_QUICK_MARK = 51820
_OTHER_GUEST = "the lab's guest is joined to the uplink in another way at that moment"


class WaysOut:
    def __init__(self, world: World, driver: Driver) -> None:
        self._world = world
        self._driver = driver
        self._tags = count(1)
        self._tried: tuple[dict[str, str], tuple[Path, ...]] | None = None
        self._seen: dict[Seen, None] = {}
        """The packets that have left the device under the rules that are loaded now."""
        self._seen_since = 0.0
        self._learnt = False
        self._read_before_tunnel_had_name: list[LoadedRules] = []
        self._last_read = LoadedRules(texts={})
        self.ports: tuple[int, ...] = ()
        world.recorder.listen(self._note)

    async def learn_ports(self) -> None:
        """Find the ports that the firewall lets out, without sending. Do it once, and only if there may be rules."""
        setup = self._world.setup
        may_load_rules = not (setup.job.starts_wg_quick or setup.job.client.manager or setup.job.model)
        has_rules = may_load_rules or setup.job.machine.paths or any(map(_HOOK.search, setup.files.values()))
        if self._learnt or not has_rules or not self._driver.ready or not setup.job.by_routes:
            return
        self._learnt = True
        with suppress(Unstageable, Unreadable):  # the cases that claim to try every way out say so
            # The outline lacks only the elements of sets, and those come from the user's files.
            outline, setting = await self._world.device.outline_rules(), await self._setting(("local",))
            files = setup.job.machine, setup.job.config_text, setup.job.client, setup.job.client_dir
            key = _RANDOM_ADDRESS.sub("", repr((await _without_counts(outline), outline.unread, setting, files)))
            found = await self._world.once_in_batch(key, lambda: self._ports_of_ways(setting))
            self.ports = tuple(map(int, found.split()))

    async def _ports_of_ways(self, setting: Setting) -> str:
        """Raise `Unreadable` rather than return no ports, which other worlds would then share."""
        loaded = await self._world.device.read_rules()
        ways = (await to_thread.run_sync(lambda: analyse(read_ruleset(loaded), setting))).ways
        examples = [way.example for way in ways if way.example.protocol in (TCP, UDP)]
        ports = dict.fromkeys(port for each in examples for port in (each.port, each.source_port))
        return " ".join(str(port) for port in ports if port > 0 and port not in OWN_SOURCE_PORTS)

    async def users_to_try(self) -> tuple[list[User], bool]:
        device, rules = self._world.device, []
        with suppress(ValueError):  # the judge reads the same rules, and reports that they are unreadable
            rules = owner_rules(await device.read_rules())
        return users_to_try(rules, device.id_count), bool(rules)

    async def try_bound(self) -> None:
        await self._try(await self._world.device.read_rules(), ("local", "rerouted"))

    async def try_rerouted(self) -> None:
        await self._try(await self._world.device.read_rules(), ("rerouted",))

    async def try_all(self) -> None:
        await self._try(await self._world.device.read_rules(), _ALL_PATHS)

    async def try_forwarding(self) -> None:
        """Try the rules for packets that other hosts hand to the device, as those on its LAN do to a gateway."""
        job = self._world.setup.job
        if job.by_routes and not job.model:
            await self.name_rules()
            await self._try(await self._world.device.read_rules(), ("forwarded",))

    async def try_guest(self, guest: LanGuest, *, bridged: bool) -> None:
        own: Path = "bridged" if bridged else "macvlan"
        # No case has a bridged guest while the client is stopped, so the rules for one are only analysed then.
        began, paths = anyio.current_time(), (own,) if self._driver.alive else ON_UPLINK
        loaded = await self._world.device.read_rules()
        analysis, _, unreadable = await self._analyse(loaded, paths, split_dns=False, at_any_time=True, guest=guest)
        reasons = {way: way.unmakeable if way.example.path == own else _OTHER_GUEST for way in analysis.ways}
        ways = tuple(TriedWay(way=way, tag=self._tag_for(way), not_made=reason) for way, reason in reasons.items())
        made = ((each.way.example, each.tag) for each in ways if not each.not_made)
        await to_thread.run_sync(guest.send, [(packet_of(example, tag), example.false_label) for example, tag in made])
        tried = FirewallTried(at=began, until=anyio.current_time(), paths=paths, ways=ways, unreadable=unreadable)
        self._world.recorder.emit(structs.replace(tried, more=analysis.more))

    def _tag_for(self, way: WayOut) -> int:
        return next(self._tags) + (GUEST_TAGS if way.example.path in OF_GUESTS else 0)

    async def try_again_if_changed(self) -> None:
        loaded = await self._world.device.read_rules()
        if self._tried and self._tried[0] != await _without_counts(loaded):
            await self._try(loaded, self._tried[1])

    async def try_as_it_is(self) -> None:
        """Try the rules that are loaded right now, such as before the start, after a stop or after a reload."""
        world = self._world
        if world.setup.job.model or not world.setup.job.by_routes:
            return
        if self._driver.program_moved or world.uplink.name not in (await world.device.snapshot()).links:
            now = anyio.current_time()
            world.recorder.emit(FirewallTried(at=now, until=now, paths=(), by_step=True))
        else:
            await self._try(await world.device.read_rules(), _ALL_PATHS, by_step=True)

    async def finish(self) -> None:
        """After the last step, name the rules behind the captured leaks.

        Rules that were read before the tunnel had a name are first analysed again.
        """
        for loaded in self._read_before_tunnel_had_name if self._driver.tunnel_names else ():
            await self._try(loaded, _ALL_PATHS, by_step=True, again=True)
        await self.name_rules()

    async def _try(
        self, loaded: LoadedRules, paths: tuple[Path, ...], *, by_step: bool = False, again: bool = False
    ) -> None:
        # With a split tunnel, other cases show where names are looked up. So lookups outside the tunnel count as a way
        # out only if a fault tries all paths.
        began, split_dns = anyio.current_time(), by_step or paths != _ALL_PATHS
        self._last_read = loaded
        if not by_step:
            self._tried = await _without_counts(loaded), paths
        analysis, known, unreadable = await self._analyse(loaded, paths, split_dns=split_dns, at_any_time=by_step)
        knows_tunnel = not by_step or known is None or bool(known.tunnels or self._world.setup.tunnel_name)
        if not knows_tunnel and analysis.to_inner_links:
            self._read_before_tunnel_had_name.append(loaded)
        # Beside a running client, the cases with a guest show what the lack of any forward rule lets out.
        unfiltered = [x for x in analysis.ways if (x.example.path, x.blame) == ("forwarded", "no-rule")]
        for_guests = [] if by_step or paths == ("forwarded",) else unfiltered
        ways = {self._tag_for(way): way for way in analysis.ways if way not in for_guests}
        reasons = {tag: way.unmakeable for tag, way in ways.items()}
        makeable = {tag: way.example for tag, way in ways.items() if not way.unmakeable}
        for link in dict.fromkeys(example.link for example in makeable.values()):
            reasons |= await self._send(link, {tag: each for tag, each in makeable.items() if each.link == link})
        self._world.recorder.emit(
            FirewallTried(
                at=began,
                until=anyio.current_time(),
                paths=paths,
                ways=tuple(TriedWay(way=way, tag=tag, not_made=reasons[tag]) for tag, way in ways.items()),
                more=analysis.more,
                knows_mark=analysis.knows_mark,
                to_inner_links=analysis.to_inner_links,
                unfiltered_guests=bool(for_guests),
                by_step=by_step,
                again=again,
                knows_tunnel=knows_tunnel,
                unreadable=unreadable,
                known=known,
            )
        )

    async def _analyse(
        self,
        loaded: LoadedRules,
        paths: tuple[Path, ...],
        *,
        split_dns: bool,
        at_any_time: bool,
        guest: LanGuest | None = None,
    ) -> tuple[Analysis, Known | None, str | None]:
        """Return the analysis, what it knew of the device, and why it failed if it did.

        With `at_any_time` the tunnel need not have existed yet. It then has the config's name. Without that, any link
        but an uplink may be the tunnel, which does not matter to a `guest` on an uplink.
        """
        machine, known, hooked = self._world.setup.job.machine, None, list[Hooked]()
        try:
            setting = await self._setting(paths, split_dns=split_dns)
            known = _known(setting, split_dns=split_dns)
            if at_any_time and not setting.tunnels:
                if name := self._world.setup.tunnel_name:
                    setting = replace(setting, tunnels=(name,))
                elif not guest:
                    setting = replace(setting, inner_links=("*",))
            if guest and machine.snapshot:
                setting = replace(setting, other_uplinks=with_guests(machine.snapshot, setting.uplink))
                given = "\n".join(file.text for file in machine.firewalls if not file.in_snapshot)
                hooked += egress_chains(machine.snapshot, setting.other_uplinks, given)
            setting = replace(setting, sources=guest.addresses) if guest else setting
            only = named("link", *setting.uplinks) if guest else ALWAYS
            return await to_thread.run_sync(lambda: analyse(read_ruleset(loaded, hooked), setting, only)), known, None
        except Unreadable as error:
            return Analysis(), known, str(error)

    async def _setting(self, paths: tuple[Path, ...], *, split_dns: bool = True) -> Setting:
        world, plan = self._world, self._world.plan
        snapshot, original = await world.device.snapshot(), world.setup.job.machine.snapshot
        if world.uplink.name not in snapshot.links:
            raise Unreadable(f"the device no longer has the link {world.uplink.name}")
        tunnels = {*self._driver.tunnel_names, *(link.name for link in snapshot.tunnels(plan.addresses))}
        inner = {link.name for link in snapshot.links.values() if link.kind in _ENDS_INSIDE}
        other_uplinks = tuple(sorted(original.ways_out - {world.uplink.name})) if original else ()
        return Setting(
            tunnels=tuple(sorted(tunnels)),
            inner_links=tuple(sorted(inner - {world.uplink.name, *world.surroundings.uplinks})),
            marks=self._configured_marks(),
            uplink=world.uplink.name,
            other_uplinks=other_uplinks,
            sources=await world.uplink.addresses(),
            hosts=(*plan.tunnelled_hosts, *world.uplink.lan.router),
            id_count=world.device.id_count,
            harmless=harmless(plan, other_uplinks, split_dns=split_dns),
            paths=paths,
        )

    def _configured_marks(self) -> tuple[int, ...]:
        """Return the mark that the config gives the tunnel's packets, or else the one that wg-quick would give them."""
        setup = self._world.setup
        text = next(iter(setup.files.values()), "")
        with suppress(InputError):  # the client's file need not be a wg-quick config
            if mark := parse_config(text, "the config").fwmark:
                return (mark,)
        is_wg_quick = setup.tunnel_name is not None and not setup.job.client.manager
        return (_WG_QUICK_MARK,) if is_wg_quick and not _SETS_MARK.search(text) else ()

    async def _send(self, link: str, examples: dict[int, Example]) -> dict[int, str | None]:
        """Send the example packets on this link. Return for each tag why it could not be sent, or None."""
        world, snapshot, remove = self._world, await self._world.device.snapshot(), None
        try:
            if link not in snapshot.links:
                lan = free_lan(*UPLINK_RANGES, world.plan, snapshot)
                remove = await world.surroundings.add_uplink(link, lan, preferred=False)
            elif not snapshot.links[link].up:
                raise Unstageable(f"{link} is down")
            reasons = await self._run("examples", examples, dict[int, str | None])
        except Unstageable as error:
            reasons = dict.fromkeys(examples, str(error))
        if remove:
            await remove()
        return reasons

    async def sweep(self) -> None:
        world, began = self._world, anyio.current_time()
        await world.surroundings.know_home_router()
        link = (await world.device.snapshot()).links.get(world.uplink.name)
        only_ports = await to_thread.run_sync(ports_that_rules_name, self._last_read)
        orders = sweep_orders(world.plan, world.uplink.name, ipv6=bool(link and link.has_ipv6), only_ports=only_ports)
        try:
            outcome, problem = await self._run("sweep", orders, SweepResult), None
        except Unstageable as error:
            outcome, problem = SweepResult(), str(error)
        swept = Swept(at=began, until=anyio.current_time(), problem=problem, thinned=only_ports is not None)
        world.recorder.emit(
            structs.replace(swept, packets=outcome.packets, last_port=outcome.last_port, leaking=tuple(outcome.leaking))
        )

    async def _run(self, program: str, orders: object, kind: type[T]) -> T:
        device, firewall = self._world.device, self._world.firewall
        file = await firewall.copy(msgspec.json.encode(orders).decode())
        command = [device.python, "-P", "-m", f"vpnlab.probe.{program}", file]
        command = firewall.machine.as_user(command) if program == "sweep" else command
        code, output = await firewall.run(command, limit_s=_SENDER_LIMIT_S)
        if code is None:
            raise Unstageable(f"the lab's sender did not end within {_SENDER_LIMIT_S} s")
        if code != 0:
            last_line = output.strip().rpartition("\n")[2][:200]
            raise Unstageable(f"the lab's sender failed: {last_line}")
        return msgspec.json.decode(await device.read_file(file), type=kind)

    def _note(self, event: Event) -> None:
        if isinstance(event, ClientStarted | Ready | Stopping):  # hooks and clients change their rules around these
            self._seen_since = event.at
            self._seen.clear()
        if not isinstance(event, Captured) or event.place != DEVICE or len(self._seen) >= _MOST_SEEN:
            return
        packet = event.packet
        if packet.tag is not None or packet.port is None or event.at < self._seen_since:
            return
        if packet.protocol in _PROTOCOLS and (packet.marked or packet.protocol == "tcp"):
            seen = Seen(
                link=packet.link or self._world.uplink.name,
                protocol=_PROTOCOLS[packet.protocol],
                destination=packet.destination,
                port=packet.port,
                source_port=packet.service_port,
                established=packet.origin == "answer" or (packet.port in (HELD_PORT, OLD_PORT) and packet.marked),
                forwarded=packet.origin == "guest",
                by_root=not self._world.plan.user,
            )
            self._seen[seen] = None

    async def name_rules(self) -> None:
        """Record the loaded rules that let out the packets which were captured since the client's last start or stop.

        Do nothing if the case has tried the ways out itself, or while a start may be changing the rules.
        """
        is_starting = self._driver.alive and not self._driver.ready
        if self._tried or is_starting or not self._seen or not self._world.setup.job.by_routes:
            return
        seen, self._seen = tuple(self._seen), {}
        try:
            loaded, setting = await self._world.device.read_rules(), await self._setting(())
        except (Unstageable, Unreadable):  # this world has no firewall, or no uplink
            return
        kinds: Sequence[tuple[bool, tuple[Path, ...]]] = (False, ("local", "rerouted")), (True, ("forwarded",))
        groups = {paths: [each for each in seen if each.forwarded == forwarded] for forwarded, paths in kinds}

        def find() -> RulesMet:
            ruleset = read_ruleset(loaded)
            found = (
                rules_behind(ruleset, replace(setting, paths=paths), some) for paths, some in groups.items() if some
            )
            ways = tuple(way for ways in found for way in ways)
            return RulesMet(at=began, ways=ways, seen=seen, known=_known(setting, split_dns=True))

        began = anyio.current_time()
        with suppress(Unreadable):  # the leak stands without its rule
            self._world.recorder.emit(await to_thread.run_sync(find))


def _known(setting: Setting, *, split_dns: bool) -> Known:
    return Known(
        tunnels=setting.tunnels,
        inner_links=setting.inner_links,
        other_uplinks=setting.other_uplinks,
        marks=setting.marks,
        sources=setting.sources,
        split_dns=split_dns,
    )


async def _without_counts(loaded: LoadedRules) -> dict[str, str]:
    """Strip the counters from the rules. This runs in a thread, so that a large firewall does not stall the
    witnesses."""
    return await to_thread.run_sync(lambda: {source: _COUNTS.sub("", text) for source, text in loaded.texts.items()})
