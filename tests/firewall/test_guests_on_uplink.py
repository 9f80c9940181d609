"""The ways out for a guest with its own address on the LAN, which meets only the chains of links and bridges."""

from dataclasses import replace

import pytest
from msgspec import structs
from support import need, nightly
from support.firewall import analysis_of, assert_one_way, loaded_by_script
from support.live import ROOT, jobs, with_lines

from vpnlab.audit.advice.guard import Guard
from vpnlab.audit.advice.placing import TAGGED_BUT_NO_IP, Placing
from vpnlab.audit.harden import Hardening
from vpnlab.firewall.other_uplinks import egress_chains, links_to_filter, with_guests
from vpnlab.firewall.rules import named
from vpnlab.firewall.way_out import ON_UPLINK
from vpnlab.jobs.machine import FirewallFile, Machine, MachineOptions
from vpnlab.jobs.setup import make_setup
from vpnlab.snapshot.file import End, Link, Names, Route, Snapshot
from vpnlab.snapshot.rules import with_egress_on_uplink

FIRST = (ROOT / "docs/configs/first.nft").read_text()
PASSED = "meta mark 0x70617373 meta cgroup >= 0 accept"
NO_IP = "meta protocol { ip, ip6, vlan, 8021ad } drop; ether type { ip, ip6, vlan, 8021ad } drop"


def loaded_with_uplink(rules):
    need("nft", "nftables")
    return loaded_by_script(f"ip link add eth0 type veth peer name far; nft -f - <<'END'\n{rules}\nEND")


def wire(rule):
    hook = 'type filter hook egress device "eth0" priority 0'
    return f"table netdev t {{ chain c {{ {hook}; {PASSED}; {rule}; {NO_IP}; }}; }}"


def bridge(rules):
    return f"table bridge t {{ chain c {{ type filter hook forward priority 0; {rules}; }}; }}"


@pytest.mark.parametrize(
    ("path", "rules", "rule", "packet"),
    [
        ("macvlan", wire("ip daddr 255.255.255.255 udp sport 68 udp dport 67 accept"), None, ""),
        ("macvlan", wire("ip daddr 192.0.2.10 udp dport 51820 accept"), None, ""),
        ("macvlan", wire("ip version 4 udp sport 68 udp dport 67 accept"), "sport 68", "to 203.0.113.80 port 67"),
        ("macvlan", wire("ip daddr 198.51.100.7 accept"), "198.51.100.7", "from a macvlan guest"),
        ("macvlan", wire("icmpv6 type nd-neighbor-solicit accept"), "nd-neighbor-solicit", "to 2001:db8:80::80"),
        ("macvlan", wire("ip version 4 meta mark 7 accept"), "mark 0x00000007", "with mark 0x7"),
        ("macvlan", wire("meta mark 7 meta skuid 0 accept"), None, ""),
        ("macvlan", wire("ip version 4 meta cgroup >= 0 accept"), "ip version 4", "from a macvlan guest"),
        ("bridged", wire("meta mark 7 accept"), None, ""),
        ("macvlan", wire("ether type arp accept"), None, ""),
        ("macvlan", wire("@ll,96,16 0x8100 @ll,128,16 != { 0x0800, 0x86dd, 0x8100, 0x88a8 } accept"), None, ""),
        ("macvlan", wire("ip version 4 @ll,96,16 0x8100 @ll,128,16 != { 0x0800, 0x86dd } accept"), "ip version 4", ""),
        ("macvlan", wire("ip version 4 @ll,128,16 0x0806 accept"), "ip version 4", ""),
        ("macvlan", wire("ether type ip meta protocol arp accept"), "arp", "`meta protocol` says ARP"),
        ("macvlan", wire("ether type ip meta protocol 0x888e accept"), "888e", "`meta protocol` says ARP"),
        ("bridged", wire("meta protocol arp accept"), None, ""),
        ("macvlan", wire("ether type { ip, ip6, vlan, 8021ad } drop; accept"), None, ""),
        ("macvlan", wire("ether type { ip, ip6 } drop; ip version 4 accept"), "ip version 4", "from a macvlan guest"),
        ("macvlan", wire("counter") + "\n" + bridge("meta mark set 0x70617373"), None, ""),
        ("bridged", wire("counter") + "\n" + bridge("ip ttl 9 meta mark set 0x70617373"), "ttl 9", "a bridged guest"),
        ("bridged", bridge(NO_IP), None, ""),
        ("bridged", bridge(f"ip daddr 198.51.100.7 accept; {NO_IP}"), "198.51.100.7", "eth0"),
    ],
)
def test_ways(path, rules, rule, packet):
    loaded = loaded_with_uplink(rules)
    analysis = analysis_of(loaded, paths=(path,), ipv6=True)
    # Under a false label, a rule for one family also lets out the other.
    analysis.ways = [way for way in analysis.ways if not way.example.false_label] or analysis.ways
    assert_one_way(analysis, rule, packet)


