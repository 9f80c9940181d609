"""What a server's firewall does with a client's first packet. Only a certain drop counts."""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from vpnlab.diagnose.chains import (
    FirstPacket,
    destinations_of,
    dropped_by,
    either_way_dropped_by,
    iptables_tables,
    is_surely_translated,
    may_be_marked,
    sure_mark,
    translated_by,
)
from vpnlab.diagnose.read.firewall import nft_tables

PACKET = FirstPacket(
    version=4,
    arrives_by="wg0",
    leaves_by="ens3",
    source=ip_address("10.64.0.2"),
    destination=ip_address("203.0.113.80"),
    protocol="tcp",
    port=443,
)


def nft(base, *rules, other=(), family="inet"):
    chains = {"first": (base, *rules), "other": other}
    text = "".join(f"\tchain {name} {{\n" + "".join(f"\t\t{x}\n" for x in chains[name]) + "\t}\n" for name in chains)
    return list(nft_tables(f"table {family} t {{\n{text}}}\n"))


@pytest.mark.parametrize(
    ("rules", "other", "is_dropped"),
    [
        ([], [], True),
        (['iifname "wg0" counter packets 0 bytes 0 accept comment "drop"'], [], False),
        (['iifname { "wg*", "tun0" } accept'], [], False),
        (['iifname != "wg0" accept', 'oifname "eth0" accept', "ip saddr 10.8.0.0/24 accept"], [], True),
        (["ct state established,related accept", "udp dport 443 accept", "tcp dport 1-80 accept"], [], True),
        (["ct state vmap { invalid : drop, established : accept }"], [], True),
        (["ip6 daddr != 2001:db8::/32 accept"], [], True),
        (["reject with icmp host-prohibited", 'iifname "wg0" accept'], [], True),
        (["ct state ! invalid accept"], [], False),
        (["ct state ! established,new accept"], [], True),
        (["ct status ! dnat accept"], [], False),
        (["ct state & (established | new) != 0 accept"], [], False),
        (['tcp dport 443 accept comment "the web hook server"'], [], False),
        (["ct direction reply accept"], [], True),
        (["ct direction original accept"], [], False),
        (["meta mark 0x1 accept"], [], False),
        (["ip saddr @clients accept"], [], False),
        (["iifname vmap @zones"], [], False),
        (['iifname . oifname { "wg0" . "ens3" } accept'], [], False),
        (["fib saddr . mark . iif oif exists accept"], [], False),
        (["meta l4proto 6 accept"], [], False),
        (["meta l4proto 17 accept"], [], True),
        (["tcp dport 25 jump {", "drop", "}", "accept"], [], False),
        (["tcp dport 25 goto {", "drop", "}", "accept"], [], False),
        (["tcp dport 25 jump {", "counter", "}", "drop", "accept"], [], True),
        (["jump other", "accept"], ["return", "drop"], False),
        (["goto other", "accept"], ["return"], True),
        (['iifname vmap { "wg0" : jump other }'], ["tcp dport { 80, 443 } accept"], False),
    ],
)
def test_a_forward_chain_of_nft(rules, other, is_dropped):
    tables = nft("type filter hook forward priority filter; policy drop;", *rules, other=other)
    assert bool(dropped_by(tables, PACKET)) == is_dropped


@pytest.mark.parametrize(
    ("rule", "ranges"),
    [
        ("ip daddr { 10.0.0.0/8, 192.168.1.1 } meta mark set 0x1", ["10.0.0.0/8", "192.168.1.1/32"]),
        ("-A OUTPUT -d 10.0.0.0/8 -j MARK --set-xmark 0x1/0xff", ["10.0.0.0/8"]),
        ("-A OUTPUT ! -d 10.0.0.0/8 -j MARK --set-xmark 0x1/0xff", []),
        ("ip daddr != 10.0.0.0/8 meta mark set 0x1", []),
        ("ip daddr @lan meta mark set 0x1", []),
        ('meta mark set 0x1 comment "ip daddr 10.0.0.0/8 is left out"', []),
    ],
)
def test_the_destinations_of_a_rule(rule, ranges):
    assert [str(each) for each in destinations_of(rule) or ()] == ranges


@pytest.mark.parametrize(
    ("rule", "is_dropped"),
    [
        ("tcp dport 443 dnat to 172.17.0.2:80", False),
        ('tcp dport 443 xt target "REDIRECT"', False),
        ("tcp dport 8080 dnat to 172.17.0.2:80", True),
    ],
)
def test_no_drop_is_sure_after_a_new_destination(rule, is_dropped):
    tables = nft("type nat hook prerouting priority dstnat;", "jump other", other=[rule])
    tables += nft("type filter hook forward priority filter; policy drop;")
    assert bool(dropped_by(tables, PACKET)) == is_dropped


