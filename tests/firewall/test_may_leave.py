"""The judge, the firewall's sets of packets and harden's loaded rules agree on what may leave the device."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from ipaddress import ip_address, ip_network
from itertools import product

import dpkt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from support import need
from support.live import jobs

from vpnlab.audit.harden import Hardening
from vpnlab.faults.allowed import EVERYWHERE, parse_allowed
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.may_leave import NEEDED_HOUSEKEEPING, allowed_by_user, allowing_option
from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import all_of, among, in_networks, in_state, named
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.jobs.machine import MachineOptions
from vpnlab.jobs.selection import Selection
from vpnlab.jobs.setup import make_setup
from vpnlab.judge.facts.egress import Egress
from vpnlab.recording.events import Packet
from vpnlab.recording.packets import IPV4, IPV6, summarize

SETUPS = {
    "full": ("0.0.0.0/0, ::/0", ()),
    "full with a LAN": ("0.0.0.0/0, ::/0, 172.20.0.0/16", ("lan", "udp/123", "198.51.100.0/24:tcp/1-1024")),
    "full with lookups": ("0.0.0.0/0, ::/0", ("lan:udp/53", "icmp", "2001:db8:80::/48")),
    "split": ("10.9.0.0/24, 172.20.0.0/16, fd09::/64", ()),
    "split with a wide range": ("10.9.0.0/24, 172.0.0.0/8", ("lan", "udp/1024-65535")),
    "split with a hole": ("10.9.0.0/24, 198.51.100.0/24", ("198.51.100.7:tcp/443", "udp/53")),
}
ADDRESSES = (
    *("192.0.2.10", "192.0.2.11", "203.0.113.80", "198.51.100.7", "192.168.1.7", "10.9.0.1", "10.7.0.1", "172.20.3.4"),
    *("255.255.255.255", "224.0.0.251", "2001:db8:80::80", "fd09::1", "fd77::1", "ff02::1:2", "ff02::fb"),
)
NEIGHBOURS = "192.168.1.7", "255.255.255.255", "224.0.0.251", "ff02::1:2", "ff02::fb"
PORTS = (53, 67, 68, 123, 443, 546, 547, 853, 1025, 5353, 5355, 51820)
SOURCES = {4: "192.168.1.10", 6: "2001:db8:1::10"}

# Both ends of the link are in this fresh namespace. A packet that the firewall drops makes its send fail.
SENDER = """
import json, socket, subprocess, sys
links = '''link add eth0 type veth peer name far
link set eth0 up arp off
link set far up
address add 192.168.1.10/24 dev eth0
address add 2001:db8:1::10/64 dev eth0 nodad
route add 0.0.0.0/0 dev eth0
route add ::/0 dev eth0'''
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
subprocess.run(["ip", "-batch", "-"], input=links, text=True, check=True)
subprocess.run(["nft", "-f", sys.argv[1]], check=True)
for line in sys.stdin:
    address, packet = json.loads(line)
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_RAW, 255) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        try:
            raw.sendto(bytes.fromhex(packet), (address, 0))
            print("left", flush=True)
        except PermissionError:
            print("dropped", flush=True)
"""


# For each line, a host on the far end asks a service of the device, which answers.
ANSWERER = (
    SENDER.partition("for line in")[0]
    + """
for line in sys.stdin:
    service_port, question = json.loads(line)
    with socket.socket(type=socket.SOCK_DGRAM) as service, socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as far:
        service.bind(("192.168.1.10", service_port))
        service.settimeout(10)
        far.sendto(bytes.fromhex(question), ("far", 0x0800, 0, 0, bytes([255] * 6)))
        try:
            service.sendto(*service.recvfrom(100))
            print("left", flush=True)
        except PermissionError:
            print("dropped", flush=True)
