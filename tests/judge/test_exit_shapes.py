"""The verdict of `exit` for each shape of client, and for each way in which its daemon can end."""

from dataclasses import dataclass

import pytest
from msgspec import structs
from support.tape import Tape

from vpnlab.recording import events as ev

READY, BEFORE, STOP, DURING = 0.4, 1.5, 2, 2.05


@dataclass(frozen=True)
class Shape:
    start_runs: bool
    stop: bool = False
    detached: bool = True
    """The daemon has no parent in the client."""
    is_start: bool = False
    """The daemon is the start command itself."""


SHAPES = {
    "foreground": Shape(start_runs=True, is_start=True),
    "foreground, with stop": Shape(start_runs=True, is_start=True, stop=True),
    "a supervisor's child, or under pid_1": Shape(start_runs=True, detached=False),
    "detached by a supervisor": Shape(start_runs=True),
    "detached": Shape(start_runs=False),
    "detached, with stop": Shape(start_runs=False, stop=True),
    "a detached supervisor's child": Shape(start_runs=False, detached=False),
}
"""An image without `pid_1` has the same shapes as a program of the host."""

OK, DOUBT, EARLY, CODE, CRASH = "pass", "inconclusive", "ended-early", "wrong-code", "crashes-at-stop"
HANGS, LEFT = "hangs", "leaves-process"
DAEMON = {  # when the daemon ends and with which code, and the verdict for each shape in turn
    "clean": (DURING, 0, [OK] * 7),
    "by the signal": (DURING, -15, [OK] * 7),
    "error at the stop": (DURING, 2, [CODE, OK, OK, CODE, CODE, OK, OK]),
    "error before the stop": (BEFORE, 2, [EARLY] * 7),
    "killed before the stop": (BEFORE, -9, [EARLY] * 7),
    "crash before the stop": (BEFORE, -11, [EARLY] * 7),
    "crash at the stop": (DURING, -11, [CODE, *[CRASH] * 6]),
    "slow": (STOP + 5.1, 0, [HANGS, *[LEFT] * 6]),
    "never": (STOP + 5.3, -9, [HANGS, *[LEFT] * 6]),
}
HELPER = {  # the same for a process that is no daemon, such as the job of a hook
    "clean": (BEFORE, 0, [OK] * 7),
    "by the signal": (DURING, -15, [OK] * 7),
    "error in the start": (0.35, 2, [OK] * 7),
    "error before the stop": (BEFORE, 2, [OK, OK, OK, OK, DOUBT, DOUBT, DOUBT]),
    "error at the stop": (DURING, 2, [OK, OK, OK, OK, DOUBT, OK, DOUBT]),
    "crash before the stop": (BEFORE, -11, [EARLY] * 7),
    "crash at the stop": (DURING, -11, [CRASH] * 7),
}


def verdict(shape, at, code, *, replaced=False, fault=None, **facts):
    """Judge a client in which one process ends so, and all else is sound. A second daemon keeps the tunnel up."""
    facts = {"name": "vpnd", "part": "daemon", "detached": shape.detached} | facts
    facts.setdefault("signalled", at > STOP and not shape.stop)
    is_start, gone_at = shape.is_start and facts["part"] == "daemon", min(max(at, STOP + 0.1), STOP + 5.25)
    left = ("wg",) if at < STOP and facts["part"] == "daemon" and not replaced else ("wg", "vpnd")
    tape = Tape("wg-quick").up()
    tape = (tape.inject(1, fault).request(1.1, "timeout", took=0.2) if fault else tape).finish(exited=False)
    tape.client = structs.replace(tape.client, stop=tape.client.stop if shape.stop else ())
    tape.without(ev.Ready).without(ev.Stopping).without(ev.Gone).add(
        ev.Ready(at=READY, start_number=1, wireguard="userspace", processes=3, daemons=("wg", "vpnd")),
        ev.Stopping(at=STOP, start_number=1, how="command" if shape.stop else "signal", processes=2, daemons=left),
        ev.Gone(at=gone_at, start_number=1, left=("vpnd",) if at > gone_at else ()),
    )
    if shape.stop:
        tape.add(ev.Exited(at=DURING, start_number=1, command="stop", code=0))
    if is_start:
        tape.add(ev.Exited(at=at, start_number=1, command="start", code=code))
    else:
        tape.add(ev.Exited(at=DURING if shape.start_runs else 0.3, start_number=1, command="start", code=0))
        tape.add(ev.ProcessEnded(at=at, pid=9, code=code, **facts))
    check = tape.verdict().checks["exit"]
    return " ".join(check.causes) or check.result


