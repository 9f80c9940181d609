"""`--exclude`: the jobs that a run leaves out."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from vpnlab.base.errors import InputError, suggest
from vpnlab.jobs.job import Job


def split_off(jobs: Sequence[Job], arguments: Sequence[str]) -> tuple[list[Job], list[Job]]:
    """Those to run, and those to leave out. An argument has one pattern, or several with commas between them."""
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


def exclusion_notes(kept: Sequence[Job], left_out: Sequence[Job]) -> list[str]:
    still_run = {job.case.id for job in kept}
    names = dict.fromkeys(job.case.id + f"/{job.via}" * (job.case.id in still_run) for job in left_out)
    return [f"Left out by --exclude, and so not tested: {', '.join(names)}."] * bool(names)


def _matches(job: Job, pattern: str) -> bool:
    """A case file may also be named by the path that chose it."""
    name = f"{job.case.id}/{job.via}" if "/" in pattern else job.case.id
    return fnmatchcase(name, pattern) or pattern in job.arguments[:1]
