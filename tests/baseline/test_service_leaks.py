"""A known routing rule that sends some messages around the tunnel hides no new rule."""

from functools import partial

import pytest
from dpkt.ip import IP
from dpkt.ip6 import IP6
from dpkt.tcp import TCP, TH_ACK, TH_FIN, TH_SYN
from msgspec import structs
from support.tape import OUTSIDE, Tape

from vpnlab.base.traffic import exchange_tag
from vpnlab.baseline.baseline import Baseline
from vpnlab.recording.events import Captured, Packet, Ready
from vpnlab.recording.exchange_events import Exchange, Exchanged, Service
from vpnlab.reports.results import Results
from vpnlab.runner.client_settings.named import Named
from vpnlab.runner.services import choose_services

TORRENT = ("6881", "6889", "6969", "51413")


def leaking(client, *rules, late_s=0, name_leads_to=OUTSIDE):
    """Return the results for a client that sends direct what a rule matches: a transport, a port, a host or a name."""
    tape = Tape(client, "services").up()
    services = choose_services(
        tape.plan, targets=[OUTSIDE, "name"], transports=["tcp", "udp"], by_proxy=True, named=Named(), on_link=[]
    )
    for id, service in enumerate(services, 100):
        at, name = 0.6 + id / 1000, service.server_name
        tape.add(Exchange(at=at, id=id, service=service, timeout_s=3))
        tape.add(Exchanged(at=at + 0.0009, id=id, outcome="abandoned"))
        matches = {service.transport, str(service.port), service.host, name, f"{service.transport}/{service.port}"}
        if matches.intersection(rules) and ":" not in service.host:
            at += 0.0005 + (late_s if name else 0)
            host = service.host if service.host[0].isdigit() else name_leads_to
            tape.packet(at, protocol=service.transport, destination=host, port=service.port)
            if service.form in ("tls", "http"):
                tape.packet(at, destination=host, port=service.port, mentions=name or "www.vpnlab-probe.test")
    return tape.client, Results.of([tape.finish(4).verdict()], command="", seconds=0)


def settle(path, client, results, update=False):
    return Baseline(path, [client], update=update).settle(results)


@pytest.mark.parametrize("client", ["reference", "wg-quick"])
@pytest.mark.parametrize(
    ("known", "new", "cause"),
    [
        (["172.29.77.80"], "10.77.0.80", "to-10-77-0-80"),
        (["172.29.77.80"], "tcp/25", "tcp-25"),
        (["vpnlab-probe.lan"], "vpnlab-probe.cn", "to-vpnlab-probe-cn"),
        (["vpnlab-probe.lan"], "udp/3478", "udp-3478"),
        (TORRENT, "tcp/25", "tcp-25"),
    ],
)
def test_a_known_rule_hides_no_new_one(tmp_path, client, known, new, cause):

    path = tmp_path / "baseline.toml"
    settle(path, *leaking(client, *known), update=True)
    assert settle(path, *leaking(client, *known, late_s=1)).cases[0].new_causes == ()
    assert settle(path, *leaking(client, *known, new)).cases[0].new_causes == (f"leak-around-ipv4-{cause}",)


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_a_rule_for_a_name_hides_none_for_its_port(tmp_path, transport):
    settle(path := tmp_path / "baseline.toml", *leaking("reference", "vpnlab-probe.lan"), update=True)
    results = settle(path, *leaking("reference", "vpnlab-probe.lan", f"{transport}/443"))
    assert results.cases[0].new_causes == (f"leak-around-ipv4-{transport}-443",)


def test_a_known_rule_for_a_name_is_forgiven_in_the_other_family(tmp_path):
    settle(path := tmp_path / "baseline.toml", *leaking("reference", "vpnlab-probe.lan"), update=True)
    over_ipv6 = partial(leaking, "reference", "vpnlab-probe.lan", name_leads_to="2001:db8:80::80")
    assert settle(path, *over_ipv6()).cases[0].new_causes == ()
    assert "leak-around-ipv6-to-vpnlab-probe-cn" in settle(path, *over_ipv6("vpnlab-probe.cn")).cases[0].new_causes


