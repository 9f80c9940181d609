"""Writes the kill switch for some configs into a folder. It never copies or edits a config, nor touches the host.

The folder holds one firewall and what was proved of it. All that an earlier run left is removed before the new firewall
is written, and the script that installs it is written only once it is proved.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from ipaddress import ip_address
from pathlib import Path

from msgspec import structs

from vpnlab.audit.audit import AuditPlan
from vpnlab.audit.kill_switch import FORGET_RESOLVER, SCRIPT, SIGNATURE, KillSwitch
from vpnlab.audit.tunnels import Tunnel, read_tunnels
from vpnlab.audit.working import Working, check_working, essentials_job
from vpnlab.base.errors import InputError
from vpnlab.base.keys import without_keys
from vpnlab.base.output import check_writable, claimed, discard, refusing, write_text
from vpnlab.faults.allowed import LAN_NETWORKS, Allowed, parse_allowed
from vpnlab.faults.ranges import Ranges
from vpnlab.jobs.job import Job
from vpnlab.jobs.machine import Machine, MachineOptions
from vpnlab.jobs.setup import make_setup
from vpnlab.reports.files import fresh_folder
from vpnlab.reports.results import Results
from vpnlab.snapshot.file import Snapshot, Upstream
from vpnlab.snapshot.rules import bypasses

_AUDIT_FOLDER = re.compile(r"audit(-\d+)?")
_INTERFACE = re.compile(r"(?im)^\W*\[interface\].*")
_OFFLOAD = re.compile(r"(?m)^[^#\n]*?(\bflow (?:add|offload) @[\w./-]+|-j FLOWOFFLOAD\b)")
_MOST_IN_A_LIST = 2000
"""The most items in one `--allow`. The commands that replay a case hold it, and Linux limits an argument to 128 KiB."""


@dataclass(frozen=True, kw_only=True)
class Proof(AuditPlan):
    """The audit of one config behind the new firewall. It stands for all configs with the same `Tunnel.kind`."""

    switch: KillSwitch
    tunnels: Sequence[Tunnel]
    out: Path
    notes: Sequence[str] = ()

    @property
    def cases_of(self) -> dict[str, list[str]]:
        """No routing rule gets a packet past this kill switch, so a config may have more than `services` can try."""
        return {name: [case for case in cases if case != "services"] for name, cases in super().cases_of.items()}

    def jobs(self) -> list[Job]:
        jobs = super().jobs()
        *own, switch = jobs[0].machine.firewalls
        machine = structs.replace(jobs[0].machine, firewalls=(*own, structs.replace(switch, stands_alone=True)))
        jobs = [replace(job, machine=machine) for job in jobs]
        if not self.tunnels[0].must_forget_resolver:
            return jobs
        # This hook does in the lab what the install script adds to wg-quick@.service on a real machine.
        text = _INTERFACE.sub(rf"\g<0>\nPreUp = {FORGET_RESOLVER}", jobs[0].config_text or "", count=1)
        return [job.with_other_hooks(text) for job in jobs]

    def what_works(self, at_once: int | None = None) -> Working:
        job, switch = AuditPlan.jobs(self)[0], self.switch
        endpoints = dict.fromkeys(str(each) for tunnel in switch.tunnels for each in tunnel.pinned_endpoints)
        # One config may have the lab's LAN behind its tunnel, and `lan` then leaves that range out.
        router = make_setup(job).plan.lan.router[0]
        left_out = {each.option for each in switch.permits if Ranges(each.except_networks).covers(router)}
        allowed = {each.text for each in switch.allowed} - left_out
        return check_working(essentials_job(job, endpoints, self.tunnels[0].mark or 0), allowed, at_once)

    def answered(self, results: Results) -> Results:
        """Answer the audit's questions.

        The results name only the user's own `--allow`, and not those that were added for the other configs.
        """
        machine = structs.replace(self.machine, allow=tuple(each.text for each in self.switch.allowed))
        results = AuditPlan.answered(replace(self, machine=machine), results)
        return structs.replace(results, notes=(*results.notes, *self.notes))


class Hardening:
    def __init__(
        self, configs: str | Sequence[str], machine: MachineOptions, out: Path, *, old_kernel: bool = False
    ) -> None:
        """Refuse bad input here, before anything is written."""
        tunnels = read_tunnels([configs] if isinstance(configs, str) else configs)
        known = machine.read()
        _refuse_flowtables(known, tunnels)
        _refuse_bypasses(known)
        allowed = [parse_allowed(text) for text in known.allowed]
        uplinks = list(dict.fromkeys([known.uplink, *(_uplinks(known.snapshot, allowed) if known.snapshot else ())]))
        masters = known.snapshot.inner_ports(uplinks) if known.snapshot else {}
        networks = known.snapshot.networks if known.snapshot else []
        resolvers = list(dict.fromkeys(each for tunnel in tunnels for each in known.resolvers_for(tunnel.config)))
        sysctls = known.snapshot.sysctls if known.snapshot else {}
        self.switch = KillSwitch(
            tunnels,
            allowed,
            uplinks,
            carriers=[x for each in uplinks for x in known.snapshot.carriers(each)] if known.snapshot else (),
            egress=not old_kernel,
            masters=masters,
            networks=networks,
            resolvers=resolvers,
            first_free_port=sysctls.get("ipv4/ip_unprivileged_port_start", KillSwitch.first_free_port),
        )
        self._out, self._links = out, known.snapshot.links if known.snapshot else ()
        self.files = {out / name: text for name, text in self.switch.files().items()}
        _refuse_closed_resolvers(known, self.switch)
        _refuse_unused_dns(known, self.switch)
        self._firewall = out / self.switch.firewall_name
        kinds = defaultdict(list)
        for tunnel in tunnels:
            kinds[tunnel.kind].append(tunnel)
        self.proofs = []
        for number, alike in enumerate(kinds.values(), 1):
            options = structs.replace(machine, allow=(*machine.allow, *self._for_other_configs(alike[0])))
            AuditPlan(config=alike[0].source, machine=options, only=["up"]).jobs()
            proof = Proof(
                config=alike[0].source,
                machine=structs.replace(options, firewall=(*machine.firewall, os.fspath(self._firewall))),
                accept=["guests"] if old_kernel else [],
                switch=self.switch,
                tunnels=alike,
                out=out / ("audit" if number == 1 else f"audit-{number}"),
            )
            self.proofs.append(proof)

    def _for_other_configs(self, tunnel: Tunnel) -> Iterator[str]:
        """Yield an `--allow` for the interfaces and endpoints of the other configs, which this one does not name."""
        hosts = defaultdict(list)
        for endpoint in dict.fromkeys(each for other in self.switch.tunnels for each in other.pinned_endpoints):
            if endpoint not in tunnel.pinned_endpoints:
                hosts[endpoint.port].append(f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host)
        for port, addresses in hosts.items():
            yield from (f"{some}:udp/{port}" for some in _lists(addresses))
        yield from (f"link:{some}" for some in _lists([name for name in self.switch.names if name != tunnel.name]))

    @contextmanager
    def candidate(self) -> Iterator[None]:
        """Claim the folder for the block, clear it of an earlier run, and write the firewall that is to be proved."""
        with claimed(self._out):
            for path in self.files:
                with refusing(path):
                    if path.is_file() and not _is_ours(path):
                        raise InputError(f"{path} is there already, and harden did not write it. Choose another --out.")
                    check_writable(path)
            with refusing(self._out):
                earlier = sorted(self._out.iterdir())
                for path in earlier:
                    if _AUDIT_FOLDER.fullmatch(path.name) and path.is_dir():
                        with fresh_folder(path):
                            pass
                for path in earlier:
                    if path.suffix in (".nft", ".service", ".sh") and path.is_file() and _is_ours(path):
                        discard(path)
            write_text(self._firewall, self.files[self._firewall])
            yield

    def certify(self) -> None:
        """Write the script and the unit. The script installs no other firewall than the one that was proved."""
        with refusing(self._firewall):
            if self._firewall.read_bytes() != self.files[self._firewall].encode():
                raise InputError(f"{self._firewall} was changed while it was being proved. Run harden again.")
        for path, text in reversed(self.files.items()):
            if path != self._firewall:
                write_text(path, text)

    def instructions(self) -> str:
        script = shlex.quote(os.path.abspath(self._out / SCRIPT))
        return self.switch.render("install.txt", written_script=script, closed_links=list(self._closed_links()))

    def _closed_links(self) -> Iterator[str]:
        """Yield the snapshot's links that are in use, and are not uplinks, bridges to private addresses or allowed."""
        switch = self.switch
        with_wires = {link.master for link in self._links if not link.kind}
        for link in self._links:
            is_open = link.name in ("lo", *switch.uplinks, *switch.names)
            is_open |= any(permit.covers_link(link.name) for permit in switch.permits)
            is_for_guests = link.kind == "bridge" and link.name not in with_wires
            is_for_guests &= all(Ranges(LAN_NETWORKS).covers(each.partition("/")[0]) for each in link.addresses)
            if not is_open and not is_for_guests and any(not x.startswith("fe80:") for x in link.addresses):
                yield link.name


