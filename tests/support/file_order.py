"""A pytest plugin that hands xdist the longest files first, so that no worker is left waiting for timers at the end."""

from collections import Counter, defaultdict

import pytest

from vpnlab.batch.kernel import default_at_once

_LIVE_TEST_S = 3
"""A rough mean for the live tests that do not share a batch."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return
    batches, seconds = defaultdict(dict), Counter()
    for item in items:
        if "running" in item.fixturenames and hasattr(item, "callspec") and (job := item.callspec.params.get("job")):
            batches[item.path][id(job)] = job
        elif item.get_closest_marker("live"):
            seconds[item.path] += _LIVE_TEST_S
    for path, jobs in batches.items():
        seconds[path] += _batch_s(list(jobs.values()))
    items.sort(key=lambda item: -seconds[item.path])


def _batch_s(jobs):
    lengths = [job.expected_s for job in jobs]
    return max(*lengths, sum(lengths) / default_at_once(jobs))
