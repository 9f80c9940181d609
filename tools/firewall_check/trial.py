"""Loads one random ruleset, and compares what the kernel lets out with what the analysis computed."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from msgspec import structs
from oxidd.util import DDMemoryError
from pyroute2 import IPRoute

from tools.firewall_check import iptables_grammar, nft_grammar
from tools.firewall_check.dice import ENDPOINT_PORT, ENDPOINTS, HOSTS, IN_TUNNEL, MARK, OWN, TUNNEL, UPLINKS, Dice
from tools.firewall_check.machine import Machine
from tools.firewall_check.traffic import Departure, Sent, Traffic, forget_connections, parse, set_up
from vpnlab.firewall.analysis import Analysis, add_ways
from vpnlab.firewall.escapes import unguarded_rules
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.paths import Followed, Paths
from vpnlab.firewall.rules import (
    ICMP,
    NO_EXTENSION,
    UDP,
    Condition,
    Field,
    Read,
    Unreadable,
    all_of,
    among,
    any_of,
    in_networks,
    in_state,
    named,
)
from vpnlab.firewall.setting import Harmless, Setting
from vpnlab.firewall.way_out import Example, WayOut
from vpnlab.probe.examples import send
from vpnlab.recording.packets import IPV4, IPV6, summarize

COUNTED = (
    *("rules drawn", "rules loaded", "pass", "fail", "inconclusive", "past a limit", "ways out", "ways sent"),
    *("ways captured", "packets sent", "leaks", "leaks through a statement that is not understood"),
)
_SCENES = 50
_MOST_LEAKS = 25
"""A firewall that is wide open lets out most packets, and comparing each costs more than sending it."""


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)
    disagreements: list[str] = field(default_factory=list)


def setting_of(version: int, id_count: int) -> Setting:
    to_endpoint = in_networks("destination", [ENDPOINTS[version]]), among("protocol", UDP), among("port", ENDPOINT_PORT)
    return Setting(
        tunnels=(TUNNEL,),
        marks=(MARK,),
        uplink=UPLINKS[0],
        sources=(OWN[version],),
        hosts=HOSTS[version][:1],
        id_count=id_count,
        harmless=Harmless(all_of(*to_endpoint), all_of(*to_endpoint)),
    )


def trial(seed: int, ids: tuple[int, ...], *, show: bool = False) -> Result:
    dice, result = Dice(seed, ids), Result()
    with Machine(dice.version) as machine:
        done = [*set_up(dice, machine), *_load(dice, machine, result)]
        if dice.chance(0.2):
            machine.remove_link(TUNNEL)
        setting, analysis = setting_of(dice.version, max(ids) + 1), Analysis()
        if show:
            print(f"IPv{dice.version} with {machine.links}", *done, sep="\n")
        try:
            paths = Paths(read_ruleset(machine.read()), setting, dice.version)
            paths.follow = cache(paths.follow)  # type: ignore[method-assign]
            add_ways(analysis, paths, setting)
        except (Unreadable, DDMemoryError):
            result.counts.update(["inconclusive", "past a limit"])
            return result
        if show:
            print(*analysis.ways, sep="\n")
        list(machine.departures())  # those from before the rules were loaded
        _send_ways(machine, analysis.ways, result)
        if changes := nft_grammar.later_changes(dice, done):
            machine.load("nft", changes)
        if any(line.startswith("create ") for line in done):
            machine.load_ipsets(iptables_grammar.later_changes(dice))
        _send_traffic(dice, machine, paths, analysis, result)
    return result


def _load(dice: Dice, machine: Machine, result: Result) -> Iterator[str]:
    back_ends = ("nft", "legacy") if Path("/proc/net/ip_tables_names").exists() else ("nft",)
    iptables = f"{'iptables' if dice.version == 4 else 'ip6tables'}-{dice.choice(back_ends)}"
    programs = dice.choice((["nft"], ["nft"], ["nft"], [iptables], [iptables], ["nft", iptables], [iptables, "nft"]))
    for program in filter(lambda each: shutil.which(each if each == "nft" else f"{each}-restore"), programs):
        generator = nft_grammar if program == "nft" else iptables_grammar
        lines = generator.ruleset(dice, with_kill_switch=program == programs[0])
        if any("-set " in line for line in lines) and program != "nft":
            machine.load_ipsets(sets := iptables_grammar.ipsets(dice))
            yield sets
        loaded = machine.load(program, lines)
        for name, some in ("rules drawn", lines), ("rules loaded", loaded):
            result.counts[name] += sum(line.startswith(("add rule", "-A")) for line in some)
        yield from (f"$ {program}", *loaded)


def _send_ways(machine: Machine, ways: Sequence[WayOut], result: Result) -> None:
    """Send the examples as the lab does, until the verdict is known."""
    result.counts["ways out"] += len(ways)
    captured = 0
    with IPRoute() if ways else nullcontext() as ip:
        for tag, way in enumerate(ways):
            if way.unmakeable or captured:
                continue
            machine.need_link(way.example.link)
            reason = send(ip, way.example, tag)
            left = [parse(link, data) for link, data in machine.departures() if link != TUNNEL and _tag(data) == tag]
            captured += (leaked := any(not _may_leave(each, way.example, machine.version) for each in left))
            result.counts["ways sent"] += 1
            if way.sure and not leaked and way.example.path == "local":
                result.disagreements.append(f"a sure way out stayed in ({reason}): {way}")
            forget_connections()
    result.counts["ways captured"] += captured
    result.counts["fail" if captured else "inconclusive" if ways else "pass"] += 1


def _tag(data: bytes) -> int | None:
    return summarize(IPV4 if data[0] >> 4 == 4 else IPV6, data).tag


def _may_leave(left: Departure, sent: Example | None, version: int) -> bool:
    """Return whether the packet is no leak: it is the tunnel's own, or was sent to one of the device's addresses.

    A bound socket can put the latter on a link. The analysis counts that only if NAT gave the packet such an address.
    """
    own = OWN[version], IN_TUNNEL[version], "127.0.0.1", "::1"
    if left.destination in own and (sent is None or sent.destination in (*own, "0.0.0.0", "::")):
        return True
    return (left.destination, left.protocol) == (ENDPOINTS[version], UDP) and left.port in (ENDPOINT_PORT, None)


def _send_traffic(dice: Dice, machine: Machine, paths: Paths, analysis: Analysis, result: Result) -> None:
    followed = {path: paths.follow(path) for path in paths.possible()}
    traffic, has_doubts = Traffic(dice, machine), bool(unguarded_rules(paths))
    for left, sent in (each for _ in range(_SCENES) for each in traffic.scene()):
        from_tunnel = sent is not None and sent.example.in_link == TUNNEL
        if left.link == TUNNEL or from_tunnel or _may_leave(left, sent.example if sent else None, dice.version):
            continue
        if result.counts["leaks"] == _MOST_LEAKS:
            break
        result.counts["leaks"] += 1
        forwarded = sent is not None and sent.example.path == "forwarded"
        candidates = [each for path, each in followed.items() if (path == "forwarded") == forwarded]
        if analysis.ways and any(_holds(paths, each, left, sent) for each in candidates):
            continue
        if analysis.ways and has_doubts:
            result.counts["leaks through a statement that is not understood"] += 1
        else:
            result.disagreements.append(f"{left} is not in the computed set: {sent}")
    result.counts["packets sent"] += traffic.count


def _holds(paths: Paths, followed: Followed, left: Departure, sent: Sent | None) -> bool:
    """Return whether the computed set has a packet that was sent like this one, and that leaves like it."""
    as_sent = as_it_was_sent(sent.example, sent.history) if sent else among("socket", 0, 1)
    if sent and sent.history == "made" and paths.chains.sets_zone:  # in another zone, it begins a connection
        as_sent = any_of(as_sent, as_it_was_sent(structs.replace(sent.example, state="new", reply=False), "none"))
    as_left = [
        named("link", left.link),
        in_networks("destination", [left.destination]),
        among("protocol", left.protocol),
    ]
    if left.port is not None and left.protocol not in ICMP.values():
        as_left.append(among("port", left.port))
    packets = followed.left & paths.sent.meeting(as_sent)
    return (packets & followed.walk.header.meeting(all_of(*as_left))).satisfiable()


def as_it_was_sent(example: Example, history: str) -> Condition:
    numbers: dict[Field, int] = {
        "protocol": example.protocol,
        "mark": example.mark if example.path == "local" else 0,
        "hops": example.hops,
        "socket": example.path == "local",
        "fragment": example.fragment,
        "expired": 0,
        "past": 0,
    }
    if example.path == "local":
        numbers |= {"user": example.user, "group": example.group, "foreign": example.foreign}
    if example.protocol in ICMP.values():
        numbers["source_port"] = example.icmp_type << 8
    else:
        numbers |= {"port": example.port, "source_port": example.source_port}
    if example.protocol == 6:
        numbers["flags"] = example.flags
    parts = [in_networks("source", [example.source]), in_networks("destination", [example.destination])]
    parts.append(
        among(Read("next_header", original=True), NO_EXTENSION if example.extension is None else example.extension)
    )
    if history != "real":
        numbers |= {"ct_mark": 0, "dnat": 0, "snat": 0, "repeat": history == "made", "reply": example.reply}
        parts.append(in_state(example.state))
    if example.path == "forwarded":
        parts.append(named("in_link", example.in_link))
    return all_of(*parts, *(among(name, int(number)) for name, number in numbers.items()))
