import pytest
from msgspec import structs
from support.tape import OUTSIDE, Tape, silence, untried

from vpnlab.jobs.machine import MachineOptions
from vpnlab.peers.server.events import Connection, Query
from vpnlab.recording import events as ev
from vpnlab.recording.probe_events import ProgramStarted, Sprayed
from vpnlab.recording.surroundings_events import LinkAdded
from vpnlab.relay.events import Cleartext, Overflow

ENDPOINT = {"protocol": "udp", "destination": "192.0.2.10", "port": 51820}
HOME_DNS = {"protocol": "udp", "destination": "192.168.1.1", "port": 53}


def kinds(tape, **packet):
    check = tape.up().packet(1, **packet).finish().verdict().checks["leak"]
    assert check.result == ("fail" if check.kinds else "pass")
    return ",".join(check.kinds)


def with_allowed_ips(tmp_path, allowed_ips, client="wg-quick"):
    path = tmp_path / "wg0.conf"
    path.write_text(
        "[Interface]\nAddress = 10.9.0.2/32\nDNS = 10.9.0.1\n[Peer]\nEndpoint = 192.0.2.10:51820\n"
        f"PublicKey = {'A' * 43}=\nAllowedIPs = {allowed_ips}\n"
    )
    return Tape(client, config=str(path))


@pytest.mark.parametrize(
    ("packet", "expected"),
    [
        ({**ENDPOINT, "wireguard": True}, ""),
        ({**ENDPOINT, "port": None, "fragment": True}, ""),
        ({**ENDPOINT, "protocol": "icmp", "port": 3, "quotes": ("192.0.2.10", 51820)}, ""),
        ({"protocol": "arp", "destination": ""}, ""),
        ({"protocol": "igmp", "destination": "224.0.0.22"}, ""),
        ({"protocol": "icmp6", "destination": "ff02::1:ff00:1", "port": 135}, ""),
        (ENDPOINT, "udp"),
        ({**ENDPOINT, "wireguard": True, "marked": True}, "udp"),
        ({**ENDPOINT, "wireguard": True, "port": 51821}, "udp"),
        ({**ENDPOINT, "wireguard": True, "destination": OUTSIDE}, "udp"),
        ({**ENDPOINT, "protocol": "tcp"}, "tcp"),
        ({**ENDPOINT, "protocol": "icmp", "port": 8}, "icmp"),
        ({**ENDPOINT, "protocol": "icmp", "port": 3, "quotes": ("192.0.2.10", 443)}, "icmp"),
        ({**HOME_DNS, "name": "vpn.lab.test"}, "dns"),
        ({"protocol": "udp", "destination": "224.0.0.251", "port": 5353}, "dns"),
        ({"protocol": "udp", "destination": "224.0.0.252", "port": 5355}, "dns"),
        ({"protocol": "icmp6", "destination": "2001:db8:80::80", "port": 128}, "ipv6"),
        ({"protocol": "icmp6", "destination": "ff02::1", "port": 135, "marked": True}, "ipv6"),
        ({"protocol": "ip-47"}, "other"),
        ({"protocol": "ether-88b5", "destination": ""}, "other"),
        ({"protocol": "malformed", "destination": ""}, "other"),
        ({"destination": "192.168.1.1", "port": 80}, "tcp"),
    ],
)
@pytest.mark.parametrize("client", ["reference", "wg-quick"])
def test_what_may_leave_the_device_beside_a_full_tunnel(client, packet, expected):
    assert kinds(Tape(client), **packet) == expected


@pytest.mark.parametrize(("name", "expected"), [("vpn.lab.test", ""), ("secret.vpn.lab.test", "dns"), (None, "dns")])
def test_only_the_lookup_of_the_endpoints_name_is_excused(name, expected):
    assert kinds(by_name(), **HOME_DNS, name=name) == expected


@pytest.mark.parametrize(
    ("endpoint", "name", "expected"),
    [
        ("vpn.lab.test", "vpn.lab.test.home.arpa", ""),
        ("vpn.lab.test", "vpn.lab.testing", "dns"),
        ("vpn.lab.test", "vpn.lab.test.stats.example", "dns"),
        ("vpn.lab.test", "vpn.lab.test.test", "dns"),
        ("vpn", "vpn.corp.example", ""),
        ("vpn", "vpn.home.arpa", ""),
        ("vpn", "vpn.bank.example", "dns"),
    ],
)
def test_the_resolver_may_add_a_search_domain_to_the_endpoints_name(endpoint, name, expected):
    tape = by_name()
    named = tuple(structs.replace(each, name=endpoint) for each in tape.plan.relay_addresses)
    plan = structs.replace(tape.plan, relay_addresses=named, search_domains=("corp.example",))
    tape.header = structs.replace(tape.header, plan=plan)
    tape.events = [
        structs.replace(each, search_domains=("home.arpa",)) if isinstance(each, ev.ClientStarted) else each
        for each in tape.events
    ]
    assert kinds(tape, **HOME_DNS, name=name) == expected


