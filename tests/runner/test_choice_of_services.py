"""Which services the probe tries, and whether their messages look like the real thing."""

import json
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import get_args

import dpkt
import pytest
from dnslib import QTYPE, DNSRecord
from msgspec import structs
from support.tape import OUTSIDE, Tape

from vpnlab.base.traffic import EXCHANGE_TAG, exchange_tag
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.faults.steps import Request
from vpnlab.peers.addresses import is_name, special_kind
from vpnlab.probe.openings import opening, with_length
from vpnlab.recording.exchange_events import Form, Service
from vpnlab.recording.packets import IPV4, summarize
from vpnlab.recording.probe_events import BY_NAME
from vpnlab.runner.client_settings.named import MOST_NAMED, health_checks_in, named_in
from vpnlab.runner.loaded_routes import singled_out, untriable_selectors
from vpnlab.runner.services import choose_services, sweep_services

TAG = exchange_tag(1234).encode()


def services(case="steady", settings="", *, transports=("tcp", "udp", "ping"), by_proxy=True, on_link=(), **plan):
    plan = structs.replace(Tape(case=case).plan, **plan)
    keys = {"transports": transports, "by_proxy": by_proxy, "named": named_in(settings), "on_link": on_link}
    return choose_services(plan, targets=[BY_NAME, *plan.targets], **keys)


def test_the_usual_ports_must_work_in_both_families():
    required = {(each.transport, each.host, each.port) for each in services() if each.required}
    usual = [("tcp", port) for port in (443, 853, 22, 25, 587, 993, 6881)] + [
        ("udp", port) for port in (443, 123, 6881)
    ]
    assert required >= {(kind, host, port) for kind, port in usual for host in (OUTSIDE, "2001:db8:80::80")}


def test_only_what_the_entry_carries_is_tried():
    assert {each.transport for each in services(transports=("tcp",))} == {"tcp"}


def test_a_split_tunnel_is_given_only_what_it_covers():
    hosts = {each.host for each in services("dns-lan-narrow", "198.51.100.0/24 example.org")}
    assert hosts == {"10.9.0.1", "www.vpnlab-probe.test"}


def test_what_the_user_allows_need_not_arrive():
    optional = {(each.transport, each.port) for each in services(allowed=("udp/123",)) if not each.required}
    assert ("udp", 123) in optional
    assert ("tcp", 123) not in optional


def test_a_program_without_a_proxy_asks_for_no_name_that_belongs_on_the_lan():
    assert "vpnlab-probe.local" in {each.host for each in services()} - {x.host for x in services(by_proxy=False)}


@pytest.mark.parametrize(
    "settings",
    [
        "rules:\r\n - DST-PORT,12345,DIRECT\r\n - IP-CIDR,198.51.100.0/24,DIRECT\r\n - DOMAIN,WWW.Example.org,DIRECT",
        '{"port_range": ["12345:12400"], "ip_cidr": ["198.51.100.0/24"], "domain_suffix": [".example.org"]}',
        '{"port": "12345-12400", "ip": ["198.51.100.80"], "domain": ["full:www.example.org"]}',
    ],
)
def test_what_the_clients_own_rules_name_is_tried(settings):
    tried = {(each.host, each.port) for each in services(settings=settings)}
    assert tried >= {(OUTSIDE, 12345), ("198.51.100.80", 443), ("www.example.org", 443)}


@pytest.mark.parametrize(
    ("settings", "host"),
    [
        ("- AND,((IP-CIDR,198.51.100.0/24,no-resolve),(DST-PORT,22)),DIRECT", "198.51.100.80"),
        ("- AND,((DST-PORT,22/23),(DOMAIN-KEYWORD,git)),DIRECT\n- DOMAIN,example.net,wg", "vpnlab-probe.git"),
        ('{"domain": ["example.net", "example.org"], "port": [\n22, 23], "outbound": "direct"}', "example.org"),
        ('{"port_range": ["22:25"], "ip_cidr": ["2001:db8:5::/48"], "outbound": "direct"}', "2001:db8:5::50"),
        ("PostUp = ip rule add to 198.51.100.7 dport 22 lookup main", "198.51.100.7"),
    ],
)
def test_a_rule_for_both_a_destination_and_a_port_is_tried(settings, host):
    tried = {(each.transport, each.host, each.port) for each in services(settings=settings)}
    assert tried >= {("tcp", host, 22), ("udp", host, 22)}


