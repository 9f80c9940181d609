import pytest
from support import need

from vpnlab.batch.running import open_batch


@pytest.fixture(scope="module")
def running(request, tmp_path_factory):
    """Starts the jobs of this module's selected tests, all side by side."""
    for program, package in getattr(request.module, "NEEDS", {}).items():
        need(program, package)
    items = (item for item in request.session.items if item.path == request.path and hasattr(item, "callspec"))
    wanted = (item.callspec.params["job"] for item in items if "job" in item.callspec.params)
    jobs = list({id(job): job for job in wanted}.values())
    with open_batch(jobs, tmp_path_factory.mktemp("results")) as batch:
        yield dict(zip(map(id, jobs), batch.verdicts, strict=True))


@pytest.fixture
def verdict(job, running):
    return running[id(job)].result()