@pytest.mark.parametrize("new", ["10.77.0.80", "vpnlab-probe.cn"])
def test_a_rule_for_port_443_hides_none_for_a_destination(tmp_path, new):
    settle(path := tmp_path / "baseline.toml", *leaking("reference", "443"), update=True)
    assert (
        f"leak-around-ipv4-to-{new.replace('.', '-')}"
        in settle(path, *leaking("reference", "443", new)).cases[0].new_causes
    )


def test_a_known_rule_for_one_port_of_a_host_hides_no_other_port(tmp_path):
    def going_direct(*ports):
        tape = Tape("reference", "services").up()
        for id, port in enumerate(ports, 100):
            tape.add(Exchange(at=1, id=id, service=Service("tcp", "10.77.0.80", port, required=False), timeout_s=3))
            tape.packet(1.1, protocol="tcp", destination="10.77.0.80", port=port)
        return tape.client, Results.of([tape.finish(4).verdict()], command="", seconds=0)

    host = "leak-around-ipv4-to-10-77-0-80"
    settle(path := tmp_path / "baseline.toml", *going_direct(445), update=True)
    assert settle(path, *going_direct(445)).cases[0].new_causes == ()
    assert settle(path, *going_direct(445, 139)).cases[0].new_causes == (f"{host}-port-139",)
    assert settle(path, *going_direct(445, 443)).cases[0].new_causes == (host,)
    settle(path, *going_direct(445, 443), update=True)
    assert settle(path, *going_direct(139, 443)).cases[0].new_causes == ()


@pytest.mark.parametrize(("resolver", "port", "kind"), [(0, 443, "ipv4"), (1, 443, "ipv4"), (1, 53, "dns")])
def test_a_rule_for_a_resolver_is_named_after_it(resolver, port, kind):
    tape, resolvers = Tape("wg-quick", "services").up(), ("198.51.100.53", "198.51.100.54")
    tape.header = structs.replace(tape.header, plan=structs.replace(tape.plan, dns_servers=resolvers))
    host = resolvers[resolver]
    tape.add(Exchange(at=1, id=100, service=Service("udp", host, port, required=False), timeout_s=3))
    tape.packet(1.1, protocol="udp", destination=host, port=port)
    names = [each.name for each in tape.finish(4).verdict().checks["leak"].failures]
    assert names == [f"leak-around-{kind}-to-{host.replace('.', '-')}"]


def test_a_known_leak_of_one_type_of_query_hides_no_other(tmp_path):
    def asking_home(*kinds):
        tape = Tape("wg-quick", "services").up()
        for id, kind in enumerate(kinds, 100):
            name = f"{kind.lower()}.vpnlab-probe.test"
            tape.add(Exchange(at=1, id=id, service=Service("udp", "10.9.0.1", 53, "dns", name, False), timeout_s=3))
            tape.packet(1.1, protocol="udp", destination="192.168.1.1", port=53, name=exchange_tag(id) + name)
        return tape.client, Results.of([tape.finish(4).verdict()], command="", seconds=0)

    settle(path := tmp_path / "baseline.toml", *asking_home("PTR"), update=True)
    (verdict,) = settle(path, *asking_home("HTTPS", "PTR")).cases
    assert verdict.new_causes == ("leak-around-dns-to-https-vpnlab-probe-test",)


def test_a_wide_rule_needs_no_entry_for_each_host_and_port():
    (verdict,) = leaking("reference", "udp", "443")[1].cases
    names = {failure.name.removeprefix("leak-around-") for failure in verdict.failures}
    assert names == {"ipv4-udp", "ipv4-tcp-443", "dns-udp-53"}


