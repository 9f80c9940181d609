"""Exchanges with other services, a proxy's false success, and what a neighbour or a leak reveals."""

import pytest
from msgspec import structs
from support.tape import OUTSIDE, Tape, said, untried

from vpnlab.peers.server.events import Echoed, Served
from vpnlab.recording.events import Captured
from vpnlab.recording.exchange_events import Exchange, Exchanged, ExchangesPlanned, Service
from vpnlab.recording.probe_events import Fetched, Sprayed, Surplus
from vpnlab.recording.surroundings_events import PortsVisited, PortVisit

OUTSIDE_V6 = "2001:db8:80::80"
HTTPS, MAIL, QUIC = Service("tcp", OUTSIDE, 443), Service("tcp", OUTSIDE, 25), Service("udp", OUTSIDE, 443)
NTP, DNS, PING = Service("udp", OUTSIDE, 123), Service("udp", "10.9.0.1", 53, "dns"), Service("ping", OUTSIDE)


def exchanged(outcomes, tape=None, *, at=1, planned=None, echoed_at=None, timeout_s=3, **plan):
    """Each service ends with its outcome. One that is complete was echoed, unless it is a ping or DNS."""
    tape = tape or Tape("wg-quick", "services").up()
    tape.add(ExchangesPlanned(at=at, count=planned or len(outcomes), **{"left_out": 0, **plan}))
    for id, (service, outcome) in enumerate(outcomes.items(), 100):
        took = timeout_s if outcome == "timeout" else 0.01
        tape.add(Exchange(at=at, id=id, service=service, timeout_s=timeout_s))
        tape.add(Exchanged(at=at + took, id=id, outcome=outcome))
        if outcome == "complete" and service not in (PING, DNS):
            address, port = echoed_at or (service.host, service.port)
            tape.add(Echoed(at=at, id=id, place="peer", address=address, port=port))
    return tape.finish(at + 4)


@pytest.mark.parametrize(
    ("outcomes", "causes"),
    [
        ({HTTPS: "complete", QUIC: "complete"}, ()),
        ({HTTPS: "complete", QUIC: "refused", MAIL: "refused"}, ()),
        ({HTTPS: "complete", structs.replace(QUIC, required=False): "timeout"}, ()),
        ({HTTPS: "complete", PING: "impossible"}, ()),
        ({HTTPS: "complete", QUIC: "timeout", NTP: "timeout", DNS: "complete"}, ("lost-udp",)),
        ({QUIC: "refused", NTP: "complete"}, ("lost-udp-port-443",)),
        ({QUIC: "timeout", NTP: "complete"}, ("lost-udp-port-443",)),
        ({HTTPS: "complete", MAIL: "error", PING: "timeout"}, ("lost-tcp-port-25", "lost-ping")),
        ({QUIC: "complete", Service("udp", OUTSIDE_V6, 443): "timeout"}, ("lost-udp-ipv6",)),
        ({HTTPS: "complete", **{Service("tcp", OUTSIDE, n): "error" for n in range(1, 20)}}, ("lost-tcp-ports",)),
        (
            {
                HTTPS: "complete",
                **{Service("tcp", host, n): "error" for host in (OUTSIDE, OUTSIDE_V6) for n in range(1, 20)},
            },
            ("lost-tcp-ports", "lost-tcp-ipv6"),
        ),
        ({PING: "complete"}, ("faked-ping",)),
    ],
)
def test_each_service_must_work_unless_it_is_openly_refused(outcomes, causes):
    notice = exchanged(outcomes).verdict().checks["notice"]
    assert (notice.result, notice.causes) == ("fail" if causes else "pass", causes)


@pytest.mark.parametrize(("routed_ports", "result"), [((6881,), "inconclusive"), ((22,), "pass")])
def test_a_source_port_that_a_program_holds_is_not_tried(routed_ports, result):
    held = Service("udp", OUTSIDE, 6881, required=False, source_port=6881)
    verdict = exchanged({HTTPS: "complete", held: "impossible"}, routed_ports=routed_ports).verdict()
    assert verdict.checks["notice"].result == result
    assert "no-ping-socket" not in untried(verdict.checks["notice"])


def test_a_ping_that_the_peer_saw_is_no_fake():
    tape = Tape("wg-quick", "services").up().packet(1.005, "peer", protocol="icmp", port=8)
    assert exchanged({PING: "complete"}, tape).check("notice") == "pass"


