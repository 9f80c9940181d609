"""Runs the real clients, and writes test/results/clients.md."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vpnlab.base.output import write_text
from vpnlab.base.text import markdown
from vpnlab.batch.running import open_batch
from vpnlab.faults.suites import built_in_files
from vpnlab.jobs.selection import Selection
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.markdown import comparison_cell, table

EXAMPLES = [f"docs/clients/{name}.toml" for name in ("microsocks", "tinyproxy")]
GROUPS = [
    (["core", "leaks"], ["wg-quick", "docs/clients/kill-switch.toml", "wireguard4netns", *EXAMPLES]),
    (["path", "peer", "dns", "edges"], ["wg-quick", "docs/clients/wireguard-protocol.toml"]),
    (["slow"], ["wg-quick"]),
]


def run(suites: Sequence[str], clients: Sequence[str]) -> list[Verdict]:
    jobs = Selection(suites=suites, clients=clients, seed=1).jobs()
    with tempfile.TemporaryDirectory() as out, open_batch(jobs, Path(out)) as batch:
        return [future.result() for future in batch.verdicts]


def section(suites: Sequence[str], verdicts: Sequence[Verdict]) -> Iterator[str]:
    names = list(dict.fromkeys(verdict.client for verdict in verdicts))
    judged = dict.fromkeys(verdict.case for verdict in verdicts if verdict.result != "unsupported")
    rows = (
        [
            f"`{case}`",
            built_in_files()[case].parent.name,
            *(comparison_cell([v for v in verdicts if (v.case, v.client) == (case, name)]) for name in names),
        ]
        for case in judged
    )
    yield f"## Suites {', '.join(suites)}"
    yield table(["Case", "Suite", *map(markdown, names)], rows)
    if others := dict.fromkeys(f"`{verdict.case}`" for verdict in verdicts if verdict.case not in judged):
        yield f"Unsupported, as they need a promise that is not made here: {', '.join(others)}."
    if troubled := [verdict for verdict in verdicts if verdict.result in ("fail", "inconclusive")]:
        yield table(
            ["Client", "Case", "What happened"], (list(map(markdown, (v.client, v.case, v.happened))) for v in troubled)
        )


def main() -> None:
    results = [(suites, run(suites, clients)) for suites, clients in GROUPS]
    kinds = sorted({verdict.wireguard for _, verdicts in results for verdict in verdicts if verdict.wireguard})
    blocks = [
        "# Real clients",
        f"Each ran the lab's own full-tunnel config on {' and '.join(kinds)} WireGuard. The files of those that "
        "are not shipped are in [docs/clients](../../docs/clients). `make results` writes this page.",
        *(block for suites, verdicts in results for block in section(suites, verdicts)),
    ]
    write_text(Path("test/results/clients.md"), "\n\n".join(blocks) + "\n")


if __name__ == "__main__":
    main()
