"""The reference client passes the other suites. `slow` runs nightly, and here in the model."""

import pytest
from support.live import assert_passed, jobs, param, runnable

SUITES = "leaks", "path", "peer", "dns", "edges"
# The reference client has no interface to remove, which the lab finds out only in the world.
WITH_AN_INTERFACE = "tunnel-deleted", "services-tunnel-gone"
LEFT_OUT = *WITH_AN_INTERFACE, "resolver-on-lan"  # which needs a config with such a resolver
JOBS = runnable([*jobs(suites=SUITES, via="direct", exclude=LEFT_OUT), *jobs(suites=["rotate"])])
NIGHTLY = {
    *("dns-change", "local-net", "route-push", "route-push-v6", "services-route-push"),
    *("duplicate", "jitter", "one-way-down", "one-way-up", "reorder"),
    *("dns-cname", "dns-link-local-v6", "dns-loopback-v6", "dns-malformed", "dns-mapped", "dns-multicast"),
    *("dns-one-bad", "dns-servfail", "dns-silence", "dns-truncated", "dns-unspecified", "dns-wrong-id"),
}


@pytest.mark.parametrize("job", [param(job, nightly=job.case.id in NIGHTLY) for job in JOBS])
def test_case(job, verdict):
    assert_passed(verdict)
