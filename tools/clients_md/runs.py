"""Runs a client's cases, and keeps each run whole in a numbered folder, so that no cell needs to be run twice."""

import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tools.clients_md.plan import Client
from tools.vm.initramfs import USER
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.results import Results

VM_SECONDS_A_CASE = 1200
VERSIONS = "versions.txt"


def kept(folder: Path, versions: str) -> dict[str, Verdict]:
    """The latest verdict of each case, from the runs that were made with these versions."""
    verdicts: dict[str, Verdict] = {}
    for out in sorted(folder.glob("[0-9]*"), key=lambda path: int(path.name)):
        if (out / VERSIONS).exists() and (out / VERSIONS).read_text() == versions:
            verdicts |= _verdicts(out)
    return verdicts


def run(client: Client, cases: Sequence[str], folder: Path, versions: str, at_once: int | None) -> dict[str, Verdict]:
    """Its exit code tells nothing, since many cases fail. A run that broke leaves its cells missing or inconclusive."""
    out = next(path for number in itertools.count(1) if not (path := folder / str(number)).exists())
    out.mkdir(parents=True)
    (out / VERSIONS).write_text(versions)
    command = [*client.command(*cases), "--out", str(out)]
    if client.in_vm:
        if os.getuid() == 0:
            os.chown(out, USER, -1)
        machine = ["tools.vm", "--out", str(out), "--timeout", str(VM_SECONDS_A_CASE * len(cases)), "--"]
        # The guest has one slow core, on which a case that starts would stall another.
        command = [*machine, *command, "--jobs", str(at_once or 1)]
    else:
        command += ["--pcap", *(["--jobs", str(at_once)] if at_once else [])]
    subprocess.run([sys.executable, "-m", *command], check=False)
    return _verdicts(out)


def _verdicts(out: Path) -> dict[str, Verdict]:
    if not (path := out / "results.json").exists():
        return {}
    return {verdict.case: verdict for verdict in msgspec.json.decode(path.read_bytes(), type=Results).cases}