@pytest.mark.parametrize(
    ("rule", "is_dropped"),
    [
        ("udp dport 443 redirect to :51820", False),
        ("udp dport 443 dnat ip to 198.51.100.2:51820", False),
        ('udp dport 443 xt target "REDIRECT"', False),
        ("udp dport 443 redirect to :5182", True),
        ("tcp dport 443 redirect to :51820", True),
    ],
)
def test_a_closed_port_may_be_reached_by_way_of_another(rule, is_dropped):
    tables = nft("type nat hook prerouting priority dstnat;", rule)
    tables += nft("type filter hook input priority filter; policy drop;", "ct status dnat accept")
    call = FirstPacket(version=4, arrives_by="ens3", is_for_server=True, protocol="udp", port=51820)
    assert bool(dropped_by(tables, call)) == is_dropped


@pytest.mark.parametrize(
    ("action", "is_dropped"),
    [
        ("REDIRECT --to-ports 51820", False),
        ("DNAT --to-destination 198.51.100.2:51820", False),
        ("REDIRECT --to-ports 5182", True),
    ],
)
def test_legacy_iptables_may_lead_to_a_closed_port(action, is_dropped):
    nat = f"*nat\n:PREROUTING ACCEPT [0:0]\n-A PREROUTING -p udp -m udp --dport 443 -j {action}\nCOMMIT\n"
    text = f"{nat}*filter\n:INPUT DROP [0:0]\n-A INPUT -m conntrack --ctstate DNAT -j ACCEPT\nCOMMIT\n"
    call = FirstPacket(version=4, arrives_by="ens3", is_for_server=True, protocol="udp", port=51820)
    assert bool(dropped_by(iptables_tables(text, 4), call)) == is_dropped


@pytest.mark.parametrize(("port", "is_dropped"), [(443, False), (25, True)])
def test_a_transparent_proxy_passes_the_forward_chain_by(port, is_dropped):
    tables = nft("type filter hook prerouting priority mangle;", f"tcp dport {port} tproxy to :3129 accept")
    tables += nft("type filter hook forward priority filter; policy drop;")
    assert bool(dropped_by(tables, PACKET)) == is_dropped


def test_the_source_is_not_known_after_nat():
    tables = nft("type filter hook postrouting priority srcnat + 1;", "ip saddr 10.0.0.0/8 drop")
    assert dropped_by(tables, PACKET)
    assert not dropped_by(tables + nft("type nat hook postrouting priority srcnat;", "masquerade"), PACKET)


@pytest.mark.parametrize(("flags", "is_dropped"), [("dormant", False), ("dormant,owner", False), ("owner", True)])
def test_a_dormant_table_drops_nothing(flags, is_dropped):
    chain = "\tchain c {\n\t\ttype filter hook forward priority filter; policy drop;\n\t}\n"
    assert bool(dropped_by(nft_tables(f"table ip t {{\n\tflags {flags}\n\n{chain}}}\n"), PACKET)) == is_dropped


def test_a_chain_of_the_other_family_or_another_hook_drops_nothing():
    assert not dropped_by(nft("type filter hook forward priority 0; policy drop;", family="ip6"), PACKET)
    assert not dropped_by(nft("type filter hook input priority 0; policy drop;"), PACKET)


@pytest.mark.parametrize(
    ("rule", "translates"),
    [
        ('oifname "ens3" masquerade', True),
        ('ip saddr 10.64.0.0/24 counter xt target "MASQUERADE"', True),
        ("snat ip to 198.51.100.2", True),
        ('oifname "eth0" masquerade', False),
        ('oifname != "docker0" ip saddr 172.17.0.0/16 masquerade', False),
    ],
)
def test_nat(rule, translates):
    assert bool(translated_by(nft("type nat hook postrouting priority srcnat;", rule), PACKET)) == translates


@pytest.mark.parametrize(
    ("rule", "is_dropped"),
    [
        ("-A own -i wg+ -j ACCEPT", False),
        ('-A own -p tcp -m multiport --dports 80,400:500 -m comment --comment "a -j DROP" -j ACCEPT', False),
        ("-A own -m mark --mark 0x1 -j ACCEPT", False),
        ("-A own ! -i wg0 -j ACCEPT", True),
        ("-A own -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", True),
        ("-A own -j LOG --log-prefix accept", True),
    ],
)
def test_iptables(rule, is_dropped):
    text = f"*filter\n:FORWARD DROP [0:0]\n:own - [0:0]\n-A FORWARD -j own\n{rule}\nCOMMIT\n"
    assert bool(dropped_by(iptables_tables(text, 4), PACKET)) == is_dropped


