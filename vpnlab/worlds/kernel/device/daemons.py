"""Runs the device's real daemons: a D-Bus of its own, systemd-resolved, firewalld and dhcpcd."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import anyio

from vpnlab.base.programs import SYSTEMD_FOLDERS, search_path
from vpnlab.clients.managers import MANAGERS
from vpnlab.faults.device.controls import Controls
from vpnlab.faults.device.network import RESOLV_CONF
from vpnlab.faults.device.scene import Undo
from vpnlab.peers.addresses import special_kind
from vpnlab.runner.firewall import FIREWALLD_RUNS
from vpnlab.snapshot.file import Snapshot, Upstream
from vpnlab.worlds.kernel.device.daemon_files import RESOLVED
from vpnlab.worlds.kernel.device.manager import ManagedUplink
from vpnlab.worlds.kernel.device.mounts import SCRATCH, read_or_empty
from vpnlab.worlds.kernel.device.packages import require

_MAX_RESOLVERS = 32
_COMMAND_WAIT_S = 20
_LEASE_WAIT_S = 5
_FIREWALLD_WAIT_S = 40

# This replaces D-Bus's stock configuration, which would switch to another user. The bus starts resolved at the first
# call, and holds that call until resolved can answer.
_BUS = f"""<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <auth>EXTERNAL</auth>
  <servicedir>{escape(str(RESOLVED))}</servicedir>
  <policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