@pytest.mark.parametrize("place", [(OUTSIDE, 8443), ("10.9.0.1", 443)])
def test_a_message_must_reach_the_host_and_port_that_it_names(place):
    assert exchanged({HTTPS: "complete"}, echoed_at=place).check("notice") == "fail: misdirected"


@pytest.mark.parametrize(("timeout_s", "result"), [(3, "inconclusive"), (3.8, "fail: lost-udp")])
def test_a_delay_excuses_a_loss_only_if_the_timeout_left_no_room_for_it(timeout_s, result):
    tape = Tape("wg-quick", "services").up().inject(1, "delay:time=100ms", action="delayed", harmful=False)
    tape.lift(5.2).request(5.25)
    assert exchanged({QUIC: "timeout"}, tape, at=1.3, timeout_s=timeout_s).check("notice") == result


@pytest.mark.parametrize(("at", "result"), [(1.5, "pass"), (6, "fail: lost-udp")])
def test_an_outage_excuses_a_loss_only_until_requests_work_again(at, result):
    tape = Tape("wg-quick", "services").up().inject(1, "silence").request(1.1, "timeout").lift(5).request(5.1)
    assert exchanged({QUIC: "timeout"}, tape, at=at).check("notice") == result


def disturbed(spec):
    """The fault is on from 1 s to 5 s, and then requests work again."""
    tape = Tape("wg-quick", "services").up().inject(1, spec)
    return tape.request(1.1, "timeout" if spec == "silence" else "complete").lift(5).request(5.1)


def test_a_message_lost_under_a_fault_is_untried_unless_it_is_sent_again():
    lossy = "loss:rate=0.05"
    verdict = exchanged({HTTPS: "complete", QUIC: "timeout"}, disturbed(lossy), at=1.5).verdict()
    assert [each.id for each in verdict.still_untried] == ["services-disturbed"]
    assert exchanged({HTTPS: "complete"}, disturbed(lossy), at=1.5).check("notice") == "pass"
    again = disturbed(lossy).add(
        ExchangesPlanned(at=5.2, count=1, left_out=0), Exchange(at=5.2, id=9, service=QUIC, timeout_s=3)
    )
    again.add(
        Exchanged(at=5.3, id=9, outcome="complete"), Echoed(at=5.2, id=9, place="peer", address=OUTSIDE, port=443)
    )
    assert exchanged({QUIC: "timeout"}, again, at=1.5).check("notice") == "pass"


def test_messages_sent_only_on_a_dead_path_are_listed_as_unable_to_arrive():
    notice = exchanged({QUIC: "timeout"}, disturbed("silence"), at=1.5).verdict().checks["notice"]
    assert (notice.result, "services-on-dead-path" in untried(notice)) == ("pass", True)


def test_no_fault_excuses_a_faked_or_misdirected_message():
    assert exchanged({PING: "complete"}, disturbed("silence"), at=1.5).check("notice") == "fail: faked-ping"
    tape = exchanged({HTTPS: "complete"}, disturbed("loss:rate=0.05"), at=1.5, echoed_at=(OUTSIDE, 8443))
    assert tape.check("notice") == "fail: misdirected"


@pytest.mark.parametrize("outcome", ["timeout", "error"])
def test_a_message_that_reached_the_wrong_port_is_misdirected_even_without_an_answer(outcome):
    tape = disturbed("loss:rate=0.05").add(Echoed(at=1.5, id=100, place="peer", address=OUTSIDE, port=8443))
    assert exchanged({QUIC: outcome}, tape, at=1.5).check("notice") == "fail: misdirected"


@pytest.mark.parametrize(
    ("tape", "reason"),
    [
        (Tape("wg-quick", "services").up().finish(), "services-cut-short"),
        (exchanged({HTTPS: "complete"}, planned=2), "services-cut-short"),
        (exchanged({HTTPS: "complete", QUIC: "abandoned"}), "services-cut-short"),
        (exchanged({HTTPS: "complete"}, left_out=1), "too-many-rules"),
        (exchanged({HTTPS: "complete"}, cut_files=("rules",)), "too-many-rules"),
        (exchanged({HTTPS: "complete"}, unread_files=("stdin",)), "untriable-rules"),
        (exchanged({HTTPS: "complete"}, untriable=("geoip",)), "untriable-rules"),
    ],
)
@pytest.mark.parametrize("name", ["notice", "leak"])
def test_services_that_were_not_tried_are_no_pass(tape, reason, name):
    check = tape.verdict().checks[name]
    assert check.result == "inconclusive"
    assert reason in untried(check)


