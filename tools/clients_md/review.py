"""Holds the findings against the verdicts, so that the page claims nothing that the runs did not show."""

from collections.abc import Iterator, Mapping, Sequence

from tools.clients_md.plan import Cell, Finding, Table
from vpnlab.judge.verdict import Verdict


def explaining(findings: Sequence[Finding], cell: Cell, verdict: Verdict) -> list[Finding]:
    return [finding for finding in findings if cell in finding.cells and finding.cells[cell].shows_in(verdict)]


def is_settled(findings: Sequence[Finding], cell: Cell, verdict: Verdict | None) -> bool:
    """An inconclusive verdict that no finding accounts for says more about the machine than about the client."""
    return verdict is not None and (verdict.result != "inconclusive" or bool(explaining(findings, cell, verdict)))


def objections(table: Table, findings: Sequence[Finding], verdicts: Mapping[Cell, Verdict]) -> Iterator[str]:
    """Why the page may not be written."""
    for (client, case), verdict in verdicts.items():
        if not is_settled(findings, (client, case), verdict):
            yield f"{client}, {case}: inconclusive, so run it again. {verdict.happened}"
        if verdict.wireguard == "kernel" and not table.client(client).in_vm:
            yield f"{client}, {case}: it ran on the kernel's WireGuard. This column needs a host without that."
        if verdict.wireguard == "userspace" and table.client(client).in_vm:
            yield f"{client}, {case}: it did not run on the kernel's WireGuard."
    for finding in findings:
        for cell, seen in finding.cells.items():
            where, found = ", ".join(cell), verdicts.get(cell)
            if found is None and cell == finding.replayed:
                yield f"{where}: not run, so nothing shows {finding.title!r}."
            elif found is not None and not seen.sometimes and not seen.shows_in(found):
                yield f"{where}: it no longer shows {finding.title!r}. It is {found.result}: {found.happened}"
