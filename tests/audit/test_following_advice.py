"""An audit passes once its fixes are applied as they stand."""

import shutil

import pytest
from msgspec import structs
from support import need, nightly
from support.fixes import apply
from support.live import SETUPS

from vpnlab import run_audit
from vpnlab.jobs.machine import MachineOptions

pytestmark = pytest.mark.live


def machine(*firewall, **more):
    return MachineOptions(firewall=firewall, **more)


def audit(config, options, only):
    client = "setconf.sh" if config == "setconf.conf" else None
    return run_audit(config, **structs.asdict(options), client=client, only=only, accept="missing-systemd-resolved")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for program, package in ("wg-quick", "wireguard-tools"), ("nft", "nftables"), ("ufw", "ufw"):
        need(program, package)
    monkeypatch.chdir(shutil.copytree(SETUPS / "advice", tmp_path / "setups"))


@pytest.mark.parametrize(
    ("config", "options", "only", "first"),
    [
        pytest.param("wg0.conf", machine(), ["stopped"], "no-kill-switch", id="none, stopped"),
        nightly("wg0.conf", machine("tight.v4", "nd.v6"), ["exceptions"], "rule", id="nd"),
        nightly("wg0.conf", machine(before="ufw.sh"), ["exceptions", "reload"], "ufw-stock-rules", id="ufw, in part"),
        nightly("wg0.conf", machine(), ["inbound"], "no-kill-switch", id="none, inbound"),
        nightly("wg0.conf", machine("gateway.nft", before="gateway.sh"), ["guests"], "rule", id="gateway"),
        nightly("wg0.conf", machine("tight.v4"), ["inbound"], "family-open", id="iptables, inbound"),
        nightly("setconf.conf", machine(), ["stopped"], "not-always-loaded", id="setconf, stopped"),
        nightly("peruser.conf", machine("peruser.nft", user="1002"), ["exceptions"], "rule", id="one user"),
        nightly("wg0.conf", machine(), [], "no-kill-switch", id="whole: none"),
        nightly("wg0.conf", machine(before="ufw.sh"), [], "ufw-stock-rules", id="whole: ufw"),
        nightly("wg0.conf", machine("machine.v4", "machine.v6"), [], "rule", id="whole: machine"),
        nightly("wg0.conf", machine("machine.nft"), [], "rule", id="whole: nft dump"),
        nightly("tun0.conf", machine("iptables-S.txt"), [], "family-open", id="whole: iptables -S"),
    ],
)
def test_the_fixes_make_the_audit_pass(config, options, only, first):
    failed = audit(config, options, only)
    assert (failed.passed, failed.fixes[0].id) == (False, first)
    assert first != "no-kill-switch" or len(failed.fixes) == 1
    assert "hook" not in " ".join(fix.cause + fix.text for fix in failed.fixes)
    again = audit(config, apply(failed.fixes, options), only)
    assert again.passed, {name: each for name, each in again.questions.items() if each.result != "pass"}


@pytest.mark.nightly
def test_unfiltered_guests_do_not_hide_a_gap_at_a_restart():
    failed = audit(shutil.copy(SETUPS / "reload.conf", "."), machine(), ["stopped"])
    assert [fix.id for fix in failed.fixes] == ["not-always-loaded", "guests-unfiltered"]
    assert audit("reload.conf", apply(failed.fixes, machine()), ["stopped"]).passed


@pytest.mark.nightly
def test_harden_is_the_fix_for_guests_where_a_short_filter_would_trust_a_mark():
    options = machine(allow=("in:tcp/22",))
    *others, last = audit("wg0.conf", options, ["guests"]).fixes
    assert (last.id, last.edits) == ("guests-on-uplink", ())
    assert last.text.endswith(": vpnlab harden wg0.conf --allow in:tcp/22")
    assert not any("netdev" in line for fix in others for edit in fix.edits for line in edit.new)


@pytest.mark.nightly
def test_a_rule_that_the_stop_removes_is_not_why_stopped_leaks():
    options = machine(allow=("lan",))
    failed = audit("blame.conf", options, ["up", "stopped"])
    assert [(fix.id, fix.questions) for fix in failed.fixes] == [
        ("family-open", ("up", "stopped")),
        ("not-always-loaded", ("stopped",)),
        ("rule", ("up",)),
    ]
    assert audit("blame.conf", apply(failed.fixes, options), ["up", "stopped"]).passed


@pytest.mark.nightly
def test_firewalld_runs_on_the_device_and_reloads_its_permanent_rules():
    need("firewalld", "firewalld")
    options = machine(before="firewalld.sh")
    failed = audit("wg0.conf", options, ["reload"])
    assert {fix.id for fix in failed.fixes}.isdisjoint(["no-kill-switch", "not-always-loaded", "family-open"])
    assert audit("wg0.conf", apply(failed.fixes, options), ["reload"]).passed