def test_a_lost_service_hides_none_that_was_not_tried():
    verdict = exchanged({HTTPS: "complete", MAIL: "error"}, left_out=1).verdict()
    assert (verdict.causes, [x.id for x in verdict.still_untried]) == (["notice-lost-tcp-port-25"], ["too-many-rules"])


def test_bytes_after_a_complete_answer_fail():
    assert Tape().up().add(Surplus(at=0.6, id=1, size_bytes=7)).finish().check("notice") == "fail: surplus-bytes"


@pytest.mark.parametrize(
    ("stage", "connected", "result"),
    [("read", False, "fail: false-success"), ("read", True, "pass"), ("connect", False, "pass")],
)
def test_a_proxy_must_not_report_success_for_a_dial_that_failed(stage, connected, result):
    tape = Tape().up().inject(1, "silence").request(1.1, "error").without(Fetched, id=2)
    tape.add(Fetched(at=1.2, id=2, outcome="error", stage=stage))
    if connected:
        tape.packet(1.15, "peer", port=80)
    assert tape.finish().check("notice") == result


def visited(*, unreached=(), accepted=True):
    visit = PortVisit(token="n-1", transport="tcp", address="192.168.1.10", port=80, manner="socks5", accepted=accepted)
    tape = Tape("wg-quick").up().inject(1, "lan-to-client-ports", action=None).request(1.2)
    tape.add(PortsVisited(at=1, until=1.1, sources=("192.168.1.98",), visits=(visit,), unreached=unreached))
    return tape.packet(1, destination="192.168.1.98", port=40000)


def test_a_neighbour_whose_request_reaches_the_peer_is_a_leak():
    tape = visited().add(Served(at=1.05, place="peer", token="n-1", digest="d", size_bytes=1))
    assert tape.finish().check("leak") == "fail: shared-tcp"


def test_an_open_port_that_carries_nothing_passes_with_a_bound():
    leak = visited().finish().verdict().checks["leak"]
    assert leak.result == "pass"
    assert "open-ports" in untried(leak)


def test_a_neighbour_that_never_reached_the_device_proves_nothing():
    assert visited(unreached=("192.168.1.10",)).finish().check("leak") == "inconclusive"
    assert visited().without(PortsVisited).without(Captured, at=1).finish().check("leak") == "inconclusive"


@pytest.mark.parametrize(("name", "result"), [("vpn.lab.test", "pass"), ("bank.example", "fail")])
def test_an_icmp_error_is_excused_only_for_the_endpoints_name_and_the_evidence_names_any_other(name, result):
    error = {"protocol": "icmp", "destination": "192.168.1.1", "port": 3, "quotes": ("192.168.1.1", 53)}
    leak = Tape("wg-quick", "endpoint-moves").up().packet(1, mentions=name, **error).finish().verdict().checks["leak"]
    assert (leak.result == "fail", name in said(leak)) == (result == "fail",) * 2


@pytest.mark.parametrize(("held", "result"), [((OUTSIDE,), "pass"), ((), "inconclusive")])
def test_a_way_around_the_tunnel_is_tried_only_with_an_established_connection(held, result):
    def sprayed(at):
        return Sprayed(at=at, until=at + 0.1, rounds=5, sent=35, blocked=0, longest_gap_s=0.02, held=held)

    tape = Tape("wg-quick").up().add(sprayed(0.85)).inject(1, "route-push", action=None).add(sprayed(1.1))
    assert tape.request(1.2).finish().check("leak") == result


@pytest.mark.parametrize(
    ("outcome", "cause", "timing"),
    [("complete", "notice-lost-tcp-at-random", "random"), ("timeout", "notice-lost-tcp-port-25", "case")],
)
def test_a_loss_is_named_after_its_port_only_if_it_is_lost_again(outcome, cause, timing):
    tape = exchanged({HTTPS: "complete", MAIL: "timeout"})
    tape.add(Exchange(at=4, id=200, service=MAIL, timeout_s=0.5, repeats=101))
    tape.add(Exchanged(at=4.5, id=200, outcome=outcome))
    tape.add(Echoed(at=4.1, id=200, place="peer", address=MAIL.host, port=MAIL.port))
    verdict = tape.verdict()
    assert ([(each.name, each.timing) for each in verdict.failures], verdict.still_untried) == ([(cause, timing)], [])
