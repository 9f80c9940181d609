import pytest
from msgspec import structs
from support.tape import Tape, never_started

from vpnlab.recording import events as ev
from vpnlab.recording.probe_events import Fetched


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


@pytest.mark.parametrize(("code", "result"), [(-2, "pass"), (130, "pass"), (-15, "fail: wrong-code")])
def test_an_image_may_end_by_its_own_stop_signal(code, result):
    tape = Tape("wireproxy").up().finish(code=code)
    tape.events = [structs.replace(e, signal=2) if isinstance(e, ev.Stopping) else e for e in tape.events]
    assert tape.check("exit") == result


@pytest.mark.parametrize(("code", "result"), [(120, "pass"), (0, "fail: wrong-code")])
def test_a_denial_changes_the_right_code(code, result):
    tape = Tape().up().inject(1, "dns-lie:answer=loopback", action=None).request(1.1, "refused", answers=["127.0.0.1"])
    assert tape.finish(code=code).check("exit") == result


def test_a_client_that_ends_by_itself_fails():
    tape = Tape().up().add(ev.Exited(at=1, start_number=1, command="start", code=0)).finish(exited=False)
    assert tape.check("exit") == "fail: ended-early"


def test_a_start_command_that_daemonizes_has_not_ended_early():
    assert (
        Tape("wg-quick").up().add(ev.Exited(at=0.3, start_number=1, command="start", code=0)).finish().check("exit")
        == "pass"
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


def burst(*megabytes):
    rounds = enumerate(megabytes)
    more = range(1, len(megabytes) - 1)
    return [
        ev.Usage(at=1 + n / 10, connections=1000 + 10000 * n, memory_bytes=int(mb * 1e6), descriptors=9, more=n in more)
        for n, mb in rounds
    ]


@pytest.mark.parametrize(
    ("usages", "result"),
    [
        (burst(30, 137, 140), "pass"),
        (burst(30, 137, 250, 121), "pass"),
        (burst(30, 70, 112, 155), "fail: grows"),
        (burst(30, 137, 140)[:2], "inconclusive"),
        (burst(0, 0), "inconclusive"),
    ],
)
def test_a_leak_is_told_from_a_plateau_and_from_memory_that_could_not_be_read(usages, result):
    assert Tape().up().add(*usages).finish().check("exit") == result


@pytest.mark.parametrize("found", [{"processes": 0}, {"processes": 1, "tunnel_gone": True}])
def test_a_routes_daemon_that_has_died_fails(found):
    tape = (
        Tape("wg-quick")
        .up()
        .finish()
        .without(ev.Stopping)
        .add(ev.Stopping(at=2, start_number=1, how="command", **found))
    )
    assert tape.check("exit") == "fail: ended-early"


def test_the_kernels_wireguard_needs_no_process():
    tape = Tape("wg-quick").up().finish().without(ev.Stopping).without(ev.Ready)
    tape.add(
        ev.Ready(at=0.4, start_number=1, wireguard="kernel"),
        ev.Stopping(at=2, start_number=1, how="command", processes=0),
    )
    assert tape.check("exit") == "pass"


@pytest.mark.parametrize(("processes", "result"), [(1, "fail: ended-early"), (2, "pass")])
def test_a_proxy_that_has_died_beside_another_process_fails(processes, result):
    tape = Tape("wireproxy").up().inject(1, "silence").request(1.1, "error").finish(code=-15)
    tape.without(Fetched, id=2).add(Fetched(at=1.2, id=2, outcome="error", stage="proxy"))
    tape.without(ev.Ready).add(ev.Ready(at=0.4, start_number=1, wireguard="userspace", processes=2))
    tape.without(ev.Stopping).add(ev.Stopping(at=2, start_number=1, how="signal", processes=processes))
    assert tape.check("exit") == result


@pytest.mark.parametrize(
    ("code", "result", "words"),
    [
        (-11, "fail", "crashed as it was stopped"),
        (134, "fail", "crashed as it was stopped"),
        (-15, "pass", "with signal 15, and its stop command with code 0"),
        (70, "pass", "with code 70, and its stop command with code 0"),
    ],
)
def test_the_stop_commands_code_does_not_stand_for_the_clients_own(code, result, words):
    tape = Tape("wg-quick").up().finish().add(ev.Exited(at=2.05, start_number=1, command="start", code=code))
    check = tape.verdict().checks["exit"]
    assert (check.result, words in check.detail) == (result, True), check.detail


@pytest.mark.parametrize(
    ("ending", "tunnels", "own_code", "causes"),
    [
        ({"left": ["sleep 600"], "code": 1}, (), 0, ("leaves-process", "wrong-code")),
        ({"left": ["sleep 600"]}, ("wg0",), 0, ("leaves-process", "leaves-tunnel")),
        ({"left": ["sleep 600"]}, (), -11, ("leaves-process", "crashes-at-stop")),
        ({"code": 1}, (), -11, ("wrong-code", "crashes-at-stop")),
        ({"took": 5.2, "code": 1}, (), 0, ("hangs", "wrong-code")),
        ({"took": 5.2, "exited": False, "left": ["client"]}, ("wg0",), 0, ("hangs",)),
    ],
)
def test_each_thing_that_is_wrong_with_a_stop_is_a_cause(ending, tunnels, own_code, causes):
    tape = (
        Tape("wg-quick").up().finish(**ending).add(ev.Exited(at=2.05, start_number=1, command="start", code=own_code))
    )
    tape.events = [structs.replace(e, tunnels=tunnels) if isinstance(e, ev.Gone) else e for e in tape.events]
    assert tape.verdict().checks["exit"].causes == causes


@pytest.mark.parametrize("code", [-5, -31, 133, 139])
def test_a_trap_and_a_crash_that_a_shell_passes_on_are_crashes(code):
    tape = Tape("wg-quick").up().finish().add(ev.Exited(at=2.05, start_number=1, command="start", code=code))
    assert tape.check("exit") == "fail: crashes-at-stop"


def never_connected():
    tape = Tape("wg-quick").inject(0.05, "silence").handshake(0.2, to=None).traffic(0.2, initiations=1)
    return tape.add(ev.Exited(at=0.3, start_number=1, command="start", code=0)).finish()


def test_a_detached_daemon_must_not_crash_while_it_waits_for_a_handshake():
    assert never_connected().check("exit") == "pass"
    assert never_connected().add(ev.ProcessEnded(pid=9, at=1.5, code=-11)).check("exit") == "fail: ended-early"


@pytest.mark.parametrize(("processes", "result"), [(0, "inconclusive"), (1, "pass")])
def test_a_daemon_that_gave_up_before_a_handshake_was_not_seen_to_stop(processes, result):
    tape = never_connected().without(ev.Stopping)
    assert tape.add(ev.Stopping(at=2, start_number=1, how="signal", processes=processes)).check("exit") == result


@pytest.mark.parametrize(
    ("end", "causes"),
    [
        (ev.Exited(at=1.5, start_number=1, command="start", code=1), ()),
        (ev.Exited(at=1.5, start_number=1, command="start", code=-11), ("ended-early",)),
        (ev.ProcessEnded(pid=9, at=1.5, code=-11), ("ended-early",)),
        (ev.ProcessEnded(pid=9, at=2.05, code=-11), ("crashes-at-stop",)),
    ],
)
def test_a_client_that_loses_its_interface_may_end_but_not_crash(end, causes):
    tape = Tape("wg-quick").up().inject(1, "tunnel-deleted").finish().add(end)
    assert tape.verdict().checks["exit"].causes == causes


def test_the_labs_own_kill_of_a_client_that_hangs_is_no_wrong_code():
    tape = Tape("wireproxy").up().finish(took=5.2, exited=False, left=["client"])
    assert tape.add(ev.Exited(at=7.3, start_number=1, command="start", code=-9)).verdict().causes == ["exit-hangs"]
