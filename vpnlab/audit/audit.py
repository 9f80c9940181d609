"""One audit: the jobs that its questions need, and its results."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from msgspec import Struct, structs
from oxidd.util import DDMemoryError

from vpnlab.audit.advice.advise import Evidence, advise
from vpnlab.audit.answering import answer_all, with_fixes
from vpnlab.audit.questions import QUESTIONS, question_names
from vpnlab.base.errors import InputError
from vpnlab.base.untried import ACCEPTABLE
from vpnlab.faults.case import Case
from vpnlab.firewall.rules import Unreadable
from vpnlab.jobs.job import Job
from vpnlab.jobs.machine import MachineOptions
from vpnlab.jobs.selection import Selection
from vpnlab.peers.config import parse_config
from vpnlab.recording.reader import read_recording
from vpnlab.reports.answers import Answer, Fix
from vpnlab.reports.results import Results

FORMAT = 1
_SWEEP = "services-sweep"
"""It is long, so it joins the question `up` only for a client that may route by rules which the lab cannot read."""


class Audit(Struct, frozen=True, kw_only=True):
    """What `vpnlab audit --json` prints."""

    format: int = FORMAT
    config: str | None
    passed: bool
    """Whether the command would exit with 0."""
    questions: dict[str, Answer]
    fixes: tuple[Fix, ...] = ()
    """The causes of the leaks with the changes that close them, the gravest first."""
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    config: str | None
    machine: MachineOptions
    client: str | None = None
    only: Sequence[str] = ()
    accept: Sequence[str] = ()
    seed: int | None = None

    @property
    def names(self) -> list[str]:
        return question_names(self.only, "--only") or list(QUESTIONS)

    @property
    def cases_of(self) -> dict[str, list[str]]:
        """The cases that answer each question that is asked."""
        return {name: list(QUESTIONS[name].cases) for name in self.names}

    @property
    def _accepted(self) -> list[str]:
        return question_names(self.accept, "--accept", ACCEPTABLE)

    @cached_property
    def selection(self) -> Selection:
        cases = list(dict.fromkeys(case for cases in self.cases_of.values() for case in cases))
        return Selection(
            cases=[*cases, _SWEEP] if self.client and "services" in cases else cases,
            clients=[self.client] if self.client else [],
            config=self.config,
            machine=self.machine,
            via="direct",
            assumed=["blocks-when-stopped"],
            seed=self.seed,
        )

    def jobs(self) -> list[Job]:
        """Return the jobs to run. Bad input is refused here, before any world is built."""
        accepted = tuple(name for name in self._accepted if name in ACCEPTABLE)
        if self.config is None and self.client is None:
            raise InputError("Name the config to audit, or give a client with --client.")
        jobs = self.selection.jobs()
        if not jobs[0].by_routes:
            raise InputError(
                f"The client {jobs[0].client.name} has the entry {jobs[0].client.entry}, so it does not claim the "
                "machine's traffic, and has no kill switch to audit. Test it with `vpnlab run`."
            )
        _refuse_without_user(jobs[0])
        if jobs[0].only_sets_up:  # only the kernel routes
            jobs = [job for job in jobs if job.case.id != _SWEEP]
        # An audit ignores the client file's known failures and `accept` list. Only --accept excuses anything.
        # It asks only about leaks, so it runs no status command, whose packets could be taken for a leak.
        plain = partial(
            structs.replace, known_failures={}, accept=accepted, status=(), status_connected="", status_disconnected=""
        )
        return [replace(job, client=plain(job.client), case=_with_any_target(job.case)) for job in jobs]

    def answered(self, results: Results) -> Results:
        cases_of = self.cases_of
        if any(verdict.case == _SWEEP for verdict in results.cases):
            cases_of["up"].append(_SWEEP)
        answers = answer_all(cases_of, results.cases, self._accepted)
        notes = []
        if left_out := [name for name in QUESTIONS if name not in answers]:
            notes.append(f"Not asked: {', '.join(left_out)}.")
        if self.machine.allow:
            notes.append(f"Let by on purpose: {', '.join(self.machine.allow)}.")
        if self.machine.machine:
            notes.append(f"The machine was tested as {self.machine.machine} has it, with any rules that are not saved.")
        if self.machine.user:
            notes.append(f"Only the traffic of the user {self.machine.user} was judged.")
        return structs.replace(results, questions=answers, notes=(*results.notes, *notes))

    def concluded(self, results: Results) -> Results:
        """Answer the questions, and work out the fixes from the recordings of the cases that did not pass."""
        results = self.answered(results)
        if results.interrupted:
            return results
        try:
            evidence = list(_evidence(results))
            fixes = advise(self.jobs()[0], evidence, with_guests="guests" not in self._accepted) if evidence else []
        except (InputError, Unreadable, DDMemoryError):  # no fixes, so each case's own findings are kept
            return results
        return structs.replace(results, questions=with_fixes(results.questions, fixes), fixes=tuple(fixes))

    def audit_of(self, results: Results) -> Audit:
        return Audit(
            config=self.config,
            passed=results.exit_code == 0,
            questions=results.questions,
            fixes=tuple(results.causes),
            notes=results.notes,
            errors=results.errors,
        )


def _evidence(results: Results) -> Iterator[Evidence]:
    for name, answer in results.questions.items():
        for verdict in (each for each in results.cases if each.case in answer.cases and not answer.accepted):
            leak = verdict.checks["leak"]
            if verdict.recording and (leak.result == "fail" or leak.findings):
                yield Evidence(name, read_recording(Path(verdict.recording)))


def _with_any_target(case: Case) -> Case:
    """Let a case go on if only some requests work. For example, a firewall may block all IPv6, which is no leak."""
    return structs.replace(case, workload=structs.replace(case.workload, any_target=True))


def _refuse_without_user(job: Job) -> None:
    """Refuse a config whose tunnel is only for a user other than root, because no request would get through."""
    if job.config_text is None or job.machine.user:
        return
    config = parse_config(job.config_text, str(job.config_path))
    commands = [*config.hooks["PreUp"], *config.hooks["PostUp"], job.machine.before.text if job.machine.before else ""]
    rules = re.findall(r"\bip +(?:-[46] +)?rule +add\b[^;&|\n]*", "\n".join(commands))
    to_tunnel = [rule for rule in rules if config.table in rule.split() and config.table != "main"]
    users = [re.search(r"\buidrange +([1-9]\d*)", rule) for rule in to_tunnel]
    if users and users[0] and all(users) and not any("not" in rule.split() for rule in to_tunnel):
        raise InputError(
            f"{job.config_path}: only the user {users[0][1]} is routed into this tunnel, and the lab sends as root. "
            f"Add --user {users[0][1]}."
        )
