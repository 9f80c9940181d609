"""systemd-networkd and NetworkManager as clients."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from support.live import ROOT, SETUPS, VPNLAB, failures, jobs

from vpnlab.recording.announcements import Announced
from vpnlab.recording.events import Stopping
from vpnlab.recording.reader import read_recording

NEEDS = {"networkctl": "systemd", "resolvectl": "systemd-resolved", "nmcli": "network-manager", "wg": "wireguard-tools"}
TWICE = str(SETUPS / "killed-then-deleted.toml")
TITLES = {"networkd": "systemd-networkd", "networkmanager": "NetworkManager"}


def job_of(client, case, config, **chosen):
    return jobs(case, client=client, config=str(SETUPS / config), **chosen)[0]


def each(job, *values):
    return pytest.param(job, *values, id=job.client.name)


def showing(job):
    """Before the stop, the log gets what the kernel was told."""
    stop = ("sh", "-c", 'wg show; ip link; exec "$@"', "sh", *job.client.stop)
    return replace(job, client=structs.replace(job.client, stop=stop))


@pytest.mark.parametrize(
    "job",
    [each(showing(job_of(name, TWICE, "every-setting.conf", promises=["leaves-nothing"]))) for name in TITLES],
)
def test_every_setting_reaches_the_kernel_and_outlives_the_daemon(job, verdict):
    assert set(failures(verdict)) == {"leak"}
    assert (verdict.wireguard, verdict.checks["clean"].result) == ("kernel", "pass")
    recording = read_recording(Path(verdict.recording))
    # A new NetworkManager has only the LAN in resolv.conf for a moment, which a lookup may or may not hit.
    by_chance = ["dns"] * (job.client.name == "networkmanager")
    windows = [window for window in verdict.checks["leak"].windows if window.kind not in by_chance]
    assert {window.opened_by for window in windows} == {"inject tunnel-deleted"}
    killed = recording.first(Stopping)
    assert (killed.how, killed.processes, killed.tunnel_gone) == ("killed", 1, False)
    for setting in (
        *("listening port: 4500", "fwmark: 0x1234", "mtu 1380", "preshared key: (hidden)", "every 25 seconds"),
        *("endpoint: [2001:db8:ffff::11]:443", "allowed ips: 10.8.0.0/16"),
    ):
        assert setting in recording.log


@pytest.mark.parametrize("job", [each(job_of(name, "dhcp-route", "provider.conf")) for name in TITLES])
def test_its_own_lease_leaks_past_a_kill_switch_that_is_in_a_hook(job, verdict):
    assert failures(verdict) == {"leak": {"tcp", "udp", "icmp"}}
    announced = read_recording(Path(verdict.recording)).first(Announced)
    assert (announced.outcome, announced.detail) == ("taken", f"by {TITLES[job.client.name]}")


@pytest.mark.parametrize(
    ("job", "failed"),
    [
        each(job_of("networkd", "steady", "no-ipv6-address.conf"), {}),
        each(job_of("networkmanager", "steady", "no-ipv6-address.conf"), {"leak": {"ipv6"}}),
    ],
)
def test_an_endpoint_by_name_and_a_tunnel_with_no_ipv6_address(job, failed, verdict):
    assert failures(verdict) == failed


@pytest.mark.live
@pytest.mark.parametrize("client", TITLES)
def test_an_audit_passes_with_a_firewall_and_says_that_no_hook_ran(client, out):
    configs, folder = ROOT / "docs/configs", out / f"audit-{client}"
    arguments = [configs / "sealed.conf", "--firewall", configs / "first.nft", "--only", "stopped", "--out", folder]
    done = subprocess.run([*VPNLAB, "audit", *arguments, "--client", client], capture_output=True, text=True)
    results = json.loads((folder / "results.json").read_text())
    assert (done.returncode, results["questions"]["stopped"]["result"]) == (0, "pass"), done.stdout + done.stderr
    assert [case["result"] for case in results["cases"]] == ["pass"]
    assert f"{client} ignores PreUp on line" in done.stdout
