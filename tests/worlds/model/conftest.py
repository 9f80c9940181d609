from dataclasses import replace

import pytest

from vpnlab.jobs.selection import Selection
from vpnlab.judge.judge import judge
from vpnlab.recording.reader import parse_recording
from vpnlab.worlds.model.run import record


@pytest.fixture
def job_of():
    def job(case, client="reference", **changes):
        return replace(Selection(cases=[str(case)], clients=[client], seed=1, model=True).jobs()[0], **changes)

    return job


@pytest.fixture
def run(job_of):
    """The recording of a case in the model, and its verdict."""

    def run(*arguments, **changes):
        recording = parse_recording(record(job_of(*arguments, **changes)), "model")
        return recording, judge(recording)

    return run
