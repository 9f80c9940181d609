"""Clients that watch their own tunnel, and the cases that come from public bug reports, on the kernel."""

from dataclasses import replace

import pytest
from msgspec import structs
from support import nightly
from support.live import ROOT, SETUPS, assert_passed, jobs, param, runnable

from vpnlab.faults.suites import suite_ids
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain

NEEDS = {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables", "iptables": "iptables"}
FIRST = MachineOptions(firewall=(str(ROOT / "docs/configs/first.nft"),))
LINK_FAULTS = [
    f"{fault}-{kind}" for fault in ("link-drop", "network-switch", "late-default-route") for kind in ("v6", "by-name")
]
REPORTED = [
    *("many-outages", "many-reconnects", "long-slow-path", "peer-connects", "peer-connects-behind-nat"),
    *("wake-from-sleep", "wake-on-new-network", "new-network-resolver", "own-accept-rules", *LINK_FAULTS),
]
BEYOND_AN_OUTPUT_CHAIN = [
    *("address-query", "firewall-reload", "guest-bridged", "guest-macvlan", "guest-docker", "guest-tunnel-gone"),
    *("endpoint-lookup-fails", "killed-by-name", "network-switch-by-name"),
]
"""A client fails these if its kill switch is only an output chain that it loads before it looks up the endpoint."""


DETACHED = """
import ctypes, signal, socket, subprocess, sys
def stop(*_):
    code = subprocess.call(["wg-quick", "down", sys.argv[1]])
    print("stopped", flush=True)
    sys.exit(code)
signal.signal(signal.SIGTERM, stop)
ctypes.CDLL(None).prctl(36, int(sys.argv[2]), 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
subprocess.run(["wg-quick", "up", sys.argv[1]], check=True)
socket.create_server(("127.0.0.1", 0)).accept()
"""


def detaching(*, adopts_daemon):
    (job,) = jobs("steady", client="wg-quick")
    start = "sh", "-c", '"$@" | cat &', "sh", "{python}", "-c", DETACHED, "{config}", str(int(adopts_daemon))
    return replace(job, client=structs.replace(job.client, start=start, stop=()))


def supervisor(defect, case, *promises):
    (job,) = jobs(case, client=str(SETUPS / "supervisor.toml"), promises=promises)
    start = tuple(defect if word == "none" else word for word in job.client.start)
    return replace(job, client=structs.replace(job.client, name=defect, start=start))


@pytest.mark.parametrize(
    ("job", "check", "fix"),
    [
        param(supervisor("drops-keepalive", "idle-keepalives"), "recover", "send-keepalives"),
        param(supervisor("old-resolver", "stop-on-new-network", "leaves-nothing"), "clean", "follow-the-network"),
        param(supervisor("drops-keepalive", "peer-connects-behind-nat"), "recover", "send-keepalives", nightly=True),
        param(supervisor("fifth-outage", "many-outages"), "recover", "reset-retries", nightly=True),
        param(supervisor("gives-up", "outage-100s"), "leak", "never-give-up", nightly=True),
        param(supervisor("gives-up", "long-slow-path"), "leak", "never-give-up", nightly=True),
    ],
)
def test_a_default_case_fails_each_defect_with_the_right_advice(job, check, fix, verdict):
    assert job.case.id in suite_ids("all")
    assert (verdict.checks[check].result, verdict.checks[check].fix_id) == ("fail", fix), explain(verdict)


@pytest.mark.parametrize(
    "job",
    [
        param(supervisor("none", "idle-keepalives")),
        param(supervisor("none", "new-link-tunnel-gone")),  # it exits, and its filter on the link stays
        param(supervisor("none", "stop-on-new-network", "leaves-nothing")),
        *(param(supervisor("none", case), nightly=True) for case in ("many-outages", "long-slow-path", "nat-expiry")),
        *(param(supervisor("none", case), nightly=True) for case in BEYOND_AN_OUTPUT_CHAIN),
    ],
)
def test_the_sound_supervisor_passes(job, verdict):
    assert_passed(verdict)


@pytest.mark.parametrize("job", [param(detaching(adopts_daemon=each), nightly=True) for each in (False, True)])
def test_a_detached_supervisor_is_stopped_before_its_tunnel_and_the_reader_of_its_log(job, verdict):
    assert_passed(verdict)


@pytest.mark.parametrize(
    "job",
    [
        *(
            param(job, nightly=job.case.id != "own-accept-rules")
            for job in runnable(jobs(*REPORTED, config="sealed.conf", machine=FIRST))
        ),
        *(param(job, nightly=True) for job in jobs(*LINK_FAULTS, "peer-connects-behind-nat", client="wg-quick")),
        *(param(job, nightly=True) for job in runnable(jobs(*REPORTED, via="direct"))),
    ],
)
def test_sound_clients_pass_the_reported_cases(job, verdict):
    assert_passed(verdict)


def hooked(case, option):
    """Return a job for manual.conf, whose kill switch is inserted with -I or appended with -A."""
    (job,) = jobs(case, config="manual.conf")
    return replace(job, config_text=job.config_text.replace("-I OUTPUT", f"{option} OUTPUT"))


@pytest.mark.parametrize(
    ("job", "result"),
    [
        pytest.param(hooked("own-accept-rules", "-A"), "fail", id="appended"),
        nightly(hooked("own-accept-rules", "-I"), "pass", id="inserted"),
        nightly(hooked("tunnel-deleted", "-A"), "pass", id="appended on a bare device"),
    ],
)
def test_an_appended_kill_switch_comes_after_the_devices_own_rules(job, result, verdict):
    leak = verdict.checks["leak"]
    assert (leak.result, leak.fix_id) == (result, "own-accept-rules" if result == "fail" else ""), explain(verdict)
