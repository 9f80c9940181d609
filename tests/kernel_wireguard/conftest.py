"""These tests run only in the virtual machine of `make test-kernel`. Each file leaves its results in $VM_OUT."""

import os
import time
from pathlib import Path

import pytest
from support import jobs_of_module

from vpnlab.batch.running import open_batch
from vpnlab.reports.files import write_reports
from vpnlab.reports.results import Results

collect_ignore_glob = [] if "VM_OUT" in os.environ else ["test_*.py"]

AT_ONCE = 1
"""The machine has one slow core. Cases side by side would last longer, and so send more."""

_mine = {}


def folder_for(path):
    return Path(os.environ["VM_OUT"], path.stem.removeprefix("test_"))


def pytest_runtest_protocol(item):
    """With VM_SHARED, machines side by side share the files: each goes to the first that can make its folder."""
    if "VM_SHARED" not in os.environ:
        return None
    if item.path not in _mine:
        try:
            folder_for(item.path).mkdir()
            _mine[item.path] = True
        except FileExistsError:
            _mine[item.path] = False
    return None if _mine[item.path] else True


@pytest.fixture(scope="module")
def out(request):
    return folder_for(request.path)


@pytest.fixture(scope="module")
def running(request, out):
    """As in the other tests, but slower, and with the reports of a run."""
    jobs, began = jobs_of_module(request), time.monotonic()
    with open_batch(jobs, out, at_once=getattr(request.module, "AT_ONCE", AT_ONCE)) as batch:
        yield dict(zip(map(id, jobs), batch.verdicts, strict=True))
    verdicts, errors = batch.gather()
    results = Results.of(verdicts, command="make test-kernel", seconds=time.monotonic() - began, errors=errors)
    assert write_reports(results, out)[1] == []
