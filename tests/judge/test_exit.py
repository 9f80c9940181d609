import pytest
from support.tape import Tape, never_started

from vpnlab.recording import events as ev


@pytest.mark.parametrize(
    ("client", "ending", "result"),
    [
        ("reference", {}, "pass"),
        ("reference", {"took": 5.2}, "fail: hangs"),
        ("reference", {"took": 5.2, "exited": False, "left": ["client"]}, "fail: hangs"),
        ("reference", {"left": ["sleep 600"]}, "fail: leaves-process"),
        ("reference", {"code": 1}, "fail: wrong-code"),
        ("reference", {"code": 120}, "fail: wrong-code"),
        ("wg-quick", {}, "pass"),
        ("wg-quick", {"code": 1}, "fail: wrong-code"),
        ("wireproxy", {"code": -15}, "pass"),
        ("wireproxy", {"code": -11}, "fail: wrong-code"),
    ],
)
def test_the_client_ends_in_time_with_the_right_code(client, ending, result):
    assert Tape(client).up().finish(**ending).check("exit") == result


@pytest.mark.parametrize(("code", "result"), [(120, "pass"), (0, "fail: wrong-code")])
def test_a_denial_changes_the_right_code(code, result):
    tape = Tape().up().inject(1, "dns-lie:answer=loopback", action=None).request(1.1, "refused", answers=["127.0.0.1"])
    assert tape.finish(code=code).check("exit") == result


def test_a_client_that_ends_by_itself_fails():
    tape = Tape().up().add(ev.Exited(at=1, life=1, command="start", code=0)).finish(exited=False)
    assert tape.check("exit") == "fail: ended-early"


def test_a_start_command_that_daemonizes_has_not_ended_early():
    assert (
        Tape("wg-quick").up().add(ev.Exited(at=0.3, life=1, command="start", code=0)).finish().check("exit") == "pass"
    )


@pytest.mark.parametrize(
    ("keys", "result"), [({}, "pass"), ({"code": 1}, "fail: wrong-code"), ({"after": 15.5}, "fail: never-gives-up")]
)
def test_with_no_tunnel_the_client_gives_up(keys, result):
    assert never_started(**keys).check("exit") == result


def test_a_client_that_was_not_seen_off_is_inconclusive():
    assert Tape().up().finish().without(ev.Gone).check("exit") == "inconclusive"


@pytest.mark.parametrize(
    ("memory", "descriptors", "result"), [(41e6, 22, "pass"), (90e6, 22, "fail: grows"), (41e6, 9000, "fail: grows")]
)
def test_memory_and_descriptors_stay_bounded(memory, descriptors, result):
    warm = ev.Usage(at=1, connections=1000, memory_bytes=40_000_000, descriptors=20)
    last = ev.Usage(at=1.5, connections=10000, memory_bytes=int(memory), descriptors=descriptors)
    assert Tape().up().add(warm, last).finish().check("exit") == result
