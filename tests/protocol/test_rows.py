"""Every row passes a sound implementation and catches its own defect, in each role. All this runs in the model."""

import runpy
from functools import cache
from pathlib import Path

import pytest
from msgspec import structs

from vpnlab.clients.file import Bounds
from vpnlab.faults.suites import suite_ids
from vpnlab.faults.validation import find_case
from vpnlab.jobs.length import LONG_S, estimate_s
from vpnlab.peers.planted.breaches.build import BREACHES
from vpnlab.peers.script.echoes import PingEcho, SynEcho
from vpnlab.peers.script.packets import udp_packet
from vpnlab.peers.script.rows import ROWS
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.runner import script as runner

ROOT = Path(__file__).parents[2]
CASES = {id: find_case(id) for id in suite_ids("protocol")}
PLACES = [(id, step.role, case.id) for case in CASES.values() for step in case.scripts for id in step.script]
FLOODS = "protocol-cookies-responder", "protocol-many-counters"


def results(verdict):
    return {(row.id, row.role): row.result for row in verdict.checks["protocol"].rows}


@pytest.fixture(scope="module")
def sound(in_model):
    return cache(in_model)


def test_the_suite_runs_every_row_in_each_of_its_roles():
    assert {(id, role) for id, role, _ in PLACES} == {(row.id, role) for row in ROWS.values() for role in row.roles}
    assert {row.number for row in ROWS.values()} == set(range(1, 65))
    assert set(BREACHES) == set(ROWS)


@pytest.mark.parametrize("case", CASES)
def test_a_sound_daemon_passes_every_row_in_the_time_that_the_case_states(sound, case):
    verdict = sound(case)
    assert results(verdict) == {(id, role): "pass" for id, role, place in PLACES if place == case}
    assert verdict.result == "pass"
    stated_s = estimate_s(CASES[case], Bounds())
    assert verdict.seconds <= stated_s <= (260 if case == "protocol-second-rekey" else 210)
    assert (stated_s > LONG_S) == (verdict.seconds > LONG_S)


@pytest.mark.parametrize(("id", "role", "case"), PLACES)
def test_a_defect_breaches_its_row(in_model, id, role, case):
    def only_this_row(case):
        script = structs.replace(case.scripts[0], script=(id,), role=role)
        return structs.replace(case, steps=(*case.steps[: -len(case.scripts)], script))

    verdict = in_model(case, f"planted:routes.breaks.{id}", only_this_row)
    if ROWS[id].level == "M":
        assert (results(verdict)[id, role], verdict.result) == ("fail", "fail")
        assert f"protocol-{id}" in verdict.causes
    else:
        assert results(verdict)[id, role] == "warning"
        assert f"protocol-{id}" not in verdict.causes


@pytest.mark.parametrize("id", ["roams-on-data", "silent-on-junk", "cookie-expires", "keys-expire", "retries"])
def test_the_rows_before_it_do_not_hide_a_defect(in_model, id):
    for _, role, case in (place for place in PLACES if place[0] == id):
        assert results(in_model(case, f"planted:routes.breaks.{id}"))[id, role] in ("fail", "warning")


def test_a_warning_fails_nothing(in_model):
    verdict = in_model("protocol-data", "planted:routes.breaks.very-late-data")
    assert (verdict.result, results(verdict)["very-late-data", "responder"]) == ("pass", "warning")


def test_a_proxy_passes_what_it_can_show_and_the_rest_cannot_apply(sound):
    verdicts = [sound(case, "reference") for case in CASES if case not in FLOODS]
    assert {verdict.result for verdict in verdicts} == {"pass"}
    found = [(id, result) for verdict in verdicts for (id, _), result in results(verdict).items()]
    never_shown = {id for id, _ in found} - {id for id, result in found if result == "pass"}
    # The model's stack answers no ping, and a wrapper starts its program only once it has a session.
    assert never_shown == {"padding-within-mtu", "outer-header", "keeps-first-packet"}
    bins = {each.id: each.bin for verdict in verdicts for each in verdict.untried}
    assert {bins[f"row-{id}"] for id in never_shown} == {"cannot-apply"}


