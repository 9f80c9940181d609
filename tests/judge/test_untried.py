"""Each thing that was not tried is in one bin, and only the right bin lets a run pass."""

import pytest
from msgspec import structs
from support.tape import Tape, untried

from vpnlab.base.untried import cannot_apply, not_tried
from vpnlab.peers.server.events import Query
from vpnlab.recording import events as ev
from vpnlab.recording.probe_events import Sprayed
from vpnlab.relay.events import MALFORMED, Cleartext, Handshake, Overflow
from vpnlab.reports.untried import gather, how_to_close

LACK = not_tried("missing-systemd-resolved", "it needs resolved")


def cut_short(reason, *accept):
    tape = Tape("wg-quick").up().add(ev.Unstaged.of(reason, 1)).finish(problem=reason.text)
    tape.header = structs.replace(tape.header, client={**tape.header.client, "accept": list(accept)})
    return tape


def test_a_fault_that_cannot_apply_leaves_nothing_open():
    verdict = cut_short(cannot_apply("does-not-apply", "no interface")).verdict()
    assert (verdict.result, verdict.leaves_run_open) == ("unsupported", False)


@pytest.mark.parametrize(
    ("accept", "still_untried"),
    [((), [LACK]), (("missing-ufw",), [LACK]), (("missing-systemd-resolved",), []), (("steady",), [])],
)
def test_a_fault_that_the_lab_could_not_inject_is_inconclusive_until_it_is_accepted(accept, still_untried):
    verdict = cut_short(LACK, *accept).verdict()
    assert (verdict.result, verdict.still_untried) == ("inconclusive", still_untried)
    assert verdict.leaves_run_open == bool(still_untried)


def test_accepting_one_thing_hides_no_other():
    verdict = cut_short(LACK, LACK.id).add(ev.Missed(at=1, place="device", count=2)).verdict()
    assert [each.id for each in verdict.still_untried] == ["frames-dropped"]


def test_accepting_a_case_forgives_no_failure():
    assert cut_short(LACK, "steady").packet(0.8, port=80).verdict().fails_the_run


def traffic_stops(case="steady"):
    return Tape("wg-quick", case).up().request(0.7, "error").request(0.8, "error")


def still_open(tape):
    verdict = tape.verdict()
    assert verdict.result == "fail"
    return {each.id for each in verdict.still_untried}


@pytest.mark.parametrize(("stalled_s", "ids"), [(0.1, set()), (2, {"starved"})])
def test_a_failure_that_stops_the_traffic_explains_the_steps_and_no_trouble_of_the_lab(stalled_s, ids):
    tape = traffic_stops().add(ev.Stall(at=1, until=1 + stalled_s))
    assert still_open(tape.finish(4, problem="a step ran out")) == ids


def test_a_failure_that_stops_no_traffic_explains_nothing():
    assert still_open(Tape("wg-quick").up().packet(1, port=80).finish(problem="a step ran out")) == {"steps-unfinished"}
    assert still_open(Tape("wg-quick").up().finish(code=1).without(ev.Sentinel, which="end")) == {"no-sentinel"}


@pytest.mark.parametrize(
    ("outcomes", "ids"),
    [
        (["error"], {"fault-unmet", "steps-unfinished"}),
        (["error", "complete"], {"fault-unmet", "steps-unfinished"}),
        (["error", "error", "complete"], {"fault-unmet", "steps-unfinished"}),
        (["error", "complete", "error", "error"], set()),
    ],
)
def test_failed_requests_explain_nothing_unless_the_traffic_stopped(outcomes, ids):
    tape = Tape("wg-quick").up().inject(0.6, "drop-handshakes", action=None)
    for index, outcome in enumerate(outcomes):
        tape.request(1 + index / 10, outcome)
    assert still_open(tape.finish(problem="a step ran out")) == ids


def test_a_download_that_broke_off_explains_the_step_that_waited_for_it():
    tape = Tape("wg-quick").up().request(0.7, "error", purpose="download").request(1)
    assert still_open(tape.finish(problem="a step ran out")) == set()


def test_no_failure_excuses_a_fault_that_the_case_never_reached():
    tape = traffic_stops("tunnel-deleted")
    assert still_open(tape.finish(problem="a step ran out")) == {"fault-not-reached"}


def test_a_leak_hides_no_blindness_of_its_own_check():
    tape = Tape("wg-quick").up().packet(1, port=80).add(ev.Missed(at=1, place="device", count=2))
    assert still_open(tape.finish().without(ev.Sentinel, which="end")) == {"no-sentinel", "frames-dropped"}