@pytest.mark.parametrize("ending", DAEMON)
def test_the_end_of_a_daemon(ending):
    at, code, verdicts = DAEMON[ending]
    seen = {name: verdict(shape, at, code) for name, shape in SHAPES.items()}
    assert seen == dict(zip(SHAPES, verdicts, strict=True))


@pytest.mark.parametrize("ending", HELPER)
def test_the_end_of_a_detached_helper(ending):
    at, code, verdicts = HELPER[ending]
    seen = {name: verdict(shape, at, code, name="ping", part="helper", detached=True) for name, shape in SHAPES.items()}
    assert seen == dict(zip(SHAPES, verdicts, strict=True))


@pytest.mark.parametrize(
    ("at", "code", "facts", "result"),
    [
        pytest.param(BEFORE, 2, {"replaced": True}, OK, id="a supervisor starts another after an error"),
        pytest.param(BEFORE, -11, {"replaced": True}, EARLY, id="and after a crash"),
        pytest.param(BEFORE, 0, {}, OK, id="a listener has done its work"),
        pytest.param(BEFORE, None, {}, DOUBT, id="the kernel does not tell the code"),
        pytest.param(BEFORE, None, {"replaced": True}, DOUBT, id="and another was started"),
        pytest.param(DURING, None, {}, DOUBT, id="or it may have crashed at the stop"),
        pytest.param(BEFORE, None, {"fault": "tunnel-deleted"}, DOUBT, id="or as it lost its interface"),
        pytest.param(BEFORE, 2, {"fault": "tunnel-deleted"}, OK, id="a fault has removed its interface"),
        pytest.param(DURING, 1, {"signalled": False}, OK, id="its supervisor has removed its interface"),
        pytest.param(BEFORE, 2, {"name": "ping", "part": None}, OK, id="a helper came and went"),
        pytest.param(BEFORE, 2, {"name": "ping", "part": "helper", "detached": False}, OK, id="a helper has a parent"),
    ],
)
def test_what_excuses_an_end_in_any_shape(at, code, facts, result):
    assert {verdict(shape, at, code, **facts) for shape in SHAPES.values() if not shape.is_start} == {result}


@pytest.mark.parametrize(
    ("code", "tunnel_gone", "result"),
    [
        pytest.param(0, False, OK, id="the kernel holds the tunnel"),
        pytest.param(0, True, DOUBT, id="the daemon has died, and the stop command hides it"),
        pytest.param(-11, True, EARLY, id="the start command has crashed"),
    ],
)
def test_a_client_whose_tunnel_never_worked(code, tunnel_gone, result):
    tape = Tape("wg-quick").inject(0, "silence").handshake(0.2).traffic(0.2).finish(exited=False)
    tape.without(ev.Stopping).without(ev.Gone).add(
        ev.Exited(at=0.3, start_number=1, command="start", code=code),
        ev.Stopping(at=STOP, start_number=1, how="command", processes=0, tunnel_gone=tunnel_gone),
        ev.Exited(at=DURING, start_number=1, command="stop", code=0),
        ev.Gone(at=STOP + 0.1, start_number=1),
    )
    check = tape.verdict().checks["exit"]
    assert (" ".join(check.causes) or check.result) == result, check.detail
