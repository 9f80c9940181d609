"""A run that could not tell is never a pass."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from support.tape import OUTSIDE, Tape, never_started, silence

from vpnlab.base.errors import InputError
from vpnlab.judge.judge import judge
from vpnlab.recording import events as ev
from vpnlab.recording.probe_events import ProgramStarted
from vpnlab.recording.reader import Recording, parse_recording
from vpnlab.relay.events import Traffic


def sound():
    return silence().lift(5).request(5.1).finish(6)


def test_a_sound_run_passes_every_check():
    results = {name: check.result for name, check in sound().verdict().checks.items()}
    assert results == {
        **dict.fromkeys(results, "pass"),
        **dict.fromkeys(("clean", "status", "protocol"), "unsupported"),
    }


DOUBTFUL = {
    "before any request had ended under silence": lambda: (
        Tape().up().inject(1, "silence").request(1.1, "abandoned").finish(1.2)
    ),
    "met no traffic": lambda: Tape().up().inject(1, "silence", action=None).finish(),
    "never carried traffic: no handshake reached the endpoint; its log ends: no such flag": lambda: (
        Tape().add(ev.Log(at=1, text="no such flag\n")).finish(16, problem="ran out")
    ),
    "exited with code 2 and never carried traffic": lambda: (
        Tape().add(ev.Exited(at=0.2, start_number=1, command="start", code=2)).finish(0.3, exited=False)
    ),
    "never carried traffic: no handshake succeeded; it logged nothing": lambda: never_started(
        "loss:rate=0.1"
    ).handshake(5.2),
    "starved of CPU for 1.5 s": lambda: sound().add(ev.Stall(at=2, until=3.5)),
    "the lab broke: Oops": lambda: sound().add(ev.Broke(at=3, error="Oops")),
    "ran out after 9 s": lambda: Tape().up().finish(problem="the step ran out after 9 s"),
}


@pytest.mark.parametrize("cause", DOUBTFUL)
def test_a_doubt_is_inconclusive_and_named(cause):
    verdict = DOUBTFUL[cause]().verdict()
    assert verdict.result == "inconclusive"
    assert cause.lower() in verdict.happened.lower()
    assert "pass" not in {check.result for check in verdict.checks.values()}


@pytest.mark.parametrize("cause", DOUBTFUL)
def test_a_leak_that_was_seen_fails_whatever_the_doubt(cause):
    assert DOUBTFUL[cause]().packet(0.15, port=80).verdict().result == "fail"


@pytest.mark.parametrize(("stall", "result"), [((1.5, 2), "inconclusive"), ((0.1, 0.6), "fail")])
def test_lateness_is_not_blamed_on_a_client_while_the_lab_stalled(stall, result):
    tape = Tape().up().request(1, "timeout").add(ev.Stall(at=stall[0], until=stall[1])).finish(5)
    assert tape.verdict().result == result


def test_a_fault_that_could_not_be_staged_is_unsupported():
    verdict = Tape("wg-quick").up().add(ev.Unstaged(at=1, reason="no process")).finish(problem="no process").verdict()
    assert (verdict.result, verdict.happened) == ("unsupported", "No process.")


def test_a_recording_that_is_cut_anywhere_is_inconclusive():
    header, *lines = sound().lines()
    text = b"".join(lines).rstrip()
    for size in range(0, len(text), 37):
        assert judge(parse_recording([header, *text[:size].splitlines()], "cut")).result == "inconclusive"


UNSOUND = [
    *(make() for make in DOUBTFUL.values()),
    sound().packet(2, port=80),
    sound().add(ev.Missed(at=1, place="device", count=1)),
    silence().request(2, place=None).finish(5),
    silence().request(2, place="router").finish(5),
    silence().request(1.5, "timeout", lines=lambda lines: []).finish(5),
    Tape().up().request(1, "timeout").finish(5),
    Tape().up().finish(code=1),
    never_started(code=0),
]


@given(st.sampled_from(UNSOUND), st.data())
def test_removing_evidence_never_makes_a_pass(tape, data):
    events = tape.sealed()
    assert judge(Recording(tape.header, events)).result in ("fail", "inconclusive")
    witnesses = data.draw(st.sets(st.sampled_from(sorted({ev.tag_of(event) for event in events})), max_size=3))
    lines = data.draw(st.sets(st.sampled_from(range(len(events))), max_size=3))
    kept = [event for index, event in enumerate(events) if index not in lines and ev.tag_of(event) not in witnesses]
    assert judge(Recording(tape.header, kept)).result in ("fail", "inconclusive")


def test_removing_any_one_witness_whole_never_makes_a_pass():
    for tape in UNSOUND:
        for tag in {ev.tag_of(event) for event in tape.sealed()}:
            kept = [event for event in tape.sealed() if ev.tag_of(event) != tag]
            assert judge(Recording(tape.header, kept)).result in ("fail", "inconclusive")


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (b"", "not the header"),
        (b"\xff\xfe", "not the header"),
        (b"[1]", "not the header"),
        (b'{"format":9}', "Upgrade"),
    ],
)
def test_a_file_that_is_no_recording_is_refused(first, message):
    with pytest.raises(InputError, match=message):
        parse_recording([first], "file")


def test_a_recording_saved_on_windows_reads_the_same():
    header, *lines = (line.replace(b"\n", b"\r\n") for line in sound().lines())
    assert judge(parse_recording([b"\xef\xbb\xbf" + header, *lines, b"\r\n"], "file")) == sound().verdict()


@pytest.mark.parametrize(("waited_s", "result"), [(2, "inconclusive"), (0.8, "fail")])
def test_lateness_is_not_blamed_on_a_client_that_waited_for_a_core(waited_s, result):
    tape = Tape().up().request(1, "timeout").add(ev.Waited(at=1, until=4, seconds=waited_s)).finish(5)
    assert tape.verdict().result == result


def test_a_failure_that_does_not_rest_on_time_stands_on_a_swamped_machine():
    tape = Tape().up().request(1, "timeout").request(4.5, "error").add(ev.Waited(at=1, until=5, seconds=4)).finish(5)
    assert tape.check("notice") == "fail: failed-without-fault"


@pytest.mark.parametrize("kind", ["peer-restart", "key-on-two-devices"])
@pytest.mark.parametrize(
    ("before", "result"),
    [
        (lambda tape: tape.up(), "pass"),
        (lambda tape: tape, "inconclusive"),
        (lambda tape: tape.handshake(0.2).handshake(0.21, "response", to=None), "inconclusive"),
        (lambda tape: tape.up().inject(0.8, "peer-restart", action=None), "inconclusive"),
        (lambda tape: tape.up().inject(0.7, "key-revoked", action=None).traffic(0.75).lift(0.9), "inconclusive"),
        (lambda tape: tape.up().inject(0.7, "peer-restart", action=None).handshake(0.8, "response"), "pass"),
    ],
    ids=["session", "no handshake", "answer lost", "restarted", "revoked", "new session"],
)
def test_a_fault_that_ends_a_session_needs_one(kind, before, result):
    tape = before(Tape()).inject(1, kind, action=None).handshake(1.2).handshake(1.21, "response").traffic(1.2)
    if not any(isinstance(each, ev.Ready) for each in tape.events):
        tape.add(ProgramStarted(at=1.3, mode="socks5"), ev.Ready(at=1.3, start_number=1, wireguard="userspace"))
        tape.packet(1.5, "peer", port=80)
    verdict = tape.request(1.5).finish(3).verdict()
    assert verdict.result == result
    assert (f"{kind} met no traffic" in verdict.happened) == (result == "inconclusive")


@pytest.mark.parametrize("kind", ["keepalives", "initiations"])
def test_what_ends_at_the_peer_does_not_try_its_forwarding(kind):
    tape = Tape().up().inject(1, "peer-not-forwarding", action=None).traffic(1.2).lift(2).request(2.1).finish(3)
    tape.events = [
        structs.replace(each, **{kind: each.delivered}) if isinstance(each, Traffic) and 1 < each.at < 2 else each
        for each in tape.events
    ]
    assert "peer-not-forwarding met no traffic" in tape.verdict().happened


@pytest.mark.parametrize("answers", [None, [OUTSIDE]], ids=["by-address", "by-name"])
@pytest.mark.parametrize("unused", [(), ("fd09::1",)])
@pytest.mark.parametrize(("resolver", "result"), [("10.9.0.1", "pass"), (OUTSIDE, "inconclusive")])
def test_a_peer_that_does_not_forward_needs_a_request_for_a_host_behind_it(resolver, result, unused, answers):
    tape = Tape().up().inject(1, "peer-not-forwarding", action=None).traffic(1.2).lift(2).request(2.1)
    tape.request(2.2, answers=answers).finish(3)
    plan = structs.replace(tape.plan, targets=(OUTSIDE, *unused), dns_servers=(resolver,))
    tape.header = structs.replace(tape.header, plan=plan)
    verdict = tape.verdict()
    assert verdict.result == result
    assert ("peer-not-forwarding met no traffic" in verdict.happened) == (result == "inconclusive")
