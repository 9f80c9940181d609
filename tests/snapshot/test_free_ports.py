"""A machine on which every user may send from DHCP's port."""

from dataclasses import replace

import pytest
from msgspec import structs
from support import need
from support.live import SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, sandbox

from vpnlab.audit.harden import Hardening
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import FirewallFile, MachineOptions

PLAIN = str(SETUPS / "advice/wg0.conf")


@pytest.mark.nightly
@pytest.mark.live
def test_only_a_firewall_that_was_hardened_for_it_holds(tmp_path):
    need("wg-quick", "wireguard-tools")
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, "sysctl -qw net.ipv4.ip_unprivileged_port_start=0")
        net.sh(MACHINE, " ".join([*VPNLAB, "snapshot", "--out", path := f"{tmp_path}/machine.toml"]))
    (job,) = jobs("bound-socket", config=PLAIN, machine=(options := MachineOptions(machine=path)))

    def hardened(known):
        text = next(iter(Hardening(PLAIN, known, tmp_path).files.values()))
        firewalls = *job.machine.firewalls, FirewallFile("wg0.nft", text, "nft")
        return replace(job, machine=structs.replace(job.machine, firewalls=firewalls))

    with open_batch([hardened(MachineOptions()), hardened(options)], None) as batch:
        leaks = [each.result().checks["leak"] for each in batch.verdicts]
    assert leaks[0].result != "pass" and "udp sport 68" in leaks[0].detail
    assert leaks[1].result == "pass", leaks[1].detail
