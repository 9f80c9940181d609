"""What the page is made from: the table's clients and cases in table.toml, and why they fail in findings.toml."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from vpnlab.base.tables import Place, read_struct, read_toml
from vpnlab.judge.verdict import Verdict

SEED = 1

Cell = tuple[str, str]
"""A client's id and a case."""


class Version(Struct, frozen=True, kw_only=True):
    """Where one piece of software is asked for its version."""

    name: str
    ask: Literal["debian", "python", "tools", "guest-kernel"]
    command: tuple[str, ...] = ()
    """For `tools`: a program below the folder of unpacked tools, and its arguments."""


class Client(Struct, frozen=True, kw_only=True):
    id: str
    title: str
    client: str
    """The argument of `--client`."""
    about: str
    versions: tuple[Version, ...]
    in_vm: bool = False
    column: bool = True
    extra: tuple[str, ...] = ()
    """Cases that it runs for a finding, although they are no rows."""
    not_run: tuple[str, ...] = ()
    why_not: str = ""

    def command(self, *cases: str) -> list[str]:
        return ["vpnlab", "run", *cases, "--client", self.client, "--seed", str(SEED)]


class Row(Struct, frozen=True, kw_only=True):
    case: str
    words: str


class Table(Struct, frozen=True, kw_only=True):
    clients: tuple[Client, ...]
    rows: tuple[Row, ...]

    @property
    def columns(self) -> list[Client]:
        return [client for client in self.clients if client.column]

    def client(self, id: str) -> Client:
        return next(client for client in self.clients if client.id == id)

    def cases_of(self, client: Client) -> list[str]:
        rows = (row.case for row in self.rows if client.column and row.case not in client.not_run)
        return [*rows, *client.extra]


class Seen(Struct, frozen=True, kw_only=True):
    """How a finding shows in the verdicts of one case."""

    clients: tuple[str, ...]
    case: str
    cause: str = ""
    """The start of a cause, as `known_failures` names them."""
    never_up: str = ""
    """A client that never carries traffic is inconclusive. Then these words are in the verdict's sentence or log."""
    sometimes: bool = False
    """It rests on timing, so a pass does not speak against the finding."""

    def __post_init__(self) -> None:
        if bool(self.cause) == bool(self.never_up):
            raise ValueError("needs either a cause or never_up.")

    def shows_in(self, verdict: Verdict) -> bool:
        if self.cause:
            return any(cause.startswith(self.cause) for cause in verdict.causes)
        said = f"{verdict.happened}\n{verdict.log}"
        return verdict.result == "inconclusive" and "never carried traffic" in said and self.never_up in said


class Finding(Struct, frozen=True, kw_only=True):
    kind: Literal["bug", "choice"]
    software: str
    title: str
    what: str
    source: str = ""
    capture: str = ""
    documented: str = ""
    seen: tuple[Seen, ...]
    """The first client of the first is the one to replay, and must have been run."""

    def __post_init__(self) -> None:
        if not self.seen or self.seen[0].sometimes or not (self.source or self.capture):
            raise ValueError(
                "needs a first case that always shows it, and a confirmation from the source or a capture."
            )
        if self.kind == "choice" and not self.documented:
            raise ValueError("is a choice, so it must say where that is documented.")

    @property
    def cells(self) -> dict[Cell, Seen]:
        return {(client, seen.case): seen for seen in self.seen for client in seen.clients}

    @property
    def replayed(self) -> Cell:
        return self.seen[0].clients[0], self.seen[0].case


class _Findings(Struct, frozen=True):
    findings: tuple[Finding, ...]


def read_plan(folder: Path = Path(__file__).parent) -> tuple[Table, tuple[Finding, ...]]:
    table = read_struct(Table, read_toml(path := folder / "table.toml"), Place(str(path)))
    findings = read_struct(_Findings, read_toml(path := folder / "findings.toml"), Place(str(path))).findings
    cells = {(client.id, case) for client in table.clients for case in table.cases_of(client)}
    for finding in findings:
        for client, case in finding.cells:
            if (client, case) not in cells:
                raise Place(str(path)).error(f"{finding.title!r} names {case} for {client}, which is not run.")
    return table, findings