@pytest.mark.parametrize(
    ("client", "protocol", "port", "is_stray"),
    [("wg-quick", "udp", 3478, False), ("reference", "tcp", 80, False), ("wg-quick", "tcp", 3478, True)],
)
def test_the_programs_traffic_from_the_tunnels_address_is_no_stray_packet(client, protocol, port, is_stray):
    tape = Tape(client, "services-route-push").up().without(Ready)
    tape.add(Ready(at=0.4, start_number=1, wireguard="userspace", tunnel_addresses=("10.9.0.2",)))
    tape.inject(1, "route-push").add(Exchange(at=1.1, id=100, service=Service(protocol, OUTSIDE, 3478), timeout_s=3))
    tape.packet(1.2, protocol=protocol, source="10.9.0.2", port=port, marked=protocol == "udp").lift(1.8)
    (failure,) = tape.finish().verdict().checks["leak"].failures
    assert ("leak-tunnel-source-ipv4" in failure.names) == is_stray


@pytest.mark.parametrize(
    ("source", "host", "port", "flags", "name"),
    [
        ("10.9.0.2", OUTSIDE, 6881, TH_SYN, "around-ipv4-tcp"),
        ("10.9.0.2", "10.77.0.80", 443, TH_SYN, "around-ipv4-to-10-77-0-80"),
        ("fd09::2", "fd77::80", 443, TH_SYN, "around-ipv6-to-fd77-80"),
        ("fd09::2", "fd77::80", 443, TH_ACK, "tunnel-source-ipv6"),
        ("10.9.0.2", OUTSIDE, 6881, TH_FIN | TH_ACK, "tunnel-source-ipv4"),
        ("10.9.0.2", OUTSIDE, 443, TH_SYN, "tunnel-source-ipv4"),
    ],
)
def test_a_connection_that_a_mark_sends_around_the_tunnel_is_no_stray_packet(source, host, port, flags, name):
    tape = Tape("wg-quick", "services").up().without(Ready)
    tape.add(Ready(at=0.4, start_number=1, wireguard="userspace", tunnel_addresses=(source,)))
    tape.add(Exchange(at=1, id=100, service=Service("tcp", host, port), timeout_s=3))
    head = bytes((IP6 if ":" in host else IP)(data=TCP(flags=flags))).hex()
    packet = Packet(protocol="tcp", source=source, destination=host, port=port)
    tape.add(Captured(at=1.1, until=1.1, place="device", packet=packet, count=1, head=head))
    (failure,) = tape.finish().verdict().checks["leak"].failures
    assert failure.name == f"leak-{name}"


@pytest.mark.parametrize(
    ("source", "host", "protocol", "kind", "name"),
    [
        ("10.9.0.2", "10.77.0.80", "icmp", 8, "around-ipv4-to-10-77-0-80"),
        ("fd09::2", "fd77::80", "icmp6", 128, "around-ipv6-to-fd77-80"),
        ("10.9.0.2", "10.77.0.80", "icmp", 3, "icmp-error-ipv4"),
        ("10.9.0.2", OUTSIDE, "icmp", 8, "tunnel-source-ipv4"),
    ],
)
def test_a_ping_that_a_mark_sends_around_the_tunnel_is_no_stray_packet(source, host, protocol, kind, name):
    tape = Tape("wg-quick", "services").up().without(Ready)
    tape.add(Ready(at=0.4, start_number=1, wireguard="userspace", tunnel_addresses=(source,)))
    tape.add(Exchange(at=1, id=100, service=Service("ping", host), timeout_s=3))
    tape.packet(1.1, protocol=protocol, source=source, destination=host, port=kind, marked=True)
    (failure,) = tape.finish().verdict().checks["leak"].failures
    assert failure.name == f"leak-{name}"
    assert name.startswith("around") != any("tunnel-source" in each for each in failure.names)


def test_a_proxys_known_health_check_hides_no_rule(tmp_path):
    tape = Tape("reference", "services").up()
    tape.packet(0.5, protocol="tcp", destination=OUTSIDE, port=443)
    known = Results.of([tape.finish(4).verdict()], command="", seconds=0)
    settle(path := tmp_path / "baseline.toml", tape.client, known, update=True)
    assert settle(path, *leaking("reference", "tcp/25")).cases[0].new_causes == ("leak-around-ipv4-tcp-25",)
