"""Makes the device like the machine of a snapshot, as that machine is before the config's tunnel has ever started."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from ipaddress import ip_interface, ip_network
from itertools import product
from typing import NamedTuple

from msgspec import structs

from vpnlab.base.keys import without_keys
from vpnlab.faults.device.network import RESOLV_CONF
from vpnlab.faults.device.uplink import NETWORK_METRIC
from vpnlab.faults.plan import Lan
from vpnlab.jobs.machine import FirewallFile, firewalls_of
from vpnlab.jobs.setup import Setup
from vpnlab.peers.config import Config, parse_config
from vpnlab.runner.device import SCRATCH, Device
from vpnlab.runner.firewall import Firewall, NotLoaded
from vpnlab.snapshot.boot import is_guard, objection, uncertainty
from vpnlab.snapshot.file import MAIN_TABLE, Link, Route, Snapshot, checksum
from vpnlab.snapshot.listing import COMMANDS, snapshot_of
from vpnlab.snapshot.rules import (
    Part,
    blocking_parts,
    bypasses,
    is_firewall_rule,
    parts_of,
    policy_commands,
    rule_about_tunnel,
    rule_with_index_of,
    unseen_forwarding,
    with_empty_chains,
    without,
)

Once = Callable[[str, Callable[[], Awaitable[str]]], Awaitable[str]]

RESOLVER_FILES = (RESOLV_CONF, f"{SCRATCH}/home-resolv.conf")
"""The device's resolv.conf, and the copy that its resolvconf puts back when a tunnel stops."""

_WG_QUICK_MARK = 51820
_MOST_NAMED = 5
_OPENING_SYSCTLS = "/route_localnet", "/proxy_arp", "/proxy_ndp"
_NAMESPACES = "unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"
_MANAGERS = {"ufw": re.compile(r"(?m)^:ufw6?-user-output "), "firewall-cmd": re.compile(r"(?m)^table inet firewalld ")}
"""For the command of each manager of a firewall, the sign in a listing that it is switched on."""
_REHEARSAL = """
# Nothing that the hooks do here may reach the device's daemons or its /etc.
for folder in /run/dbus /run/systemd; do if [ -d $folder ]; then mount -t tmpfs none $folder; fi; done
mkdir "$0.etc"; mount -t tmpfs none "$0.etc"; mkdir "$0.etc/upper" "$0.etc/work"
mount -t overlay -o "lowerdir=/etc,upperdir=$0.etc/upper,workdir=$0.etc/work" none /etc ||
    {{ mount --rbind /etc /etc && mount -o remount,bind,ro /etc; }} || exit
wg() {{ case $3 in fwmark) echo {mark:#x} ;; endpoints) printf 'key\\t%s\\n' {endpoints} ;; esac; }}
for name in resolvconf resolvectl sleep; do eval "$name() {{ :; }}"; export -f $name; done
export -f wg
mkdir "$0.bin"; PATH=$0.bin:$PATH; : >"$0.managers"; : >"$0.failed"
for name in {managers}; do printf '#!/bin/sh\\necho %s >>"%s"\\n' $name "$0.managers" >"$0.bin/$name"; done
chmod +x "$0.bin"/*
# A new namespace has the IPv4 settings of the machine that runs the lab, where these hooks may have run already.
for file in /proc/sys/net/ipv4/conf/*/{{arp_ignore,arp_filter,rp_filter}}; do echo 0 >"$file"; done
ip link add {uplink} up type veth peer name {tunnel}; ip link set {tunnel} up
ip address add {lan.device[0]}/24 dev {uplink}; ip route add default via {lan.router[0]}
"""
_MOVE_RULES = r"""
set -f
while [ $# -gt 0 ]; do
    now=$(ip $1 -N rule | sed 's/:[[:space:]]*/ /; s/ *$//' | while read -r at rule; do
        if [ "$rule" = "$3" ]; then echo $at; break; fi; done)
    if [ -n "$now" ] && [ "$now" -lt "$2" ]; then ip $1 rule add pref $2 $3 && ip $1 rule del pref $now $3 || exit; fi
    shift 3
done
"""


