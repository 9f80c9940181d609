"""Defines `vpnlab snapshot`, `vpnlab audit` and `vpnlab harden`."""

import json
from pathlib import Path
from typing import Any

import click

from vpnlab.base.interrupts import Interrupts
from vpnlab.cli import options
from vpnlab.cli.ending import Command


@click.command(cls=Command)
@click.option("--out", type=options.FILE, default="vpnlab-machine.toml", show_default=True, help="The file to write.")
def snapshot(out: Path) -> int:
    """Write this machine's firewall and network setup into a file, for the option --machine.

    It needs root. It changes nothing on this machine, and puts no key into the file.
    """
    from vpnlab.base.output import check_writable, refusing, write_text
    from vpnlab.base.text import plain, shell_command
    from vpnlab.snapshot.taking import take_snapshot

    with refusing(out):
        check_writable(out)
    write_text(out, take_snapshot().text())
    audit_it = shell_command(["vpnlab", "audit", "WG.conf", "--machine", str(out)])
    click.echo(plain(f"Wrote {out}. Audit your config on this machine, without root, with: {audit_it}"), err=True)
    return 0


@click.command(cls=Command)
@click.argument("config", metavar="[WG.conf]", required=False)
@options.machine
@click.option(
    "--accept",
    multiple=True,
    metavar="NAME",
    help="Exit 0 even if NAME fails or could not be tried. NAME is a question, or the id of something untried that "
    "the audit prints, such as missing-systemd-resolved. Repeatable.",
)
@click.option("--only", multiple=True, metavar="QUESTION", help="Ask only this question. Repeatable.")
@click.option(
    "--client",
    metavar="NAME|FILE",
    help="What brings the tunnel up: a client, or a script that calls `wg setconf`. With this option the config "
    "may be left out, and the lab then generates one. [default: wg-quick]",
)
@options.seed
@options.jobs
@options.out("vpnlab-results")
@options.junit
@options.as_json
@click.pass_obj
def audit(
    interrupts: Interrupts, /, jobs: int | None, out: Path, junit: Path | None, as_json: bool, **chosen: Any
) -> int:
    """Find out whether any traffic can go around a config's tunnel, and which firewall rule lets it.

    Each question asks about leaks in one situation. The questions are up, tunnel-gone, stopped, boot,
    old-connections, hostile-network, new-link, guests, inbound, reload, resolver and exceptions.
    """
    interrupts.hold()  # A signal must not interrupt an import, as a half-done one cannot be retried.
    import msgspec

    from vpnlab.audit.audit import AuditPlan
    from vpnlab.cli.running import Run
    from vpnlab.jobs.machine import MachineOptions

    plan = AuditPlan(machine=MachineOptions.take_from(chosen), **chosen)
    results = Run(interrupts, out, junit, at_once=jobs).audit(plan, as_json=as_json)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(plan.audit_of(results)), indent=1))
    elif plan.config and any(answer.result == "fail" and not answer.accepted for answer in results.questions.values()):
        click.echo("`vpnlab harden` writes a firewall for this config, and audits the two together.")
    return results.exit_code


@click.command(cls=Command)
@click.argument("configs", metavar="WG.conf...", nargs=-1, required=True)
@options.snapshot
@options.uplink
@options.allow
@click.option(
    "--old-kernel",
    is_flag=True,
    help="Leave out the rules that need Linux 5.16. Guests on macvlan links are then not stopped.",
)
@options.jobs
@options.out("vpnlab-hardened", "the firewall, the script that installs it, and its audit")
@click.pass_obj
def harden(
    interrupts: Interrupts, /, configs: tuple[str, ...], old_kernel: bool, jobs: int | None, out: Path, **chosen: Any
) -> int:
    """Write one kill switch for all the given configs, and prove that it leaks nothing and breaks nothing.

    Give wg-quick configs, or a folder of .conf files. The kill switch is an nftables file, with a script that installs
    it. This command changes nothing on this machine.
    """
    interrupts.hold()
    from vpnlab.audit.harden import Hardening
    from vpnlab.cli.hardening import prove
    from vpnlab.jobs.machine import MachineOptions

    with interrupts.allowed():
        hardening = Hardening(configs, MachineOptions.take_from(chosen), out, old_kernel=old_kernel)
    with hardening.candidate():
        return prove(hardening, interrupts, jobs)
