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
@click.option(
    "--suite", "suites", multiple=True, metavar="NAME", help="A suite. `all` is each but `slow`. See `vpnlab list`."
)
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
@click.option("--pcap", is_flag=True, help="Write a pcapng for each case, with the keys that decrypt its tunnel.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Write JUnit XML too.")
@click.option("-v", "--verbose", is_flag=True, help="Print the timeline as it happens.")
@options.as_json
def run(jobs: int | None, out: Path | None, junit: Path | None, verbose: bool, as_json: bool, **chosen: Any) -> None:
    """Run cases against a client. With no case, run the client's own suites."""
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.files import DEFAULT_OUT, write_reports
    from vpnlab.reports.follow import Follower
    from vpnlab.reports.junit import write_junit
    from vpnlab.reports.results import Results
    from vpnlab.running import open_batch
    from vpnlab.selection import Selection

    began, interrupted, out = time.monotonic(), False, out or DEFAULT_OUT
    selected = Selection(**chosen).jobs()
    terminal = Terminal(len(selected), stderr=as_json, with_client=len({job.client.name for job in selected}) > 1)
    if chosen["pcap"] and chosen["peer"] == "wireguard-go":
        terminal.say("wireguard-go keeps its session keys to itself, so the tunnel's data stays encrypted in --pcap.")
    follower = Follower(terminal, selected)
    with open_batch(selected, out, at_once=jobs, on_line=follower.on_line if verbose else None) as batch, terminal:
        try:
            follower.follow(batch.verdicts)
        except KeyboardInterrupt:
            interrupted = True
    verdicts = [verdict.result() for verdict in batch.verdicts]
    results = Results.of(verdicts, command=_command(), seconds=time.monotonic() - began, interrupted=interrupted)
    write_reports(results, out)
    if junit:
        write_junit(results, junit)
    captures = [out / "recordings" / "*.pcapng"] * chosen["pcap"]
    terminal.conclude(results, [out / "lab.md", out / "report.html", *captures, *filter(None, [junit])])
    if as_json:
        click.echo(results.json(), nl=False)
    sys.exit(results.exit_code)


@click.command()
@click.argument("recordings", nargs=-1, required=True, metavar="RECORDING...", type=click.Path(path_type=Path))
@options.as_json
def judge(recordings: tuple[Path, ...], as_json: bool) -> None:
    """Give the verdicts of recordings again, on any machine. A folder stands for all the recordings below it."""
    from vpnlab.judge.judge import judge as judge_recording
    from vpnlab.recording import read_recording
    from vpnlab.reports.console import Terminal
    from vpnlab.reports.results import Results

    began = time.monotonic()
    paths = [each for path in recordings for each in sorted(path.rglob("*.jsonl")) or [path]]
    verdicts = [judge_recording(read_recording(path), str(path)) for path in paths]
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