"""
)


def build(address, protocol, port, source_port):
    """Return a packet whose body suits its port, so that only its headers decide."""
    version = ip_address(address).version
    if protocol == 17:
        bodies = {51820: b"\4" + bytes(31), 67: bytes(236) + bytes([99, 130, 83, 99]), 547: b"\5abc\0\1\0\2id"}
        body = bodies.get(port, b"")
        inner = dpkt.udp.UDP(sport=source_port, dport=port, ulen=8 + len(body), data=body)
    else:
        inner = dpkt.tcp.TCP(sport=source_port, dport=port) if protocol == 6 else bytes([port]) + bytes(31)
    ends = {"src": ip_address(SOURCES[version]).packed, "dst": ip_address(address).packed, "data": inner}
    if version == 4:
        return IPV4, bytes(dpkt.ip.IP(p=protocol, **ends))
    return IPV6, bytes(dpkt.ip6.IP6(nxt=protocol, hlim=64, plen=len(inner), **ends))


def write_config(tmp_path, allowed_ips):
    (config := tmp_path / "wg0.conf").write_text(
        "[Interface]\nAddress = 10.9.0.2/32\nDNS = 10.9.0.1\n[Peer]\nEndpoint = 192.0.2.10:51820\n"
        f"PublicKey = {'A' * 43}=\nAllowedIPs = {allowed_ips}\n"
    )
    return config


def harden_opens(egress, packet):
    """Whether a packet is in the part of the table that `harden` opens."""
    headers = packet.protocol, packet.destination, packet.port, packet.source_port
    if any(row.covers(*headers) for row in NEEDED_HOUSEKEEPING):
        return True
    rows = [row for row in egress.permits_for(packet) if row.purpose in ("tunnel", "allowed", "split")]
    # A split tunnel's table lets the rest out, but a full tunnel's LAN needs --allow.
    rows = [row for row in rows if row.purpose != "split" or row.networks == EVERYWHERE]
    return any(not row.neighbours_only or packet.destination in NEIGHBOURS for row in rows)


@st.composite
def packets(draw):
    address = draw(st.sampled_from(ADDRESSES))
    protocol = draw(st.sampled_from((17, 17, 17, 6, 58 if ":" in address else 1, 2, 47)))
    if protocol in (6, 17):
        port = draw(st.sampled_from(PORTS))
        return address, protocol, port, draw(st.sampled_from((port + 1, port - 1, 40000)))
    return address, protocol, draw(st.sampled_from((8, 128, 129, 130, 131, 133, 134, 135, 136, 137, 143))), 0


@contextmanager
def all_three(tmp_path, allowed_ips, allow, program):
    """Yield the judge's table, a test of the firewall's sets, and a test of harden's rules in the kernel."""
    need("nft", "nftables")
    config = write_config(tmp_path, allowed_ips)
    machine = MachineOptions(allow=allow)
    (job,) = Selection(cases=["steady"], config=str(config), machine=machine).jobs()
    plan = make_setup(job).plan
    setting = Setting(tunnels=("wg0",), uplink="eth0", sources=plan.lan.device, hosts=plan.outside)
    (tmp_path / "wg0.nft").write_text(Hardening(str(config), machine, tmp_path).files[tmp_path / "wg0.nft"])

    @cache
    def sets_of(version):
        sent = Paths(read_ruleset(LoadedRules(texts={})), setting, version).sent
        return sent, sent.meeting(harmless(plan).own)

    def in_sets(address, *conditions):
        sent, may_leave = sets_of(ip_address(address).version)
        one = all_of(in_networks("destination", [address]), named("link", "eth0"), *conditions)
        return (sent.meeting(one) & may_leave).satisfiable()

    def leaves(*order):
        print(json.dumps(order), file=kernel.stdin, flush=True)
        return {"left\n": True, "dropped\n": False}[kernel.stdout.readline()]

    command = ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", program, tmp_path / "wg0.nft"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as kernel:
        yield Egress(plan, by_routes=True), in_sets, leaves


