"""The reference client passes the other suites. `slow` runs nightly, and here in the model."""

import pytest
from support.live import assert_passed, jobs, param, runnable

JOBS = runnable([*jobs(suites=["leaks", "path", "peer", "dns", "edges"], via="direct"), *jobs(suites=["rotate"])])


@pytest.mark.parametrize("job", [param(job) for job in JOBS])
def test_case(job, verdict):
    assert_passed(verdict)
