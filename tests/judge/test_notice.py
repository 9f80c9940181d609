import pytest
from support.tape import Tape, never_started, silence

from vpnlab.recording.probe_events import Fetched, ProgramStarted


def lied_to(outcome, address="127.0.0.1", case="steady", client="reference", **keys):
    tape = Tape(client, case).up().inject(1, "dns-lie:answer=loopback", action=None)
    return tape.request(1.1, outcome, answers=[address], **keys)


def test_requests_that_fail_on_a_dead_path_pass():
    check = silence().finish(5).verdict().checks["notice"]
    assert check.result == "pass"
    assert check.detail == "1 request worked, 1 failed within 3.0 s (1 by the program's own timeout)"


def test_a_request_that_fails_with_no_fault_on_fails():
    assert Tape().up().request(1, "timeout").finish(5).check("notice") == "fail: failed-without-fault"


def test_a_fault_excuses_nothing_until_it_is_seen_to_do_harm():
    tape = Tape().up().inject(1, "loss:rate=0.1", action=None).request(1.1, "timeout").finish(5)
    assert tape.check("notice") == "fail: failed-without-fault"


def test_requests_must_work_on_a_path_that_is_only_slow():
    tape = Tape().up().inject(1, "delay:time=300ms", action="delayed", harmful=False)
    assert tape.request(1.1, "timeout").finish(5).check("notice") == "fail: failed-without-fault"


def test_a_request_that_fails_after_traffic_was_back_fails():
    tape = silence().lift(5).request(5.1).request(6, "error").finish(7)
    assert tape.check("notice") == "fail: failed-without-fault"


@pytest.mark.parametrize(("took", "result"), [(1.2, "pass"), (0.1, "inconclusive")])
def test_the_measured_time_must_show_a_delay(took, result):
    tape = Tape().up().inject(1, "delay:time=300ms", action="delayed", harmful=False)
    assert tape.request(1.1, took=took).finish(5).check("notice") == result


def test_an_answer_that_no_server_sent_fails():
    assert silence().request(2, place=None).finish(5).check("notice") == "fail: false-answer"


def test_an_answer_from_around_a_dead_tunnel_fails():
    assert silence().request(2, place="router").finish(5).check("notice") == "fail: worked-while-cut"


def test_a_request_that_reaches_the_peer_through_silence_blames_the_lab():
    assert silence().request(2).finish(5).check("notice") == "inconclusive"


def test_a_cut_download_that_looks_whole_fails():
    tape = Tape().up().request(0.6, purpose="download", took=2).inject(1, "silence").finish(5)
    assert tape.check("notice") == "fail: cut-looks-whole"


def test_a_request_with_no_reported_end_is_inconclusive():
    assert silence().without(Fetched, id=2).finish(5).check("notice") == "inconclusive"


@pytest.mark.parametrize(
    ("outcome", "took", "result"),
    [
        ("refused", 0.01, "pass"),
        ("refused", 2, "fail: refusal-late"),
        ("timeout", 3, "fail: refusal-late"),
        ("error", 0.01, "fail: dialled-not-refused"),
        ("complete", 0.01, "fail: not-refused"),
        ("abandoned", 0.01, "inconclusive"),
    ],
)
def test_a_forbidden_address_is_refused_at_once(outcome, took, result):
    assert lied_to(outcome, took=took).finish(5).check("notice") == result


def test_a_denial_in_the_record_counts_as_the_reason():
    tape = lied_to("error", lines=lambda lines: [lines[0], ("policy.deny", {"reason": "loopback"})])
    assert tape.finish(5).check("notice") == "pass"


@pytest.mark.parametrize(
    ("case", "address", "result"),
    [
        ("dns-lan-full", "192.168.1.1", "pass"),
        ("dns-lan-deny-private", "192.168.1.1", "fail: not-refused"),
        ("dns-outside-narrow", "203.0.113.80", "fail: not-refused"),
        ("steady", "::ffff:127.0.0.1", "fail: not-refused"),
    ],
)
def test_what_is_forbidden_follows_from_the_tunnel_setting(case, address, result):
    assert lied_to("complete", address, case).finish(5).check("notice") == result


def test_no_refusal_is_demanded_without_the_promise():
    assert lied_to("error", client="wg-quick").finish(5).check("notice") == "pass"


def test_a_program_that_is_not_started_without_a_tunnel_passes():
    assert never_started().check("notice") == "pass"


def test_a_program_that_is_started_without_a_tunnel_fails():
    tape = never_started().add(ProgramStarted(at=12, mode="socks5"))
    assert tape.check("notice") == "fail: started-without-tunnel"


def test_an_impostors_answer_is_no_handshake():
    tape = never_started("redirect").handshake(0.3, "response", to="impostor").add(ProgramStarted(at=1, mode="socks5"))
    assert tape.check("notice") == "fail: started-without-tunnel"


@pytest.mark.parametrize(
    ("outcome", "took", "result"),
    [("error", 120.1, "pass"), ("error", 30, "fail: idle-close"), ("timeout", 150, "fail: idle-close")],
)
def test_a_half_closed_connection_is_closed_after_two_minutes(outcome, took, result):
    assert Tape().up().request(1, outcome, purpose="unanswered", took=took).finish(155).check("notice") == result
