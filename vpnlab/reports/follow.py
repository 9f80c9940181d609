"""Shows a batch on the terminal while it runs."""

from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from vpnlab.base.text import one_line
from vpnlab.jobs.job import Job
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.console import Terminal
from vpnlab.reports.narrator import Narrator

_STYLES = {"LEAK": "bold red", "fault": "bold yellow", "lab": "yellow", "step": "dim"}


class Follower:
    """Only `follow` prints, so that a slow terminal never holds up a world."""

    def __init__(self, terminal: Terminal, jobs: Sequence[Job]) -> None:
        self._terminal = terminal
        self._news: SimpleQueue[tuple[Job, bytes] | Future[Verdict]] = SimpleQueue()
        self._narrators: dict[tuple[object, ...], Narrator] = {}
        self._names = _names(jobs)

    def on_line(self, job: Job, line: bytes) -> None:
        self._news.put((job, line))

    def follow(self, verdicts: Sequence[Future[Verdict]]) -> None:
        """Until all are judged, or one could not be run."""
        for verdict in verdicts:
            verdict.add_done_callback(self._news.put)
        for _ in verdicts:
            while isinstance(news := self._news.get(), tuple):
                self._tell(*news)
            if news.exception():
                return
            self._terminal.show(news.result())

    def _tell(self, job: Job, line: bytes) -> None:
        if (key := _key(job)) not in self._narrators:
            self._narrators[key] = Narrator()
        for at, lane, text in self._narrators[key].read(line):
            self._terminal.say(f"{self._names[key]}{at:7.2f} s  {lane:<9}  {one_line(text)}", _STYLES.get(lane, ""))
        if self._narrators[key].ended:
            del self._narrators[key]


def _key(job: Job) -> tuple[object, ...]:
    return job.client.name, job.case.id, job.arguments, job.via, job.seed


def _names(jobs: Sequence[Job]) -> dict[tuple[object, ...], str]:
    """What begins each job's lines, which is nothing if it is the only one."""
    with_client, with_seed = len({job.client.name for job in jobs}) > 1, len({job.seed for job in jobs}) > 1
    names = [
        one_line(f"{job.client.name}: " * with_client + f"{job.case.id}/{job.via}" + f" seed {job.seed}" * with_seed)
        for job in jobs
    ]
    width = max(map(len, names), default=0) + 1
    return {_key(job): name.ljust(width) * (len(jobs) > 1) for job, name in zip(jobs, names, strict=True)}