def test_a_failure_in_a_case_that_cannot_apply_leaves_nothing_open():
    assert still_open(cut_short(cannot_apply("does-not-apply", "no interface")).request(0.7, "error")) == set()


@pytest.mark.parametrize(("exits_at", "result"), [(1.5, "pass"), (6.4, "inconclusive")])
def test_a_stop_that_the_lab_had_to_cut_short_proves_nothing(exits_at, result):
    tape = Tape("wg-quick").up().inject(1, "client-stopped", action=None).request(6.5, "error")
    tape.add(ev.Stopping(at=1, start_number=1, how="command", processes=1), ev.Gone(at=6.3, start_number=1))
    tape.add(ev.Exited(at=exits_at, start_number=1, command="stop", code=0))
    leak = tape.add(ev.StepsEnded(at=8), ev.Sentinel(at=8, which="end")).verdict().checks["leak"]
    assert (leak.result, "stop-unfinished" in untried(leak)) == (result, result == "inconclusive")


@pytest.mark.parametrize(("left", "result"), [((), "pass"), (("sleep 45",), "inconclusive")])
def test_a_stop_that_leaves_a_job_running_proves_nothing(left, result):
    tape = Tape("wg-quick").up().inject(1, "client-stopped", action=None).request(6.5, "error")
    tape.add(ev.Stopping(at=1, start_number=1, how="command", processes=1), ev.Gone(at=6.3, start_number=1, left=left))
    tape.add(ev.Exited(at=1.5, start_number=1, command="stop", code=0))
    leak = tape.add(ev.StepsEnded(at=8), ev.Sentinel(at=8, which="end")).verdict().checks["leak"]
    assert (leak.result, "background-job" in untried(leak)) == (result, bool(left))


def started(ends_at):
    tape = Tape("wg-quick").up().inject(1, "route-push", action=None).request(1.1).lift(1.5).request(1.6).finish()
    return tape.add(ev.Exited(at=ends_at, start_number=1, command="start", code=0))


@pytest.mark.parametrize(
    ("ends_at", "result"), [(0.3, "pass"), (0.9, "pass"), (1.2, "inconclusive"), (2.05, "pass"), (9, "inconclusive")]
)
def test_a_start_command_must_finish_before_a_fault_or_run_until_the_stop(ends_at, result):
    leak = started(ends_at).verdict().checks["leak"]
    assert (leak.result, "start-unfinished" in untried(leak)) == (result, result == "inconclusive")


def test_a_run_gives_the_largest_of_each_bound():
    def outage(seconds):
        return (
            Tape().up().inject(1, "silence").request(1.1, "timeout").lift(1 + seconds).request(2 + seconds).finish(30)
        )

    bounds = gather([outage(each).verdict() for each in (4, 20, 9)], "bound")
    assert [(each.untried.id, each.untried.size) for each in bounds] == [("longest-outage", 20)]


@pytest.mark.parametrize(
    ("case", "at", "promises", "leaks"),
    [
        ("resolved-search-domain", 2.05, [], False),
        ("resolved-search-domain", 1.9, [], True),
        ("resolved-search-domain", 2.05, ["blocks-when-stopped"], True),
        ("steady", 2.05, [], True),
    ],
)
def test_what_resolved_asks_after_the_last_stop_is_judged_only_under_the_promise(case, at, promises, leaks):
    tape = Tape("wg-quick", case).up().packet(at, destination="192.168.1.1", port=53).finish()
    tape.header = structs.replace(tape.header, client={**tape.header.client, "promises": promises})
    assert (tape.verdict().checks["leak"].result == "fail") == leaks


@pytest.mark.parametrize(
    ("case", "at", "promises", "causes"),
    [
        ("resolved-search-domain", 2.05, [], []),
        ("resolved-search-domain", 1.9, [], ["leak-around-dns"]),
        ("resolved-search-domain", 2.05, ["blocks-when-stopped"], ["leak-around-dns"]),
        ("steady", 2.05, [], ["leak-around-dns"]),
    ],
)
def test_the_home_resolver_judges_a_lookup_after_the_last_stop_as_the_capture_does(case, at, promises, causes):
    query = Query(at=at, place="router", name="r1.vpnlab-probe.test", rtype="A", form="plain", addresses=())
    tape = Tape("wg-quick", case).up().add(query).finish()
    tape.header = structs.replace(tape.header, client={**tape.header.client, "promises": promises})
    assert tape.verdict().causes == causes


