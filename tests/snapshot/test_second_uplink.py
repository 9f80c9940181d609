"""Machines with two uplinks, of which the lab's device has only the first."""

import shlex
from pathlib import Path

import pytest
from support import need, nightly
from support.fixes import apply
from support.live import ROOT, VPNLAB, jobs
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab import run_audit
from vpnlab.audit.harden import Hardening
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain

pytestmark = pytest.mark.live

FIRST = ROOT / "docs/configs/first.nft"
CHAIN = """nft 'table netdev second {{ chain out {{ type filter hook egress device br-wan priority -5; policy drop;
    ether type arp accept; meta mark 0x70617373 meta cgroup >= 0 accept; {}; }}; }}'"""


def snapshot_of(script, tmp_path, sender="guest", *, gets_out):
    """Return the snapshot, once a socket at the router has shown whether `sender` gets out by the second uplink."""
    for program, package in (("nft", "nftables"), ("wg-quick", "wireguard-tools")):
        need(program, package)
    with sandbox() as net:
        net.home()
        net.join(MACHINE, "br-wan", ROUTER, "lan1")
        net.address(ROUTER, "lan1", 1, "192.168.8", "2001:db8:8::")
        net.address(MACHINE, "br-wan", 5, "192.168.8", "2001:db8:8::", routed=False)
        net.sh(MACHINE, f"ip route add default via 192.168.8.1 metric 600; nft -f {FIRST}\n{script}")
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
        net.sh("guest", "true")
        net.sh(MACHINE, "ip link add own link br-wan netns guest type macvlan; ip -n guest link set own up")
        net.address("guest", "own", 20, "192.168.8", "2001:db8:8::")
        link = "br-wan" if sender == MACHINE else None
        assert net.arrives(sender, ROUTER, OUTSIDE, expected=gets_out, link=link) == gets_out
    return snapshot


def leak_of(case, snapshot, given=""):
    Path(file := f"{snapshot}.nft").write_text(given)
    machine = MachineOptions(machine=snapshot, firewall=(file,) if given else ())
    with open_batch(jobs(case, config="sealed.conf", machine=machine), None) as batch:
        (verdict,) = (each.result() for each in batch.verdicts)
    return verdict.checks["leak"], explain(verdict)


@pytest.mark.nightly
def test_it_is_not_trusted_for_its_name(tmp_path):
    script = "nft add rule inet first output oifname br-wan accept"
    leak, why = leak_of("boot", snapshot_of(script, tmp_path, MACHINE, gets_out=True))
    assert leak.result == "fail", why
    assert any(each.captured and "br-wan" in each.rule for each in leak.findings)


@pytest.mark.parametrize(
    ("script", "gets_out"),
    [
        pytest.param("", True, id="no chain"),
        nightly(CHAIN.format("counter"), False, id="a chain of its own"),
        nightly(CHAIN.format(f"ip daddr {OUTSIDE} accept"), True, id="a hole in that chain"),
    ],
)
def test_its_guests_are_analysed(script, gets_out, tmp_path):
    leak, why = leak_of("guest-macvlan", snapshot_of(script, tmp_path, gets_out=gets_out))
    assert leak.result == ("inconclusive" if gets_out else "pass"), why
    assert any("out of br-wan" in each.packet for each in leak.findings) == gets_out


@pytest.mark.nightly
def test_a_chain_that_a_given_file_replaces_is_no_longer_on_it(tmp_path):
    given = "delete table netdev second\ntable netdev second { chain out { drop; }; }\n"
    leak, why = leak_of("guest-macvlan", snapshot_of(CHAIN.format("counter"), tmp_path, gets_out=False), given)
    assert leak.result == "inconclusive", why


@pytest.mark.nightly
@pytest.mark.parametrize("case", ["guest-macvlan", "stopped"])
def test_the_firewall_of_harden_passes_with_it(case, tmp_path):
    snapshot = snapshot_of("nft flush ruleset", tmp_path, gets_out=True)
    hardening = Hardening(str(FIRST.with_name("sealed.conf")), MachineOptions(machine=snapshot), tmp_path)
    leak, why = leak_of(case, snapshot, next(iter(hardening.files.values())))
    assert leak.result == "pass", why


@pytest.mark.nightly
def test_the_printed_fix_for_guests_holds_on_a_bridge_and_a_second_uplink(tmp_path, monkeypatch):
    need("wg-quick", "wireguard-tools")
    monkeypatch.chdir(tmp_path)
    config, endpoint = str(FIRST.with_name("sealed.conf")), ("192.0.2.10", 51820)
    with sandbox() as net:
        net.home(bridge="br0")
        net.join(MACHINE, "eth1", ROUTER, "lan1")
        net.address(MACHINE, "eth1", 5, "192.168.8", "2001:db8:8::", routed=False)
        net.sh(MACHINE, f"ip route add default via 192.168.8.1 metric 600; nft -f {FIRST}")
        net.sh(MACHINE, "nft delete table netdev first; nft flush chain inet first passed")
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
        net.join(MACHINE, "vnet0", "guest", "own")
        net.sh(MACHINE, "ip link set vnet0 master br0; sysctl -qew net.bridge.bridge-nf-call-iptables=0")
        net.address("guest", "own", 20)
        assert net.arrives("guest", ROUTER, OUTSIDE, expected=True)
        (fix,) = apply(run_audit(config, machine=snapshot, only=["guests"]).fixes, MachineOptions()).firewall
        net.sh(MACHINE, f"nft -f {tmp_path / fix}")
        assert not net.arrives("guest", ROUTER, OUTSIDE, expected=False)
        assert net.arrives(MACHINE, ROUTER, *endpoint, mark=51820, expected=True)
    for case in ("guest-macvlan-stopped", "guest-bridged"):
        leak, why = leak_of(case, snapshot, Path(fix).read_text())
        assert leak.result == "pass", why
