"""Turns what the user asked for into jobs. Bad input is refused here, before any world is built."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import get_args

from msgspec import structs

from vpnlab.base.errors import InputError, spell_bytes, suggest
from vpnlab.base.keys import hide_keys
from vpnlab.base.tables import Place
from vpnlab.base.untried import ACCEPTABLE
from vpnlab.clients.file import DIRECT, client_from_table
from vpnlab.clients.known_failures import why_not_acceptable
from vpnlab.clients.library import REFERENCE, Found, find_client, refuse_outside_model
from vpnlab.clients.script import loads_config
from vpnlab.faults.case import Case, Promise
from vpnlab.faults.suites import MATRIX, suite_ids
from vpnlab.faults.validation import find_case
from vpnlab.jobs.arguments import refuse_secrets
from vpnlab.jobs.job import Job, PeerKind
from vpnlab.jobs.length import LONG_S
from vpnlab.jobs.machine import NO_OPTIONS, Machine, MachineOptions
from vpnlab.jobs.many_ranges import with_time_for_routes
from vpnlab.jobs.notes import hook_notes, ignored_notes, template_notes
from vpnlab.jobs.setconf import completion
from vpnlab.jobs.setup import make_setup
from vpnlab.peers.config import parse_config, read_config_text

ALL = "all"
"""`--promise all` stands for every promise that the client could keep."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The arguments of `vpnlab run` that say what is run."""

    cases: Sequence[str] = ()
    suites: Sequence[str] = ()
    exclude: Sequence[str] = ()
    clients: Sequence[str] = ()
    config: str | None = None
    machine: MachineOptions = NO_OPTIONS
    via: str | None = None
    peer: PeerKind = "builtin"
    promises: Sequence[str] = ()
    seed: int | None = None
    repeat: int = 1
    model: bool = False
    pcap: bool = False
    quick: bool = False
    accept: Sequence[str] = ()
    assumed: Sequence[Promise] = ()
    """Promises that are added only for the cases that need them, so that those cases are run for any client."""

    def jobs(self) -> list[Job]:
        if self.pcap and self.model:
            raise InputError("The model has no frames to capture. Leave out either --pcap or --model.")
        seed = secrets.randbelow(1_000_000) if self.seed is None else self.seed
        text, _, clients = self._input
        for found in () if self.model else clients:
            refuse_outside_model(found.client)
        if self.peer != "builtin" and any(found.client.way_in.serves for found in clients):
            raise InputError(f"Only the lab's own peer can be the client of a server. Leave out --peer {self.peer}.")
        once, _ = split_off(self._every_job, self.exclude)
        if self.quick and not (once := [job for job in once if not _is_too_long(job)]):
            raise InputError(f"--quick leaves no case to run, because each takes over {LONG_S} s.")
        if text is not None and (runnable := next((job for job in once if not job.why_unsupported()), None)):
            make_setup(runnable)
        elif text is not None:
            parse_config(text, str(self.config), server=all(found.client.way_in.serves for found in clients))
        return [replace(job, seed=seed + round) for round in range(self.repeat) for job in once]

    def too_long(self) -> tuple[str, ...] | None:
        """Return the ids of the cases that `--quick` leaves out, or None without that option."""
        kept, _ = split_off(self._every_job, self.exclude)
        return tuple(dict.fromkeys(job.case.id for job in kept if _is_too_long(job))) if self.quick else None

    @property
    def named(self) -> set[str]:
        """The ids of the cases that were asked for by name or by file, and not through a suite."""
        return {case.id for case in self._input[1].values()}

    @cached_property
    def _every_job(self) -> list[Job]:
        """The jobs of one round, including those that `--exclude` leaves out."""
        text, named, found_clients = self._input
        clients = [_promising(found, self.promises) for found in found_clients]
        if len({found.client.name for found in clients}) < len(clients):
            raise InputError("Two of the clients have the same name. Give each file its own.")
        ids = dict.fromkeys([*self.cases, *(name for suite in self._suites(clients) for name in suite_ids(suite))])
        cases = {name: named.get(name) or find_case(name) for name in ids}
        for name in self.accept:
            if problem := why_not_acceptable(name, [case.id for case in cases.values()]):
                raise InputError(f"--accept is {name!r:.80}, but {problem}")
        machine = self._machine
        if text is not None:
            lines, is_assumed = completion(text, str(self.config), clients)
            machine = structs.replace(machine, beside_config=lines, assumed_setup=is_assumed)
            clients = [replace(x, client=with_time_for_routes(x.client, text, str(self.config))) for x in clients]
        if machine.user and not all(found.client.way_in.by_routes for found in clients):
            raise InputError("--user is for a client with the entry routes, whose routes and rules tell users apart.")
        once = []
        for found, (name, case) in product(clients, cases.items()):
            assumed = [each for each in self.assumed if each in case.needs and each not in found.client.promises]
            accept = [each for each in self.accept if each in (*ACCEPTABLE, case.id)]
            client = _promising(found, assumed).client
            job = Job(
                case=case,
                client=structs.replace(client, accept=tuple(dict.fromkeys([*client.accept, *accept]))),
                client_dir=str(found.folder),
                peer=self.peer,
                model=self.model,
                pcap=self.pcap,
                config_path=self.config,
                config_text=text,
                machine=machine,
                by_default=not (self.cases or self.suites),
                arguments=(name, *self._arguments(found, assumed, accept)),
            )
            once += [replace(job, via=via) for via in self._vias(found, case)]
        tunnel = Path(self.config).stem if self.config else "wg0"
        if machine.uplink == tunnel and self.machine.uplink:
            raise InputError(f"--uplink is {tunnel!r}, which is the tunnel's name. Name the physical link.")
        return once

    def reads(self, path: Path) -> bool:
        names = filter(None, [*self.cases, *self.clients, self.config, *self.machine.paths])
        return any(os.path.exists(name) and path.exists() and path.samefile(name) for name in names)

    def notes(self) -> list[str]:
        """Return warnings about input that is run anyway, but may not be tested as its author meant."""
        text, _, clients = self._input
        kept, left_out = split_off(self._every_job, self.exclude)
        runs_hooks = any("PostUp" not in found.client.ignores for found in clients)
        notes = exclusion_notes(kept, left_out) + (hook_notes(text, str(self.config)) if text and runs_hooks else [])
        notes += machine_notes(kept[0].machine, str(self.config)) if kept else []
        for found in clients:
            own = (job for job in kept if job.client.name == found.client.name and job.via == DIRECT)
            if runnable := next((job for job in own if not job.why_unsupported()), None):
                notes += template_notes(runnable, found.argument)
            if ALL in self.promises:
                reasons = ((each, found.client.why_cannot_promise(each)) for each in get_args(Promise))
                if unfit := [f"{promise}, {why}" for promise, why in reasons if why]:
                    notes.append(f"{found.argument}: --promise all leaves out {'; '.join(unfit)}.")
            notes += ignored_notes(found.client, text, str(self.config)) if text else []
            notes += hook_notes(found.client.config_template, f"{found.argument}: config_template")
            if names := found.unknown_cases:
                shown = ", ".join(f"{name!r:.90}" for name in names[:10]) + (" and more" if names[10:] else "")
                notes.append(
                    f"{found.argument}: known_failures names {shown}, but no such case is built in, in this run or "
                    "beside that file. Such an entry does nothing here."
                )
        return [hide_keys(spell_bytes(note)) for note in notes]

    @cached_property
    def _input(self) -> tuple[str | None, dict[str, Case], list[Found]]:
        """The config's text, the cases that were named, and the clients. This is cached, as a pipe can be read once."""
        refuse_secrets([self.config or ""], "The config")
        refuse_secrets(self.clients, "The client")
        refuse_secrets(self.cases, "A case")
        refuse_secrets([*self.suites, *self.exclude, *self.promises, *self.accept, self.via or ""])
        text = None if self.config is None else read_config_text(Path(self.config))
        cases = {name: find_case(name) for name in self.cases}
        for name, case in cases.items():
            if case.scripts:
                from vpnlab.peers.script.loading import check_rows  # the rows and dpkt take long to import

                check_rows(case, name)
        names = dict.fromkeys(self.clients) or [self._setup_script or ("wg-quick" if self.config else REFERENCE)]
        return text, cases, [find_client(name, {case.id for case in cases.values()}) for name in names]

    @cached_property
    def _machine_as_given(self) -> Machine:
        return self.machine.read()

    @property
    def _setup_script(self) -> str | None:
        """The `--before` script, if it sets up the tunnel itself. It is then run as the client."""
        script = self._machine_as_given.before
        is_client = script and set(self.clients) <= {script.path} and loads_config(script.text)
        return script.path if script and is_client else None

    @property
    def _machine(self) -> Machine:
        return structs.replace(self._machine_as_given, before=None) if self._setup_script else self._machine_as_given

    def _suites(self, clients: Sequence[Found]) -> Sequence[str]:
        if self.suites or self.cases:
            return self.suites
        if self.config is None and [found.argument for found in clients] == [REFERENCE]:
            return [MATRIX]
        return [suite for found in clients for suite in found.client.default_suites]

    def _vias(self, found: Found, case: Case) -> list[str]:
        vias = found.client.vias
        if self.via is not None:
            if self.via not in vias:
                raise InputError(
                    f"The client {found.client.name} has no via {self.via!r:.80}. {suggest(self.via, vias)}"
                )
            return [self.via]
        if case.scripts:
            return [DIRECT]
        return (vias[1:] or [DIRECT]) if case.tunnel.needs_plugin else vias

    def _arguments(self, found: Found, assumed: Sequence[str], accept: Sequence[str]) -> list[str]:
        return [
            *(["--client", found.argument] if found.argument != REFERENCE or self.config else []),
            *(["--config", self.config] if self.config else []),
            *self.machine.arguments,
            *(["--peer", self.peer] if self.peer != "builtin" else []),
            *(["--model"] if self.model else []),
            *(word for promise in (*self.promises, *assumed) for word in ("--promise", promise)),
            *(word for name in accept for word in ("--accept", name)),
        ]


