"""`vpnlab run` and `vpnlab judge`."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vpnlab.base.errors import InputError
from vpnlab.base.interrupts import Interrupts
from vpnlab.base.quoting import shell_command
from vpnlab.cli import options
from vpnlab.cli.ending import Command, complain

if TYPE_CHECKING:
    from vpnlab.batch.running import Batch
    from vpnlab.jobs.job import Job
    from vpnlab.judge.verdict import Verdict


@click.command(cls=Command)
@click.argument("cases", nargs=-1, metavar="[CASE|FILE]...")
@click.option(
    "--suite",
    "suites",
    multiple=True,
    metavar="NAME",
    help="A suite. `all` leaves out edges, machine and slow. See `vpnlab list`.",
)
@click.option(
    "--client",
    "clients",
    multiple=True,
    metavar="NAME|FILE",
    help="reference, wg-quick, wireguard4netns, wireproxy, vpnw, planted:BUG or a client file. Repeat to compare.",
)
@options.config
@options.machine
@click.option("--promise", "promises", multiple=True, metavar="NAME", help="Hold the client to this promise too.")
@options.via
@options.peer
@options.model
@click.option("--seed", type=options.SEED, metavar="N", help="Of the keys and the faults' dice. [default: random]")
@click.option("--repeat", type=click.IntRange(1, 1000), default=1, metavar="N", help="Rounds, each with the next seed.")
@options.jobs
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="[default: test/results]")
@click.option("--pcap", is_flag=True, help="Write a pcapng for each case, with the keys that decrypt its tunnel.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Write JUnit XML too.")
@click.option("-v", "--verbose", is_flag=True, help="Print the timeline as it happens.")
@options.as_json
@click.pass_obj
def run(
    interrupts: Interrupts,
    /,
    jobs: int | None,
    out: Path | None,
    junit: Path | None,
    verbose: bool,
    as_json: bool,
    **chosen: Any,
) -> int:
    """Run cases against a client. With no case, run the client's own suites."""
    interrupts.hold()  # an import that is broken off cannot be taken up again
    from vpnlab.batch.running import open_batch
    from vpnlab.jobs.machine import MachineOptions
    from vpnlab.jobs.selection import Selection
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.files import DEFAULT_OUT, JSON, fresh_folder, write_reports
    from vpnlab.reports.follow import Follower
    from vpnlab.reports.results import Results

    began, out = time.monotonic(), out or DEFAULT_OUT
    machine = MachineOptions.take_from(chosen)
    selection = Selection(machine=machine, **chosen)
    if junit and selection.reads(junit):
        raise InputError(f"--junit is {junit}, which this run reads. Choose another name.")
    try:
        with interrupts.allowed():
            selected = selection.jobs()
            notes = selection.notes()
    except InputError:
        raise
    except BaseException:
        with fresh_folder(out, junit):  # only a run that is refused leaves the earlier reports
            raise
    terminal = Terminal(len(selected), stderr=as_json, with_client=len({job.client.name for job in selected}) > 1)
    if chosen["pcap"] and chosen["peer"] == "wireguard-go":
        terminal.say("wireguard-go keeps its session keys to itself, so the tunnel's data stays encrypted in --pcap.")
    follower = Follower(terminal, selected)
    with fresh_folder(out, junit):
        batch = open_batch(selected, out, at_once=jobs, on_line=follower.on_line if verbose else None)
        with terminal, batch, suppress(KeyboardInterrupt), interrupts.allowed():
            follower.follow(batch.verdicts)
        verdicts, errors = _gather(selected, batch)
        results = Results.of(
            verdicts,
            command=_command(),
            seconds=time.monotonic() - began,
            interrupted=interrupts.number is not None,
            notes=notes,
            errors=errors,
        )
        written, errors = write_reports(results, out, junit)
    results = results.with_errors(errors)
    captures = [out / "recordings" / "*.pcapng"] * (chosen["pcap"] and any(each.recording for each in verdicts))
    terminal.conclude(results, [*(path for path in written if path != out / JSON), *captures])
    complain(results.errors)
    if as_json:
        click.echo(results.json(), nl=False)
    return results.exit_code


def _gather(jobs: Sequence["Job"], batch: "Batch") -> tuple[list["Verdict"], list[str]]:
    """The verdicts and errors of a batch that has ended. If an error left nothing judged, it is raised."""
    from vpnlab.batch.judging import unjudged
    from vpnlab.batch.running import describe_error

    raised = [error for future in batch.verdicts if (error := future.exception())]
    verdicts = [
        unjudged(job, "inconclusive", "the lab could not run this case") if future.exception() else future.result()
        for job, future in zip(jobs, batch.verdicts, strict=True)
    ]
    if raised and not any(verdict.result in ("pass", "fail") for verdict in verdicts):
        raise raised[0]
    return verdicts, [*map(describe_error, raised), *batch.errors]


@click.command(cls=Command)
@click.argument("recordings", nargs=-1, required=True, metavar="RECORDING...", type=click.Path(path_type=Path))
@options.as_json
def judge(recordings: tuple[Path, ...], as_json: bool) -> int:
    """Give the verdicts of recordings again, on any machine. A folder stands for all the recordings below it."""
    from vpnlab.judge.judge import judge as judge_recording
    from vpnlab.recording.reader import read_recording
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.results import Results

    began = time.monotonic()
    paths = [each for path in recordings for each in _recordings_in(path)]
    verdicts = [judge_recording(read_recording(path), str(path)) for path in paths]
    results = Results.of(verdicts, command=_command(), seconds=time.monotonic() - began)
    if as_json:
        click.echo(results.json(), nl=False)
    else:
        terminal = Terminal(len(verdicts), stderr=False, with_client=len({v.client for v in verdicts}) > 1)
        for verdict in verdicts:
            terminal.show(verdict)
        terminal.conclude(results)
    return results.exit_code


def _recordings_in(path: Path) -> list[Path]:
    """Of a run's folder, only the run's own: a hunt may have left its findings there."""
    is_a_runs = (path / "results.json").exists() and (path / "recordings").is_dir()
    return sorted((path / "recordings" if is_a_runs else path).rglob("*.jsonl")) or [path]


def _command() -> str:
    return shell_command(["vpnlab", *sys.argv[1:]])
