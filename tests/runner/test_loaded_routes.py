"""Routes that the lab could not list may single traffic out as well as any."""

import pytest

from vpnlab.faults.device.rules import POLICY, ROUTES, LoadedRules
from vpnlab.runner.loaded_routes import untriable_selectors


@pytest.mark.parametrize("source", [*POLICY, *ROUTES])
def test_a_listing_that_failed_does_not_count_as_empty(source):
    (kind,) = untriable_selectors(LoadedRules(texts={}, unread={source: "it timed out"}), "eth0")
    assert kind.startswith(source)