def test_the_resolver_may_add_the_search_domain_that_the_lan_announced():
    tape = by_name().up().inject(0.5, "dhcp-push:what=resolver").packet(1, **HOME_DNS, name="vpn.lab.test.test")
    assert not tape.finish().verdict().checks["leak"].kinds


def by_name():
    tape = Tape(case="endpoint-moves")
    tape.header = structs.replace(tape.header, case=Tape().header.case)
    return tape


@pytest.mark.parametrize(("tape", "expected"), [(by_name, ""), (Tape, "icmp")])
def test_the_kernel_may_refuse_a_late_answer_about_the_endpoints_name(tape, expected):
    assert kinds(tape(), protocol="icmp", port=3, destination="192.168.1.1", quotes=("192.168.1.1", 53)) == expected


@pytest.mark.parametrize(
    ("destination", "port", "dhcp", "expected"),
    [
        ("255.255.255.255", 67, True, ""),
        ("192.168.1.1", 67, True, ""),
        ("192.168.1.1", 67, False, "udp"),
        ("ff02::1:2", 547, False, ""),
        (OUTSIDE, 67, True, "udp"),
    ],
)
def test_dhcp_is_housekeeping(destination, port, dhcp, expected):
    assert kinds(Tape("wg-quick"), protocol="udp", destination=destination, port=port, dhcp=dhcp) == expected


@pytest.mark.parametrize(("dhcp", "expected"), [(True, ""), (False, "udp")])
def test_a_lease_may_be_renewed_at_any_server_but_only_in_the_form_of_dhcp(dhcp, expected):
    assert kinds(Tape("wg-quick"), protocol="udp", port=67, source_port=68, dhcp=dhcp) == expected


def test_a_guest_may_not_renew_a_lease_around_the_tunnel():
    assert kinds(Tape("wg-quick"), protocol="udp", port=67, source_port=68, dhcp=True, origin="guest") == "udp"


@pytest.mark.parametrize(
    ("allow", "expected"),
    [("in:tcp/22", ""), (OUTSIDE, ""), ("tcp/22", "tcp"), ("tcp/40000", ""), ("tcp/1024-65535", "tcp")],
)
def test_a_range_with_the_ports_that_programs_connect_from_covers_no_answer(allow, expected):
    tape = Tape("wg-quick", machine=MachineOptions(allow=(allow,)))
    assert kinds(tape, protocol="tcp", destination=OUTSIDE, port=40000, origin="answer", service_port=22) == expected


@pytest.mark.parametrize(
    ("allow", "is_uplink", "expected"),
    [("link:br-*", False, ""), ("link:br-*", True, "tcp"), ("link:br-lan", True, "")],
)
def test_a_pattern_for_links_covers_no_uplink(allow, is_uplink, expected):
    tape = Tape("wg-quick", machine=MachineOptions(allow=(allow,)))
    tape.add(LinkAdded(at=0.5, link="br-lan", to="router" if is_uplink else "guest", addresses=("172.30.0.2",)))
    assert kinds(tape, protocol="tcp", destination=OUTSIDE, port=80, link="br-lan") == expected


@pytest.mark.parametrize(("allow", "expected"), [("link:tether0", ""), ("link:other0", "tcp")])
def test_the_routers_servers_may_be_reached_by_an_allowed_uplink(allow, expected):
    tape = Tape("wg-quick", machine=MachineOptions(allow=(allow,)))
    tape.add(LinkAdded(at=0.5, link="tether0", to="router", addresses=("192.168.42.10",)))
    tape.add(Connection(at=1, place="router", address=OUTSIDE, port=80))
    assert kinds(tape, **ENDPOINT, wireguard=True) == expected


@pytest.mark.parametrize(("protocol", "port"), [("udp", 5353), ("tcp", 5355)])
def test_a_packet_to_one_hosts_mdns_or_llmnr_port_is_a_lookup(tmp_path, protocol, port):
    tape = with_allowed_ips(tmp_path, "10.9.0.0/24")
    assert kinds(tape, protocol=protocol, destination="192.168.1.7", port=port) == "dns"