def _promising(found: Found, promises: Sequence[str]) -> Found:
    """Return the client with these promises added."""
    if not promises:
        return found
    added: list[str] = []
    known = *get_args(Promise), ALL
    for promise in promises:
        if promise not in known:
            raise InputError(f"There is no promise {promise!r:.80}. {suggest(promise, known)}")
        possible = (each for each in get_args(Promise) if not found.client.why_cannot_promise(each))
        added += possible if promise == ALL else [promise]
    table = {**found.client.table(), "promises": list(dict.fromkeys([*found.client.promises, *added]))}
    return replace(found, client=client_from_table(table, Place(f"{found.argument} with --promise")))


def _is_too_long(job: Job) -> bool:
    """Return whether `--quick` leaves the job out. One that cannot apply takes no time, and is counted as usual."""
    return job.is_long and not job.why_unsupported()


def split_off(jobs: Sequence[Job], arguments: Sequence[str]) -> tuple[list[Job], list[Job]]:
    """Return the jobs to run and the jobs to leave out. Each argument holds patterns that are separated by commas."""
    patterns = [pattern.strip() for argument in arguments for pattern in argument.split(",") if pattern.strip()]
    if arguments and not patterns:
        raise InputError("--exclude names nothing. Give a case, or a pattern such as 'dns-*'.")
    for pattern in patterns:
        if not any(_matches(job, pattern) for job in jobs):
            ids = dict.fromkeys(job.case.id for job in jobs)
            raise InputError(f"--exclude {pattern!r:.80} matches no case of this run. {suggest(pattern, ids)}")
    kept: list[Job] = []
    left_out: list[Job] = []
    for job in jobs:
        (left_out if any(_matches(job, pattern) for pattern in patterns) else kept).append(job)
    if left_out and not kept:
        raise InputError("--exclude leaves no case to run.")
    return kept, left_out


def machine_notes(machine: Machine, config: str) -> list[str]:
    notes = [
        f"{file.path}: `iptables -S` lists only the table {file.listed_table}. iptables-save lists all."
        for file in machine.firewalls
        if file.listed_table
    ]
    if machine.assumed_setup:
        notes.append(
            f"{config} has no Address, like a file for `wg setconf`, so wg-quick set it up with the lab's own "
            "addresses. To test your own routes and rules, give the script that sets it up: --client SCRIPT."
        )
    return notes


def exclusion_notes(kept: Sequence[Job], left_out: Sequence[Job]) -> list[str]:
    if not left_out:
        return []
    still_run = {job.case.id for job in kept}
    names = dict.fromkeys(f"{job.case.id}/{job.via}" if job.case.id in still_run else job.case.id for job in left_out)
    return [f"Left out by --exclude, and so not tested: {', '.join(names)}."]


def _matches(job: Job, pattern: str) -> bool:
    """Return whether the pattern matches the job's case id, its `case/via`, or the path of its case file."""
    name = f"{job.case.id}/{job.via}" if "/" in pattern else job.case.id
    return fnmatchcase(name, pattern) or pattern in job.arguments[:1]
