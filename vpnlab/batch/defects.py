"""Runs a generated defect through cases in the model, until one catches it."""

from collections.abc import Iterable
from dataclasses import dataclass

from vpnlab.clients.library import PLANTED
from vpnlab.faults.suites import SUITES, suite_ids
from vpnlab.jobs.job import Job
from vpnlab.jobs.selection import Selection
from vpnlab.judge.judge import judge
from vpnlab.judge.verdict import Verdict
from vpnlab.peers.planted.trigger import STRUCK
from vpnlab.recording.events import Log
from vpnlab.recording.reader import parse_recording
from vpnlab.worlds.model.run import record

SEED = 1


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    struck: bool

    @property
    def caught(self) -> bool:
        return self.struck and self.verdict.result == "fail"


def quick_cases() -> list[str]:
    return [case for suite in SUITES if suite not in ("slow", "machine") for case in suite_ids(suite)]


def try_case(name: str, case: str) -> Trial:
    recording = parse_recording(record(_job(name, case)), "model")
    return Trial(judge(recording), any(STRUCK in log.text for log in recording.all(Log)))


def first_catch(name: str, cases: Iterable[str]) -> Trial | None:
    trials = (try_case(name, case) for case in dict.fromkeys(cases) if not _job(name, case).why_unsupported())
    return next((trial for trial in trials if trial.caught), None)


def _job(name: str, case: str) -> Job:
    return Selection(cases=[case], clients=[PLANTED + name], seed=SEED, model=True).jobs()[0]
