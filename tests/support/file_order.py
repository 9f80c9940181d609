"""A pytest plugin that hands xdist the longest files first, so that no worker is left waiting for timers at the end."""

from collections import Counter

import pytest

_LIVE_TEST_S = 3
"""A rough mean for the live tests that do not share a batch."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return
    batch_s, others_s = Counter(), Counter()
    for item in items:
        if "running" in item.fixturenames and hasattr(item, "callspec") and (job := item.callspec.params.get("job")):
            batch_s[item.path] = max(batch_s[item.path], job.expected_s)
        elif item.get_closest_marker("live"):
            others_s[item.path] += _LIVE_TEST_S
    items.sort(key=lambda item: -batch_s[item.path] - others_s[item.path])