@pytest.mark.parametrize(
    ("rule", "is_dropped"),
    [
        ('oifname "docker0" ct state established,related accept', True),
        ("ip saddr 10.64.0.0/24 accept", True),
        ("ct state established,related accept", False),
        ("ct direction reply accept", False),
        ("ct status snat accept", False),
        ('iifname "ens3" oifname "wg0" accept', False),
        ("ip daddr 10.64.0.0/24 tcp sport 443 accept", False),
    ],
)
def test_the_answers_need_a_rule_too(rule, is_dropped):
    tables = nft("type filter hook forward priority filter; policy drop;", 'iifname "wg0" accept', rule)
    assert bool(either_way_dropped_by(tables, PACKET)) == is_dropped


@pytest.mark.parametrize(("mark", "has_nat"), [(None, True), (0, False), (0x40001, True), (0x80000, False)])
def test_nat_by_a_masked_mark(mark, has_nat):
    base = "type nat hook postrouting priority srcnat;"
    saved = "*nat\n:POSTROUTING ACCEPT\n-A POSTROUTING -m mark --mark 0x40000/0xff0000 -j MASQUERADE\nCOMMIT\n"
    for tables in (
        nft(base, "meta mark & 0x00ff0000 == 0x00040000 masquerade"),
        nft(base, "meta mark & 0x00ff0000 != 0x00040000 return", "masquerade"),
        list(iptables_tables(saved, 4)),
    ):
        assert bool(translated_by(tables, replace(PACKET, mark=mark))) == has_nat


@pytest.mark.parametrize(
    ("condition", "is_marked"),
    [('iifname "tailscale0*"', False), ('iifname != "wg0"', False), ('iifname "wg0"', True), ("tcp dport 443", True)],
)
def test_a_rule_for_another_link_leaves_no_mark(condition, is_marked):
    rule = f"{condition} meta mark set 0x1"
    tables = nft("type filter hook forward priority filter;", rule)
    assert may_be_marked(tables, [f"inet t first: {rule}"], PACKET) == is_marked
    assert may_be_marked(nft("", rule, family="bridge"), [f"bridge t first: {rule}"], PACKET)


@pytest.mark.parametrize(
    ("rules", "is_marked"),
    [
        (["ip daddr 10.43.0.1 jump other"], False),
        (["fib daddr type local jump other"], False),
        (["meta mark & 0x00004000 != 0x00004000 return", "jump other"], False),
        (["ip daddr 203.0.113.0/24 jump other"], True),
        (["ip saddr @pods jump other"], True),
        (["meta mark set ct mark jump other"], True),
        (["iifname vmap @zones"], True),
    ],
)
def test_a_mark_counts_only_in_a_chain_that_the_packet_may_get_to(rules, is_marked):
    rule = "meta mark set meta mark | 0x00004000"
    tables = nft("type nat hook prerouting priority dstnat;", *rules, other=[rule])
    assert may_be_marked(tables, [f"inet t other: {rule}"], PACKET) == is_marked


@pytest.mark.parametrize(
    ("rules", "is_sure"),
    [
        ([], False),
        (['oifname "ens3" masquerade'], True),
        (["ip saddr @pods masquerade"], False),
        (["ip saddr @pods masquerade", "snat ip to 198.51.100.2"], True),
        (["ip saddr @pods return", "masquerade"], False),
    ],
)
def test_nat_is_sure_only_if_every_fate_is_nat(rules, is_sure):
    assert is_surely_translated(nft("type nat hook postrouting priority srcnat;", *rules), PACKET) == is_sure


@pytest.mark.parametrize(
    ("rule", "mark"),
    [
        ('iifname "wg0" meta mark set 0x00000030', 0x30),
        ('iifname "wg0" meta mark set mark and 0xff00ffff xor 0x40000', 0x40000),
        ("meta mark set meta mark & 0xff04ffff | 0x00040000", 0x40000),
        ("ip saddr @pods meta mark set 0x00000030", None),
        ("meta mark set meta mark & 0x000000ff", None),
    ],
)
def test_the_mark_that_a_packet_is_sure_to_get(rule, mark):
    tables = nft("type filter hook forward priority filter;", rule)
    assert sure_mark(tables, [f"inet t first: {rule}"], PACKET) == mark
