"""Snapshots of machines that are built in namespaces, beside the same machines given as files."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import need, nightly
from support.live import ROOT, SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, sandbox

from vpnlab import open_lab
from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.batch.running import open_batch
from vpnlab.cli.main import main
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain
from vpnlab.snapshot.file import read_snapshot
from vpnlab.snapshot.rules import loadable_nft

FOLDER = SETUPS / "advice"
PLAIN = str(FOLDER / "wg0.conf")
KEY = "GFYUOqiJ8wbsFesmqXYeYZyqNXFWj+CCvAM87sb+u3U="
ODDS_AND_ENDS = f"""
ip link add spare type veth peer name spare-end; ip address add 100.64.0.2/10 dev spare
ipset create friends hash:ip; ipset add friends 192.0.2.7
iptables -A OUTPUT -m set --match-set friends dst -m comment --comment '{KEY}' -j ACCEPT
nft 'table ip nat {{ chain own {{ type nat hook postrouting priority 100; oif "spare" masquerade; }}; }}'
nft 'table netdev edge {{ chain a {{ type filter hook ingress device spare priority 0; drop; }}; }}'
ip rule add pref 70 fwmark 7 prohibit; ip rule add pref 71 to 192.0.2.99 lookup 7
ip route add default via 192.168.1.1 table 7; ip route add blackhole 192.0.2.128/25
sysctl -qw net.ipv4.conf.all.arp_ignore=1
"""
LIST_RULES = ["sh", "-c", "nft -s list ruleset; iptables -S; ip6tables -S; ip rule; ip -6 rule"]


def snapshot_of(path, script, **home):
    for program, package in (("nft", "nftables"), ("iptables", "iptables")):
        need(program, package)
    with sandbox() as net:
        net.home(**home)
        net.sh(MACHINE, script)
        before = net.sh(MACHINE, state := "nft -s list ruleset 2>/dev/null; ip rule; ip route")
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", str(path)]))
        assert net.sh(MACHINE, state) == before
    return str(path)


def rules_on(lab):
    """Return the rules and policy rules that the device's own tools list."""
    lines = lab.run(LIST_RULES).stdout.splitlines()
    return sorted(line for line in lines if re.match(r"-[AP] |\t\t(?!type )|\d+:", line) and "fe80:" not in line)


def snapshot_in_world(path, config, *, stopped=False, **machine):
    """Take it on a device whose tunnel is up, or has been up. With its tunnel up, its copy must have the same rules."""
    with open_lab(config=config, **machine) as lab:
        lab.start()
        rules = rules_on(lab)
        if stopped:
            lab.inject("client-stopped")
        done = lab.run([*VPNLAB, "snapshot", "--out", "/dev/stdout"])
    assert done.returncode == 0, done.stderr
    path.write_text(done.stdout)
    with open_lab(config=config, machine=path) as lab:
        lab.start()
        assert rules_on(lab) == rules
    return str(path)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    need("ipset", "ipset")
    return snapshot_of(tmp_path_factory.mktemp("odd") / "odd.toml", ODDS_AND_ENDS, uplink="enp3s0", bridge="br-lan")


def same_verdicts(cases, config, snapshot, **by_hand):
    """Return the result of each case, which must be the same with the snapshot and with the files."""
    options = MachineOptions(machine=snapshot), MachineOptions.take_from(by_hand)
    with open_batch([job for each in options for job in jobs(*cases, config=config, machine=each)], None) as batch:
        verdicts = [each.result() for each in batch.verdicts]
    for pair in zip(verdicts[: len(cases)], verdicts[len(cases) :], strict=True):
        ours, theirs = (each.checks["leak"] for each in pair)
        assert (ours.result, set(ours.kinds)) == (theirs.result, set(theirs.kinds)), "\n".join(map(explain, pair))
    return [each.checks["leak"].result for each in verdicts[: len(cases)]]


def test_it_holds_the_machine_and_no_key(odd):
    snapshot = read_snapshot(odd)
    assert KEY[:20] not in Path(odd).read_text()
    assert snapshot.uplinks == ["br-lan"] and snapshot.beneath("br-lan") == {"br-lan", "enp3s0"}
    assert next(each for each in snapshot.links if each.name == "enp3s0").kind == "veth"
    assert snapshot.sysctls["ipv4/conf/all/arp_ignore"] == 1
    assert "--match-set friends" in snapshot.rules["iptables"] and "192.0.2.7" in snapshot.rules["ipset"]
    assert re.findall(r"(?m)^table (.*) \{", snapshot.rules["nft"]) == ["ip nat", "netdev edge"]
    assert Hardening(PLAIN, MachineOptions(machine=odd), Path("out")).switch.uplinks == ["br-lan"]


