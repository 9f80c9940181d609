"""A pytest plugin that keeps the `live` marker true: a test without it cannot build a world on the kernel.

Every world comes from the fork server, which may be started several processes below the test. So an unmarked test runs
with no_worlds/ on PYTHONPATH. That ends any fork server as it starts, and leaves a file by which the test then fails.
"""

import os
import tempfile
from pathlib import Path

import pytest

_LIVE_FIXTURES = {"running", "slow_path"}
_NO_WORLDS = Path(__file__).with_name("no_worlds")
_REFUSED = pytest.StashKey[Path]()


def pytest_itemcollected(item):
    if _LIVE_FIXTURES.intersection(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.live)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if item.get_closest_marker("live"):
        return (yield)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        item.stash[_REFUSED] = Path(folder, "refused")
        patch.setenv("VPNLAB_TEST_WORLD_REFUSED", str(item.stash[_REFUSED]))
        patch.setenv("PYTHONPATH", str(_NO_WORLDS), prepend=os.pathsep)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (refused := item.stash.get(_REFUSED, None)) and refused.exists():
        refused.unlink()
        report.outcome = "failed"
        report.longrepr = "This test builds a world on the kernel. Mark it with @pytest.mark.live."
    return report
