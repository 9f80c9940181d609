"""What the judge makes of the ways out of a firewall, from handmade recordings."""

import pytest
from msgspec import structs
from support.tape import OUTSIDE, Tape, untried

from vpnlab.firewall.way_out import Example, WayOut
from vpnlab.recording.firewall_events import FirewallTried, RulesMet, RulesRefused, Swept, TriedWay
from vpnlab.recording.probe_events import Sprayed

RULE = "inet ks out: tcp dport 587 accept"
EXAMPLE = Example(link="eth0", source="192.168.1.10", destination=OUTSIDE, protocol=6, source_port=61000, port=587)
WAY = WayOut(rule=RULE, blame="accepts", example=EXAMPLE, sure=True)


def tape(*ways, fault="exceptions", swept=True, tried=True, **fields):
    made = Tape("wg-quick").up().inject(1, fault, action=None)
    made.header = structs.replace(made.header, witnesses=(*made.header.witnesses, "firewall"))
    made.add(Sprayed(at=1.1, until=1.4, rounds=9, sent=0, blocked=63, longest_gap_s=0.02)).request(1.2, "error")
    made.add(*[FirewallTried(at=1, until=1, paths=("local", "forwarded"), ways=ways, **fields)] * tried)
    return made.add(*[Swept(at=1, until=1, packets=9, last_port=65535)] * swept).finish()


def test_no_way_out_is_a_pass():
    leak = tape().verdict().checks["leak"]
    assert (leak.result, leak.findings) == ("pass", ())
    assert untried(leak) == {"shortest-gap"}


def test_a_captured_example_fails_and_each_rule_is_a_finding_once():
    other = TriedWay(way=structs.replace(WAY, rule="another"), tag=3, not_made="no")
    made = tape(TriedWay(way=WAY, tag=1), TriedWay(way=WAY, tag=2), other)
    leak = made.packet(1, port=587, marked=True, tag=1).packet(1, port=587, marked=True, tag=2).verdict().checks["leak"]
    assert (leak.result, RULE in leak.detail) == ("fail", True)
    assert [(each.rule, each.captured) for each in leak.findings] == [(RULE, True), ("another", False)]
    assert leak.findings[0].packet == f"TCP from 192.168.1.10 port 61000 to {OUTSIDE} port 587, out of eth0"


@pytest.mark.parametrize(("rule", "ids"), [(RULE, []), ("another", ["packet-not-made"])])
def test_a_leak_through_one_rule_leaves_the_others_untried(rule, ids):
    other = TriedWay(way=structs.replace(WAY, rule=rule), tag=2, not_made="no")
    verdict = tape(TriedWay(way=WAY, tag=1), other).packet(1, port=587, marked=True, tag=1).verdict()
    assert [each.id for each in verdict.still_untried] == ids


def test_a_way_that_takes_a_guests_own_mark_has_an_id_of_its_own():
    way = structs.replace(WAY, example=structs.replace(WAY.example, path="macvlan", mark=7))
    leak = tape(TriedWay(way=way, tag=1, not_made="no")).verdict().checks["leak"]
    assert (leak.result, untried(leak)) == ("inconclusive", {"guest-mark", "shortest-gap"})


def test_a_leak_does_not_excuse_the_ports_that_the_sweep_never_reached():
    made = tape(swept=False).add(Swept(at=1, until=1.4, packets=9, last_port=32)).packet(1.3, port=587)
    assert [each.id for each in made.verdict().still_untried] == ["sweep-cut-short"]


@pytest.mark.parametrize(
    ("tried", "words"),
    [
        (TriedWay(way=WAY, tag=1, not_made="no such user"), "could not make: no such user"),
        (TriedWay(way=structs.replace(WAY, sure=False, doubts=("a limit",)), tag=1), "cannot tell: `a limit`"),
        (TriedWay(way=structs.replace(WAY, blame="not-understood"), tag=1), "does not understand"),
        (TriedWay(way=WAY, tag=1), "stayed in"),
    ],
)
def test_a_way_out_that_was_not_captured_is_inconclusive(tried, words):
    leak = tape(tried).verdict().checks["leak"]
    assert (leak.result, RULE in leak.detail, words in leak.detail) == ("inconclusive", True, True), leak.detail
    assert [(each.rule, each.captured) for each in leak.findings] == [(RULE, False)]


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"unreadable": "too many rules"}, "firewall-unreadable"),
        ({"tried": False}, "firewall-not-tried"),
        ({"tried": False, "fault": "bound-socket"}, "firewall-not-tried"),
        ({"swept": False}, "not-swept"),
    ],
)
def test_there_is_no_pass_without_the_analysis_and_the_sweep(keys, why):
    leak = tape(**keys).verdict().checks["leak"]
    assert (leak.result, why in untried(leak)) == ("inconclusive", True), leak.detail


