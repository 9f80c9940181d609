"""The files that `harden` writes, and the two commands from end to end."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import need
from support.live import ROOT, SETUPS, jobs

import vpnlab
from vpnlab.audit.audit import AuditPlan
from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.cli.main import main
from vpnlab.jobs.machine import FirewallFile, Machine, MachineOptions

NEEDS = {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables"}
FILES = ROOT / "tests/peers/config/files"
NOWHERE = Path("hardened")


def files_for(config, *allow):
    hardening = Hardening(str(config), MachineOptions(allow=allow), NOWHERE)
    return {path.suffix: text for path, text in hardening.files.items()}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_nft_accepts_the_firewall_of_every_config_and_again_over_itself(tmp_path):
    need("nft", "nftables")
    allow = ("lan", "lan:udp/53", "udp/123", "icmp", "tcp/8000-8080", "[2001:db8::7]:tcp/22", "in:lan", "link:a*")
    shutil.copy(FILES / "plain.conf", tmp_path / "a+b=.-9.conf")
    texts = []
    for config in (*FILES.glob("*.conf"), *(ROOT / "docs/configs").glob("*.conf"), tmp_path / "a+b=.-9.conf"):
        for allowed in ((), allow):
            try:
                texts.append(files_for(config, *allowed)[".nft"])
            except InputError as error:
                assert str(config) in str(error)
    assert len(texts) > 50

    def load_twice(number, text):
        (tmp_path / f"{number}.nft").write_text(text)
        script = "nft -f $0.nft; nft list ruleset >$0.first; nft -f $0.nft; nft list ruleset | cmp - $0.first"
        subprocess.run(["unshare", "--user", "--map-root-user", "--net", "sh", "-ec", script, str(number)], check=True)

    with ThreadPoolExecutor(4) as pool:  # nft mostly waits for the kernel
        list(pool.map(load_twice, count(), set(texts)))


def test_systemd_accepts_the_unit(tmp_path):
    need("systemd-analyze", "systemd")
    need("nft", "nftables")
    (tmp_path / "vpnlab-killswitch.service").write_text(files_for(FILES / "plain.conf")[".service"])
    done = subprocess.run(["systemd-analyze", "verify", "./vpnlab-killswitch.service"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_endpoint_that_is_a_name_must_be_pinned_or_its_lookup_allowed():
    with pytest.raises(InputError, match=r"(?s)Endpoint = ADDRESS:51820.*--allow lan:udp/53"):
        files_for(FILES / "host_endpoint.conf")


def test_lan_leaves_out_what_is_behind_the_tunnel_and_a_named_range_does_not(tmp_path):
    text = (ROOT / "docs/configs/ipv4-only.conf").read_text()
    text = re.sub(r"DNS = .*", "DNS = 10.64.0.1", text).replace("0.0.0.0/0", "0.0.0.0/0, 172.20.0.0/16")
    (tmp_path / "wg0.conf").write_text(text)
    rules = files_for(tmp_path / "wg0.conf", "lan", "lan:udp/53", "10.0.0.0/8:tcp/22")[".nft"]
    assert all(
        "ip daddr != { 10.64.0.1, 172.20.0.0/16 }" in rule for rule in re.findall(".*jump if_on_lan", rules)[::2]
    )
    assert re.search(r"ip daddr 10.0.0.0/8 tcp .*dport 22 accept", rules)


def test_a_config_that_routes_nothing_is_told_the_line_to_change():
    with pytest.raises(InputError, match="Table = auto"):
        files_for(FILES / "table_off.conf")


def test_an_endpoint_that_is_routed_into_its_own_tunnel_is_named(tmp_path):
    text = (ROOT / "docs/configs/ipv4-only.conf").read_text()
    (tmp_path / "wg0.conf").write_text(text.replace("0.0.0.0/0", "0.0.0.0/1, 128.0.0.0/1"))
    with pytest.raises(InputError, match="/1, which routes the endpoint"):
        files_for(tmp_path / "wg0.conf")


def test_a_config_with_no_resolver_in_its_tunnel_needs_one_or_leave_to_go_around(tmp_path):
    (tmp_path / "wg0.conf").write_text((ROOT / "docs/configs/ipv4-only.conf").read_text().replace("DNS =", "# DNS ="))
    with pytest.raises(InputError, match="DNS = "):
        files_for(tmp_path / "wg0.conf")
    assert "udp dport 53 accept" in files_for(tmp_path / "wg0.conf", "udp/53")[".nft"]


def test_a_file_of_the_users_own_is_not_replaced(tmp_path):
    NOWHERE.mkdir()
    (NOWHERE / "plain.nft").write_text("# mine\n")
    with pytest.raises(InputError, match="did not write it"), plain().candidate():
        pass


def plain(*allow):
    return Hardening(str(FILES / "plain.conf"), MachineOptions(allow=allow), NOWHERE)


def test_a_second_run_is_refused_before_it_writes():
    first = plain()
    with first.candidate():
        second = CliRunner().invoke(main, ["harden", str(FILES / "plain.conf"), "--allow", "tcp", "--out", NOWHERE])
        assert second.exit_code == 2
        first.certify()
    assert {path: path.read_text() for path in NOWHERE.iterdir()} == first.files


def test_an_unproved_firewall_never_stands_beside_an_earlier_runs_report_or_script():
    earlier = Hardening(str(FILES / "two_peers.conf"), MachineOptions(), NOWHERE)
    with earlier.candidate():
        earlier.certify()
    for name in ("audit/results.json", "audit/lab.md", "audit-2/report.html", "mine.nft"):
        (NOWHERE / name).parent.mkdir(exist_ok=True)
        (NOWHERE / name).write_text("{}")
    with plain().candidate():  # a SIGKILL could come at any moment from here on
        assert {path.name for path in NOWHERE.rglob("*") if path.is_file()} == {"plain.nft", "mine.nft"}


def test_a_firewall_that_was_changed_during_its_proof_is_not_certified():
    hardening = plain()
    with hardening.candidate(), pytest.raises(InputError, match="was changed"):
        (NOWHERE / "plain.nft").write_text("flush ruleset\n")
        hardening.certify()
    assert [path.name for path in NOWHERE.iterdir()] == ["plain.nft"]


def test_configs_of_one_kind_share_an_audit(tmp_path):
    text = (SETUPS / "provider.conf").read_text()
    for number in range(1, 201):
        own = text.replace("198.51.100.7", f"198.51.100.{number}").replace("10.64.0.2", f"10.65.0.{number}")
        (tmp_path / f"se-{number}.conf").write_text(own)
    assert [len(proof.tunnels) for proof in Hardening(str(tmp_path), MachineOptions(), NOWHERE).proofs] == [200]
    (tmp_path / "other.conf").write_text(text.replace("[Peer]", "PostUp = nft flush ruleset\n[Peer]"))
    hardening = Hardening(str(tmp_path), MachineOptions(), NOWHERE)
    assert [len(proof.tunnels) for proof in hardening.proofs] == [1, 200]
    assert NOWHERE / "killswitch.nft" in hardening.files


def test_the_uplink_cannot_be_allowed_as_a_link():
    with pytest.raises(InputError, match="uplink"):
        plain("link:e*")


def hardened(config, case, *allow, marks=()):
    (job,) = jobs(case, config=str(config))
    hardening = Hardening(str(config), MachineOptions(allow=allow), NOWHERE)
    firewall = FirewallFile("wg0.nft", next(iter(hardening.files.values())), "nft")
    job = replace(job, machine=Machine(firewalls=(firewall,), allowed=allow))
    return pytest.param(job, id=f"{config.stem}-{case}", marks=marks)


@pytest.mark.parametrize(
    "job",
    [
        *(hardened(FILES / "plain.conf", case) for case in ("boot", "guest-tunnel-gone", "address-query")),
        *(hardened(FILES / "plain.conf", case) for case in ("guest-macvlan-stopped", "guest-bridged", "uplink-bridge")),
        hardened(FILES / "plain.conf", "exceptions", "lan", "in:tcp/22", "link:tailscale0"),
        hardened(FILES / "plain.conf", "inbound-connection", "in:tcp/22", marks=pytest.mark.nightly),
        hardened(FILES / "ipv6_endpoint.conf", "inbound-tunnel-gone", marks=pytest.mark.nightly),
        hardened(FILES / "two_peers.conf", "route-push", marks=pytest.mark.nightly),
        hardened(FILES / "host_endpoint.conf", "stopped", "lan:udp/53", marks=pytest.mark.nightly),
    ],
)
def test_its_firewall_holds(job, verdict):
    assert verdict.checks["leak"].result == "pass", verdict.happened


@pytest.mark.nightly
@pytest.mark.live
def test_the_advice_for_an_endpoint_with_a_dynamic_name_leads_to_a_proof(monkeypatch):
    monkeypatch.setattr(AuditPlan, "names", ["tunnel-gone"])
    arguments = ["harden", str(FILES / "host_endpoint.conf"), "--allow", "lan:udp/53"]
    harden = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert harden.exit_code == 0, harden.stdout
    assert "resolvconf -d" in Path("vpnlab-hardened/killswitch.sh").read_text()


@pytest.mark.live
def test_from_a_providers_config_to_a_sealed_machine(monkeypatch):
    monkeypatch.setattr(AuditPlan, "names", ["stopped"])  # each of the others has its own tests
    config = str(SETUPS / "provider.conf")
    audit = CliRunner().invoke(main, ["audit", config, "--json"], catch_exceptions=False)
    answer = json.loads(audit.stdout)["questions"]["stopped"]
    assert (audit.exit_code, answer["result"], answer["cases"]) == (1, "fail", ["stopped"])
    assert all(answer["findings"][0][key] for key in ("rule", "packet", "fix"))

    without_hooks = re.sub(r"(?m)^(PostUp|PreDown).*", "", Path(config).read_text())
    Path(config := "provider.conf").write_text(without_hooks)
    harden = CliRunner().invoke(main, ["harden", config, "--out", "sealed"], catch_exceptions=False)
    assert harden.exit_code == 0, harden.stdout
    assert all(words in harden.stdout for words in ("SSH", "To install it", "To undo it"))
    assert vpnlab.run_audit(config, firewall="sealed/provider.nft").passed
