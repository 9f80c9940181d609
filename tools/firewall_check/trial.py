"""One ruleset in a fresh network namespace."""

import fcntl
import re
import shutil
import socket
import struct
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any, BinaryIO

from pyroute2 import IPRoute

from tools.firewall_check import random_rules
from tools.firewall_check.random_rules import HOSTS, MARK, OWN, TUNNEL, UPLINKS, Dice
from vpnlab.base.traffic import TAG
from vpnlab.faults.device.rules import COMMANDS, LoadedRules
from vpnlab.firewall.analysis import analyse
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import ICMP, Condition, Field, Unreadable, all_of, among, in_networks, in_state, named
from vpnlab.firewall.setting import Setting
from vpnlab.firewall.way_out import Example
from vpnlab.peers.linux import namespaces
from vpnlab.probe.examples import send

PACKETS = 20

_TAG = re.compile(TAG.encode() + rb"(\d+);")
_LINKS = f"""
link set lo up
address add {OWN[4]}/24 dev eth0
address add {OWN[6]}/64 dev eth0 nodad
address add 10.9.0.2/32 dev {TUNNEL}
address add fd09::2/128 dev {TUNNEL} nodad
"""
_TUNNEL_UP = f"""
route add {{everywhere}} dev {TUNNEL} table {MARK}
rule add not fwmark {MARK} table {MARK}
rule add table main suppress_prefixlength 0
"""


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)
    disagreements: list[str] = field(default_factory=list)


class _Links:
    def __init__(self, ip: Any, stack: ExitStack) -> None:
        self._ip, self._stack = ip, stack
        self._tuns: dict[str, BinaryIO] = {}

    def need(self, name: str) -> None:
        if name not in self._tuns:
            self._tuns[name] = tun = self._stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
            fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH", name.encode(), 0x1001))
            fcntl.fcntl(tun, fcntl.F_SETFL, socket.SOCK_NONBLOCK)
            index = socket.if_nametoindex(name)
            self._ip.link("set", index=index, state="up")
            if name != TUNNEL:
                route = {"oif": index, "priority": 100 + index}
                self._ip.route("add", family=socket.AF_INET, **route)
                # With no gateway, a raw socket would get a host route, which wg-quick's rules do not pass over.
                self._ip.route("add", family=socket.AF_INET6, gateway="fe80::1", **route)

    def left_by(self, example: Example, tag: int) -> Iterator[str]:
        """The links that it went out of. An error that quotes it is another packet."""
        for name, tun in self._tuns.items():
            while data := tun.read(2000):
                v4 = data[0] >> 4 == 4
                protocol, destination = (data[9], data[16:20]) if v4 else (data[6], data[24:40])
                found = _TAG.search(data)
                is_quoted = len(data) > (80 if v4 else 100) and example.state != "related"
                is_it = found and int(found[1]) == tag and protocol == example.protocol and not is_quoted
                if is_it and name != TUNNEL and not ip_address(destination).is_loopback:
                    yield name


def trial(seed: int, ids: tuple[int, ...]) -> Result:
    namespaces.call_libc("unshare", namespaces.NEW_NET)
    dice = Dice(seed, ids)
    with ExitStack() as stack:
        ip = stack.enter_context(IPRoute())
        if any(link["flags"] & 1 or link.get_attr("IFLA_LINK_NETNSID") is not None for link in ip.get_links()):
            raise RuntimeError("the namespace is not fresh")
        for scope in ("all", "default"):
            for setting in ("ipv4/conf/{}/rp_filter", "ipv4/conf/{}/forwarding", "ipv6/conf/{}/disable_ipv6"):
                Path("/proc/sys/net", setting.format(scope)).write_text("0")
        links = _Links(ip, stack)
        for name in (*UPLINKS, TUNNEL):
            links.need(name)
        _run(["ip", "-batch", "-"], _LINKS)
        for flag, everywhere in (("-4", "0.0.0.0/0"), ("-6", "::/0")) if dice.chance(0.6) else ():
            _run(["ip", flag, "-batch", "-"], _TUNNEL_UP.format(everywhere=everywhere))
        legacy = Path("/proc/net/ip_tables_names").exists()
        firewall = random_rules.firewall(dice, ipset=bool(shutil.which("ipset")), legacy=legacy)
        try:
            for command, text in firewall.commands:
                _run(command, text)
        except RuntimeError as error:  # the rules contradict each other, or this kernel lacks a match
            print(f"seed {seed} did not load: {str(error)[:200]!r}", flush=True)
            return Result(Counter(["not loaded"]))
        try:
            result = _compare(ip, links, dice)
        except Unreadable:
            result = Result(Counter(["inconclusive", "past a limit"]))
    result.disagreements = [f"seed {seed}: {each}" for each in result.disagreements]
    return result


def _run(command: list[str], text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {done.stderr}")
    return done.stdout


def _compare(ip: Any, links: _Links, dice: Dice) -> Result:
    commands = {source: command.split() for source, command in COMMANDS.items()}
    if not Path("/proc/net/ip_tables_names").exists():
        commands = {source: command for source, command in commands.items() if "legacy" not in source}
    ruleset = read_ruleset(LoadedRules(texts={s: _run(c) for s, c in commands.items() if shutil.which(c[0])}))
    setting = Setting(
        tunnels=(TUNNEL,),
        marks=(MARK,),
        uplink=UPLINKS[0],
        sources=tuple(OWN.values()),
        hosts=(HOSTS[4][0], HOSTS[6][0]),
        id_count=max(dice.ids) + 1,
    )
    result, ways, captured = Result(), analyse(ruleset, setting).ways, 0
    for tag, way in enumerate(ways):
        reason = way.unmakeable
        if not reason:
            links.need(way.example.link)
            reason = send(ip, way.example, tag)
        left = way.example.link in list(links.left_by(way.example, tag))
        captured += left
        if way.sure and not way.unmakeable and not left:
            result.disagreements.append(f"a sure way out stayed in ({reason}): {way}")
    result.counts.update({"ways out": len(ways), "ways captured": captured})
    result.counts["fail" if captured else "inconclusive" if ways else "pass"] += 1

    families = {version: Paths(ruleset, setting, version) for version in (4, 6)}
    sets = {(v, path): paths.follow(path).left for v, paths in families.items() for path in paths.possible()}
    for tag in range(1000, 1000 + PACKETS):
        example = random_rules.packet(dice)
        version = ip_address(example.source).version
        result.counts["packets"] += send(ip, example, tag) is None
        for link in list(links.left_by(example, tag)):
            result.counts["packets that left"] += 1
            one = families[version].sent.meeting(_just(example, link))
            # A packet from a socket that is not bound takes either path.
            paths = ("local", "rerouted") if example.path == "rerouted" else (example.path,)
            may = [found for (v, path), found in sets.items() if v == version and path in paths]
            if not ways or not any((one & each).satisfiable() for each in may):
                result.disagreements.append(f"it left by {link}, but is not in the set: {example}")
    return result


def _just(example: Example, link: str) -> Condition:
    numbers: list[Field] = ["protocol", "mark", "ct_mark", "hops", "reply", "user", "group", "flags", "icmp_type"]
    numbers += [] if example.protocol in ICMP.values() else ["port", "source_port"]
    return all_of(
        *(among(name, int(getattr(example, name))) for name in numbers),
        *(among("socket", int(example.path != "forwarded")), in_state(example.state), named("link", link)),
        *(in_networks("source", [example.source]), in_networks("destination", [example.destination])),
        *(among("dnat", 0), among("snat", 0), named("in_link", example.in_link or "*")),
    )