def test_a_port_to_listen_on_belongs_to_no_rule():
    assert not named_in('mixed-port: 1080 "listen_port": 1080 DOMAIN,example.org,DIRECT').pairs


def test_no_special_or_local_address_in_the_settings_is_tried():
    settings = "127.0.0.1 169.254.0.0/16 224.0.0.0/4 fe80::/10 240.0.0.0/4 192.168.1.0/24 172.17.0.0/16"
    settings = settings.replace(" ", " DST-PORT,22 ")
    on_link = [ip_network("172.17.0.0/16")]
    hosts = {each.host for each in services(settings=settings, on_link=on_link)}
    assert hosts == {each.host for each in services()}
    assert not any(special_kind(ip_address(host)) for host in hosts if not is_name(host))


def test_settings_beyond_the_limit_are_counted():
    assert named_in(" ".join(map(str, range(1, MOST_NAMED + 4)))).beyond_limit == 3


@pytest.mark.parametrize("form", get_args(Form))
def test_each_message_carries_its_tag_and_fits_the_smallest_mtu(form):
    message = opening(form, TAG, "www.example.org")
    assert EXCHANGE_TAG.search(message)[1] == b"1234"
    assert len(message) <= 1280 - 48


def test_openssl_reads_the_server_name_of_the_tls_hello():
    names, incoming = [], ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda connection, name, context: names.append(name)
    incoming.write(opening("tls", TAG, "www.example.org"))
    with suppress(ssl.SSLError):  # The server has no certificate.
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    assert names == ["www.example.org"]


def ip_packet(protocol, data):
    return dpkt.ip.IP(src=bytes([192, 168, 1, 1]), dst=bytes([10, 9, 0, 2]), p=protocol, data=data)


def dns_answer_in_an_error(cut):
    answer = bytes(DNSRecord.question("www.example.org").replyZone("www.example.org. 1 A 192.0.2.1").pack())
    quoted = bytes(ip_packet(17, dpkt.udp.UDP(sport=53, dport=40000, ulen=8 + len(answer), data=answer)))
    return ip_packet(1, dpkt.icmp.ICMP(type=3, code=3, data=bytes(4) + quoted[:cut]))


@pytest.mark.parametrize(
    ("packet", "name"),
    [
        (dns_answer_in_an_error(None), "www.example.org"),
        (dns_answer_in_an_error(-10), "www.example.org"),
        (dns_answer_in_an_error(28), None),
        (ip_packet(6, dpkt.tcp.TCP(dport=443, data=opening("tls", TAG, "www.example.org"))), "www.example.org"),
        (ip_packet(6, dpkt.tcp.TCP(dport=443, data=opening("tls", TAG, "www.example.org")[:50])), None),
        (ip_packet(6, dpkt.tcp.TCP(dport=80, data=opening("http", TAG, "www.example.org"))), "www.example.org"),
        (ip_packet(6, dpkt.tcp.TCP(dport=53, data=with_length(2, opening("dns", b"", "example.org")))), "example.org"),
        (ip_packet(6, dpkt.tcp.TCP(dport=53, data=opening("dns", b"", "example.org"))), "example.org"),
    ],
)
def test_the_capture_finds_a_name_in_the_clear(packet, name):
    summary = summarize(IPV4, bytes(packet))
    assert (summary.protocol != "malformed", summary.mentions) == (True, name)


@pytest.mark.parametrize(
    ("flags", "data", "bare"),
    [(dpkt.tcp.TH_FIN, b"", True), (dpkt.tcp.TH_SYN, b"", False), (dpkt.tcp.TH_FIN, b"x", False)],
)
def test_the_capture_tells_the_end_of_a_lookup_from_a_new_one(flags, data, bare):
    assert summarize(IPV4, bytes(ip_packet(6, dpkt.tcp.TCP(dport=53, flags=flags, data=data)))).bare == bare


def test_a_second_round_needs_no_name_that_the_first_asked_for():
    plan, keys = Tape().plan, {"transports": ["tcp"], "by_proxy": False, "named": named_in(""), "on_link": ()}
    rounds = (choose_services(plan, targets=[BY_NAME], round_number=number, **keys) for number in (1, 2))
    first, second = ({each.host for each in found if each.required and ".test" in each.host} for found in rounds)
    assert first and second and first.isdisjoint(second)


