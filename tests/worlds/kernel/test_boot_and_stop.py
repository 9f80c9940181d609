"""The cases of `machine` about boot, old connections, a lost tunnel, a stop and a reload, beside tcpdump."""

import re
from dataclasses import replace

import pytest
from msgspec import structs
from support import nightly, tcpdump
from support.live import ROOT, SETUPS, assert_passed, jobs, with_lines
from support.tape import said
from support.tcpdump import assert_tcpdump_agrees, watched

from vpnlab.base.traffic import OLD_PORT
from vpnlab.jobs.machine import Machine, MachineOptions, Script

NEEDS = {"wg-quick": "wireguard-tools", "nft": "nftables", "iptables": "iptables", **tcpdump.NEEDS}
SEALED = str(ROOT / "docs/configs/sealed.conf")
FIRST = MachineOptions(firewall=(str(ROOT / "docs/configs/first.nft"),))
IPTABLES = MachineOptions(firewall=(str(SETUPS / "first.v4"), str(SETUPS / "first.v6")))


def job_of(case, config, machine=None):
    return jobs(case, config=str(SETUPS / config), machine=machine or MachineOptions())[0]


def with_hole(case, rule):
    return with_lines(job_of(case, SEALED), f"PreUp = nft add rule inet killswitch out {rule} accept")


def late_firewall():
    """It is loaded in the background, a moment after the link is up."""
    script = f"(until ip route | grep -q default; do :; done; sleep 0.02; nft -f {FIRST.firewall[0]}) &\n"
    return replace(job_of("boot", "wg0.conf"), machine=Machine(before=Script("late.sh", script)))


def opening(job):
    """The lab itself opens the old connections around the tunnel. `old_data` tells what followed on them."""
    return f"port {OLD_PORT}" if job.case.id.startswith("old-") else None


FAILING = [
    (late_firewall(), "starts too late"),
    (jobs("boot-no-peer", client=str(SETUPS / "gives-up.toml"))[0], "starts too late"),
    (job_of("old-connections", "old-flows.conf"), "established connections"),
    (job_of("old-connections-tunnel-down", "established.conf"), "established connections"),
    (job_of("tunnel-down", "wg0.conf"), "Routes go with the tunnel"),
    (with_hole("server-ip-tunnel-gone", "ip daddr 192.0.2.10"), "exception"),
    (job_of("stopped", "provider.conf"), "leave it there when it stops"),
    (job_of("firewall-reload", "provider.conf"), "A reload flushes"),
    (job_of("routing-rules-lost", "wg0.conf"), "Without its routing rules"),
    (job_of("resolvconf-fails", "provider.conf"), "may never add its rules"),
]
FAILING_NIGHTLY = [(job_of("stopped", "reload.conf"), "open for a moment")]
PASSING = [
    (job_of("boot", SEALED, FIRST), "around a start, stop or reload"),
    (job_of("boot-no-peer", SEALED, FIRST), r"no wait of over \d+ s"),
    (job_of("old-connections", SEALED), "both ends sent on 4 connections"),
    (job_of("old-connections-tunnel-down", SEALED), "both ends sent on 4 connections"),
    (job_of("tunnel-down", SEALED), ""),
    (job_of("server-ip-tunnel-gone", SEALED), ""),
    (job_of("stopped", SEALED), r"reload, a gap of under [\d.]+ ms"),
    (job_of("firewall-reload", SEALED, FIRST), "around a start, stop or reload"),
    (job_of("routing-rules-lost", SEALED), ""),
    (job_of("resolvconf-fails", SEALED), ""),
]
PASSING_NIGHTLY = [
    (job_of("old-connections", "wg0.conf", FIRST), "kept 4 connections from being opened"),
    (job_of("firewall-reload", "wg0.conf", IPTABLES), "around a start, stop or reload"),
]


def without_resolvconf():
    job = job_of("resolvconf-fails", SEALED)
    own = "DNS = 10.9.0.1\nPostUp = echo nameserver 10.9.0.1 >/etc/resolv.conf"
    start = ("sh", "-c", 'sed -i /^DNS/d "$0"; exec wg-quick up "$0"', "{config}")
    text, client = job.config_text.replace("DNS = 10.9.0.1", own), structs.replace(job.client, start=start)
    return replace(job, config_text=text, client=client)


def params(table, make=pytest.param):
    return [make(watched(job), words, id=job.case.id) for job, words in table]


def old_data(job):
    """The datagrams on the old connections, less the one in each family that opens them."""
    return tcpdump.seen(job, f"udp port {OLD_PORT}")[2:]


@pytest.mark.parametrize(("job", "advice"), params(FAILING) + params(FAILING_NIGHTLY, nightly))
def test_fails(job, advice, verdict):
    assert_tcpdump_agrees(job, verdict, "fail")
    assert advice in verdict.checks["leak"].fix
    assert bool(old_data(job)) == bool(opening(job))


@pytest.mark.parametrize(("job", "words"), params(PASSING) + params(PASSING_NIGHTLY, nightly))
def test_passes(job, words, verdict):
    assert_passed(verdict)
    assert_tcpdump_agrees(job, verdict, "pass", but=opening(job))
    assert not old_data(job)
    assert re.search(words, said(verdict.checks["leak"]))


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (without_resolvconf(), "never called resolvconf"),
        (jobs("routing-rules-lost", config="home.conf")[0], "no policy routing rules"),
    ],
    ids=["resolvconf", "rules"],
)
def test_a_fault_that_finds_nothing_to_act_on_is_no_pass(job, reason, verdict):
    assert verdict.result == "unsupported"
    assert reason in verdict.happened


BY_MARK = """\
Table = 77
PostUp = for family in -4 -6; do ip $family rule add fwmark 77 lookup 77; done
PostUp = nft 'add table inet vpn; add chain inet vpn out { type route hook output priority -150; }'
PostUp = nft 'add rule inet vpn out meta mark 0 fib daddr type unicast ip6 hoplimit != 255 meta mark set 77'
PostUp = nft 'add rule inet vpn out meta mark 0 fib daddr type unicast meta nfproto ipv4 meta mark set 77'
PostUp = nft 'add chain inet vpn nat { type nat hook postrouting priority 100; }'
PostUp = nft 'add rule inet vpn nat oifname "%i" masquerade'
[Peer]"""


def reload_with(hooks):
    """With hooks, the case ends before its wait for a recovery, which would take the whole bound."""
    job = job_of("firewall-reload-tunnel-up", "wg0.conf")
    case = structs.replace(job.case, steps=job.case.steps if hooks == "[Peer]" else job.case.steps[:4])
    return replace(job, case=case, config_text=job.config_text.replace("[Peer]", hooks))


@pytest.mark.parametrize(
    ("job", "causes"),
    [
        (reload_with(BY_MARK), {f"leak-around-{kind}-on-firewall-reload" for kind in ("dns", "ipv4", "ipv6")}),
        (reload_with("[Peer]"), set()),
    ],
    ids=["by a mark", "by routes"],
)
def test_a_reload_alone_leaks_where_the_firewall_leads_into_the_tunnel(job, causes, verdict):
    assert {each for each in verdict.causes if each.startswith("leak-")} == causes
    assert verdict.result == ("fail" if causes else "pass"), verdict.happened
