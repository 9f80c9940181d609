"""`vpnlab run` and `vpnlab judge`."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any

import click

from vpnlab.cli import options


@click.command()
@click.argument("cases", nargs=-1, metavar="[CASE|FILE]...")
@click.option("--suite", "suites", multiple=True, metavar="NAME", help="A suite, or all. See `vpnlab list`.")
@click.option(
    "--client",
    "clients",
    multiple=True,
    metavar="NAME|FILE",
    help="reference, wg-quick, wireguard4netns, wireproxy, vpnw, planted:BUG or a client file. Repeat to compare.",
)
@options.config
@click.option("--promise", "promises", multiple=True, metavar="NAME", help="Hold the client to this promise too.")
@options.via
@options.peer
@options.model
@click.option("--seed", type=options.SEED, metavar="N", help="Of the keys and the faults' dice. [default: random]")
@click.option("--repeat", type=click.IntRange(1, 1000), default=1, metavar="N", help="Rounds, each with the next seed.")
@options.jobs
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="[default: test/results]")
@options.as_json
def run(jobs: int | None, out: Path | None, as_json: bool, **chosen: Any) -> None:
    """Run cases against a client. With no case, run the client's own suites."""
    from concurrent.futures import as_completed

    from vpnlab.reports.console import Terminal
    from vpnlab.reports.files import DEFAULT_OUT, write_reports
    from vpnlab.reports.results import Results
    from vpnlab.running import open_batch
    from vpnlab.selection import Selection

    began, interrupted, out = time.monotonic(), False, out or DEFAULT_OUT
    selected = Selection(**chosen).jobs()
    terminal = Terminal(len(selected), stderr=as_json, with_client=len({job.client.name for job in selected}) > 1)
    with open_batch(selected, out, at_once=jobs) as batch, terminal:
        try:
            for verdict in as_completed(batch.verdicts):
                terminal.show(verdict.result())
        except KeyboardInterrupt:
            interrupted = True
    verdicts = [verdict.result() for verdict in batch.verdicts]
    results = Results.of(verdicts, command=_command(), seconds=time.monotonic() - began, interrupted=interrupted)
    write_reports(results, out)
    terminal.conclude(results, [out / "lab.md"])
    if as_json:
        click.echo(results.json(), nl=False)
    sys.exit(results.exit_code)


@click.command()
@click.argument("recordings", nargs=-1, required=True, metavar="RECORDING...", type=click.Path(path_type=Path))
@options.as_json
def judge(recordings: tuple[Path, ...], as_json: bool) -> None:
    """Give the verdicts of recordings again, on any machine."""
    from vpnlab.judge.judge import judge as judge_recording
    from vpnlab.recording import read_recording
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.results import Results

    began = time.monotonic()
    verdicts = [judge_recording(read_recording(path), str(path)) for path in recordings]
    results = Results.of(verdicts, command=_command(), seconds=time.monotonic() - began)
    if as_json:
        click.echo(results.json(), nl=False)
    else:
        terminal = Terminal(len(verdicts), stderr=False, with_client=len({v.client for v in verdicts}) > 1)
        for verdict in verdicts:
            terminal.show(verdict)
        terminal.conclude(results)
    sys.exit(results.exit_code)


def _command() -> str:
    return shlex.join(["vpnlab", *sys.argv[1:]])