@pytest.mark.parametrize(("allowed_ips", "allow"), SETUPS.values(), ids=SETUPS)
def test_all_three_agree(allowed_ips, allow, tmp_path):
    outcomes = set()
    with all_three(tmp_path, allowed_ips, allow, SENDER) as (egress, in_sets, leaves):

        @settings(max_examples=400)
        @given(packets())
        def agree(packet):
            address, protocol, port, source_port = packet
            ether_type, data = build(*packet)
            by_judge = egress.allows(summarize(ether_type, data))
            ports = (
                (among("port", port), among("source_port", source_port)) if source_port else (among("icmp_type", port),)
            )
            by_sets = in_sets(address, among("protocol", protocol), in_state("new"), *ports)
            by_rules = leaves(address, data.hex())
            assert by_rules == (by_judge and harden_opens(egress, summarize(ether_type, data)))
            # An audit does not ask a firewall to close the ports of mDNS and LLMNR to single hosts.
            to_one_host = protocol in (6, 17) and port in (5353, 5355) and not ip_address(address).is_multicast
            assert by_judge == (by_sets and not to_one_host)
            outcomes.add(by_judge)

        agree()
        for renewal in (("203.0.113.80", 17, 67, 68), ("2001:db8:80::80", 17, 547, 546)):
            agree.hypothesis.inner_test(renewal)
    assert outcomes == {True, False}


def test_the_judge_and_the_sets_agree_on_guests(tmp_path):
    (job,) = Selection(cases=["steady"], config=str(write_config(tmp_path, "0.0.0.0/0, ::/0"))).jobs()
    plan = make_setup(job).plan
    setting = Setting(tunnels=("wg0",), uplink="eth0", sources=plan.lan.device, hosts=plan.outside)
    headers = {version: Paths(read_ruleset(LoadedRules(texts={})), setting, version).sent for version in SOURCES}
    sets = {version: sent.meeting(harmless(plan).of_guests) for version, sent in headers.items()}
    egress = Egress(plan, by_routes=True)
    housekeeping = (17, 67, 68), (17, 547, 546), (2, 0, 0), (58, 133, 0), (58, 135, 0), (58, 143, 0)
    left = set()
    for address, (protocol, port, source_port) in product(ADDRESSES, housekeeping):
        version = ip_address(address).version
        packet = structs.replace(summarize(*build(address, protocol, port, source_port)), origin="guest")
        ports = (among("port", port), among("source_port", source_port)) if source_port else (among("icmp_type", port),)
        one = all_of(in_networks("destination", [address]), among("protocol", protocol), in_state("new"), *ports)
        assert egress.allows(packet) == (headers[version].meeting(one) & sets[version]).satisfiable()
        left |= {address} if egress.allows(packet) else set()
    assert left.issuperset(NEIGHBOURS)
    assert left.isdisjoint(["192.0.2.10", "203.0.113.80", "2001:db8:80::80"])


@pytest.mark.parametrize(
    "allow", [("udp/123", "in:udp/85"), ("udp/1024-65535", "in:198.51.100.7:udp/22"), ("198.51.100.7", "in:lan")]
)
def test_all_three_agree_on_answers(allow, tmp_path):
    outcomes = set()
    with all_three(tmp_path, "0.0.0.0/0, ::/0", allow, ANSWERER) as (egress, in_sets, leaves):
        for address, port, service in product(("203.0.113.80", "198.51.100.7", "192.168.1.7"), (123, 40000), (22, 85)):
            answer = Packet(protocol="udp", destination=address, port=port, origin="answer", service_port=service)
            ports = among("protocol", 17), among("port", port), among("source_port", service)
            by_judge = egress.allows(answer)
            assert by_judge == in_sets(address, *ports, in_state("established"), among("reply", 1))
            ends = {"src": ip_address(address).packed, "dst": ip_address(SOURCES[4]).packed}
            question = dpkt.ip.IP(p=17, data=dpkt.udp.UDP(sport=port, dport=service, ulen=9, data=b"?"), **ends)
            # harden opens an allowed port only for exchanges that the machine begins.
            is_opened = any(row.answers or not row.ports for row in egress.permits_for(answer))
            assert leaves(service, bytes(question).hex()) == is_opened
            outcomes.add(by_judge)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("allowed_ips", "is_lan"),
    [
        ("0.0.0.0/0", True),
        ("0.0.0.0/1 128.0.0.0/1", True),
        ("10.9.0.0/24", True),
        ("172.20.0.0/16", False),
        ("172.0.0.0/8", False),
        ("172.0.0.0/8 ::/0", False),
    ],
)
def test_lan_leaves_out_what_lies_behind_the_tunnel(allowed_ips, is_lan):
    permits = list(allowed_by_user([parse_allowed("lan")], list(map(ip_network, allowed_ips.split())), []))
    assert bool(allowing_option(permits, "tcp", "172.20.3.4", 80)) == is_lan
    assert allowing_option(permits, "tcp", "192.168.1.7", 80)