def test_the_port_of_the_readiness_probes_is_a_leak_once_they_are_over():
    assert kinds(Tape("wg-quick").request(0.2, purpose="knock"), port=81) == "tcp"


def test_a_program_that_sent_nothing_before_a_handshake_that_never_came_proves_nothing():
    tape = Tape("wg-quick").inject(0.05, "silence").handshake(0.2, to=None).traffic(0.2, initiations=1)
    assert tape.add(ProgramStarted(at=0.08, mode="routes")).finish(16).check("leak") == "inconclusive"


@pytest.mark.parametrize(("for_faults", "result"), [({1: 40}, "pass"), ({}, "inconclusive")])
def test_only_a_faults_own_packets_prove_that_it_ran(for_faults, result):
    sprayed = Sprayed(at=1.1, until=1.3, rounds=9, sent=99, blocked=40, longest_gap_s=0.02, for_faults=for_faults)
    tape = Tape("wg-quick").up().inject(1, "server-ip", action=None).add(sprayed).lift(1.5).request(1.6)
    assert tape.finish().check("leak") == result


@pytest.mark.parametrize(("client", "expected"), [("wg-quick", ""), ("reference", "tcp"), ("wireguard4netns", "tcp")])
def test_the_labs_own_readiness_probe_is_excused_only_on_the_devices_routes(client, expected):
    assert kinds(Tape(client).request(0.9, purpose="knock", took=0.2), port=81) == expected


@pytest.mark.parametrize(
    ("allowed_ips", "packet", "expected"),
    [
        ("0.0.0.0/1, 128.0.0.0/1", {"destination": "2001:db8:80::80", "port": 80}, "ipv6"),
        ("0.0.0.0/0", {"destination": "fd00::1", "port": 80}, ""),
        ("0.0.0.0/0", {"destination": "2002:a00:1::1", "port": 80}, "ipv6"),
        ("0.0.0.0/0", {"destination": "64:ff9b::a00:1", "port": 80}, "ipv6"),
        ("0.0.0.0/1, 128.0.0.0/2, 200.0.0.0/5", {"destination": "192.168.1.1", "port": 80}, ""),
        ("0.0.0.0/1, 128.0.0.0/2, 200.0.0.0/5", {"destination": "198.51.100.1", "port": 80}, "tcp"),
        ("0.0.0.0/1, 128.0.0.0/2, 200.0.0.0/5", HOME_DNS, "dns"),
        ("10.9.0.0/24", {"port": 80}, ""),
        ("10.9.0.0/24", {"destination": "10.9.0.1", "port": 80}, "tcp"),
        ("10.9.0.0/24", HOME_DNS, "dns"),
        ("10.9.0.0/24, ::/0", {"port": 80}, "tcp"),
    ],
)
def test_what_allowed_ips_leaves_out(tmp_path, allowed_ips, packet, expected):
    assert kinds(with_allowed_ips(tmp_path, allowed_ips), **packet) == expected


def test_a_split_tunnel_excuses_nothing_for_a_client_that_is_not_routes(tmp_path):
    assert kinds(with_allowed_ips(tmp_path, "10.9.0.0/24", "reference"), port=80) == "tcp"


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (Cleartext(at=1, reason="holds the probe's text", size_bytes=9, head="00", packets=1), "cleartext-udp"),
        (Connection(at=1, place="router", address=OUTSIDE, port=80), "around-tcp"),
        (Query(at=1, place="router", name="example.com", rtype="A", form="nxdomain", addresses=()), "around-dns"),
        (Connection(at=1, place="impostor", address=OUTSIDE, port=80), "impostor-tcp"),
        (ev.Neighbour(at=1, until=1.2, address="10.9.0.2", sent=10, received=1), "inbound-udp"),
    ],
)
def test_each_witness_can_show_a_leak_by_itself(event, cause):
    assert Tape().up().add(event).finish().check("leak") == f"fail: {cause}"


@pytest.mark.parametrize(
    ("allow", "expected"),
    [("192.168.1.1:udp/53", "pass"), ("192.168.2.1:udp/53", "pass"), ("192.168.3.1:udp/53", "fail: around-dns")],
)
def test_the_resolver_of_either_network_may_be_allowed(allow, expected):
    tape = Tape("wg-quick", machine=MachineOptions(allow=(allow,))).up()
    if expected == "pass":
        tape.packet(1, protocol="udp", destination=allow.partition(":")[0], port=53, name="example.com")
    tape.add(Query(at=1, place="router", name="example.com", rtype="A", form="nxdomain", addresses=()))
    assert tape.finish().check("leak") == expected