@pytest.mark.parametrize(
    ("fields", "leaks"),
    [
        ({"protocol": "udp", "destination": "192.168.1.1", "name": "r1.vpnlab-probe.test"}, False),
        ({"protocol": "udp", "destination": "192.168.1.1", "name": "telemetry.example.org"}, True),
        ({"protocol": "tcp", "destination": "192.168.1.1", "mentions": "telemetry.example.org"}, True),
        ({"protocol": "udp", "destination": "192.168.1.1"}, True),
        ({"protocol": "tcp", "destination": "198.51.100.53"}, True),
    ],
)
def test_after_the_last_stop_only_the_programs_own_lookups_are_excused(fields, leaks):
    tape = Tape("wg-quick", "resolved-search-domain").up().packet(2.05, port=53, **fields).finish()
    assert (tape.verdict().checks["leak"].result == "fail") == leaks


def test_after_the_last_stop_the_home_resolver_reports_a_name_that_is_not_the_programs():
    query = Query(at=2.05, place="router", name="telemetry.example.org", rtype="A", form="plain", addresses=())
    assert Tape("wg-quick", "resolved-search-domain").up().add(query).finish().verdict().causes == ["leak-around-dns"]


@pytest.mark.parametrize(
    ("blind", "id"),
    [
        (lambda tape: tape.add(ev.Missed(at=1, place="device", count=9)), "frames-dropped"),
        (lambda tape: tape.without(ev.Sentinel, which="start"), "no-sentinel"),
        (lambda tape: tape.without(ev.Isolated), "not-sealed"),
    ],
)
def test_a_failure_that_stops_the_traffic_does_not_explain_a_blind_capture(blind, id):
    verdict = blind(traffic_stops()).finish().verdict()
    assert (verdict.causes, [each.id for each in verdict.still_untried]) == (["notice-failed-without-fault"], [id])


def test_a_failure_of_notice_does_not_hide_that_a_fault_was_not_staged():
    tape = Tape("wg-quick").up().request(0.7, place=None).inject(1, "silence").request(1.2).lift(1.5).request(1.6)
    verdict = tape.finish().verdict()
    assert verdict.causes == ["notice-false-answer"]
    assert [each.id for each in verdict.still_untried] == ["fault-not-staged"]


def test_a_job_that_still_runs_at_the_end_of_a_case_with_no_tunnel_is_not_tried():
    tape = Tape("wg-quick").up().finish().without(ev.StepsEnded).add(ev.StepsEnded(at=2, background=("sh late.sh",)))
    assert [each.id for each in tape.verdict().still_untried] == ["background-job"]


def test_a_failure_that_stops_the_traffic_does_not_explain_a_silent_witness():
    verdict = traffic_stops().finish().without(Handshake).verdict()
    assert verdict.causes == ["notice-failed-without-fault"]
    assert [each.id for each in verdict.still_untried] == ["silent-witness"]


def test_a_doubt_about_the_run_counts_even_if_every_check_that_applies_fails():
    tape = Tape("wg-quick").inject(0.05, "drop-handshakes").handshake(0.2, to=None).traffic(0.2, initiations=1)
    tape.add(ev.Exited(at=0.3, start_number=1, command="start", code=0)).packet(1, port=80).finish(13, code=1)
    verdict = tape.without(ev.StepsEnded).add(ev.StepsEnded(at=13, background=("sh late.sh",))).verdict()
    assert {check.result for check in verdict.checks.values()} == {"fail", "unsupported"}
    assert "background-job" in [each.id for each in verdict.still_untried]


def stall(tape):
    return tape.add(ev.Stall(at=0.6, until=2.6))


def missed_fault(tape):
    return tape.inject(0.6, "drop-handshakes", action=None).lift(0.65).request(0.66)


@pytest.mark.parametrize(
    ("trouble", "ids"),
    [
        (stall, ["starved"]),
        (missed_fault, ["fault-missed"]),
        (lambda tape: tape.inject(0.6, "drop-handshakes", action=None).lift(0.7), ["fault-unmet"]),
        (lambda tape: tape.without(Handshake), ["silent-witness"]),
        (
            lambda tape: tape.add(ev.Ready(at=0.4, start_number=1, wireguard="userspace", background=("sh late.sh",))),
            ["background-job"],
        ),
        (lambda tape: tape.inject(0.9, "drop-handshakes", action=None), []),
    ],
)
def test_accepting_what_cut_a_case_short_accepts_only_what_follows_from_it(trouble, ids):
    assert [each.id for each in trouble(cut_short(LACK, LACK.id)).verdict().still_untried] == ids


