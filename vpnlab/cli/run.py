"""Defines `vpnlab run`, `vpnlab judge` and `vpnlab shell`."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from vpnlab.base.errors import HostError, LabError
from vpnlab.base.interrupts import Interrupts
from vpnlab.base.text import one_line
from vpnlab.cli import options
from vpnlab.cli.ending import Command, complain

if TYPE_CHECKING:
    from vpnlab.jobs.job import Job

_STOPPED = "blocks-when-stopped"


@click.command(cls=Command)
@click.argument("cases", nargs=-1, metavar="[CASE|FILE]...")
@click.option(
    "--suite",
    "suites",
    multiple=True,
    metavar="NAME",
    help="Run this suite of cases, or `all`. `vpnlab list` shows the suites. Repeatable.",
)
@click.option("--quick", is_flag=True, help="Leave out the cases that take over 45 s.")
@click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Leave out the cases that match a name or a pattern such as 'dns-*'. CASE/VIA leaves a case out for only "
    "that --via. Repeatable.",
)
@click.option(
    "--client",
    "clients",
    multiple=True,
    metavar="NAME|FILE",
    help="The client to test: a client file, reference, wg-quick, networkd, networkmanager, wireguard4netns, "
    "wireproxy, vpnw, boringtun, boringtun-unconnected, gotatun, gotatun-fwmark, onetun, sing-box, sing-box-tun, "
    "mihomo, mihomo-tun, xray, xray-tun, gluetun, planted:BUG, or wg-quick-server or reference-server for a server. "
    "Repeat it to compare clients. [default: reference, or wg-quick with --config]",
)
@options.config
@options.machine
@options.promise
@options.via
@options.peer
@options.model
@options.seed
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    default=1,
    metavar="N",
    help="Run each case with N seeds.",
)
@click.option(
    "--accept",
    multiple=True,
    metavar="NAME",
    help="Exit 0 even if NAME could not be tried. NAME is a case, or an id that the run prints, such as "
    "missing-systemd-resolved. Repeatable.",
)
@options.baseline
@options.update_baseline
@options.jobs
@options.out("test/results")
@click.option("--pcap", is_flag=True, help="Write a pcapng capture of each case, with the keys to decrypt it.")
@options.junit
@click.option("-v", "--verbose", is_flag=True, help="Print each step, fault, request and leak as it happens.")
@options.as_json
@click.pass_obj
def run(
    interrupts: Interrupts, /, out: Path, baseline: Path | None, update_baseline: bool, as_json: bool, **chosen: Any
) -> int:
    """Run fault cases against a WireGuard client, and judge how it behaves.

    CASE is a name from `vpnlab list`, and FILE is a case file. With neither, every case that applies to the client is
    run, unless its file lists `suites`. Without --client or --config, the reference client runs the suite `core`.
    """
    interrupts.hold()  # A signal must not interrupt an import, as a half-done one cannot be retried.
    from msgspec import structs

    from vpnlab.cli.running import Run
    from vpnlab.jobs.machine import MachineOptions
    from vpnlab.jobs.selection import Selection
    from vpnlab.reports.console import Terminal

    current = Run(interrupts, out, chosen.pop("junit"), at_once=chosen.pop("jobs"), verbose=chosen.pop("verbose"))
    selection = Selection(promises=chosen.pop("promise"), machine=MachineOptions.take_from(chosen), **chosen)
    with current.reading(selection):
        selected, notes = selection.jobs(), selection.notes()
        current.use_baseline(baseline, selected, update=update_baseline)
    with_client = len({job.client.name for job in selected}) > 1
    terminal = Terminal(len(selected), stderr=as_json, with_client=with_client, named=selection.named)
    if chosen["pcap"] and chosen["peer"] == "wireguard-go":
        terminal.say("wireguard-go keeps its session keys to itself, so the tunnel's data stays encrypted in --pcap.")
    results = current.results_of(selected, terminal, notes, partial(structs.replace, too_long=selection.too_long()))
    if chosen["pcap"] and any(each.recording for each in results.cases):
        current.written.append(out / "recordings" / "*.pcapng")
    terminal.conclude(results, current.written)
    if selected[0].by_routes and not chosen["cases"] and any(map(_lacks_only_stop_promise, selected)):
        terminal.say(
            f"Leaks at boot and after a stop were not judged. Add --promise {_STOPPED}, or run `vpnlab audit`."
        )
    complain(results.errors)
    if results.quick_line:
        terminal.say(one_line(results.quick_line), "yellow")
    if as_json:
        click.echo(results.json(), nl=False)
    return results.exit_code


@click.command(cls=Command)
@click.argument("recordings", nargs=-1, required=True, metavar="RECORDING...", type=click.Path(path_type=Path))
@options.baseline
@options.update_baseline
@options.as_json
def judge(recordings: tuple[Path, ...], baseline: Path | None, update_baseline: bool, as_json: bool) -> int:
    """Judge the recordings of an earlier run again.

    RECORDING is a .jsonl file, or a folder to search for them. No case is run, so this works on any machine.
    """
    from vpnlab.baseline.baseline import Baseline
    from vpnlab.cli.running import command_line
    from vpnlab.judge.judge import judge as judge_recording
    from vpnlab.recording.reader import read_recording
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.results import Results

    began = time.monotonic()
    verdicts, clients = [], []
    for path in (each for given in recordings for each in _recordings_in(given)):
        recording = read_recording(path)
        verdicts.append(judge_recording(recording, str(path)))
        clients.append(recording.client)
    results = Results.of(verdicts, command=command_line(), seconds=time.monotonic() - began)
    results = Baseline(baseline, clients, update=update_baseline).settle(results)
    complain(results.errors)
    if as_json:
        click.echo(results.json(), nl=False)
    else:
        with_client = len({client.name for client in clients}) > 1
        terminal = Terminal(len(verdicts), stderr=False, with_client=with_client, named={v.case for v in verdicts})
        for verdict in results.cases:
            terminal.show(verdict)
        terminal.conclude(results)
    return results.exit_code


def _lacks_only_stop_promise(job: "Job") -> bool:
    return set(job.case.needs) - set(job.client.promises) == {_STOPPED}


def _recordings_in(path: Path) -> list[Path]:
    """List the recordings at a path. In a run's out folder, those that a hunt left there are skipped."""
    if (path / "results.json").exists() and (path / "recordings").is_dir():
        return sorted((path / "recordings").rglob("*.jsonl")) or [path]
    return sorted(path.rglob("*.jsonl")) or [path]


@click.command()
@click.argument("case", required=False, metavar="[CASE|FILE]")
@options.client
@options.config
@options.machine
@options.promise
@options.via
@options.peer
@options.seed
@click.option("--recording", type=options.FILE, help="Save the recording of the session in this file.")
def shell(case: str | None, recording: Path | None, **chosen: Any) -> None:
    """Open a shell behind the tunnel, with the first fault of a case turned on.

    In the shell, `vpnlab ctl` turns faults on and off. When you leave, the lab prints what leaked. Piped input is run
    as shell commands.
    """
    from vpnlab.api.options import Options
    from vpnlab.api.shell import run_shell

    try:
        sys.exit(run_shell(case, cast(Options, chosen), recording, partial(click.echo, err=True)))
    except LabError as error:
        raise HostError(str(error)) from None