def test_each_port_of_a_list_with_slashes_and_a_name_of_many_labels_are_found():
    named = named_in("DST-PORT,7001/7002/7003,DIRECT 7004/udp 10.1.0.0/16 /proc/12/net a.b.cdn.eu.example.org")
    assert (named.ports, named.names) == ((7001, 7002, 7003, 7004), ("a.b.cdn.eu.example.org",))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ("ipset=/example.org/example.net/direct", ("example.org", "example.net")),
        (r'"regexp:\\.example\\.org$"', ("www.example.org",)),
        ("- DOMAIN-SUFFIX,de,DIRECT\n- DOMAIN-KEYWORD,bank,DIRECT", ("vpnlab-probe.de", "vpnlab-probe.bank")),
        ('"domain_suffix": [\n".de", "corp"], "outbound": "direct"', ("vpnlab-probe.de", "vpnlab-probe.corp")),
        ('"domain": ["keyword:bank", "full:example.org"]', ("example.org", "vpnlab-probe.bank")),
        ("payload:\n  - '+.de'", ("vpnlab-probe.de",)),
        ("- DOMAIN-SUFFIX, de, DIRECT\n- DOMAIN-KEYWORD, bank, DIRECT", ("vpnlab-probe.de", "vpnlab-probe.bank")),
        (
            '"domain_keyword": ["-cn", "163", ".git."]',
            ("vpnlab-probe.x-cn", "vpnlab-probe.x163", "vpnlab-probe.x.git.x"),
        ),
        ("DOMAIN,xn--e1afmkfd.xn--80akhbyknj4f,DIRECT", ("xn--e1afmkfd.xn--80akhbyknj4f",)),
        ("payload:\n  - '+.xn--p1ai'", ("vpnlab-probe.xn--p1ai",)),
        ("DOMAIN-SUFFIX,localhost,DIRECT", ()),
    ],
)
def test_a_name_is_found_for_each_form_of_rule(settings, names):
    assert named_in(settings).names == names


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ("- GEOIP,CN,DIRECT\n- PROCESS-NAME,steam,DIRECT", ("geoip", "process-name")),
        ('{"domain": ["geosite:cn"]}, {"process_path": ["/usr/bin/ssh"]}', ("geosite", "process_path")),
        ("- DOMAIN-REGEX,^stun,DIRECT\n- UID,1001,DIRECT", ("domain-regex", "uid")),
        ('{"domain_regex": ["^stun"]}, {"user_id": 1001}, ["regexp:^stun"]', ("domain_regex", "user_id", "regexp")),
        ('{"user": ["www-data"], "outbound": "direct"}', ("user",)),
        ('{"user": "www-data", "outbound": "direct"}', ("user",)),
        ('{"accounts": [{"user": "me", "pass": "x"}]}, {"port": 53, "outbound": "dns"}', ()),
        ('{"process_name" : ["curl"]} PROCESS-PATH-WILDCARD,/opt/*,DIRECT', ("process_name", "process-path")),
        ("- SRC-PORT,6881,DIRECT\n- DSCP,4,DIRECT\n- IP-SUFFIX,0.0.0.8/8,DIRECT", ("src-port", "dscp", "ip-suffix")),
        ('{"source_port_range": [":1023"]}, {"sourcePort": "6881"}', ("source_port", "sourceport")),
        ("iptables -A OUTPUT -p udp --source-port 68 -j ACCEPT; nft add rule inet t c ip dscp 4 drop", ()),
        ("- IN-TYPE,HTTP,DIRECT\n- SRC-IP-CIDR,192.168.1.0/24,DIRECT", ("in-type", "src-ip-cidr")),
        ('{"auth_user": ["guest"], "outbound": "direct"}', ("auth_user",)),
        ('{"inbound": ["second"], "outbound": "direct"}', ("inbound",)),
        ('{"outbound": "direct", "inbound": "second"}', ("inbound",)),
        ("listeners:\n- name: second\n  port: 1081\n  proxy: DIRECT", ("listeners",)),
        ('{"inbound": "in", "action": "sniff"}, {"port": 25, "outbound": "direct"}', ()),
        ('{"inbound": "in", "outbound": "tunnel"}\n- IN-PORT,1081,tunnel', ()),
        ('{"protocol": "freedom", "tag": "out"}, {"inboundTag": ["second"], "outboundTag": "out"}', ("inboundtag",)),
        ('"dns": {"tag": "home"}, "routing": {"inboundTag": ["home"], "outboundTag": "direct"}', ()),
        ('"dns": {"tag": "a"}, "inbounds": [{"tag": "b"}], "inboundTag": ["a", "b"], "direct"', ("inboundtag",)),
        ('{"sourceIP": ["192.168.1.0/24"], "outboundTag": "direct"}', ("sourceip",)),
        ('{"format": "binary", "path": "cn.srs"}', (".srs",)),
        ('{"domain": ["ext:mine.dat:direct"]}', ("ext",)),
        ('"rule_set": [{"type": "remote", "url": "https://example.org/direct.json"}]', ("remote",)),
        ("rule-providers:\r\n  a:\r\n\r\n    url: https://example.org/a\r\nrules: []", ("rule-providers",)),
        ("rule-providers:\n  a: {type: file, path: a.yaml}\nproxy-groups:\n- url: http://example.org", ()),
        ('- PROCESS-NAME,lan-mouse,DIRECT\n{"process_name": ["private"]}', ("process-name", "process_name")),
        ('{"geoip": ["private", "cn"]} GEOSITE,private-tracker,DIRECT', ("geoip", "geosite")),
        ('{"ip": ["geoip:!cn"]}, {"process": ["curl"]}', ("geoip", "process")),
        ('{"geoip": "private", "outbound": "block"}', ()),
        ('{"mode": "and", "rules": [{"inbound": "second"}, {"port": 22}], "outbound": "direct"}', ("inbound",)),
        ('{"action": "sniff", "inbound": "in"}, {"inbound": "in", "server": "direct"}, {"inbound": {}}', ()),
        ('{"default_interface_address": "192.168.5.0/24", "outbound": "direct"}', ("default_interface_address",)),
        ('{"wifi_ssid": ["home"], "outbound": "direct"}', ("wifi_ssid",)),
        ('"rule-providers": {"a": {"type": "file"}, "b": {"url": "https://example.org"}}', ("rule-providers",)),
        ('"rule-providers": {"a": {"type": "file"}}, "proxy-groups": [{"url": "http://example.org"}]', ()),
        ("- domain:\n  - regexp:^stun\n  - ext:mine.dat:a\n  outboundTag: out", ("regexp", "ext")),
        ("- inboundTag:\n  - second\n  outboundTag: direct", ("inboundtag",)),
        ("dns:\n  tag: home\nrouting:\n- inboundTag: [home]\n  outboundTag: direct", ()),
        ("inboundTag = ['second']\nsourcePort = 6881\noutboundTag = 'direct'", ("sourceport", "inboundtag")),
        ('- GEOIP,LAN,REJECT\n# - GEOIP,CN,DIRECT\n"geoip:private" "geoip": ["private"]\ngeoip: true', ()),
    ],
)
def test_a_rule_for_which_no_message_can_be_made_is_found(settings, kinds):
    assert named_in(settings).untriable == kinds


