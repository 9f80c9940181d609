"""TARGET, and the machine's files and programs as they really are."""

import threading
import time
from dataclasses import replace
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest

from vpnlab.base.diverting import diverting_filters, outgoing_policies
from vpnlab.base.errors import InputError
from vpnlab.diagnose import clock, gather
from vpnlab.diagnose.answers import ANSWERS
from vpnlab.diagnose.decide import decide
from vpnlab.diagnose.read import system
from vpnlab.diagnose.read.configs import parse_config
from vpnlab.diagnose.read.dns import (
    DnsSettings,
    as_libc_reads,
    hosts_line_without_dns,
    parse_resolv_conf,
    parse_resolvectl,
)
from vpnlab.diagnose.read.firewall import (
    parse_iptables,
    parse_nft,
    read_firewall,
    steering_in_iptables,
    steering_in_nft,
)
from vpnlab.diagnose.read.routes import selectors_of
from vpnlab.diagnose.read.space import is_public, one_of_each_part
from vpnlab.diagnose.read.system import lines_of
from vpnlab.diagnose.target import Target, parse_target

KEY = "icWjfWO+nbphpCI74IAMvFI8kRzYcR/uvbRnOLYOZAk="


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (" Wiki.Example.COM ", Target("wiki.example.com")),
        ("nas", Target("nas")),
        ("bücher.example", Target("xn--bcher-kva.example")),
        ("192.0.2.1:22", Target("192.0.2.1", 22)),
        ("2001:DB8::1", Target("2001:db8::1")),
        ("[2001:db8::1]", Target("2001:db8::1")),
        ("[2001:db8::1]:22", Target("2001:db8::1", 22)),
        ("::ffff:192.0.2.1", Target("192.0.2.1")),
        ("example.com/page", Target("example.com")),
        ("HTTPS://me:secret@example.com/a?b#c", Target("example.com", 443, "https")),
        ("postgres://db.example:5432/x", Target("db.example", 5432, "postgres")),
    ],
)
def test_a_target(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize(
    "text",
    [
        *("", "a b", "a..b", "x" * 64, "\x1b[2J", "\udce9", "192.0.2.256", "192.0.2", "192.0.2.0/24", "wg0.conf"),
        *("host:0", "host:65536", "host:http", "[::1", "http://", "gopher://me:secret@example.com"),
        *("127.0.0.1", "169.254.169.254", "http://[::ffff:169.254.169.254]/", "2001:db8::1%eth0", "ff02::1"),
    ],
)
def test_a_bad_target_is_refused_and_not_repeated(text):
    with pytest.raises(InputError, match="TARGET") as error:
        parse_target(text)
    assert "secret" not in str(error.value) and str(error.value).isprintable()


CONFIGS = {
    "wg-quick": f"[Interface]\nDNS = 10.64.0.1, corp\n[Peer]\nEndpoint = VPN.example.com:53 # a\nPublicKey = {KEY}\n",
    "untidy": f"\ufeff[interface]\r\n dns=10.64.0.1\r\n[ PEER ]\r\npublickey={KEY}\r\nendpoint\t=vpn.example.com:1\r\n",
    "networkd": f"[NetDev]\nName=vpn\n[WireGuardPeer]\nPublicKey={KEY}\nEndpoint=vpn.example.com:51820\n",
    "NetworkManager": f"[connection]\ninterface-name=vpn\n[wireguard-peer.{KEY}]\nendpoint=vpn.example.com:51820\n"
    "[ipv4]\ndns=10.64.0.1;\n",
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_gives_the_endpoints_name_and_the_resolver(kind, tmp_path):
    (path := tmp_path / "config").write_bytes(CONFIGS[kind].encode())
    config = parse_config("config", lines_of(str(path)), "vpn")
    assert config.endpoint_names == {KEY: "vpn.example.com"}
    assert config.dns == (() if kind == "networkd" else (ip_address("10.64.0.1"),))
    assert (parse_config("config", lines_of(str(path)), "other") is None) == (kind in ("networkd", "NetworkManager"))


def asked(settings, name):
    return [(str(each.address), each.port, each.link, each.fallback) for each in settings.asked_for(name)]


def test_resolv_conf():
    lines = ["; note", "search a.example B.example.", "nameserver bad", "nameserver\t10.64.0.1 ;x", "nameserver"]
    settings = parse_resolv_conf([*lines, "nameserver fe80::1%wlan0"])
    assert asked(settings, "x.example") == [("10.64.0.1", 53, None, False), ("fe80::1", 53, "wlan0", True)]
    assert settings.full_names("nas") == ["nas.a.example", "nas.b.example"]
    assert settings.full_names("x.y")[0] == "x.y" and settings.full_names("x.") == ["x."]


@pytest.mark.parametrize("line", [" nameserver 10.64.0.1", "\ufeffnameserver 10.64.0.1", "nameserver 10.64.0.1\r"])
def test_a_server_that_glibc_skips_is_not_asked_and_the_cause_is_named(line, monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    settings = as_libc_reads(f"{line}\nnameserver 10.64.0.2 # home\r\n")
    assert asked(settings, "x.example") == [("10.64.0.2", 53, None, False)] and ascii(line) in settings.problem


@pytest.mark.parametrize(
    ("domain", "default", "name", "links"),
    [
        ("~.", "yes", "example.com", ["vpn"]),
        ("~.", "yes", ".", ["vpn"]),
        ("~.", "yes", "printer.home.example", ["wlan0", "wlan0"]),
        ("", "yes", "example.com", ["wlan0", "wlan0", "vpn"]),
        ("~corp.example", "no", "wiki.corp.example", ["vpn"]),
        ("~corp.example", "no", "notcorp.example", ["wlan0", "wlan0"]),
    ],
)
def test_resolved_chooses_links_by_their_domains(domain, default, name, links):
    scopes = parse_resolvectl(
        "Global:\nLink 2 (wlan0): 192.168.7.1\n        [2001:db8::1]:5353#dns.example\nLink 5 (vpn): 10.64.0.1\n",
        f"Global:\nLink 2 (wlan0): home.example\nLink 5 (vpn): {domain}\n",
        f"Link 2 (wlan0): yes\nLink 5 (vpn): {default}\n",
    )
    assert [link for _, _, link, _ in asked(DnsSettings(scopes), name)] == links
    assert scopes[1].servers[1].port == 5353


@pytest.mark.parametrize(
    ("domain", "is_vpn", "is_public"),
    [
        *((domain, False, True) for domain in ("com", "~co.uk", "example.com", "milan", "box", "~in-addr.arpa")),
        *((domain, False, False) for domain in ("lan", "Home.Arpa", "fritz.box", "a.internal", "~10.in-addr.arpa")),
        ("~ts.net", True, False),
    ],
)
def test_a_links_resolver_gets_public_names_by_its_domain(domain, is_vpn, is_public):
    servers = "Link 2 (other): 192.168.7.1\nLink 5 (vpn): 10.64.0.1\n"
    other, vpn = parse_resolvectl(servers, f"Link 2 (other): {domain}\nLink 5 (vpn): ~.\n", "")
    found = DnsSettings((replace(other, is_vpn=is_vpn), vpn)).for_public_names()
    assert found == {vpn.servers[0]: "."} | ({other.servers[0]: domain.lstrip("~")} if is_public else {})


def test_rules_that_drop():
    nft = (
        "table inet f {\n\tchain in {\n\t\ttype filter hook input priority filter; policy drop;\n\t}\n"
        "\tchain on {\n\t\ttype filter hook forward priority filter; policy drop;\n\t}\n"
        '\tchain out {\n\t\ttype filter hook output priority filter; policy accept;\n\t\taccept comment "no drop"\n'
        "\t\tudp dport 51820 reject\n\t}\n}\n"
    )
    assert [rule.split(":")[0] for rule in parse_nft(nft)] == ["inet f in", "inet f out"]
    saved = ":INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n-A OUTPUT -o lo -j ACCEPT\n-A OUTPUT -j REJECT\n"
    assert [*parse_iptables(saved, ipv6=True)] == ["ip6tables :INPUT DROP [0:0]", "ip6tables -A OUTPUT -j REJECT"]


def test_rules_that_steer_leave_out_dockers_and_wg_quicks():
    def chain(name, *rules):
        return f"\tchain {name} {{\n" + "".join(f"\t\t{rule}\n" for rule in rules) + "\t}\n"

    chains = (
        chain("OUTPUT", "type nat hook output priority -100;", "fib daddr type local jump DOCKER", "jump own"),
        chain("DOCKER", "tcp dport 8080 dnat to 172.17.0.2:80"),
        chain("premangle", "type filter hook prerouting priority mangle;", "meta l4proto udp meta mark set ct mark"),
        chain("own", "udp dport 53 dnat to 192.0.2.1", 'accept comment "no dnat"', "jump own"),
    )
    assert [*steering_in_nft(f"table ip t {{\n{''.join(chains)}}}\n")] == ["ip t own: udp dport 53 dnat to 192.0.2.1"]
    mark = "-A own -p tcp -j MARK --set-xmark 0x1/0xffffffff"
    docker = "-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER\n-A DOCKER -j DNAT"
    assert [*steering_in_iptables(f"*nat\n{docker}\n*mangle\n-A OUTPUT -j own\n{mark}\n")] == [mark]


def test_a_key_in_a_rule_is_hidden_before_the_rule_is_cut_short(monkeypatch):
    listing = f'table ip t {{\n\tchain c {{\n\t\tdrop comment "{KEY}"\n\t}}\n}}\n'
    for name, value in {"is_installed": True, "output_of": listing, "lines_of": []}.items():
        monkeypatch.setattr(f"vpnlab.diagnose.read.firewall.{name}", lambda *_, value=value: value)
    assert read_firewall().drops == ('ip t c: drop comment "(key)"',)


@pytest.mark.parametrize(("rule", "steers"), [("meta mark set ct mark", 2), ("accept", 0)])
def test_a_mark_of_any_hook_steers_if_the_output_hook_restores_it(monkeypatch, rule, steers):
    rules = {"output": rule, "postrouting": "tcp dport 25 ct mark set 0x7", "input": "ct mark set meta mark"}
    chains = (f"\tchain {x} {{\n\t\ttype filter hook {x} priority 0;\n\t\t{rules[x]}\n\t}}\n" for x in rules)
    listing = f"table ip t {{\n{''.join(chains)}}}\n"
    for name, value in {"is_installed": True, "output_of": listing, "lines_of": []}.items():
        monkeypatch.setattr(f"vpnlab.diagnose.read.firewall.{name}", lambda *_, value=value: value)
    assert len(read_firewall().steers) == steers


def test_what_a_policy_rule_selects():
    assert selectors_of({"priority": 32765, "not": None, "src": "all", "fwmark": "0xca6c", "table": "51820"}) == {}
    rule = {"ipproto": "tcp", "dport": 80, "uid_start": 7, "uid_end": 9}
    assert selectors_of(rule) == {"ipproto": "tcp", "dport": "80", "uidrange": "7-9"}


@pytest.mark.parametrize(
    "text", ["203.0.113.7/32", "0.0.0.0/1", "168.0.0.0/7", "2001:db8::1/128", "::/1", "2000::/4", "64:ff9b::/96"]
)
def test_a_public_address_stands_for_each_range_and_for_its_neighbours(text):
    network = ip_network(text)
    public = [x for x in one_of_each_part([network]) if is_public(x) and x.version == network.version]
    assert any(x in network for x in public)
    assert any(x not in network for x in public) or text == "::/1"


@pytest.mark.parametrize(
    ("name", "how", "is_kept"),
    [
        ("nas.local", "mdns", True),
        ("nas.corp.local", "mdns", False),
        ("nas.local", "plain", False),
        ("nas", "plain", False),
        ("nas", "stub", True),
        ("nas.home.local", "stub", True),
        ("nas.corp.local", "stub", False),
        (".", "stub", False),
    ],
)
def test_some_names_are_asked_for_only_by_multicast(name, how, is_kept):
    settings = parse_resolv_conf(["nameserver 127.0.0.53"])
    scopes = parse_resolvectl("Link 5 (vpn): 10.64.0.1", "Link 5 (vpn): ~. corp.local", "")
    stub = settings.servers[0] if how == "stub" else None
    assert replace(settings, scopes=scopes, stub=stub, has_mdns=how == "mdns").keeps_local(name) == is_kept


def test_with_rotate_no_resolver_is_a_spare():
    settings = parse_resolv_conf(["nameserver 10.64.0.1", "nameserver 192.0.2.1", "options ndots:2 rotate"])
    assert [each.fallback for each in settings.servers] == [False, False]


@pytest.mark.parametrize(
    ("line", "asks"),
    [
        ("passwd: files", True),
        ("hosts:dns", True),
        ("hosts:\tfiles mdns4_minimal [NOTFOUND=return] dns", True),
        ("hosts: mymachines resolve [!UNAVAIL=return] files myhostname", True),
        ("hosts: files", False),
        ("hosts: files mdns", False),
        ("hosts: files [NOTFOUND=return] dns", False),
    ],
)
def test_nsswitch_conf(line, asks):
    assert hosts_line_without_dns([line]) == (None if asks else line)


def test_a_config_gives_its_addresses():
    config = parse_config("config", ["[Interface]", "Address = 10.64.0.9/24, fd64::9"], "vpn")
    assert config.addresses == (ip_address("10.64.0.9"), ip_address("fd64::9"))


def test_a_sysctl_is_read():
    assert system.sysctl("ipv4/ip_default_ttl") > 0 and system.sysctl("ipv4/no-such-setting") is None


def test_a_program_that_hangs_fails_or_is_missing(monkeypatch):
    with pytest.raises(system.Unreadable, match="is not installed"):
        system.output_of("no-such-program")
    with pytest.raises(system.Unreadable, match=r"failed: bad \(key\)$"):
        system.output_of("sh", "-c", f"echo bad {KEY} >&2; exit 1")
    monkeypatch.setattr(system, "WAIT_S", 0.05)
    with pytest.raises(system.Unreadable, match="did not answer"):
        system.output_of("sleep", "600")


def test_the_deadline_ends_whatever_hangs(monkeypatch):
    never = threading.Event()
    for name in ("read_interfaces", "read_firewall", "dns.read_dns_settings"):
        monkeypatch.setattr(f"vpnlab.diagnose.gather.{name}", lambda *_: never.wait())
    monkeypatch.setattr(clock, "deadline", lambda: time.monotonic() + 0.05)
    diagnosis = decide(gather.gather(None, None))
    assert diagnosis.answer == "unknown" and "cut short" in diagnosis.finding.evidence[0]


def test_every_answer_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert [answer for answer in ANSWERS if f"| `{answer}` |" not in page] == []


@pytest.mark.parametrize(
    ("rest", "counts"),
    [
        ("dir out priority 0\n\ttmpl src 192.0.2.1 dst 192.0.2.2\n\t\tproto esp reqid 1 mode tunnel", True),
        ("dir out action block priority 0", True),
        ("dir out priority 0", False),
        ("dir in priority 0\n\ttmpl src 192.0.2.2 dst 192.0.2.1", False),
        ("dir out priority 0\n\ttmpl src 192.0.2.1 dst 192.0.2.2\n\tif_id 0x7", False),
    ],
)
def test_an_ipsec_policy_counts_if_it_takes_outgoing_packets(rest, counts):
    text = f"src ::/0 dst ::/0 \n\tdir fwd priority 0\nsrc 0.0.0.0/0 dst 198.51.100.0/24 \n\t{rest} \n"
    assert [network for network, _ in outgoing_policies(text)] == [ip_network("198.51.100.0/24")] * counts


@pytest.mark.parametrize(
    ("rest", "counts"),
    [
        ("bpf chain 0 handle 0x1 proxy.o:[tc] direct-action not_in_hw id 7", True),
        ("u32 chain 0\n\taction order 1: mirred (Egress Mirror to device eth0) pipe", True),
        ("u32 chain 0\n\taction order 1: mirred (Egress Redirect to device tun0) stolen", True),
        ("u32 chain 0\n\taction order 1:  nat egress 198.51.100.5/32 192.0.2.1 pass", True),
        ("u32 chain 0\n\taction order 1: mirred (Egress Redirect to device ifb0) stolen", False),
        ("u32 chain 0\n\taction order 1:  police 0x1 rate 1Mbit burst 10Kb", False),
        ("u32 chain 0 fh 800::800 flowid 1:1", False),
    ],
)
def test_a_tc_filter_counts_unless_it_is_known_to_keep_packets_on_their_link(rest, counts):
    assert len(list(diverting_filters(f"filter protocol all pref 1 {rest}\n", ["ifb0"]))) == counts