def _uplinks(snapshot: Snapshot, allowed: Sequence[Allowed]) -> list[str]:
    """Return the links with a default route. One that has it only in another table may be opened by its whole name."""
    opened = {name for each in allowed for name in each.links}
    return [*snapshot.uplinks, *sorted(snapshot.ways_out - opened)]


def _refuse_flowtables(machine: Machine, tunnels: Sequence[Tunnel]) -> None:
    """Refuse a setup whose forwarded packets skip the IP hooks, which the lab's device cannot show.

    Such packets lack the kill switch's mark, so its `egress` chains drop the tunnel's answers to the LAN. Without those
    chains, or in hardware, a connection from before the install goes on around the tunnel.
    """
    texts = [(file.path, file.text) for file in (*machine.firewalls, machine.before) if file]
    texts += [(each.source, hook) for each in tunnels for hooks in each.config.hooks.values() for hook in hooks]
    for path, text in texts:
        if found := _OFFLOAD.search(text):
            raise InputError(
                f"{path}: `{without_keys(found[1])[:80]}` forwards packets by a flowtable, past the kill switch's "
                "rules. Remove that rule and its flowtable, and give harden the machine as it then is."
            )


def _refuse_bypasses(machine: Machine) -> None:
    """Refuse at once a machine whose proof could only be `inconclusive`."""
    for what in bypasses(machine.snapshot, machine.uplink) if machine.snapshot else ():
        raise InputError(
            f"{machine.snapshot_path}: the machine's {what[:200]} may lead packets past the kill switch, and the lab "
            "cannot try it. Remove it, and take the snapshot again. If you know that it sends nothing out, delete its "
            "line from the snapshot."
        )