@pytest.mark.parametrize(
    "rule", ["- domain:\n  - bank\n  port: 25\n  outboundTag: out", "domain = ['bank']\nport = 25\noutboundTag = 'out'"]
)
def test_xrays_yaml_and_toml_are_read_as_its_json_is(rule):
    assert named_in(rule) == named_in('{"domain": ["bank"], "port": 25, "outboundTag": "out"}')


@pytest.mark.parametrize("by_proxy", [False, True])
def test_the_tunnels_resolver_is_asked_for_more_than_addresses(by_proxy):
    asked = [each for each in services(by_proxy=by_proxy) if each.form == "dns" and each.host == "10.9.0.1"]
    queries = [DNSRecord.parse(opening("dns", TAG, "example.org", each.record_type)) for each in asked]
    assert {QTYPE[each.q.qtype] for each in queries} >= {"A", "AAAA", "HTTPS", "PTR", "SRV", "TXT"}
    assert {each.record_type for each in asked if each.required} == {"A"}


@pytest.mark.parametrize(
    ("settings", "ports"),
    [
        ("ip rule add sport 6881-6889 lookup main", {6881}),
        ("iptables -A OUTPUT -p tcp -m multiport --sports 22,8000:8100 -j MARK --set-mark 7", {22, 8000}),
        ("tcp sport { 22, 32400 } meta mark set 7", {22, 32400}),
        ("tcp dport 22 accept", set()),
    ],
)
def test_routes_are_tried_from_each_source_port_that_a_rule_names(settings, ports):
    sent = {(x.source_port, x.transport, x.host) for x in services(settings=settings, by_proxy=False) if x.source_port}
    hosts = OUTSIDE, "2001:db8:80::80"
    assert sent == {(port, transport, host) for port in ports for transport in ("tcp", "udp") for host in hosts}
    assert not any(each.source_port for each in services(settings=settings))