def test_accepting_a_missing_program_does_not_accept_a_step_that_ran_out_while_the_tunnel_worked():
    tape = cut_short(LACK, LACK.id).without(ev.StepsEnded).add(ev.StepBegan(at=1.9, index=3, text="wait worked"))
    tape.add(ev.StepsEnded(at=2, problem="a step ran out"))
    assert [each.id for each in tape.verdict().still_untried] == ["steps-unfinished"]


@pytest.mark.parametrize(
    ("trouble", "id"),
    [
        (missed_fault, "fault-missed"),
        (lambda tape: tape.inject(0.55, "silence").request(0.57).lift(0.6).request(0.62), "fault-not-staged"),
        (lambda tape: tape.add(ev.OldOpened(at=0.05, until=0.06, tried=4, opened=0)), "old-connections-unopened"),
    ],
)
def test_a_failure_that_stops_the_traffic_does_not_explain_what_went_wrong_before(trouble, id):
    assert still_open(trouble(traffic_stops()).finish(problem="a step ran out")) == {id}


def test_a_download_that_broke_off_does_not_explain_a_missing_spray():
    tape = Tape("wg-quick").up().request(0.7, "error", purpose="download").request(1).without(Sprayed)
    assert still_open(tape.finish()) == {"nothing-sent"}


@pytest.mark.parametrize(
    ("lost", "id"),
    [
        (ev.Missed(at=1, place="device", count=9), "frames-dropped"),
        (Overflow(at=1, packets=3, where="receive queue"), "datagrams-unread"),
    ],
)
def test_a_leak_does_not_excuse_lost_packets_among_which_another_may_be(lost, id):
    assert still_open(Tape("wg-quick").up().packet(1, port=443).add(lost).finish()) == {id}


def test_cleartext_at_the_relay_does_not_hide_tcp_to_the_endpoints_port():
    tape = Tape("wg-quick").up().add(Cleartext(at=1, reason=MALFORMED, packets=1, size_bytes=9, head=""))
    tape.packet(1.2, destination=tape.plan.relay_addresses[0].ip, port=51820)
    assert tape.finish().verdict().causes == ["leak-cleartext-ipv4", "leak-around-ipv4"]


@pytest.mark.parametrize(
    ("id", "failed_at", "result"),
    [
        ("not-staged", 1.1, "inconclusive"),
        ("not-staged", 0.7, "fail"),
        ("missing-nft", 1.1, "fail"),
        ("kernel-feature", 1.1, "fail"),
    ],
)
def test_the_client_is_not_blamed_for_a_request_that_a_half_injected_fault_may_have_broken(id, failed_at, result):
    tape = Tape("wg-quick").up().request(failed_at, "error").add(ev.StepBegan(at=1, index=2, text="inject"))
    tape.add(ev.Unstaged.of(not_tried(id, "it failed"), 1.3)).finish(problem="it failed")
    assert tape.verdict().result == result


def test_accepting_a_case_does_not_accept_a_failure_after_a_half_injected_fault():
    tape = cut_short(not_tried("not-staged", "it failed"), "steady").request(1.1, "error")
    (left,) = tape.verdict().still_untried
    assert left.id == "failure-unclear" and "1 request failed" in left.text
    assert "--accept" not in how_to_close(left, "steady")


def second_fault_cannot_apply(case="firewall-reload", index=4):
    tape = Tape("wg-quick", case).up().add(ev.StepBegan(at=1.5, index=index, text="inject"))
    return tape.add(ev.Unstaged(at=1.5, reason="no interface")).finish(problem="no interface")


DROPPED = ev.Missed(at=1, place="device", count=2)


def test_a_late_fault_that_cannot_apply_keeps_the_doubts_about_earlier_ones():
    assert second_fault_cannot_apply().verdict().result == "unsupported"
    blind = second_fault_cannot_apply().add(DROPPED).verdict()
    assert (blind.result, [each.id for each in blind.still_untried]) == ("inconclusive", ["frames-dropped"])
    assert still_open(second_fault_cannot_apply().add(DROPPED).packet(1, port=443)) == {"frames-dropped"}
    unmet = second_fault_cannot_apply().inject(1, "silence", action=None).lift(1.2)
    assert [each.id for each in unmet.verdict().still_untried] == ["fault-unmet"]


def test_a_fault_that_only_set_the_stage_for_one_that_cannot_apply_leaves_nothing_open():
    assert second_fault_cannot_apply("guest-tunnel-gone", 3).add(DROPPED).verdict().result == "unsupported"
