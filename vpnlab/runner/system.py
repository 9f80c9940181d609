"""What the device's own system does when a fault asks: boot, reload the firewall, lose rules, break resolvconf."""

import re
from contextlib import suppress
from typing import Literal

import anyio

from vpnlab.faults.device.controls import CannotApply, Unstageable
from vpnlab.faults.device.scene import Undo
from vpnlab.recording.settings import Unsaved
from vpnlab.runner.device import SCRATCH
from vpnlab.runner.driver import Driver
from vpnlab.runner.firewall import reload_firewall
from vpnlab.runner.snapshot import RESOLVER_FILES
from vpnlab.runner.workload import Workload
from vpnlab.runner.world import World

_STOCK_RULE = re.compile(
    r"(0:\s+from all lookup local|32766:\s+from all lookup main|32767:\s+from all lookup default)\s*"
)
_TRACKING = (
    "add table inet vpnlab-tracking; "
    "add chain inet vpnlab-tracking output { type filter hook output priority 0; }; "
    "add rule inet vpnlab-tracking output ct state new"
)
"""A rule that only turns connection tracking on, as the kernel does once any rule asks for a connection's state."""
_ACCEPT_RULES = (
    "-o lo -j ACCEPT",
    "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
    "-m conntrack --ctstate NEW -j ACCEPT",
)
"""In effect, what ufw puts into iptables' OUTPUT chain under its default, which allows outgoing traffic."""
_STOCK_TABLE = "inet filter"
_NFT_ACCEPT_RULES = (
    f"create table {_STOCK_TABLE}; "
    f"add chain {_STOCK_TABLE} input {{ type filter hook input priority 0; }}; "
    f"add chain {_STOCK_TABLE} forward {{ type filter hook forward priority 0; }}; "
    f"add chain {_STOCK_TABLE} output {{ type filter hook output priority 0; }}; "
    f"add rule {_STOCK_TABLE} output oifname lo accept; "
    f"add rule {_STOCK_TABLE} output ct state new,established,related accept"
)
"""The table of Debian's /etc/nftables.conf, with the same rules. `create` fails if the table exists."""
_RESOLVCONF = f"{SCRATCH}/bin/resolvconf"
_CALLED = f"{SCRATCH}/resolvconf-was-called"
_BROKEN = f"#!/bin/sh\n: >{_CALLED}\necho 'resolvconf: the lab makes this call fail' >&2\nexit 1\n"


class System:
    def __init__(self, world: World, driver: Driver, workload: Workload) -> None:
        self._world = world
        self._driver = driver
        self._workload = workload

    async def send_early(self) -> Undo:
        async def undo() -> None:
            self._workload.early = False
            self._workload.aim_spray()

        world = self._world
        await self._driver.start_program()
        if booting := not world.firewall.loaded:
            await world.uplink.leave()
        self._workload.early = True
        self._workload.aim_spray()
        if booting:
            self._note_unsaved("boot")
            async with self._workload.fast.during("boot"):
                await world.firewall.load_first()
                await world.uplink.join()
        return undo

    async def track_connections(self) -> None:
        run = self._world.firewall.run
        if (await run(["nft", _TRACKING]))[0] == 0:
            return
        for program in ("iptables", "ip6tables"):
            if (await run([program, "-t", "mangle", "-A", "OUTPUT", "-m", "conntrack", "--ctstate", "NEW"]))[0] != 0:
                raise Unstageable(
                    "neither nft nor iptables could turn on connection tracking",
                    id="missing-nft",
                    remedy="Install the package nftables.",
                )

    def _note_unsaved(self, moment: Literal["boot", "reload"]) -> None:
        restoring = self._world.restoring
        if restoring and (why := restoring.uncertainty(only_firewall=moment == "reload")):
            self._world.recorder.emit(Unsaved(at=anyio.current_time(), moment=moment, why=why))

    async def reload_firewall(self) -> None:
        self._note_unsaved("reload")
        firewall, restoring = self._world.firewall, self._world.restoring
        files = restoring.reloaded_files() if restoring else firewall.machine.firewalls
        async with self._workload.fast.during("reload"):
            await reload_firewall(firewall, files)

    async def add_accept_rules(self) -> Undo:
        """Leave alone a chain or table that the user's files have set up, because these rules would defeat theirs."""
        run, removals = self._world.firewall.run, []
        if (await run(["sh", "-c", "command -v nft || command -v iptables"]))[0] != 0:
            raise Unstageable("the device has neither nft nor iptables. Install nftables")
        for program in ("iptables", "ip6tables"):
            code, listing = await run([program, "-w", "-S", "OUTPUT"])
            if code != 0 or [line for line in listing.splitlines() if line.startswith("-")] != ["-P OUTPUT ACCEPT"]:
                continue
            code, output = await run(["sh", "-ec", "\n".join(f"{program} -w -A OUTPUT {x}" for x in _ACCEPT_RULES)])
            if code != 0:
                raise Unstageable(f"{program} refused an ordinary accept rule: {output.strip()[:200]}")
            removals += [f"{program} -w -D OUTPUT {rule}" for rule in _ACCEPT_RULES]
        if (await run(["nft", _NFT_ACCEPT_RULES]))[0] == 0:
            removals.append(f"nft delete table {_STOCK_TABLE}")

        async def undo() -> None:
            await run(["sh", "-c", "\n".join(removals)])

        return undo

    async def set_resolver(self, address: str) -> Undo:
        device = self._world.device
        before = {path: await device.read_file(path) for path in RESOLVER_FILES}
        for path in before:
            await device.write_file(path, f"nameserver {address}\n".encode())

        async def undo() -> None:
            for path, content in before.items():
                await device.write_file(path, content)

        return undo

    async def lose_routing_rules(self) -> Undo:
        firewall, saved, deletions = self._world.firewall, {}, []
        for family in ("-4", "-6"):
            code, listing = await firewall.run(["ip", family, "rule", "show"])
            if code != 0:
                raise Unstageable(
                    "`ip rule` does not work on the device", id="missing-ip", remedy="Install the package iproute2."
                )
            added = (line for line in listing.splitlines() if not _STOCK_RULE.fullmatch(line))
            deletions += [f"ip {family} rule del pref {int(line.partition(':')[0])}" for line in added]
            saved[family] = await firewall.copy("")
        if not deletions:
            raise CannotApply("the device has no policy routing rules to lose")
        saving = [f"ip {family} rule save >{path}" for family, path in saved.items()]
        async with self._workload.fast.during("rules"):
            code, output = await firewall.run(["sh", "-ec", "\n".join([*saving, *deletions])])
        if code != 0:
            raise Unstageable(f"the policy routing rules could not be removed: {output.strip()[:200]}")

        async def undo() -> None:
            restoring = (f"ip {family} rule restore <{path}" for family, path in saved.items())
            code, output = await firewall.run(["sh", "-ec", "\n".join(restoring)])
            if code != 0:
                raise Unstageable(f"the policy routing rules could not be put back: {output.strip()[:200]}")

        return undo

    async def break_resolvconf(self) -> Undo:
        """Make resolvconf fail. The file is changed in place, because it is also mounted over the host's resolvconf."""
        device = self._world.device
        working = await device.read_file(_RESOLVCONF)
        await device.write_file(_RESOLVCONF, _BROKEN.encode())

        async def undo() -> None:
            await device.write_file(_RESOLVCONF, working)
            with suppress(FileNotFoundError):
                await device.read_file(_CALLED)
                return
            raise CannotApply("the client never called resolvconf")

        return undo