</busconfig>
"""
_SERVICE = "[D-BUS Service]\nName=org.freedesktop.resolve1\nExec={}\n"
# With LLMNR or mDNS, resolved would announce the device's name on the LAN, whatever the tunnel does.
_SETTINGS = """[Resolve]
DNS=
FallbackDNS=
Domains=
LLMNR=no
MulticastDNS=no
DNSSEC=no
DNSOverTLS=no
DNSStubListener=yes
DNSStubListenerExtra=
"""
_STUB = "/run/systemd/resolve/stub-resolv.conf"

_DHCPCD = """option classless_static_routes, domain_name_servers, domain_name
metric 100
noarp
nodelay
nodev
noipv4ll
persistent
"""
# This replaces dhcpcd's own hooks, which would also set the host name and call the host's services.
_DHCPCD_HOOK = """#!/bin/sh
case $reason in BOUND | REBOOT) echo "lease $new_domain_name $new_domain_name_servers" ;; esac
"""


class CommandResult(NamedTuple):
    ok: bool
    text: str

    @property
    def last_line(self) -> str:
        return self.text.strip().rpartition("\n")[2][:200] or "it printed nothing"


class Daemons:
    def __init__(self, device: Controls, manager: str | None = None) -> None:
        self._device = device
        self._outputs = count(1)
        self._known_resolvers: set[str] = set()
        self._bus_runs = self.resolved_runs = False
        self.managed = ManagedUplink(MANAGERS[manager], device, self._problem_of) if manager else None

    async def start_bus(self) -> None:
        if not self._bus_runs:
            for folder in (RESOLVED, Path("/run/dbus")):
                folder.mkdir(exist_ok=True)
            (RESOLVED / "bus.conf").write_text(_BUS)
            await self._run_or_raise(["dbus-daemon", f"--config-file={RESOLVED / 'bus.conf'}", "--fork", "--nopidfile"])
            self._bus_runs = True

    async def start_resolved(
        self, link: str, resolver: str, servers: Sequence[str], like: Snapshot | None, endpoints: Sequence[str]
    ) -> None:
        """Start systemd-resolved with the LAN's resolver set on `link`, as a network manager would set it.

        Any `servers` are global ones, and are asked in its place. The domain `~.` and the kind of resolv.conf are
        `like` those of a snapshot's machine. If that asks its servers over TLS, the names of the `endpoints` still go
        to the LAN: a lookup by UDP at those servers would not show whether a firewall lets the real one out.
        """
        by_tls = servers and like and any(each != Upstream(each.address) for each in like.names.upstreams)
        at_lan = [f"~{name}" for name in endpoints] if by_tls else []
        domain = "~." if like and like.names.take_all else ""
        own = f"DNS={' '.join(servers)}\nDomains={domain}\n" if servers else ""
        require("systemd-resolved")
        program = shutil.which("systemd-resolved", path=":".join([search_path(), *SYSTEMD_FOLDERS]))
        files = {
            RESOLVED / "org.freedesktop.resolve1.service": _SERVICE.format(program),
            Path("/run/systemd/resolved.conf.d/zzz-vpnlab.conf"): _SETTINGS + own,
        }
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        await self.start_bus()
        await self._resolvectl("dns", link, resolver if domain or at_lan or not servers else "")
        if domains := [domain] if like and like.always_asks_outside else at_lan:
            await self._resolvectl("domain", link, *domains)
        os.unlink(RESOLV_CONF)
        if like and like.names.lan_first:  # The stub stands for the tunnel's server.
            stub = "" if like.names.misses_tunnel else "nameserver 127.0.0.53\n"
            Path(RESOLV_CONF).write_text(f"nameserver {resolver}\n{stub}")
        else:
            os.symlink(_STUB, RESOLV_CONF)
        (RESOLVED / "running").touch()
        self.resolved_runs = True

    async def start_firewalld(self) -> None:
        """Start firewalld, and wait until it has loaded its rules."""
        await self.start_bus()
        log = SCRATCH / "firewalld.log"
        await self._device.start("system", ["firewalld", "--nofork", "--nopid", f"--log-file={log}"])
        with anyio.move_on_after(_FIREWALLD_WAIT_S):
            while not (await self._run(["firewall-cmd", "--state"])).ok:
                await anyio.sleep(0.2)
            await self._device.write_file(FIREWALLD_RUNS, b"")
            return
        said = CommandResult(False, read_or_empty(log)).last_line
        raise RuntimeError(f"firewalld did not start on the device: {said}")

    async def set_resolver(self, link: str, servers: Sequence[str], domain: str) -> Undo:
        """Apply the resolvers that the LAN announced: through the client's manager, in resolved, or in resolv.conf."""
        if not (managed := self.managed):
            return await self._set_resolver(link, servers, domain)
        withdraw = await managed.change(resolvers=tuple(servers), domain=domain)
        # Until the manager first starts, the lab sets the resolver itself, so that the start changes nothing.
        put_back = None if managed.was_started else await self._set_resolver(link, servers, domain)

        async def undo() -> None:
            await withdraw()
            if put_back and not managed.was_started:
                await put_back()

        return undo

    async def _set_resolver(self, link: str, servers: Sequence[str], domain: str) -> Undo:
        if not self.resolved_runs:
            before = await self._device.read_file(RESOLV_CONF)
            lines = [*(f"nameserver {server}\n" for server in servers), f"search {domain}\n"]
            await self._device.write_file(RESOLV_CONF, "".join(lines).encode())
            return partial(self._device.write_file, RESOLV_CONF, before)

        async def tell(servers: Sequence[str], domains: Sequence[str]) -> None:
            await self._resolvectl("dns", link, *servers or [""])
            await self._resolvectl("domain", link, *domains or [""])

        # It prints "Link 2 (eth0): VALUE ...".
        earlier = [(await self._resolvectl(what, link)).partition("):")[2].split() for what in ("dns", "domain")]
        await tell(servers, [domain, *(each for each in earlier[1] if each == "~.")])
        return partial(tell, *earlier)

    async def new_resolvers(self, known: Iterable[str]) -> list[str]:
        """Return the remote DNS servers that resolved was given since the last call. Hooks may add them."""
        if not self.resolved_runs:
            return []
        self._known_resolvers.update(known)
        named = dict.fromkeys(_servers_in(await self._resolvectl("dns")))
        new = [address for address in named if address not in self._known_resolvers][:_MAX_RESOLVERS]
        self._known_resolvers.update(new)
        return new

    async def take_lease(self, link: str) -> CommandResult:
        """Run dhcpcd once to get a lease and set its address and routes. It prints `lease DOMAIN RESOLVER...`."""
        settings, hook = SCRATCH / "dhcpcd.conf", SCRATCH / "dhcpcd-hook"
        settings.write_text(_DHCPCD)
        hook.write_text(_DHCPCD_HOOK)
        hook.chmod(0o755)
        # dhcpcd's own time limit does not end it when it cannot send.
        limit, once = ("timeout", "-sKILL", str(_LEASE_WAIT_S)), ("--oneshot", "--nobackground", "--ipv4only")
        return await self._run([*limit, "dhcpcd", *once, f"--config={settings}", f"--script={hook}", "--", link])

    async def _resolvectl(self, *arguments: str) -> str:
        return await self._run_or_raise([str(RESOLVED / "resolvectl"), "--", *arguments])

    async def _problem_of(self, command: Sequence[str]) -> str | None:
        return None if (result := await self._run(command)).ok else result.last_line

    async def _run_or_raise(self, command: Sequence[str]) -> str:
        if not (result := await self._run(command)).ok:
            raise RuntimeError(f"{Path(command[0]).name} failed on the device: {result.last_line}")
        return result.text

    async def _run(self, command: Sequence[str]) -> CommandResult:
        """Run a system command on the device, and keep its output out of the client's log."""
        output, code = SCRATCH / f"daemon-output-{next(self._outputs)}", None
        started = await self._device.start("system", command, output=str(output))
        with anyio.move_on_after(_COMMAND_WAIT_S):
            code = await started.wait()
        with suppress(FileNotFoundError):
            return CommandResult(code == 0, output.read_text(errors="replace"))
        return CommandResult(False, "")


def _servers_in(listing: str) -> Iterator[str]:
    """Yield the servers in resolvectl's output (ADDRESS or ADDRESS#NAME), except special addresses such as loopback."""
    for word in listing.split():
        with suppress(ValueError):
            if not special_kind(address := ip_address(word.partition("#")[0])):
                yield str(address)