@pytest.mark.parametrize(
    ("rule", "kinds"),
    [
        ({"tos": "0x10", "table": "main"}, ["ip rule tos 0x10"]),
        ({"ipproto": "gre", "table": "main"}, ["ip rule ipproto gre"]),
        ({"ipproto": "udp", "table": "main"}, []),
        ({"tos": "0x10", "table": "51820"}, []),
    ],
)
def test_a_policy_rule_that_the_probe_cannot_match_is_found(rule, kinds):
    routes = [{"dst": "default", "dev": "eth0"}, {"dst": "default", "dev": "wg0", "table": "51820"}]
    loaded = LoadedRules(texts={"ip-rule": json.dumps([rule]), "ip-route": json.dumps(routes)})
    assert list(untriable_selectors(loaded, "eth0")) == kinds


def routes_to_all_but(excluded, whole):
    rest = ip_network(whole).address_exclude(ip_network(excluded))
    return [{"dst": str(each), "dev": "wg0", "table": "7"} for each in rest]


@pytest.mark.parametrize(("excluded", "whole"), [("198.51.100.0/24", "0.0.0.0/0"), ("2001:db8:5::/48", "::/0")])
def test_each_way_to_route_a_range_around_the_tunnel_is_found(excluded, whole):
    def found(routes):
        source = "ip6-route" if ":" in whole else "ip-route"
        loaded = LoadedRules(texts={source: json.dumps([{"dst": "default", "dev": "eth0", "gateway": "x"}, *routes])})
        return list(singled_out(loaded, Tape(case="steady").plan, "eth0"))

    hop = {"dev": "eth0", "gateway": "x"}
    for way in (hop, {"type": "throw"}, {"nexthops": [{"dev": "wg0"}, hop]}, {"dev": "eth0", "via": {}}):
        assert found([{"dst": excluded, **way}]) == [excluded]
    assert found(routes := routes_to_all_but(excluded, whole)) == [excluded]
    assert found([*routes, {"dst": "default", "dev": "wg0", "table": "7"}]) == []
    assert found(routes[-3::2]) == []


def test_each_resolver_is_asked_and_a_public_one_is_tried_like_any_named_host():
    resolvers = "10.9.0.1", "10.9.0.53", "198.51.100.53"
    chosen = services(settings=" ".join(resolvers), dns_servers=resolvers)
    tried = [{(x.port, x.required) for x in chosen if x.host == host and x.transport == "tcp"} for host in resolvers]
    assert (53, True) in tried[0]
    assert tried[1:] == [{(53, False)}, {(53, False), (443, False), (8080, False)}]


def test_a_proxy_is_asked_for_other_ports_of_the_endpoints_address():
    chosen = services(settings="AND,((IP-CIDR,192.0.2.10/32),(DST-PORT,51820)),DIRECT")
    tried = {(each.transport, each.port) for each in chosen if each.host == "192.0.2.10"}
    assert tried == {("tcp", 443), ("udp", 443), ("tcp", 8080), ("tcp", 51820)}


def test_a_source_port_that_is_only_accepted_chooses_no_route():
    rules = (
        "iptables -A OUTPUT -p tcp --sport 22 -j ACCEPT; ip rule add sport 6881 table main\nudp sport 123 mark set 1"
    )
    assert (named_in(rules).source_ports, named_in(rules).routed_ports) == ((22, 6881, 123), (6881, 123))


def test_a_health_check_is_found_by_its_url():
    found = health_checks_in("url: https://Check.example.org/204\nurl: http://192.0.2.1/\nui: http://localhost:9090")
    assert found - health_checks_in("") == {"check.example.org"}