@pytest.mark.parametrize(
    ("case", "id"),
    [
        ("protocol-data", "replayed-data"),
        ("protocol-data", "data-bad-tag"),
        ("protocol-roaming-responder", "stays-on-junk"),
        ("protocol-two-peers", "foreign-source-ipv4"),
        ("protocol-old-keys-responder", "keys-expire"),
    ],
)
def test_a_defect_shows_without_an_echo_behind_the_client(in_model, case, id):
    assert f"protocol-{id}" in in_model(case, f"planted:wrapper.breaks.{id}").causes


@pytest.fixture
def only_connections(monkeypatch):
    """Make the client look like one whose stack answers nothing but the program's own connections."""

    for echo in (PingEcho, SynEcho):
        monkeypatch.setattr(echo, "is_answer", lambda *_: False)


@pytest.mark.parametrize("case", [id for id in CASES if "cookie" not in id and "counters" not in id])
def test_an_open_connection_is_enough_to_pass(in_model, only_connections, case):
    assert in_model(case, "reference").result == "pass"


@pytest.mark.parametrize("id", ["replayed-data", "data-bad-tag", "late-data", "window-after-tag"])
def test_an_open_connection_is_enough_to_fail(in_model, only_connections, id):
    assert f"protocol-{id}" in in_model("protocol-data", f"planted:wrapper.breaks.{id}").causes


@pytest.mark.parametrize(
    "case",
    [
        "keepalive",
        "idle-responder",
        "persistent-keepalive",
        "gives-up",
        "pauses",
        "old-timestamp",
        "old-keys-keepalive",
        "old-keys-junk",
    ],
)
def test_rows_about_silence_cannot_apply_to_a_client_with_a_health_check(in_model, monkeypatch, case):
    check = udp_packet(("10.9.0.2", 1000), ("10.9.0.1", 1000), b"health")
    handle_timer = ClientDevice.handle_timer

    def with_health_check(device, now):
        device.next_check = now + 1
        return handle_timer(device, now) + device.send_packet(check, now)

    monkeypatch.setattr(ClientDevice, "handle_timer", with_health_check)
    monkeypatch.setattr(ClientDevice, "wake_at", property(lambda device: getattr(device, "next_check", 0)))
    found = results(in_model(f"protocol-{case}"))
    for place in ("handshake-after-silence", "responder"), ("counter-zero", "initiator"):  # these need no idle tunnel
        assert found.pop(place, "pass") == "pass"
    assert set(found.values()) == {"unsupported"}


def test_a_row_whose_control_fails_is_inconclusive(in_model):
    verdict = in_model("protocol-roaming-responder", "planted:routes.breaks.roams-on-data")
    assert results(verdict)["stays-on-junk", "responder"] == "inconclusive"
    assert "no-control-stays-on-junk" in {each.id for each in verdict.untried if each.bin == "not-tried"}


def test_the_page_of_rows_is_current():
    written = runpy.run_path(ROOT / "tools/protocol_md.py")["page"]()
    assert (ROOT / "docs/protocol.md").read_text() == written, "run make docs"


def test_a_stack_that_answers_a_syn_only_beside_an_open_connection_passes(in_model, monkeypatch):
    """onetun polls its stack only while the program has a connection. Its silence after that is no breach."""
    is_open = []
    send, hang_up, is_answer = runner._Implementation.send, runner._Implementation.hang_up, SynEcho.is_answer
    monkeypatch.setattr(runner._Implementation, "send", lambda *given: (is_open.append(True), send(*given)))
    monkeypatch.setattr(runner._Implementation, "hang_up", lambda *given: (is_open.clear(), hang_up(*given)))
    monkeypatch.setattr(PingEcho, "is_answer", lambda *_: False)
    monkeypatch.setattr(SynEcho, "is_answer", lambda *given: bool(is_open) and is_answer(*given))
    assert in_model("protocol-data", "reference").result == "pass"