@pytest.mark.parametrize(
    ("rules", "leaks"),
    [
        (wire("ip daddr 198.51.100.7 accept"), True),
        (wire("meta l4proto 0-255 ip daddr 198.51.100.7 accept"), False),
        (wire("ether type { vlan, 8021ad } drop; ip daddr 198.51.100.7 accept"), False),
        (wire("meta protocol { vlan, 8021ad } drop; ip daddr 198.51.100.7 accept"), True),
        (wire("ip daddr 198.51.100.7 accept") + "\n" + bridge("meta l4proto 0-255 accept; drop"), True),
    ],
)
def test_an_address_is_not_trusted_behind_vlan_tags(rules, leaks):
    """Recent kernels take a frame with two tags for IP at egress, and read its source as `ip daddr`."""
    loaded = loaded_with_uplink(rules.replace(".7 accept", ".7 ip protocol gre accept"))  # which leaves out DNS
    ways = analysis_of(loaded, paths=("bridged",), allow=("198.51.100.7",)).ways
    assert bool(ways) == leaks, ways


def test_a_statement_at_egress_that_is_not_understood_is_one():
    rules = wire("ip daddr 192.0.2.10 udp dport 51820 fwd to eth0")
    ways = analysis_of(loaded_with_uplink(rules), paths=ON_UPLINK, only=named("link", "eth0")).ways
    assert ways and all("fwd" in way.rule for way in ways)


def snapshot_with(*links, uplinks, nft=""):
    routes = tuple(Route(destination="0.0.0.0/0", link=name) for name in uplinks)
    names = Names(resolv_conf=(), nsswitch_hosts="", systemd_resolved=False)
    rules, end = {"nft": nft}, End(complete=True)
    return Snapshot(format=1, links=links, routes=routes, names=names, sysctls={}, rules=rules, end=end)


def test_they_leave_a_snapshots_bridge_by_its_physical_ports():
    bridges = Link(name="br0", kind="bridge"), Link(name="virbr0", kind="bridge")
    ports = Link(name="bond0", kind="bond", master="br0"), Link(name="vnet0", kind="tun", master="br0")
    others = Link(name="eth0", master="bond0"), Link(name="vnet1", kind="tun", master="virbr0")
    assert with_guests(snapshot_with(*bridges, *ports, *others, uplinks=["br0"]), "br0") == ("bond0",)


@pytest.mark.parametrize(
    ("devices", "moves", "hooked"),
    [
        ("devices = { eth0, eth1 }", True, ["eth0", "eth1"]),
        ('device "eth0"', False, ["eth0"]),
        ('device "br0"', True, []),
    ],
)
def test_a_given_chain_counts_for_a_bridge_only_on_all_its_ports(devices, moves, hooked):
    ports = Link(name="eth0", master="br0"), Link(name="eth1", master="br0")
    snapshot = snapshot_with(Link(name="br0", kind="bridge"), *ports, uplinks=["br0"])
    given = f"table netdev t {{ chain c {{ type filter hook egress {devices} priority 0; }}; }}"
    assert links_to_filter(snapshot, "br0") == ["eth0", "eth1"]
    assert ('device "br0" priority' in with_egress_on_uplink(given, snapshot, "br0")) == moves
    assert [each.link for each in egress_chains(snapshot, ["eth0", "eth1"], given) if each.table == "t"] == hooked
    assert not any(each.table == "t" for each in egress_chains(snapshot, ["eth0", "eth1"], f"# {given}"))