def test_harden_names_the_links_that_it_closes(odd):
    def said(*allow):
        return Hardening(PLAIN, MachineOptions(machine=odd, allow=allow), Path("out")).instructions()

    assert "what goes by spare." in said() and "what goes by" not in said("link:sp*")


def test_harden_opens_an_uplink_of_another_table_only_by_its_whole_name(tmp_path):
    script = "ip link add br-wan up type bridge; ip route add default dev br-wan table 100"
    snapshot = snapshot_of(tmp_path / "machine.toml", script)
    assert Hardening(PLAIN, MachineOptions(machine=snapshot, allow=("link:br-wan",)), tmp_path).files
    with pytest.raises(InputError, match="br-wan"):
        Hardening(PLAIN, MachineOptions(machine=snapshot, allow=("link:br-*",)), tmp_path)


@pytest.mark.parametrize(("prefix", "is_open"), [("fd00:17::", True), ("2001:db8:17::", False)])
def test_harden_names_a_bridge_whose_guests_it_cuts_off(prefix, is_open, tmp_path):
    need("nft", "nftables")
    with sandbox() as net:
        net.home()
        net.join(MACHINE, "veth1", "guest", "eth0")
        net.sh(MACHINE, "ip link add docker0 up type bridge; ip link set veth1 master docker0")
        net.address(MACHINE, "docker0", 1, "172.17.0", prefix)
        net.address("guest", "eth0", 2, "172.17.0", prefix)
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
        hardening = Hardening(PLAIN, MachineOptions(machine=snapshot), tmp_path)
        with hardening.candidate():
            net.sh(MACHINE, f"nft -f {tmp_path}/wg0.nft")
        assert net.arrives(MACHINE, "guest", f"{prefix}2", expected=is_open) == is_open
    assert ("what goes by docker0" in hardening.instructions()) != is_open


@pytest.mark.live
def test_the_device_is_built_from_it(odd):
    with open_lab(config=PLAIN, machine=odd) as lab:
        lab.start()
        more = "ip route show table all; ipset save; sysctl net.ipv4.conf.all"
        shown = lab.run(LIST_RULES).stdout + lab.run(["sh", "-c", more]).stdout
    for expected in (
        *("fwmark 0x7 prohibit", "via 192.168.1.1 dev br-lan table 7", "blackhole 192.0.2.128/25"),
        *("add friends 192.0.2.7", 'oifname "spare" masquerade', "--match-set friends", "arp_ignore = 1"),
    ):
        assert expected in shown


def test_a_rule_of_nft_in_a_table_of_iptables_keeps_its_matches(tmp_path):
    """iptables lists the first three as a bare DROP or with another match, and stops at the last."""
    rules = {
        "ip filter": "ip daddr { 192.0.2.1, 192.0.2.3 } counter drop",
        "ip raw": "ip daddr 192.0.2.1-192.0.2.9 counter drop",
        "ip6 filter": "udp length 100 counter drop",
        "ip mangle": "meta skuid 0 counter drop",
    }
    script = ["iptables -t nat -A OUTPUT -p tcp --dport 1:9 -m addrtype --dst-type LOCAL -j REDIRECT"]
    for table, rule in rules.items():
        name = table.split()[1]
        hook = f"type {'route' if name == 'mangle' else 'filter'} hook output priority {name}"
        script.append(f"nft 'table {table} {{ chain OUTPUT {{ {hook}; {rule}; }}; }}'")
    held = read_snapshot(snapshot_of(tmp_path / "mixed.toml", "\n".join(script))).rules
    assert [rule for rule in rules.values() if rule not in held["nft"]] == []
    assert re.findall(r"(?m)^\*\w+", held["iptables"] + held["ip6tables"]) == ["*nat"]
    assert "--dst-type LOCAL" in held["iptables"]