class _Effect(NamedTuple):
    """What hooks did in a rehearsal."""

    made: Counter[Part]
    """What was new after the hooks of the start."""
    left: Counter[Part]
    """What was still there after the last hook."""
    failed: set[str]


class Restoring:
    def __init__(self, device: Device, firewall: Firewall, setup: Setup, snapshot: Snapshot) -> None:
        self._device, self._firewall, self._setup, self._snapshot = device, firewall, setup, snapshot
        self._path, self._uplink = setup.job.machine.snapshot_path, setup.plan.uplink

    async def before_firewall(self, once: Once) -> None:
        """Take the hooks' rules out of the firewall that is to be loaded, and restore all else but the routes."""
        job = self._setup.job
        text = job.original_config or job.config_text
        config = parse_config(text, str(job.config_path)) if text else Config()
        own = self._own_link(config)
        known = set(map(checksum, _up_hooks(config)))
        with_other_hooks = [link for link in self._snapshot.links if not set(link.hooks or ()) <= known]
        if own and own in with_other_hooks:
            raise self._mixed_up(f"{own.name} was up, with a hook that this config does not have")
        if any(config.hooks.values()):
            key = repr((job.machine, job.config_path, text))
            added = json.loads(await once(key, lambda: self._added_by_hooks(config)))
            self._snapshot = without(self._snapshot, Counter(map(tuple, added)))
            self._firewall.machine = structs.replace(job.machine, firewalls=self._files_of(self._snapshot))
        if with_other_hooks and blocking_parts(self._snapshot):
            raise self._mixed_up(f"{with_other_hooks[0].name} was up, with a hook that this config does not have")
        rules = self._snapshot.rules
        if own and (rule := rule_with_index_of(own.name, rules["nft"])):
            raise NotLoaded(
                f"{self._path}: nft refuses `{rule[:200]}` until {own.name} exists, so this firewall cannot load at "
                "boot. Write `iifname` and `oifname` for `iif` and `oif`, load it, and take the snapshot again."
            )
        if line := unseen_forwarding(self._snapshot, self._uplink):
            raise NotLoaded(
                f"{self._path}: `{line[:200]}` forwards packets past the firewall, which the lab's device cannot show. "
                "Remove it, and take the snapshot again."
            )
        # A config that was started from elsewhere may since have lost the hook that made such a rule.
        mark = config.fwmark or _WG_QUICK_MARK
        if own and own.hooks is None and (rule := rule_about_tunnel(self._snapshot, own.name, mark)):
            raise self._mixed_up(
                f"{own.name} was up, its config is not in /etc/wireguard, and a hook may have made `{rule[:200]}`"
            )
        if why := objection(self._snapshot):
            raise NotLoaded(f"{self._path}: {why}")
        await self._set_sysctls()
        resolvers = job.machine.resolvers_for(self._setup.config)
        if resolvers and not self._snapshot.names.systemd_resolved:
            for path in RESOLVER_FILES:
                await self._device.write_file(path, "".join(f"nameserver {each}\n" for each in resolvers).encode())
        await self._load(["ipset", "-exist", "restore", "-file"], rules["ipset"])
        for version, family in (("-4", "ip"), ("-6", "ip6")):
            await self._load(["ip", version, "-batch"], "\n".join(policy_commands(rules[f"{family}-rule"])))
            if rules[f"{family}tables"]:  # otherwise the legacy rules are among the firewall files
                await self._load([f"{family}tables-legacy-restore"], rules[f"{family}tables-legacy"])

    async def add_routes(self, lan: Lan, *, has_ipv6: bool) -> None:
        """Add the snapshot's routes that reject packets, and those over any link that leads outside.

        The device's uplink and the lab's router take the place of those links and their gateways.
        """
        snapshot, config = self._snapshot, self._setup.config
        split = [] if self._setup.plan.ranges().full else [x for peer in config.peers for x in peer.allowed_ips]
        out = set(snapshot.routes_out([*map(ip_network, config.dns_servers), *split]))
        links = {"", self._uplink, *snapshot.ways_out}
        routes = (
            structs.replace(route, gateway="router") if route in out else route
            for route in snapshot.routes
            if route.link in links or route in out
        )
        commands = (
            _route_command(route, self._uplink, lan, _metric_on_device(route, snapshot))
            for route in (*self._routes_to_resolvers(), *routes)
            if not route.is_default and (has_ipv6 or ":" not in route.destination)
        )
        await self._load(["ip", "-batch"], "\n".join(commands))

    def _routes_to_resolvers(self) -> Iterator[Route]:
        """Yield a route out for each of the machine's networks that holds a DNS server of the config.

        The machine asks such a server there and not in the tunnel, but the lab's own LAN avoids its address.
        """
        servers, outer = self._setup.config.dns_servers, {self._uplink, *self._snapshot.ways_out, *self._snapshot.wired}
        for link in (each for each in self._snapshot.links if each.name in outer):
            for network in (ip_interface(each).network for each in link.addresses):
                if any(server in network for server in servers):
                    yield Route(destination=str(network), link=link.name, gateway="router", metric=NETWORK_METRIC)

    async def add_addresses(self, in_use: Collection[str], *, has_ipv6: bool) -> None:
        """Give the device the machine's own addresses too, so that rules and hooks that name them have their effect.

        They are on `lo`, so only a program that binds to one sends from it.
        """
        plan = self._setup.plan
        taken = {*in_use, *plan.addresses, *plan.lan.device, *plan.other_lan.device}
        own = (x for x in self._setup.job.machine.own_addresses if x not in taken and (has_ipv6 or ":" not in x))
        await self._load(["ip", "-batch"], "\n".join(f"address replace {each} dev lo scope host" for each in own))

    async def order_policy(self) -> None:
        """Move the policy rules of a new tunnel behind those that stood before them on the machine."""
        if words := [word for rule in self._setup.job.machine.overtaken_policy for word in rule]:
            what = f"{self._path}: its policy rules could not be put in order"
            await self._firewall.must(["sh", "-c", _MOVE_RULES, "sh", *words], what, {})

    def bypass(self) -> str:
        """Name what the machine has and the device lacks, if that may lead packets around the tunnel."""
        found = list(dict.fromkeys(bypasses(self._snapshot, self._uplink)))
        return ", ".join(found[:_MOST_NAMED]) + (f" and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else "")

    def uncertainty(self, *, only_firewall: bool) -> str | None:
        """Say why a boot or a reload may leave the machine unlike the device. The hooks' rules do not count."""
        if any(file.stands_alone for file in self._setup.job.machine.firewalls):
            return None
        return uncertainty(self._snapshot, self._uplink, only_firewall=only_firewall)

    def reloaded_files(self) -> tuple[FirewallFile, ...]:
        """Return the firewall as a reload leaves it."""
        return self._files_of(
            without(self._snapshot, Counter((x.tool, x.place, x.text) for x in self._snapshot.flushed))
        )

    def _files_of(self, snapshot: Snapshot) -> tuple[FirewallFile, ...]:
        given = (file for file in self._setup.job.machine.firewalls if not file.in_snapshot)
        return *firewalls_of(snapshot, self._path, self._uplink), *given

    async def _set_sysctls(self) -> None:
        """Set the snapshot's sysctls. One for all links also changes each link's own, so it goes first."""
        scopes = {"all": 1, "default": 2, "lo": 3, self._uplink: 3}
        values = _sysctls_on_device(self._snapshot, self._uplink)
        ranks = {name: scopes.get(name.split("/")[2]) if "/conf/" in name else 0 for name in values}
        names = sorted((name for name, rank in ranks.items() if rank is not None), key=lambda name: ranks[name] or 0)
        words = [word for name in names for word in (f"/proc/sys/net/{name}", str(values[name]))]
        script = 'while [ $# -gt 0 ]; do if [ -e "$1" ]; then echo "$2" >"$1" || exit; fi; shift 2; done'
        await self._firewall.must(["sh", "-c", script, "sh", *words], f"{self._path}: its sysctls could not be set", {})

    async def _load(self, command: list[str], text: str) -> None:
        if text.strip():
            copy = await self._firewall.copy(f"{text.rstrip()}\n")
            await self._firewall.must([*command, copy], f"{self._path}: {command[0]} could not load its part", {})

    async def _added_by_hooks(self, config: Config) -> str:
        """Run the hooks in a network namespace of their own, and return as JSON what they leave there.

        They run twice. On the snapshot's rules, a hook that adds to the machine's own chains works. On no rules, one
        works that makes its own chains, or that adds a rule only if it is missing. One that fails there runs a third
        time, on the machine's chains without their rules, since it may change nothing where it has already run.
        """
        own = self._own_link(config)
        running = own or next((link for link in self._snapshot.links if link.kind == "wireguard"), None)
        ups = [x for x in _up_hooks(config) if not own or own.hooks is None or checksum(x) in own.hooks]
        # A tunnel of another name may be this config's, or may run while this one is stopped.
        downs: dict[str, list[str]] = {running.name: []} if running else {}
        if not own:
            downs.setdefault(self._setup.tunnel_name or "wg0", [*config.hooks["PreDown"], *config.hooks["PostDown"]])
        made, added, failed = Counter[Part](), Counter[Part](), set(ups)
        for tunnel, stop in downs.items():
            effects = [await self._rehearse(config, tunnel, ups, stop, [])]
            for each in [self._snapshot, *([with_empty_chains(self._snapshot)] if effects[0].failed else [])]:
                files = firewalls_of(each, self._path, self._uplink)
                effects.append(await self._rehearse(config, tunnel, ups, stop, files))
            for effect in effects:
                made, added, failed = made | effect.made, added | effect.left, failed & effect.failed
        # A hook that does something else here than on the machine would leave its rules among the machine's own.
        if own and failed:
            raise self._mixed_up(f"{own.name} was up, and its hook `{min(failed)[:200]}` fails without a real tunnel")
        held = parts_of(self._snapshot)
        for part in added if own else ():
            if is_firewall_rule(part) and not held[part]:
                raise self._mixed_up(f"{tunnel} was up, but without the rule `{part[2].strip()[:200]}` of its hooks")
        for part in blocking_parts(without(self._snapshot, added)):
            if made[part]:
                raise NotLoaded(
                    f"{self._path}: the rule `{part[2].strip()[:200]}` may load at boot, or a hook may have left it at "
                    "an earlier start of the tunnel. If it loads at boot, take it out of the hook. If not, reboot "
                    "and do not start the tunnel. Then take the snapshot again."
                )
        # A killed tunnel leaves what its stop would have set back. What the boot sets too is the machine's own.
        unsaved = {(each.tool, each.place, each.text) for each in self._snapshot.unsaved}
        sysctls = (x for x in made | added if x[0] == "sysctl" and (x in unsaved if is_guard(x) else added[x]))
        return json.dumps([*(part for part in added.elements() if part[0] != "sysctl"), *sysctls])

    def _mixed_up(self, why: str) -> NotLoaded:
        return NotLoaded(
            f"{self._path}: the rules of the tunnel's hooks cannot be told from the machine's own, because "
            f"{without_keys(why)}. Stop the tunnel, and take the snapshot again."
        )

    def _refuse_managers(self, config: Config, called: str) -> None:
        """Refuse hooks that tell ufw or firewalld what to do. The device has their rules, but not their settings."""
        commands = "\n".join([called, *(hook for hooks in config.hooks.values() for hook in hooks)])
        for name, sign in _MANAGERS.items():
            if re.search(rf"(?m)\b{name}(?: |$)", commands) and any(map(sign.search, self._snapshot.rules.values())):
                raise NotLoaded(
                    f"{self._path}: a hook calls {name}, whose settings a snapshot does not hold. In place of "
                    f"--machine, give --before with a script of the {name} commands that set this machine up."
                )

    async def _rehearse(
        self, config: Config, tunnel: str, ups: list[str], downs: list[str], files: list[FirewallFile]
    ) -> _Effect:
        """Run the hooks of a start, and then any of a stop, on these files' rules."""
        start = _REHEARSAL.format(
            managers=" ".join(_MANAGERS),
            mark=config.fwmark or _WG_QUICK_MARK,
            endpoints=shlex.join(str(peer.endpoint) for peer in config.peers if peer.endpoint),
            uplink=shlex.quote(self._uplink),
            tunnel=shlex.quote(tunnel),
            lan=self._setup.plan.lan,
        )
        lines = [start, *(shlex.join(["ip", "address", "add", str(each), "dev", tunnel]) for each in config.addresses)]
        if files:
            lines.append(f"ipset restore <{await self._firewall.copy(self._snapshot.rules['ipset'])}")
        for file in files:
            program = "nft -f" if file.format == "nft" else f"{file.format}-restore"
            lines.append(f"{program} {await self._firewall.copy(file.text)}")
        hooks = [*ups, *downs]
        commands = (shlex.quote(hook.replace("%i", tunnel)) for hook in hooks)
        runs = [f'(eval {command}) </dev/null || echo {at} >>"$0.failed"' for at, command in enumerate(commands)]
        moments = {"before": [], "up": runs[: len(ups)]} | ({"down": runs[len(ups) :]} if downs else {})
        for moment, steps in moments.items():
            lines += [*steps, *_listings(moment)]
        script = await self._firewall.copy("\n".join([*lines, ""]))
        what = f"{self._path}: the config's hooks could not be tried, so their rules cannot be told from the machine's"
        await self._firewall.must([*_NAMESPACES, "bash", script], what, {})
        self._refuse_managers(config, (await self._device.read_file(f"{script}.managers")).decode())
        failed = {hooks[int(at)] for at in (await self._device.read_file(f"{script}.failed")).split()}
        outputs: dict[str, dict[str, str]] = {moment: {} for moment in moments}
        for moment, name in product(outputs, COMMANDS):
            outputs[moment][name] = (await self._device.read_file(f"{script}.{moment}.{name}")).decode(errors="replace")
        before, *later = (parts_of(snapshot_of(each)) for each in outputs.values())
        return _Effect(later[0] - before, later[-1] - before, failed)

    def _own_link(self, config: Config) -> Link | None:
        """Return this config's tunnel, if it was up when the snapshot was taken."""
        own = {str(address) for address in config.addresses}
        links = self._snapshot.links
        return next((x for x in links if own & set(x.addresses) or x.name == self._setup.tunnel_name), None)


def _up_hooks(config: Config) -> list[str]:
    return [*config.hooks["PreUp"], *config.hooks["PostUp"]]


def _listings(moment: str) -> Iterator[str]:
    return (f'({command}) >"$0.{moment}.{name}"' for name, command in COMMANDS.items())


def _sysctls_on_device(snapshot: Snapshot, uplink: str) -> dict[str, int]:
    """Return the snapshot's sysctls. The device's uplink stands for all ways out, so it is as open as any of them."""
    values = dict(snapshot.sysctls)
    if {name.partition("/")[0] for name in values} == {"ipv4"}:  # The kernel has no IPv6, as with ipv6.disable=1.
        values["ipv6/conf/all/disable_ipv6"] = 1
    for (name, value), other in product(snapshot.sysctls.items(), sorted(snapshot.ways_out)):
        theirs = snapshot.sysctls.get(name.replace(f"/conf/{uplink}/", f"/conf/{other}/"), value)
        loses_guard = is_guard(("sysctl", name, str(value))) and not is_guard(("sysctl", name, str(theirs)))
        if loses_guard or (theirs and name.endswith(_OPENING_SYSCTLS)):
            values[name] = theirs
    if values.get(f"ipv6/conf/{uplink}/disable_ipv6") == 0:  # The uplinks' addresses go on `lo`.
        values["ipv6/conf/lo/disable_ipv6"] = 0
    return values


def _metric_on_device(route: Route, snapshot: Snapshot) -> int:
    """Return a metric that puts the route on the same side of the device's default route as of the machine's."""
    rivals = [x.metric for x in snapshot.routes if x.is_default and x.destination == route.destination]
    if route.table != MAIN_TABLE or not rivals:
        return route.metric
    return (
        min(route.metric, NETWORK_METRIC - 1) if route.metric < min(rivals) else max(route.metric, NETWORK_METRIC + 1)
    )


def _route_command(route: Route, uplink: str, lan: Lan, metric: int) -> str:
    gateway = f" via {lan.router[':' in route.destination]}" if route.gateway else ""
    way = f"{gateway} dev {uplink}" if route.link else ""
    return f"route replace {route.type} {route.destination}{way} table {route.table} metric {metric}"