@pytest.mark.parametrize(("given", "is_hooked"), [("", False), ("delete table netdev vpnlab_killswitch", True)])
def test_a_snapshot_that_has_hardens_file_without_its_script_lacks_the_second_chain(given, is_hooked):
    chain = '\tchain link_0 {\n\t\ttype filter hook egress device "eth0" priority 300; policy accept;\n\t}\n'
    snapshot = snapshot_with(uplinks=["eth0", "eth1"], nft=f"table netdev vpnlab_killswitch {{\n{chain}}}\n")
    assert bool(list(egress_chains(snapshot, ["eth1"], given))) == is_hooked


def hardened(folder, *allow):
    (config := folder / "wg0.conf").write_text((ROOT / "docs/configs/sealed.conf").read_text())
    hardening = Hardening(str(config), MachineOptions(allow=allow), folder)
    assert not hardening.proofs[0].accept
    return next(iter(hardening.files.values()))


@pytest.mark.parametrize("allow", [(), ("lan", "198.51.100.7:udp/500"), ("in:tcp/22", "link:br-lan", "udp/1024-65535")])
def test_the_firewall_of_harden_has_none(allow, tmp_path):
    loaded = loaded_with_uplink(hardened(tmp_path, *allow))
    assert analysis_of(loaded, paths=ON_UPLINK, ipv6=True, allow=allow).ways == []


DOCKER = """table inet nat {
chain out { type nat hook postrouting priority 100; ip saddr 172.17.0.0/16 oifname != "docker0" masquerade; }
chain in { type nat hook prerouting priority -100; fib daddr type local tcp dport 8080 dnat ip to 172.17.0.2:80; }; }
"""


def test_nor_has_it_with_an_allowed_link_beside_dockers_nat(tmp_path):
    loaded = loaded_with_uplink(DOCKER + hardened(tmp_path, "link:tailscale0"))
    assert analysis_of(loaded, paths=ON_UPLINK, allow=("link:tailscale0",)).ways == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('egress device "lo"', 'egress devices = { "lo", "far" }'),
        ("ip saddr . ip daddr", "ip saddr . ip saddr"),
        ("flags dynamic, timeout; timeout 5s", "flags dynamic"),
        ("th dport 0-65535 return", ""),
    ],
)
def test_only_a_set_of_what_the_device_has_just_sent_on_lo_keeps_a_guest_in(old, new, tmp_path):
    loaded = loaded_with_uplink(hardened(tmp_path, "in:tcp/22").replace(old, new))
    assert any(way.needs_guests_mark for way in analysis_of(loaded, paths=("macvlan",), allow=("in:tcp/22",)).ways)


def test_a_copy_for_lo_is_untracked_and_may_be_routed_again():
    rules = """table ip t { chain out { type route hook output priority 0; meta mark set 7; }
    chain last { type filter hook postrouting priority 0; policy drop; ct state untracked accept; oifname "lo" accept
    udp dport 9 dup to 127.0.0.1 device "lo"; }; }"""
    ways = analysis_of(loaded_with_uplink(rules), paths=("rerouted",)).ways
    assert any(way.example.state == "untracked" for way in ways)


