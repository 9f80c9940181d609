"""From one job to its verdict: run it, save the recording, and judge that."""

from pathlib import Path

from vpnlab.base.check_names import CHECKS
from vpnlab.base.errors import HostError, InputError
from vpnlab.batch.recorder import NotRecorded, OnLine, Recorder
from vpnlab.jobs.job import Job
from vpnlab.judge.judge import judge
from vpnlab.judge.verdict import Check, Result, Verdict
from vpnlab.recording.events import Broke
from vpnlab.recording.reader import parse_recording
from vpnlab.reports.job_files import write_job_files


def run_and_judge(job: Job, recorder: Recorder, *, path: Path | None, errors: list[str], on_line: OnLine) -> Verdict:
    """The recording is saved at `path`, if any. What cannot be written is added to `errors`."""
    if reason := recorder.why_unsupported(job):
        return unjudged(job, "unsupported", reason)
    try:
        with recorder.record(job, on_line) as recorded:
            recording = parse_recording(recorded.lines, str(path or job.case.id))
            kept = write_job_files(path, recording, recorded.lines, errors, recorded.frames)
    except NotRecorded as error:
        return unjudged(job, "inconclusive", str(error))
    if (broke := recording.first(Broke)) and broke.host:
        raise (InputError if broke.bad_input else HostError)(broke.error)
    return judge(recording, kept)


def unjudged(job: Job, result: Result, reason: str) -> Verdict:
    """The verdict of a case that has no recording."""
    return Verdict(
        case=job.case.id,
        via=job.via,
        result=result,
        happened=f"Not run: {reason}." if result == "unsupported" else f"{reason[:1].upper()}{reason[1:]}.",
        world="model" if job.model else "kernel",
        client=job.client.name,
        title=job.case.title,
        must=job.case.must,
        seed=job.seed,
        known_failure=job.client.known_failure(job.case.id, job.via),
        repro=job.repro,
        checks=dict.fromkeys(CHECKS, Check(result=result, detail=reason)),
    )