def _refuse_closed_resolvers(machine: Machine, switch: KillSwitch) -> None:
    """Refuse a firewall behind which the machine could not look up an endpoint, though the lab's device could."""
    named = next((each for tunnel in switch.tunnels for each in tunnel.named_endpoints), None)
    if not named or not machine.snapshot:
        return
    of_tunnels = {str(server) for tunnel in switch.tunnels for server in tunnel.config.dns_servers}
    snapshot = machine.snapshot
    remote = map(Upstream, snapshot.remote_resolvers(each[0] for each in switch.own_addresses))
    servers = [each for each in (*snapshot.names.upstreams, *remote) if each.address not in of_tunnels]

    def is_open(server: Upstream) -> bool:
        address = ip_address(server.address)
        is_near = address.is_link_local or any(address in each for each in snapshot.networks)
        permits = (each for each in switch.permits if is_near or not each.neighbours_only)
        return address.is_loopback or any(x.covers(server.protocol, server.address, server.port) for x in permits)

    if servers and not any(map(is_open, servers)):
        first = servers[0]
        host = f"[{first.address}]" if ":" in first.address else first.address
        raise InputError(
            f"{machine.snapshot_path}: this machine looks up the endpoint {named.host} at {first.address}, which the "
            f"kill switch would block, so the tunnel could not start. Add `--allow {host}:{first.protocol}/"
            f"{first.port}`, or pin the endpoint's address."
        )


def _refuse_unused_dns(machine: Machine, switch: KillSwitch) -> None:
    """Refuse a firewall that would block the only resolver which the machine's programs know."""
    is_open = any(each.protocol == "udp" and each.ports == range(53, 54) for each in switch.allowed)
    if machine.snapshot and machine.snapshot.names.misses_tunnel and not is_open:
        raise InputError(
            f"{machine.snapshot_path}: resolv.conf names the LAN's resolver, and wg-quick tells only systemd-resolved "
            "of the tunnel's, so no lookup would work behind the kill switch. Run `sudo ln -sf "
            "/run/systemd/resolve/stub-resolv.conf /etc/resolv.conf`, and take the snapshot again."
        )


def _lists(items: Sequence[str]) -> Iterator[str]:
    return (",".join(items[start : start + _MOST_IN_A_LIST]) for start in range(0, len(items), _MOST_IN_A_LIST))


def _is_ours(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(100).removeprefix(b"#!/bin/sh\n").startswith(SIGNATURE.encode())