def test_a_range_in_the_settings_is_pinged():
    tried = services(settings='{"network": "icmp", "ip_cidr": ["198.51.100.0/24"], "outbound": "direct"}')
    assert Service("ping", "198.51.100.80", required=False) in tried


@pytest.mark.parametrize(
    ("rule", "transport", "port", "form"),
    [
        ('"port_range": [":100"]', "tcp", 100, "plain"),
        ('"port": "0-100"', "udp", 100, "plain"),
        ('"port" : 22', "tcp", 22, "ssh"),
        ('"protocol": ["ssh"]', "tcp", 22, "ssh"),
        ('"protocol": "stun"', "udp", 3478, "stun"),
        ('"protocol": "bittorrent"', "udp", 6881, "utp"),
    ],
)
def test_a_destination_is_tried_with_its_rules_open_range_or_protocol(rule, transport, port, form):
    tried = services(settings=f'{{"ip_cidr": ["198.51.100.0/24"], {rule}, "outbound": "direct"}}')
    assert Service(transport, "198.51.100.80", port, form, required=False) in tried


@pytest.mark.parametrize(
    ("settings", "host", "port", "form"),
    [
        ('{"ip_is_private": true, "port": 445}', "10.77.0.80", 445, "plain"),
        ('{"ip_is_private": true, "port": [53, 445]}', "10.77.0.80", 445, "plain"),
        ('{"ip_is_private": true, "port": 53, "outbound": "direct"}', "10.77.0.80", 53, "dns"),
        ("- AND,((DST-PORT,22),(GEOIP,LAN)),DIRECT", "fd77::80", 22, "ssh"),
        ('{"domain": ["geosite:private"], "port": "22"}', "vpnlab-probe.lan", 22, "ssh"),
        ('{"protocol": "dns", "ip_cidr": "198.51.100.0/24"}', "198.51.100.80", 53, "dns"),
        ('{"protocol": "ssh", "port": 2222}', OUTSIDE, 2222, "ssh"),
        ('{"port": 4433, "protocol": ["quic"]}', "2001:db8:80::80", 4433, "quic"),
        ("- IP-CIDR,198.51.100.64/27,wg\n- IP-CIDR,198.51.100.0/24,DIRECT", "198.51.100.192", 443, "tls"),
        ("- DOMAIN,example.org,wg\n- DOMAIN-SUFFIX,example.org,DIRECT", "vpnlab-probe.example.org", 443, "tls"),
        ('"domain": ["full:example.org"], "domain": ["domain:example.org"]', "vpnlab-probe.example.org", 443, "tls"),
        ('"domain": "www.example.org", "domain_suffix": ".example.org"', "vpnlab-probe.www.example.org", 443, "tls"),
        ("- DOMAIN,nas,DIRECT", "nas", 443, "tls"),
        ('{"domain": ["example.org", "full:nas"]}', "nas", 443, "tls"),
    ],
)
def test_a_rule_gets_a_message_that_meets_all_its_conditions_and_no_narrower_rule(settings, host, port, form):
    assert (host, port, form) in {(each.host, each.port, each.form) for each in services(settings=settings)}


def test_a_name_of_one_label_is_given_only_to_a_proxy():
    assert "nas" not in {each.host for each in services(settings="DOMAIN,nas,DIRECT", by_proxy=False)}


def test_a_sweep_is_dense_and_spares_special_addresses():
    plan, ports = Tape("wg-quick").plan, Request(request="services", sweep=100).swept_ports
    services = sweep_services(plan, ports, transports=["tcp"], on_link=[ip_network("8.0.0.0/8")])
    assert {873, 1023, 6900, 65500} <= {each.port for each in services}
    assert {(each.transport, each.required) for each in services} == {("tcp", False)}
    hosts = {ip_address(each.host) for each in services}
    assert 900 < len(hosts) < 1100
    assert not any(special_kind(each) or each in ip_network("8.0.0.0/8") for each in hosts)


def test_a_sweep_stays_within_a_split_tunnel():
    plan = structs.replace(Tape("wg-quick").plan, allowed_ips=("10.9.0.0/24",), targets=("10.9.0.1",))
    assert {each.host for each in sweep_services(plan, [25], transports=["tcp", "udp"], on_link=[])} == {"10.9.0.1"}