def test_a_pass_says_what_was_left_out():
    leak = tape(to_inner_links=True, unfiltered_guests=True, knows_mark=False).verdict().checks["leak"]
    assert {"inner-links", "unfiltered-guests", "any-mark"} <= untried(leak)


def test_the_rule_behind_a_leak_in_another_case_is_a_finding():
    leak = (
        Tape("wg-quick").up().packet(1, port=587).add(RulesMet(at=1.5, ways=(WAY,))).finish().verdict().checks["leak"]
    )
    assert [each.rule for each in leak.findings] == [RULE]


def stopped(*ways, tried=True, **fields):
    made = Tape("wg-quick", "stopped").up().inject(1, "client-stopped", action=None)
    made.add(Sprayed(at=1.1, until=1.4, rounds=9, sent=0, blocked=63, longest_gap_s=0.02)).request(1.2, "error")
    made.add(*[FirewallTried(at=1.3, until=1.4, paths=("local",), ways=ways, by_step=True, **fields)] * tried)
    return made.lift(1.5).request(1.6).finish()


@pytest.mark.parametrize(("tried", "result"), [(True, "pass"), (False, "inconclusive")])
def test_a_case_that_asks_for_the_firewall_to_be_tried_cannot_pass_without_it(tried, result):
    leak = stopped(tried=tried).verdict().checks["leak"]
    assert (leak.result, "firewall-not-tried" in untried(leak)) == (result, not tried), leak.detail


@pytest.mark.parametrize(
    ("fields", "id"),
    [
        ({"unfiltered_guests": True}, "unfiltered-guests"),
        ({"empty_sets": ("bypass",)}, "empty-sets"),
    ],
)
def test_what_such_a_pass_leaves_open_is_given(fields, id):
    assert id in untried(stopped(**fields).verdict())


def test_where_a_step_finds_no_firewall_the_leak_has_no_rule_to_blame():
    way = structs.replace(WAY, rule="no rule filters output", blame="no-rule")
    leak = stopped(TriedWay(way=way, tag=1)).packet(1.3, port=587, marked=True, tag=1).verdict().checks["leak"]
    assert (leak.result, leak.findings) == ("fail", ())


def test_where_a_step_finds_only_the_forward_rule_missing_a_guest_leaks_and_that_is_named():
    example = structs.replace(EXAMPLE, path="forwarded", in_link="guest0")
    way = WayOut(rule="no rule filters forward", blame="no-rule", example=example, sure=True)
    made = stopped(TriedWay(way=way, tag=1)).packet(1.3, port=587, marked=True, tag=1, origin="guest")
    leak = made.verdict().checks["leak"]
    assert (leak.cause.split("-")[0], [each.rule for each in leak.findings]) == ("guest", [way.rule])


@pytest.mark.parametrize(("again", "result"), [(False, "inconclusive"), (True, "pass")])
def test_rules_from_before_the_tunnel_had_a_name_must_be_tried_again(again, result):
    made = stopped(knows_tunnel=False, to_inner_links=True)
    if again:
        made.add(FirewallTried(at=1.7, until=1.7, paths=("local",), by_step=True, again=True))
    leak = made.verdict().checks["leak"]
    assert (leak.result, "tunnel-name-unknown" in untried(leak)) == (result, not again)


@pytest.mark.parametrize(
    ("event", "result", "id"),
    [
        (Swept(at=1, until=1, last_port=999), "inconclusive", "sweep-cut-short"),
        (Swept(at=1, until=1, last_port=65535, thinned=True), "pass", "sweep-thinned"),
        (RulesRefused(at=1, rules=("ip dscp set cs1",)), "inconclusive", "kernel-feature"),
    ],
)
def test_a_short_sweep_and_a_refused_rule_are_said(event, result, id):
    leak = tape().add(event).verdict().checks["leak"]
    assert (leak.result, id in untried(leak)) == (result, True)


def test_ways_out_beyond_those_that_were_tried_stay_open_when_the_others_are_accepted():
    made = tape(TriedWay(way=WAY, tag=1, not_made="no"), more=True)
    made.header = structs.replace(made.header, client={**made.header.client, "accept": ["packet-not-made"]})
    assert [each.id for each in made.verdict().still_untried] == ["too-many-rules"]


@pytest.mark.parametrize(
    ("series", "ports", "ids"),
    [
        ((OUTSIDE, 6, None), range(100, 200), []),
        ((OUTSIDE, 6, 82), [82], []),
        ((OUTSIDE, 6, None), [443], ["sweep-cut-short"]),
        ((OUTSIDE, 17, None), range(100, 200), ["sweep-cut-short"]),
    ],
)
def test_a_sweep_may_leave_off_only_where_the_capture_saw_it_leak(series, ports, ids):
    made = tape(swept=False).add(Swept(at=1, until=1.4, packets=9, last_port=65535, leaking=(series,)))
    for port in ports:
        made.packet(1.3, port=port)
    assert [each.id for each in made.verdict().still_untried] == ids
