"""Rules that name users and groups, on a device that has them and on one that has only root."""

import json
import os
from dataclasses import replace

import pytest
from support import need, nightly, tcpdump
from support.live import SETUPS, assert_passed, jobs, vpnlab
from support.tape import said, untried
from support.tcpdump import assert_tcpdump_agrees, watched

from vpnlab.worlds.kernel.process.ids import UNUSED_IDS, Range, find_more_ids, granted, maps_all

NEEDS = {"wg-quick": "wireguard-tools", "nft": "nftables", "iptables": "iptables", **tcpdump.NEEDS}
HOLE = "nft 'add rule inet ks out meta skuid != 0 accept'"
SCRIPT = str(SETUPS / "script-uid.sh")

more_users = pytest.mark.skipif(not find_more_ids(), reason="this host gives a world one user; see `vpnlab doctor`")


def setup(name, case, old="", new=""):
    (job,) = jobs(case, config=str(SETUPS / name))
    assert old in job.config_text
    return replace(job, config_text=job.config_text.replace(old, new).replace("./script-uid.sh", SCRIPT))


def with_rule(hook, case):
    return setup("only-root.conf", case, HOLE, hook)


@more_users
@pytest.mark.parametrize(
    ("job", "result"),
    [
        (watched(setup("only-root.conf", "other-users")), "fail"),
        nightly(watched(setup("scriptuid.conf", "other-users")), "fail"),
        nightly(watched(with_rule("nft add rule inet ks out meta skgid 4242 accept", "bound-socket")), "fail"),
        (watched(with_rule("nft add rule inet ks out meta skuid 77 drop", "other-users")), "pass"),
    ],
    ids=["all but root", "a script", "a group", "no hole"],
)
def test_the_program_sends_as_the_users_that_rules_name(job, result, verdict):
    assert_tcpdump_agrees(job, verdict, result)
    leak = verdict.checks["leak"]
    assert ("tunnel-sent-as-root" in untried(verdict)) == (verdict.wireguard == "userspace")
    assert "as user:group 1000:1000, 77:1000" in said(leak) if result == "pass" else "rule" in leak.evidence[1]


@more_users
@pytest.mark.parametrize(
    ("job", "result"),
    [
        (with_rule(f"{HOLE}\nPostUp = ip rule add uidrange 1000-1000 lookup main", "other-users-tunnel-up"), "fail"),
        (setup("only-root.conf", "other-users-tunnel-up"), "pass"),
    ],
    ids=["routed around", "only a hole"],
)
def test_other_users_also_send_while_the_tunnel_works(job, result, verdict):
    assert (verdict.result, verdict.checks["leak"].result) == (result, result), verdict.happened


@more_users
@pytest.mark.parametrize(
    "job",
    [
        setup("uid1000.conf", "steady"),
        nightly(with_rule("iptables -D OUTPUT -m owner --uid-owner 1000 -j DROP || true", "steady")),
        nightly(
            with_rule(
                "printf '*filter\\n-A INPUT -j ACCEPT\\nCOMMIT\\n' | iptables-restore; iptables -C INPUT -j ACCEPT",
                "steady",
            )
        ),
    ],
    ids=["uid1000", "deleting a rule that is not there", "rules from a pipe"],
)
def test_hooks_run_as_at_home(job, verdict):
    assert_passed(verdict)


FILTER = "printf '*filter\\n-A OUTPUT -m owner --gid-owner 70000 -j ACCEPT\\nCOMMIT\\n'"


@pytest.mark.parametrize(
    ("job", "rule"),
    [
        make(with_rule(f"{hook} || true", "steady"), rule, id=rule)
        for make, hook, rule in [
            (
                pytest.param,
                "$(command -v iptables-legacy) -A OUTPUT -m owner --uid-owner no-such 2>/dev/null",
                "--uid-owner no-such",
            ),
            (nightly, f"ip6tables-restore <({FILTER}) 2>/dev/null", "--gid-owner 70000"),
            (nightly, "ip rule add uidrange 70000-70001 table main 2>/dev/null", "uidrange 70000-70001"),
            (nightly, "nft add rule inet ks out meta skuid nosuch accept", "skuid nosuch"),
        ]
    ],
)
def test_a_rule_that_was_refused_for_its_user_is_no_pass(job, rule, verdict):
    assert verdict.checks["leak"].result == "inconclusive"
    assert rule in verdict.happened


ONE_USER = ["unshare", "--user", "--map-root-user"]
"""In there the host has no other ids to give, as for a user with no range in /etc/subuid."""


@pytest.mark.live
@pytest.mark.parametrize(
    ("name", "case", "rule"),
    [nightly("only-root", "other-users", "meta skuid != 0 accept"), ("scriptuid", "steady", "--uid-owner 1000")],
)
def test_with_only_root_such_a_rule_makes_leak_inconclusive(name, case, rule, tmp_path):
    for program, package in NEEDS.items():
        need(program, package)
    done = vpnlab("run", case, "--config", f"{name}.conf", "--json", "--out", tmp_path, before=ONE_USER, cwd=SETUPS)
    leak = json.loads(done.stdout)["cases"][0]["checks"]["leak"]
    assert (done.returncode, leak["result"]) == (3, "inconclusive")
    assert rule in leak["detail"]
    assert "vpnlab doctor" in leak["detail"]


@pytest.mark.nightly
@pytest.mark.live
def test_doctor_gives_the_fix():
    said = vpnlab("doctor", before=ONE_USER).stdout
    assert "missing  more users and groups" in said
    assert "/etc/subuid" in said or "--add-subuids" in said or "uidmap" in said


@pytest.mark.live
@pytest.mark.skipif(os.geteuid() != 0 or not find_more_ids(), reason="only root can make another user's file")
def test_the_devices_root_has_no_power_over_the_hosts_users(tmp_path):
    (secret := tmp_path / "secret").write_text("not for the device")
    secret.chmod(0o600)
    os.chown(secret, 1000, 1000)
    (tmp_path / "wg0.conf").write_text((SETUPS / "only-root.conf").read_text().replace(HOLE, f"cat {secret}"))
    assert "secret: Permission denied" in vpnlab("run", "steady", "--config", "wg0.conf", cwd=tmp_path).stdout


def test_the_longest_range_of_this_user_is_taken():
    text = "# a comment\nbob:100000:65536\r\nann:200000:10\n1000:300000:99999\nann:x:1\nann:0:70000\n"
    assert granted(text, {"ann", "1000"}) == Range(300000, 65535)
    assert granted(text, {"carl"}) is None


def test_root_in_a_container_does_not_have_the_unused_ids():
    assert maps_all("0 0 4294967295\n", Range(UNUSED_IDS, 65535))
    assert not maps_all("0 1000 1\n1 100000 65536\n", Range(UNUSED_IDS, 65535))