@pytest.mark.parametrize(
    ("allow", "trusts_mark"), [((), False), (("lan", "198.51.100.7:udp/500"), False), (("in:tcp/22",), True)]
)
def test_the_printed_fix_has_none_but_by_a_mark_that_it_must_trust(allow, trusts_mark):
    plan = structs.replace(make_setup(*jobs("steady", config="sealed.conf")).plan, allowed=allow)
    (edit,) = Placing(Guard(plan, ("wg0",), (), 51820), []).edits((), (), arp=False, wire=True)
    ways = analysis_of(loaded_with_uplink("\n".join(edit.new)), paths=("macvlan",), ipv6=True, allow=allow).ways
    assert {way.needs_guests_mark for way in ways} == ({True} if trusts_mark else set()), ways


def test_the_first_firewall_of_the_docs_has_none():
    assert f" {TAGGED_BUT_NO_IP} accept\n" in FIRST
    loaded = loaded_with_uplink(FIRST)
    assert analysis_of(loaded, paths=ON_UPLINK, ipv6=True).ways == []


def job_of(case, firewall, *hooks):
    (job,) = jobs(case, config="sealed.conf")
    return with_lines(replace(job, machine=Machine(firewalls=(FirewallFile("first.nft", firewall, "nft"),))), *hooks)


WITH_HOLE = FIRST.replace("jump passed", "jump passed; ip daddr 198.51.100.7 tcp dport 587 accept")
BY_HOOKS = f"PreUp = nft '{wire('counter')}'", "PostDown = nft delete table netdev t"


@pytest.mark.parametrize(
    ("job", "rule"),
    [
        pytest.param(job_of("guest-macvlan", WITH_HOLE), "tcp dport 587", id="macvlan"),
        nightly(job_of("guest-macvlan", FIRST.replace("ether type", "#")), "meta protocol", id="a false label"),
        nightly(job_of("guest-bridged", WITH_HOLE), "tcp dport 587", id="bridged"),
        pytest.param(
            job_of("guest-macvlan-stopped", FIRST.partition("table netdev")[0], *BY_HOOKS),
            "no rule filters egress",
            id="only while the tunnel is up",
        ),
    ],
)
def test_the_guest_sends_through_each_way(job, rule, verdict):
    leak = verdict.checks["leak"]
    assert (leak.result, leak.cause.partition("-")[0]) == ("fail", "guest")
    assert [each.captured for each in leak.findings if rule in each.rule] == [True]


@pytest.mark.parametrize("job", [nightly(job_of("guest-macvlan", FIRST.replace("jump passed", "accept")), id="")])
def test_a_mark_that_a_guest_can_set_is_no_pass(job, verdict):
    leak = verdict.checks["leak"]
    assert leak.result == "inconclusive"
    assert {each.id for each in leak.untried if each.bin == "not-tried"} == {"guest-mark"}


MARKS_A_HOST = bridge("ip daddr 198.51.100.7 meta mark set 0x70617373")
UNMARKS = "table bridge u { chain c { type filter hook forward priority 10; meta mark set 0; }; }"
WHILE_UP = f"PreUp = nft '{UNMARKS}'", "PostDown = nft delete table bridge u"


@pytest.mark.parametrize("job", [nightly(job_of("guest-macvlan-stopped", FIRST + MARKS_A_HOST, *WHILE_UP), id="")])
def test_a_way_for_a_bridged_guest_that_only_the_hooks_close_is_no_pass(job, verdict):
    leak = verdict.checks["leak"]
    assert leak.result == "inconclusive"
    assert any("198.51.100.7" in each.rule for each in leak.findings)


ONE_RANGE = """table inet t { chain c { type filter hook postrouting priority 0;
oifname { "lo", "sealed", "docker0" } accept; ip saddr 172.17.0.0/16 drop; ip6 saddr fd00:17::/64 drop; }; }"""
WITHOUT_FORWARD = job_of("guest-tunnel-gone", ONE_RANGE, "PostUp = nft delete chain inet killswitch guests")


@pytest.mark.parametrize("job", [nightly(WITHOUT_FORWARD, id="")])
def test_a_drop_for_the_range_of_the_labs_guest_lets_other_guests_out(job, verdict):
    assert verdict.checks["leak"].result == "fail"
