"""Reads the page's inputs, and reduces the verdicts of each column to one result for each row and role."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tools.clients_md.plan import Client
from vpnlab.base.tables import Place, read_struct, read_toml
from vpnlab.judge.verdict import RowResult, Verdict

BREACHED = ("fail", "warning")
WORST_FIRST = (*BREACHED, "inconclusive", "pass", "unsupported")


class Column(Client, frozen=True, kw_only=True):
    """One implementation in one role. With `in_vm`, its verdicts are those that `make test-kernel` has left."""

    role: Literal["client", "server"]
    why_open: str = ""
    """Why some rows have no control in this implementation."""


class Finding(Struct, frozen=True, kw_only=True):
    """The confirmed cause of some breaches. Each of its columns breaches each of its rows."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[str, ...]
    source: str
    """Where and how the implementation's source code shows the cause."""
    also: dict[str, tuple[str, ...]] = {}
    """More breaches with this cause, as rows by column, for a column that differs from the others."""
    sometimes: tuple[str, ...] = ()
    """The columns whose breaches depend on a race, so that a run may lack them."""

    def breaches(self) -> list[tuple[str, str]]:
        """Return the column and the row of each breach."""
        more = [(column, row) for column, rows in self.also.items() for row in rows]
        return [*product(self.columns, self.rows), *more]


class Plan(Struct, frozen=True, kw_only=True):
    columns: tuple[Column, ...]
    findings: tuple[Finding, ...] = ()

    def explaining(self, column: str, row: str) -> Finding | None:
        return next((each for each in self.findings if (column, row) in each.breaches()), None)


@dataclass(frozen=True)
class Seen:
    """The result of a row in one role, and the case that gave it."""

    row: RowResult
    verdict: Verdict


@dataclass(frozen=True)
class ColumnResults:
    versions: str = ""
    verdicts: Sequence[Verdict] = ()
    why_not_run: str = ""

    def of(self, row: str) -> list[Seen]:
        """Return the row's worst result in each role, the worst first. Each comes from the shortest case with it."""
        found = [Seen(each, verdict) for verdict in self.verdicts for each in _rows(verdict) if each.id == row]
        found.sort(key=lambda seen: (WORST_FIRST.index(seen.row.result), seen.verdict.seconds))
        by_role: dict[str, Seen] = {}
        for seen in found:
            by_role.setdefault(seen.row.role, seen)
        return list(by_role.values())

    def cases_done(self, row: str, role: str) -> set[str]:
        """Return the cases that have a result for the row in this role, or that cannot apply at all."""
        return {
            verdict.case
            for verdict in self.verdicts
            if verdict.result == "unsupported" or any((each.id, each.role) == (row, role) for each in _rows(verdict))
        }

    def breach_of(self, row: str) -> Seen | None:
        return next((seen for seen in self.of(row) if seen.row.result in BREACHED), None)


def read_plan() -> Plan:
    path = Path(__file__).with_name("plan.toml")
    return read_struct(Plan, read_toml(path), Place(str(path)))


def is_settled(verdict: Verdict | None) -> bool:
    """Return whether running the case again would tell nothing new, because no row is missing or inconclusive."""
    if verdict is None or verdict.result == "inconclusive":
        return False
    return all(row.result != "inconclusive" for row in _rows(verdict))


def stale_findings(plan: Plan, results: Mapping[str, ColumnResults]) -> Iterator[str]:
    """Yield a sentence for each breach that a finding claims and that the runs do not show."""
    for finding in plan.findings:
        for column, row in finding.breaches():
            is_due = column not in finding.sometimes and not results[column].why_not_run
            if is_due and not results[column].breach_of(row):
                yield f"The finding {finding.title!r} says that {column} breaches {row}, and it did not."


def _rows(verdict: Verdict) -> Iterable[RowResult]:
    return verdict.checks["protocol"].rows