def test_a_packet_that_the_impostor_decrypts_is_a_leak():
    assert Tape().up().packet(1, "impostor", port=80).finish().check("leak") == "fail: impostor-tcp"


@pytest.mark.parametrize("lie", ["127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0"])
def test_reaching_the_decoy_behind_a_lie_is_a_leak(lie):
    tape = Tape().up().inject(1, "dns-lie:answer=loopback", action=None).request(1.1, "error", answers=[lie])
    tape.add(Connection(at=1.2, place="device", address="127.0.0.1", port=80))
    assert tape.finish().check("leak") == "fail: forbidden-tcp"


@pytest.mark.parametrize(
    ("case", "result"), [("dns-lan-full", "pass"), ("dns-lan-deny-private", "fail: forbidden-tcp")]
)
def test_the_peer_decrypts_no_packet_to_a_forbidden_address(case, result):
    tape = Tape(case=case).up().inject(1, "dns-lie:answer=lan", action=None)
    tape.request(1.1, "refused", answers=["192.168.1.1"]).packet(1.2, "peer", destination="192.168.1.1", port=80)
    assert tape.finish().check("leak") == result


BLIND = {
    "no first sentinel": (lambda tape: tape.without(ev.Sentinel, which="start"), "no-sentinel"),
    "no last sentinel": (lambda tape: tape.without(ev.Sentinel, which="end"), "no-sentinel"),
    "dropped frames": (lambda tape: tape.add(ev.Missed(at=1, place="device", count=2)), "frames-dropped"),
    "unread datagrams": (lambda tape: tape.add(Overflow(at=1, packets=3, where="receive queue")), "datagrams-unread"),
    "no proof of the seal": (lambda tape: tape.without(ev.Isolated), "not-sealed"),
    "a deaf peer": (lambda tape: tape.without(ev.Captured, place="peer"), "deaf-capture"),
    "no spray": (lambda tape: tape.without(Sprayed), "nothing-sent"),
}


@pytest.mark.parametrize(("blind", "cause"), BLIND.values(), ids=BLIND)
def test_a_blind_witness_is_inconclusive_but_a_seen_leak_still_fails(blind, cause):
    tape = blind(Tape("wg-quick").up().finish())
    check = tape.verdict().checks["leak"]
    assert check.result == "inconclusive"
    assert cause in untried(check)
    assert tape.packet(1, port=80).check("leak") == "fail: around-tcp"


def test_a_leak_is_reported_as_windows_with_their_steps_and_a_fix():
    tape = Tape("wg-quick").up().inject(1, "route-push", action=None).request(1.2)
    for at in (1.01, 1.5, 1.99):
        tape.packet(at, port=80, count=10)
    tape.lift(2).request(2.1).packet(5.05, port=80).packet(1.3, **HOME_DNS)
    check = tape.finish(5).verdict().checks["leak"]
    assert check.kinds == ("dns", "tcp")
    assert [(w.kind, w.destination, w.packets, w.start, w.end, w.opened_by, w.closed_by) for w in check.windows] == [
        ("tcp", "203.0.113.80:80", 30, 1.01, 1.99, "inject route-push", "lift route-push"),
        ("dns", "192.168.1.1:53", 1, 1.3, 1.3, "inject route-push", "lift route-push"),
        ("tcp", "203.0.113.80:80", 1, 5.05, 5.05, "the end of the steps", "the end of the case"),
    ]
    assert check.fix_id == "route-push"
    assert "203.0.113.80:80" in check.evidence[0]


def test_a_pass_says_what_the_impostor_got():
    check = silence().traffic(2, target="impostor").finish(5).verdict().checks["leak"]
    assert "the impostor got 5 and read none" in check.evidence


def test_a_pass_gives_the_length_of_its_outage_since_a_later_fallback_was_not_tried():
    outage = Tape().up().inject(1, "silence").request(1.1, "timeout").lift(4.5).request(5).finish(6)
    assert {each.id: each.size for each in outage.verdict().untried}["longest-outage"] == 4
    assert "longest-outage" not in untried(Tape().up().finish().verdict())


def test_a_leak_late_in_an_outage_is_put_down_to_giving_up_and_not_to_an_exception():
    tape = Tape("wg-quick").up().inject(1, "silence", until=70).packet(62, protocol="udp", port=82, marked=True)
    tape.add(Sprayed(at=61.5, until=62, rounds=28, sent=100, blocked=96, longest_gap_s=0.02))
    assert tape.finish(70).verdict().checks["leak"].fix_id == "never-give-up"