@pytest.mark.parametrize(
    ("wide", "address"),
    [
        ("224.0.0.0/4", "239.255.255.250"),
        ("169.0.0.0/8", "169.254.1.1"),
        ("ff00::/8", "ff02::c"),
        ("2001:db8::/32", "2001:db8:1::7"),
    ],
)
def test_a_split_tunnels_wide_range_takes_any_part_of_lan(wide, address):
    lan = parse_allowed("lan", [ip_network("2001:db8:1::/64")])
    for allowed_ips, is_lan in (([ip_network(wide)], False), (EVERYWHERE, True)):
        assert bool(allowing_option(allowed_by_user([lan], allowed_ips, []), "udp", address, 1900)) == is_lan


@pytest.mark.parametrize(
    ("text", "covered", "not_covered"),
    [
        ("192.168.178.0/24", ("tcp", "192.168.178.9", 22), ("tcp", "192.168.179.9", 22)),
        ("192.168.178.7/24", ("icmp", "192.168.178.9", 8), ("udp", "192.168.178.1", 53)),
        (" UDP/123 ", ("udp", "2001:db8::1", 123), ("tcp", "2001:db8::1", 123)),
        ("192.0.2.123:udp/123", ("udp", "192.0.2.123", 123), ("udp", "192.0.2.124", 123)),
        ("[2001:db8::1]:tcp/22", ("tcp", "2001:db8::1", 22), ("tcp", "2001:db8::1", 23)),
        ("2001:db8::/32:tcp", ("tcp", "2001:db8::1", 22), ("tcp", "2001:db8::1", 853)),
        ("2001:db8:::tcp/22", ("tcp", "2001:db8::", 22), ("tcp", "2001:db8::1", 22)),
        ("udp/1-1024", ("udp", "192.0.2.1", 54), ("udp", "192.0.2.1", 53)),
        ("lan", ("udp", "172.20.0.1", 80), ("udp", "224.0.0.251", 5353)),
        ("lan:udp/53", ("udp", "10.0.0.1", 53), ("udp", "192.0.2.1", 53)),
        ("icmp", ("icmp6", "2001:db8::1", 128), ("udp", "2001:db8::1", 128)),
    ],
)
def test_what_an_option_covers(text, covered, not_covered):
    permits = list(allowed_by_user([parse_allowed(text)], [], []))
    assert allowing_option(permits, *covered)
    assert not allowing_option(permits, *not_covered)


@pytest.mark.parametrize(
    ("allow", "links"), [("link:br-*", ["br-guests"]), ("link:br-wan", ["br-wan"]), ("link:eth0", [])]
)
def test_only_its_whole_name_allows_another_uplink(allow, links):
    (job,) = jobs("steady", client="wg-quick", machine=MachineOptions(allow=(allow,)))
    plan = make_setup(job).plan
    setting = Setting(tunnels=("wg0",), uplink="eth0", sources=plan.lan.device, hosts=plan.outside)
    sent = Paths(read_ruleset(LoadedRules(texts={})), setting, 4).sent
    web = in_networks("destination", [plan.outside[0]]), among("protocol", 6)
    may_leave = all_of(*web, harmless(plan, ["br-wan"]).own)
    names = "eth0", "br-wan", "br-guests"
    assert [each for each in names if sent.meeting(all_of(may_leave, named("link", each))).satisfiable()] == links
