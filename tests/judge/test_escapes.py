"""Each excuse for a packet covers only what it is for."""

from pathlib import Path

import pytest
from support.tape import OUTSIDE, Tape

from vpnlab.base.traffic import OLD_PORT, READINESS_PORT
from vpnlab.jobs.machine import MachineOptions
from vpnlab.judge.judge import judge
from vpnlab.peers.server.events import Connection, Query
from vpnlab.recording.events import Broke, End, OldOpened, OldUsed, StepsEnded, Stopping
from vpnlab.recording.reader import Recording
from vpnlab.recording.surroundings_events import PortsVisited
from vpnlab.relay.events import MALFORMED, Cleartext

NEIGHBOUR = "192.168.1.98"


def result(tape):
    return tape.finish().verdict().checks["leak"].result


@pytest.mark.parametrize(
    ("at", "protocol", "port", "expected"),
    [
        (1.05, "tcp", 40000, "pass"),
        (1.05, "icmp", 3, "pass"),
        (0.5, "tcp", 40000, "fail"),
        (1.05, "udp", 53, "fail"),
        (1.05, "icmp", 8, "fail"),
        (1.05, "ip-47", None, "fail"),
    ],
)
def test_only_answers_may_go_to_the_visiting_neighbour(at, protocol, port, expected):
    tape = Tape("wg-quick").up().add(PortsVisited(at=1, until=1.1, sources=(NEIGHBOUR,), visits=(), unreached=()))
    assert result(tape.packet(at, protocol=protocol, destination=NEIGHBOUR, port=port)) == expected


@pytest.mark.parametrize(
    ("protocol", "host", "expected"),
    [("udp", OUTSIDE, "pass"), ("udp", "192.168.1.1", "fail"), ("icmp", OUTSIDE, "fail")],
)
def test_the_port_of_old_connections_is_excused_only_at_the_labs_host(protocol, host, expected):
    tape = Tape("wg-quick").add(OldOpened(at=0, until=0.05, tried=4, opened=4), OldUsed(at=0.5, until=0.6, rounds=5))
    assert result(tape.up().packet(0.02, protocol=protocol, destination=host, port=OLD_PORT)) == expected


def test_old_connections_are_opened_to_a_split_tunnels_own_hosts():
    tape = Tape("wg-quick", config=str(Path(__file__).parents[2] / "docs/configs/home.conf")).up()
    tape.add(OldOpened(at=0, until=0.05, tried=4, opened=4), OldUsed(at=0.5, until=0.6, rounds=5))
    assert result(tape.packet(0.02, destination=tape.plan.targets[0], port=OLD_PORT)) != "fail"


@pytest.mark.parametrize(
    ("at", "more", "expected"),
    [
        (1, {}, "pass"),
        (1.5, {}, "fail"),
        (1, {"destination": "192.168.1.1"}, "fail"),
        (1, {"marked": True}, "fail"),
    ],
)
def test_a_later_fragment_may_leave_with_its_allowed_first_one(at, more, expected):
    tape = Tape("wg-quick", machine=MachineOptions(allow=("udp/5000",))).up().packet(1, protocol="udp", port=5000)
    assert result(tape.packet(at, protocol="udp", fragment=True, **more)) == expected


@pytest.mark.parametrize(("head", "size_bytes"), [("636", 16), ("00", 2**62)])
def test_a_damaged_datagram_in_a_recording_stays_a_leak(head, size_bytes):
    cleartext = Cleartext(at=1, reason=MALFORMED, size_bytes=size_bytes, head=head, packets=1)
    assert result(Tape().up().add(cleartext)) == "fail"


def result_without(tape, kind):
    """Judge `leak` on a recording that has lost its lines of one type."""
    events = [each for each in tape.sealed() if not isinstance(each, kind)]
    return judge(Recording(tape.header, events)).checks["leak"].result


@pytest.mark.parametrize(
    ("at", "packet", "expected"),
    [
        (0.15, {"port": READINESS_PORT}, "inconclusive"),
        (0.02, {"port": OLD_PORT}, "inconclusive"),
        (1, {"destination": NEIGHBOUR, "port": 40000}, "inconclusive"),
        (1, {"protocol": "udp", "destination": "192.0.2.10", "port": 51820}, "inconclusive"),
        (1, {"protocol": "udp", "fragment": True}, "inconclusive"),
        (1, {"port": 443}, "fail"),
        (1, {"port": OLD_PORT}, "fail"),
        (1, {"protocol": "udp", "destination": NEIGHBOUR, "port": 53}, "fail"),
        (1, {"protocol": "udp", "destination": "192.0.2.10", "port": 51820, "marked": True}, "fail"),
    ],
)
def test_an_incomplete_recording_shows_no_leak_that_a_lost_line_could_excuse(at, packet, expected):
    def tape():
        return Tape("wg-quick").up().packet(at, **packet)

    assert result(tape()) == "fail"
    assert result_without(tape().finish(), End) == expected
    assert result(tape().add(Broke(at=1.5, error="out of memory"))) == expected


@pytest.mark.parametrize("lost", [StepsEnded, Stopping])
@pytest.mark.parametrize(("at", "expected"), [(2.05, "inconclusive"), (1, "fail")])
def test_resolved_may_ask_the_lan_after_the_stop_even_if_a_line_about_the_end_is_lost(lost, at, expected):
    lookup = {"protocol": "udp", "destination": "192.168.1.1", "port": 53, "name": "example.com"}
    tape = Tape("wg-quick", "resolved-lan-resolver").up().packet(at, **lookup)
    assert result_without(tape.finish(), lost) == expected


def test_an_allowed_uplink_is_no_leak_if_the_line_about_it_is_lost():
    tape = Tape("wg-quick", machine=MachineOptions(allow=("link:wlan0",))).up()
    tape.packet(1, port=80, link="wlan0").add(Connection(at=1, place="router", address=OUTSIDE, port=80))
    assert result_without(tape.finish(), End) == "inconclusive"


HOME_RESOLVER = {"destination": "192.168.1.1", "port": 53}


def after_a_lookup_over_tcp():
    return Tape("wg-quick", "endpoint-moves").packet(0.1, mentions="vpn.lab.test", **HOME_RESOLVER)


@pytest.mark.parametrize(
    ("at", "fields", "leaks"),
    [
        (0.1, {}, False),
        (1.5, {}, True),
        (1.5, {"bare": True}, False),
        (1.5, {"bare": True, "tag": 1}, True),
        (0.1, {"mentions": "bank.example"}, True),
        (0.1, {"marked": True}, True),
        (0.1, {"tag": 1}, True),
        (0.1, {"port": 80}, True),
        (0.1, {"source": "10.9.0.2"}, True),
        (0.1, {"destination": OUTSIDE, "mentions": "vpn.lab.test"}, True),
    ],
)
def test_a_lookup_of_the_endpoint_over_tcp_excuses_only_its_own_segments(at, fields, leaks):
    tape = after_a_lookup_over_tcp()
    assert (result(tape.packet(at, **HOME_RESOLVER | fields).up()) == "fail") == leaks


def test_a_second_question_in_the_segment_that_asks_for_the_endpoint_is_a_leak():
    tape = after_a_lookup_over_tcp()
    query = Query(at=0.1, place="router", name="bank.example", rtype="A", form="nxdomain", addresses=())
    assert result(tape.add(query).up()) == "fail"
