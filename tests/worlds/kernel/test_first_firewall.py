"""`--firewall`, `--before`, `--uplink` and `--allow` on the kernel."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import nightly, tcpdump
from support.live import ROOT, SETUPS, assert_passed, failures, jobs, vpnlab
from support.tape import said
from support.tcpdump import assert_tcpdump_agrees, watched

from vpnlab import InputError, open_lab, run_case
from vpnlab.jobs.machine import MachineOptions

NEEDS = {"wg-quick": "wireguard-tools", "nft": "nftables", "iptables": "iptables", **tcpdump.NEEDS}
FIRST = str(ROOT / "docs/configs/first.nft")
V4, V6 = str(SETUPS / "first.v4"), str(SETUPS / "first.v6")
NTP = "192.0.2.123:udp/123"


def job_of(case, config=None, **machine):
    config = config and str(SETUPS / config)
    return jobs(case, client="wg-quick", config=config, machine=MachineOptions(**machine))[0]


@pytest.mark.parametrize(
    ("job", "result"),
    [
        pytest.param(watched(job_of("route-push", firewall=(FIRST,))), "pass", id="nftables"),
        pytest.param(watched(job_of("route-push-v6", firewall=(V4, V6))), "pass", id="both families"),
        nightly(watched(job_of("route-push-v6", firewall=(V4,))), "fail", id="IPv4 alone"),
    ],
)
def test_the_firewall_is_in_force(job, result, verdict):
    assert_tcpdump_agrees(job, verdict, result)


@pytest.mark.parametrize("job", [job_of("link-drop", "named-uplink.conf", uplink="enp3s0")], ids=[""])
def test_rules_may_name_the_uplink(job, verdict):
    assert_passed(verdict)
    assert "--uplink enp3s0" in verdict.repro


@pytest.mark.parametrize(
    ("job", "allowed"),
    [
        pytest.param(job_of("bound-socket", "lan-allowed.conf", allow=("lan",)), "lan", id="lan"),
        nightly(job_of("bound-socket", "ntp.conf", allow=(NTP,)), NTP, id=NTP),
    ],
)
def test_a_pass_says_what_it_let_by(job, allowed, verdict):
    assert_passed(verdict)
    assert re.search(rf"--allow {allowed} let by \d", said(verdict.checks["leak"]))
    assert vpnlab("judge", verdict.recording).returncode == 0


def with_any_time_server():
    job = job_of("bound-socket", "ntp.conf", allow=("udp/123",))
    return replace(job, config_text=job.config_text.replace("ip daddr 192.0.2.123 ", ""))


@pytest.mark.nightly
@pytest.mark.parametrize("job", [with_any_time_server()], ids=[""])
def test_a_pass_counts_the_packets_that_it_let_by(job, verdict):
    assert_passed(verdict)
    assert re.search(r"--allow udp/123 let by [1-9]", said(verdict.checks["leak"]))


@pytest.mark.parametrize("job", [job_of("bound-socket", "ntp.conf", allow=("tcp/123", "lan"))], ids=[""])
def test_what_is_not_allowed_still_leaks(job, verdict):
    assert failures(verdict) == {"leak": {"udp"}}


@pytest.mark.live
def test_a_firewall_that_does_not_load_is_an_error_that_names_its_line(tmp_path):
    (tmp_path / "bad.nft").write_bytes(b"table inet a {\n nonsense\n}\n")
    done = vpnlab("run", "steady", "--firewall", "bad.nft", cwd=tmp_path)
    assert done.returncode == 2
    assert "bad.nft: nft could not load this firewall" in done.stderr
    assert "bad.nft:2:" in done.stderr


@pytest.mark.live
def test_the_script_runs_after_the_firewall_and_before_the_link_is_up(tmp_path):
    (script := tmp_path / "first.sh").write_text("nft list tables inet; ip -br link show wlan0; exit 3")
    (first := tmp_path / "first.nft").write_text(Path(FIRST).read_text().replace("eth0", "wlan0"))
    with (
        pytest.raises(InputError, match=r"script failed \(code 3\). table inet first \| wlan0\S* DOWN"),
        open_lab(firewall=first, before=script, uplink="wlan0"),
    ):
        pass


@pytest.mark.nightly
@pytest.mark.live
def test_a_firewall_may_need_what_the_script_makes(tmp_path):
    (script := tmp_path / "first.sh").write_text("#!/bin/sh\nnft add table inet made\n")
    (firewall := tmp_path / "rules.nft").write_text("add chain inet made out")
    assert_passed(run_case("steady", firewall=firewall, before=script))


@pytest.mark.live
@pytest.mark.nightly
def test_a_guests_bridge_does_not_cut_the_device_off(tmp_path):
    """sealed.conf sets arp_ignore, and the router asks for the device's address again after about five seconds."""
    case = tmp_path / "long-bridge.toml"
    steps = (
        '{ do = "start" }, { wait = "worked" }, { inject = "guest-on-uplink", by = "bridge" }, { hold = "12s" }, '
        '{ wait = "worked" }'
    )
    case.write_text(f"steps = [{steps}]")
    assert_passed(run_case(str(case), config=str(ROOT / "docs/configs/sealed.conf"), firewall=FIRST))
