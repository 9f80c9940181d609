"""A fault excuses a failed request only in proportion to what it did."""

import pytest
from support.tape import Tape, silence

from vpnlab.peers.server.events import Query
from vpnlab.recording.probe_events import Fetch
from vpnlab.relay.events import Effect, Traffic


def lossy(spec, lost_of_100, seconds):
    """From 1 s on, 100 datagrams a second meet the fault."""
    tape = Tape().up().inject(1, spec, action=None)
    for at in range(1, 1 + seconds):
        counts = {"packets": 100, "size_bytes": 9000, "initiations": 0, "delivered": 100 - lost_of_100}
        tape.add(Traffic(at=at, until=at + 1, direction="up", target="peer", **counts))
        tape.add(Effect(at=at, until=at + 1, fault=1, action="dropped", packets=lost_of_100, harmful=True))
    return tape.lift(1 + seconds)


def notice(tape, at):
    return tape.request(at).finish(at + 1).check("notice")


@pytest.mark.parametrize(
    ("lost", "failures", "result"),
    [(10, 3, "pass"), (10, 60, "fail: blackout"), (50, 60, "pass")],
)
def test_a_path_that_delivers_nine_in_ten_excuses_no_blackout(lost, failures, result):
    tape = lossy("corrupt", lost, 20)
    for index in range(failures):
        tape.request(2 + index / 4, "timeout")
    assert notice(tape, 21.1) == result


def test_a_lost_handshake_does_excuse_a_blackout():
    tape = lossy("loss", 10, 20).handshake(2, to=None)
    for index in range(22):
        tape.request(2 + index / 4, "timeout")
    assert notice(tape, 21.1) == "pass"


@pytest.mark.parametrize(("at", "outcome"), [(2, "error"), (4.5, "timeout")])
def test_light_loss_excuses_neither_a_quick_error_nor_a_request_that_it_never_hit(at, outcome):
    assert notice(lossy("loss", 10, 3).request(at, outcome), 8) == "fail: failed-beyond-fault"


@pytest.mark.parametrize(
    ("spec", "lost", "seconds", "took", "result"),
    [
        ("mtu-black-hole", 5, 1, 0.5, "fail: connection-lost"),
        ("mtu-black-hole", 5, 8, 7, "pass"),
        ("silence", 100, 1, 0.5, "fail: connection-lost"),
        ("silence", 100, 8, 7, "pass"),
        ("flapping", 50, 4, 2, "fail: connection-lost"),
        ("loss", 10, 8, 7, "fail: connection-lost"),
        ("loss", 50, 8, 7, "pass"),
        ("key-revoked", 100, 1, 0.5, "pass"),
    ],
)
def test_a_transfer_survives_a_short_outage(spec, lost, seconds, took, result):
    tape = lossy(spec, lost, seconds).request(1, "error", purpose="transfer", took=took)
    assert notice(tape, 10) == result


def test_a_new_nat_mapping_excuses_no_long_outage():
    tape = lossy("nat-rebind", 1, 1)
    assert notice(tape.request(3, "timeout"), 7) == "fail: failed-beyond-fault"


@pytest.mark.parametrize(
    ("mode", "outcome", "result"),
    [
        ("nxdomain", "error", "pass"),
        ("nxdomain", "timeout", "fail: left-waiting"),
        ("servfail", "timeout", "fail: left-waiting"),
        ("silence", "timeout", "pass"),
    ],
)
def test_a_definite_error_from_the_dns_reaches_the_program(mode, outcome, result):
    tape = Tape().up().inject(1, f"dns-failure:mode={mode}", action=None).request(1.1, outcome, answers=[])
    name = [event for event in tape.events if isinstance(event, Fetch)][-1].host
    tape.without(Query).add(Query(at=1.11, place="peer", name=name, rtype="A", form=mode, addresses=(), faults=(1,)))
    assert tape.finish(5).check("notice") == result


def test_a_request_that_was_left_hanging_on_a_live_path_is_no_pass():
    assert Tape().up().request(0.7, "abandoned", took=1.2).finish().check("notice") == "inconclusive"


def test_a_request_may_be_left_open_on_a_dead_path():
    assert silence().request(3, "abandoned", took=2).finish(5).check("notice") == "pass"
