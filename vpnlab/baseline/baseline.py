"""Applies a baseline to the verdicts of a run, and updates its file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.output import check_writable, refusing
from vpnlab.baseline.entries import passing, rows_without_control, unforgiven, updated
from vpnlab.baseline.file import Entries, Tables, read_baseline, write_baseline
from vpnlab.baseline.races import Replay, with_known_races, with_new_races
from vpnlab.clients.file import Client
from vpnlab.clients.forgiving import Known, forgiving_reason
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.results import BaselineChanges, Results

_BEING_ADDED = "this run adds it to the baseline"
_A_RACE = "it is intermittent in a case with the same kind of fault, and was gone in a replay"


class Baseline:
    """The baseline of one run. Without a path it changes nothing. Bad input is refused before any case is run."""

    def __init__(
        self, path: Path | None, clients: Iterable[Client] = (), *, update: bool = False, prefix: str = "--"
    ) -> None:
        """`prefix` begins the names of the caller's options, such as `--vpnlab-`. Messages use it."""
        self._path = path
        self._file = path and path.absolute()  # A user's test may change the working folder.
        self._update = update
        self._clients = {client.name: client for client in clients}
        self._tables: Tables = {}
        if path is None:
            if update:
                raise InputError(f"There is no baseline to update. Name its file with {prefix}baseline.")
            return
        if update:
            with refusing(path):
                check_writable(path)
        elif not os.path.exists(path):
            raise InputError(f"There is no baseline {path}. To write it, add {prefix}update-baseline.")
        if os.path.exists(path):
            self._tables = read_baseline(path)

    def review(self, job: Job, verdict: Verdict, replay: Replay) -> Verdict:
        """Replay a job whose new failures may be races, and mark them if they are. Any thread may call this."""
        entries = self._entries_of(verdict.client)
        keys = [*entries.known_failures, *job.client.known_failures]
        if self._update:
            return with_new_races(verdict, job, keys, replay)
        return with_known_races(verdict, job.case, entries, keys, replay)

    def forgive(self, verdict: Verdict) -> Verdict:
        """Mark a failed verdict as a known failure, or name its new causes. In an update, every failure is forgiven."""
        if self._path is None:
            return verdict
        listed = self._entries_of(verdict.client).without_control
        rows = (id for key, id in rows_without_control(verdict).items() if self._update or key in listed)
        verdict = structs.replace(verdict, accepted=tuple(dict.fromkeys([*verdict.accepted, *rows])))
        if verdict.result != "fail":
            return verdict
        entries = self._entries_of(verdict.client).known_failures | self._clients[verdict.client].known_failures
        if verdict.races and not self._update:
            entries[str(Known(verdict.case, causes=verdict.races))] = _A_RACE
        reason = forgiving_reason(entries, verdict.case, verdict.via, [each.names for each in verdict.failures])
        if reason is None and not self._update:
            new = dict.fromkeys(failure.name for failure in unforgiven(verdict, entries))
            return structs.replace(verdict, known_failure=None, new_causes=tuple(new))
        return structs.replace(verdict, known_failure=_BEING_ADDED if reason is None else reason, new_causes=())

    def settle(self, results: Results) -> Results:
        """Return the results with the baseline applied, after updating its file if that was asked for."""
        if self._path is None:
            return results
        changes, errors = BaselineChanges(path=str(self._path)), []
        try:
            changes = self._review(results)
        except (HostError, InputError) as error:
            errors.append(str(error))
            self._update = False
        cases = [self.forgive(verdict) for verdict in results.cases]
        notes = (*results.notes, *self._unlisted_clients(), *changes.notes())
        return structs.replace(results, cases=cases, baseline=changes, notes=notes).with_errors(errors)

    def _review(self, results: Results) -> BaselineChanges:
        assert self._file is not None
        if self._update and self._file.is_file():
            self._tables = read_baseline(self._file)  # Another client's run may have updated it meanwhile.
        tables = dict(self._tables)
        passed: list[str] = []
        quiet: list[str] = []
        added: list[str] = []
        for name, client in self._clients.items():
            verdicts = [verdict for verdict in results.cases if verdict.client == name]
            old = self._entries_of(name)
            gone = {} if results.interrupted else passing(old, verdicts, client)
            quiet += self._named(name, [str(gone.pop(key)) for key in old.intermittent if key in gone])
            passed += self._named(name, map(str, gone.values()))
            if self._update:
                # A file that names no client stays that way, unless this run has several clients.
                owner = None if name not in tables and None in tables and len(self._clients) == 1 else name
                tables[owner] = new = updated(old, verdicts, client, gone)
                added += self._named(name, (key for key in new.known_failures if key not in old.known_failures))
                added += self._named(name, (key for key in new.without_control if key not in old.without_control))
        if self._update and (tables != self._tables or not self._file.exists()):
            write_baseline(self._file, tables)
            self._tables = tables
        return BaselineChanges(
            path=str(self._path), updated=self._update, added=added, passing=passed, intermittent=quiet
        )

    def _entries_of(self, client: str) -> Entries:
        return self._tables.get(client, self._tables.get(None, Entries()))

    def _named(self, client: str, keys: Iterable[str]) -> list[str]:
        return [f"{client}: {key}" if len(self._clients) > 1 else key for key in keys]

    def _unlisted_clients(self) -> Sequence[str]:
        unlisted = [name for name in self._clients if name not in self._tables]
        if not unlisted or not self._tables or None in self._tables:
            return []
        owners = ", ".join(map(str, self._tables))
        return [f"{self._path} is the baseline of {owners}, so it forgives nothing in {', '.join(unlisted)}."]