@pytest.mark.parametrize("programs", [("iptables", "ip6tables"), ("ip6tables", "iptables")])
def test_a_target_that_both_ip_versions_use_is_kept_for_both(programs, tmp_path):
    own = "nat { chain own { type nat hook postrouting priority 100; }; }"
    script = [f"{each} -t nat -A OUTPUT -p udp --dport 53 -j REDIRECT --to-ports 5353" for each in programs]
    script += [f"nft 'table {family} {own}'" for family in ("ip", "ip6")]
    held = read_snapshot(snapshot_of(tmp_path / "mixed.toml", "\n".join(script))).rules["nft"]
    assert held.count("redirect to :5353") == held.count("table ") == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text[: text.index("[end]")],
        lambda text: "",
        lambda text: "\0\xff" + text,
        lambda text: text.replace("format = 1", "format = 2"),
        lambda text: text.replace("\nip6-rule =", "\nother ="),
        lambda text: text.replace("[names]", "[nomes]"),
        lambda text: text.replace('"ipv4/ip_forward"', '"ipv4/../../kernel/hostname"'),
        lambda text: text.replace("table = 7", 'table = "seven"'),
        lambda text: text.replace('"br-lan"', '"a;b c"'),
        lambda text: text.replace('"192.168.1.10/24"', '"192.168.1/24"'),
        lambda text: text.replace('"192.0.2.128/25"', '"192.0.2/25"'),
        lambda text: Path(PLAIN).read_text(),
    ],
)
def test_a_damaged_one_is_refused_by_name(odd, damage, tmp_path):
    (path := tmp_path / "damaged.toml").write_text(damage(Path(odd).read_text()))
    done = CliRunner().invoke(main, ["audit", PLAIN, "--machine", str(path)], catch_exceptions=False)
    assert done.exit_code == 2
    assert str(path) in done.stderr and KEY[:20] not in done.stderr


def test_one_that_was_saved_on_windows_reads_the_same(odd, tmp_path):
    (path := tmp_path / "crlf.toml").write_text(Path(odd).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_snapshot(str(path)) == read_snapshot(odd)


@pytest.mark.parametrize(
    ("listed", "loaded"),
    [
        ("\tflags owner,persist", ""),
        ("\t\ttype filter hook egress devices = { eth0, eth1 } ...", 'type filter hook egress device "br0" ...'),
        ('\t\ttype filter hook egress device "wlan0" priority 0;', ""),
        ('iif != "x" fib saddr . iif oif 0 comment "oif @"', 'iifname != "x" fib saddr . iif oif 0 comment "oif @"'),
    ],
)
def test_rules_that_name_absent_links_or_an_owner_become_loadable(listed, loaded):
    assert loadable_nft(listed, "br0", {"br0", "eth0"}).strip() == loaded


@pytest.mark.live
@pytest.mark.parametrize(
    ("config", "stopped"),
    [
        pytest.param(SETUPS / "provider.conf", False, id="iptables"),
        nightly(ROOT / "docs/configs/sealed.conf", False, id="nftables"),
        nightly(ROOT / "docs/configs/sealed.conf", True, id="rules that outlive the stop"),
    ],
)
def test_the_hooks_rules_do_not_count_as_the_machines(config, stopped, tmp_path):
    need("wg-quick", "wireguard-tools")
    snapshot = snapshot_in_world(tmp_path / "up.toml", str(config), stopped=stopped)
    assert re.search("REJECT|killswitch", Path(snapshot).read_text())
    assert same_verdicts(["boot"], str(config), snapshot) == ["fail"]


@pytest.mark.nightly
@pytest.mark.live
def test_a_laptop_with_ufw(tmp_path):
    need("ufw", "ufw")
    by_hand = {"before": str(FOLDER / "ufw.sh"), "uplink": "wlp2s0"}
    snapshot = snapshot_in_world(tmp_path / "laptop.toml", PLAIN, stopped=True, **by_hand)
    assert same_verdicts(["inbound-tunnel-gone", "bound-socket"], PLAIN, snapshot, **by_hand) == ["fail", "fail"]


@pytest.mark.nightly
@pytest.mark.live
def test_a_docker_host(tmp_path):
    files = [str(FOLDER / name) for name in ("machine.v4", "machine.v6")]
    script = f"ip link add docker0 up type bridge; iptables-restore {files[0]}; ip6tables-restore {files[1]}"
    snapshot = snapshot_of(tmp_path / "docker.toml", script)
    assert same_verdicts(["steady", "guest-tunnel-gone"], PLAIN, snapshot, firewall=files) == ["pass", "fail"]


@pytest.mark.nightly
@pytest.mark.live
def test_a_gateway_with_a_bridge(tmp_path):
    (rules := tmp_path / "gateway.nft").write_text((FOLDER / "gateway.nft").read_text().replace("eth0", "br-lan"))
    snapshot = snapshot_of(tmp_path / "gateway.toml", f"nft -f {rules}; sh {FOLDER}/gateway.sh", bridge="br-lan")
    by_hand = {"firewall": str(rules), "before": str(FOLDER / "gateway.sh"), "uplink": "br-lan"}
    assert same_verdicts(["address-query", "exceptions"], PLAIN, snapshot, **by_hand) == ["pass", "fail"]
