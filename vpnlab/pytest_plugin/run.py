"""The hooks of a run that has cases: one side runs them, and the other gathers the verdicts and writes the reports.

Under pytest-xdist those are the workers and the controller. Without it, one process is both.
"""

import secrets
import shlex
import tempfile
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import pytest

from vpnlab.faults.errors import HostError, InputError
from vpnlab.job import Job
from vpnlab.pytest_plugin import settings, spread
from vpnlab.pytest_plugin.choice import MAX_SEED, choose_jobs, name_of
from vpnlab.pytest_plugin.items import PARENT, PREFIX, CaseItem, Cases
from vpnlab.reports.files import write_reports
from vpnlab.reports.results import Results
from vpnlab.reports.text import one_line, plain
from vpnlab.running import open_batch
from vpnlab.verdict import Verdict

_LOOK_S = 0.2
"""How often a worker asks whether the run was stopped."""


def register(config: pytest.Config) -> None:
    worker: dict[str, Any] = getattr(config, "workerinput", {})
    seed = worker.get("vpnlab_seed", settings.number(config, "seed", 0, MAX_SEED))
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    jobs = choose_jobs(config, seed)
    config.pluginmanager.register(Runner(config, jobs, worker), "vpnlab-runner")
    if not worker:
        config.pluginmanager.register(Reporter(config, jobs, seed), "vpnlab-reporter")


class Runner:
    def __init__(self, config: pytest.Config, jobs: list[Job], worker: dict[str, Any]) -> None:
        self._jobs = jobs
        self._out = settings.out(config)
        self._at_once = settings.number(config, "jobs", 1, 256)
        self._workers: int = worker.get("vpnlab_shares", 1)
        self._stop_file: str | None = worker.get("vpnlab_stop_file")
        self._batches = ExitStack()
        self._verdicts: dict[CaseItem, Future[Verdict]] = {}
        self._selected: list[CaseItem] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            cases = Cases.from_parent(collector, name=PARENT, nodeid=PARENT, jobs=self._jobs, verdict_of=self._await)
            report.result.append(cases)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = [item for item in session.items if isinstance(item, CaseItem)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and report.when == "setup":
            # pytest-xdist sends a report's attributes along with it.
            verdict = msgspec.json.encode(item.verdict).decode()
            vars(report).update(vpnlab_verdict=verdict, vpnlab_selected=len(self._selected))
            if item.verdict is None and self._stopped():
                del vars(report)["vpnlab_verdict"]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._batches.close()

    def _await(self, item: CaseItem) -> Verdict:
        if item not in self._verdicts:
            self._start_with(item)
        verdict = self._verdicts[item]
        while not self._stopped() and not wait([verdict], _LOOK_S).done:
            pass
        if self._stopped():
            item.session.shouldfail = "stopping after a failure on another worker"
            pytest.skip("the run was stopped")
        try:
            result = verdict.result()
        except (HostError, InputError) as error:
            raise pytest.fail.Exception(f"vpnlab: {plain(str(error))}", pytrace=False) from None
        del self._verdicts[item]  # a plugin that reruns the test gets a new run
        return result

    def _stopped(self) -> bool:
        return self._stop_file is not None and Path(self._stop_file).exists()

    def _start_with(self, item: CaseItem) -> None:
        """Start all of the selected cases that this process will be asked for, and has not run."""
        shares = spread.deal((each.nodeid for each in self._selected), self._workers)
        ours = (each for each in self._selected if shares[each.nodeid] == shares[item.nodeid])
        items = [each for each in ours if each is item or (each.verdict is None and each not in self._verdicts)]
        jobs = [each.job for each in items]
        try:
            batch = open_batch(jobs, self._out, at_once=self._at_once or self._fair_part(jobs))
            verdicts = self._batches.enter_context(batch).verdicts
        except (HostError, InputError) as error:
            verdicts = [Future()] * len(items)
            verdicts[0].set_exception(error)
        self._verdicts.update(zip(items, verdicts, strict=True))

    def _fair_part(self, jobs: list[Job]) -> int | None:
        """Together, the workers run as many cases at once as one process would, or they would starve them."""
        if self._workers == 1 or jobs[0].model:
            return None
        from vpnlab.batch import default_at_once

        return max(1, default_at_once(jobs) // self._workers)


class Reporter:
    def __init__(self, config: pytest.Config, jobs: list[Job], seed: int) -> None:
        self._config = config
        self._jobs = jobs
        self._seed = seed
        self._out = settings.out(config)
        self._began = time.monotonic()
        self._verdicts: dict[str, Verdict | None] = {}
        self._selected = self._failures = 0
        self._stop_file: Path | None = None
        self._summary: list[tuple[str, bool]] = []

    def pytest_report_header(self) -> str:
        world = ", in the model" * self._jobs[0].model
        return one_line(f"vpnlab: client {self._jobs[0].client.name}, seed {self._seed}{world}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._stop_file is None:
            folder = tempfile.TemporaryDirectory(prefix="vpnlab-")
            self._config.add_cleanup(folder.cleanup)
            self._stop_file = Path(folder.name, "stop")
        shares = 1 if self._config.getoption("dist") == "each" else node.workerinput["workercount"]
        node.workerinput.update(vpnlab_seed=self._seed, vpnlab_shares=shares, vpnlab_stop_file=str(self._stop_file))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: object) -> object | None:
        return spread.make_scheduler(config, log)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (verdict := getattr(report, "vpnlab_verdict", None)) is not None:
            self._verdicts[report.nodeid] = msgspec.json.decode(verdict, type=Verdict | None)
        self._selected = getattr(report, "vpnlab_selected", self._selected)
        self._failures += report.failed
        # pytest-xdist would let each worker finish its share.
        if self._stop_file and 0 < (self._config.getoption("maxfail") or 0) <= self._failures:
            self._stop_file.touch()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._verdicts or self._config.getoption("setuponly", False):
            return
        verdicts = [verdict for job in self._jobs if (verdict := self._verdicts.get(PREFIX + name_of(job)))]
        if verdicts:
            self._write(verdicts, session)
        if not any(verdict.result in ("pass", "fail") for verdict in verdicts):
            self._complain("no case was judged, so this run shows nothing", session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line, bad in self._summary:
            terminalreporter.write_line(one_line(f"vpnlab: {line}"), red=bad)

    def _write(self, verdicts: list[Verdict], session: pytest.Session) -> None:
        results = Results.of(
            verdicts,
            command=shlex.join(["pytest", *map(str, self._config.invocation_params.args)]),
            seconds=time.monotonic() - self._began,
            interrupted=len(self._verdicts) < self._selected,
        )
        try:
            write_reports(results, self._out)
        except HostError as error:
            self._complain(str(error), session)
        else:
            self._summary.append((f"{results.total}. Wrote {self._out / 'lab.md'}", False))

    def _complain(self, text: str, session: pytest.Session) -> None:
        self._summary.append((text, True))
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
