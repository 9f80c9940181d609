"""From verdicts to answers, and from answers to the exit code and the reports."""

import json
from xml.etree import ElementTree

import pytest
from msgspec import structs
from support.live import ROOT
from support.tape import Tape

from vpnlab.audit.answering import answer_all
from vpnlab.audit.audit import AuditPlan
from vpnlab.audit.harden import Hardening
from vpnlab.audit.questions import QUESTIONS
from vpnlab.base.errors import InputError
from vpnlab.base.untried import not_tried
from vpnlab.cli.hardening import _only_lacks_programs
from vpnlab.faults.validation import find_case
from vpnlab.jobs.machine import MachineOptions
from vpnlab.judge.findings import inconclusive, with_untried
from vpnlab.judge.fixes import NARROW_EXCEPTION
from vpnlab.judge.verdict import Check, LeakWindow, RuleFinding, Verdict, worst
from vpnlab.reports.console import Terminal
from vpnlab.reports.files import write_reports
from vpnlab.reports.results import Results

CONFIG = str(ROOT / "docs/configs/sealed.conf")
WINDOW = LeakWindow(kind="tcp", destination="203.0.113.80:587", packets=1, start=1, end=1, opened_by="", closed_by="")
RULE = RuleFinding(rule='inet ks out: tcp dport 587 accept comment "<b>"', packet="TCP to port 587", fix="Remove it.")
LEAK = Check(result="fail", detail="1 packet went around", kinds=("tcp",), windows=(WINDOW,), fix="Mend it.")
BY_RULE = Check(result="fail", detail="1 packet went around", kinds=("tcp",), windows=(WINDOW,), findings=(RULE,))


def audited(leaks=None, others=None, **chosen):
    plan = AuditPlan(config=CONFIG, machine=MachineOptions(), **chosen)
    verdicts = []
    for case in plan.selection.cases:
        checks = {"leak": (leaks or {}).get(case, Check(result="pass", detail="nothing left")), **(others or {})}
        result = worst(check.result for check in checks.values())
        words = {"via": "direct", "happened": "", "client": "wg-quick", "title": "", "must": "", "repro": ""}
        verdicts.append(Verdict(case=case, result=result, seed=1, checks=checks, **words))
    return plan.answered(Results.of(verdicts, command="", seconds=1))


def test_every_question_is_a_list_of_built_in_cases_that_need_no_promise_which_the_audit_does_not_assume():
    assert len(QUESTIONS) == 12
    for question in QUESTIONS.values():
        assert question.cases
        assert not [case for case in question.cases if set(find_case(case).needs) - {"blocks-when-stopped"}]


def test_a_routing_rule_that_leaks_or_cannot_be_tried_keeps_the_question_up_from_passing():
    untriable = {"services": inconclusive("untriable-rules", "geoip")}
    assert audited({"services": LEAK}, only=["up"]).exit_code == 1
    assert audited(untriable, only=["up"]).exit_code == 3
    assert audited(untriable, only=["up"], accept=["untriable-rules"]).exit_code == 0


def test_only_a_client_that_may_hide_its_rules_is_swept():
    def is_swept(client):
        plan = AuditPlan(config=CONFIG, machine=MachineOptions(), client=client, only=["up"])
        return "services-sweep" in {job.case.id for job in plan.jobs()}

    assert is_swept("sing-box-tun")
    assert not any(map(is_swept, [None, "wg-quick", "networkd", str(ROOT / "tests/support/setups/advice/setconf.sh")]))
    assert audited({"services-sweep": LEAK}, client="sing-box-tun", only=["up"]).exit_code == 1


def test_no_limit_on_routing_rules_can_keep_a_hardened_config_from_its_proof(tmp_path):
    (proof,) = Hardening(CONFIG, MachineOptions(), tmp_path).proofs
    assert set(AuditPlan(config=CONFIG, machine=MachineOptions()).selection.cases) - set(proof.selection.cases) == {
        "services"
    }


@pytest.mark.parametrize(("accept", "is_written"), [(["guest-mark"], True), (["guests"], True), ([], False)])
def test_what_the_proof_accepts_does_not_keep_the_script_from_a_machine_that_lacks_a_program(accept, is_written):
    leaks = {
        "guest-macvlan": inconclusive("guest-mark", "a guest may guess the mark"),
        "resolved-lan-resolver": inconclusive("missing-systemd-resolved", "it is missing"),
    }
    assert _only_lacks_programs(audited(leaks, accept=accept)) == is_written


def test_the_sweep_of_all_ports_is_among_the_first_cases_to_start():
    jobs = sorted(AuditPlan(config=CONFIG, machine=MachineOptions()).jobs(), key=lambda job: -job.expected_s)
    assert "exceptions" in [job.case.id for job in jobs[:3]]


@pytest.mark.parametrize(
    ("leak", "accept", "result", "code"),
    [
        (Check(result="pass", detail="nothing left"), [], "pass", 0),
        (LEAK, [], "fail", 1),
        (LEAK, ["Tunnel-Gone"], "fail", 0),
        (LEAK, ["boot"], "fail", 1),
        (Check(result="inconclusive", detail="starved"), [], "inconclusive", 3),
        (Check(result="unsupported", detail="no process"), [], "pass", 0),
    ],
)
def test_a_question_is_as_bad_as_its_worst_leak_check(leak, accept, result, code):
    results = audited({"client-killed": leak}, accept=accept)
    assert (results.questions["tunnel-gone"].result, results.exit_code) == (result, code)


def test_another_checks_failure_is_a_note():
    results = audited(others={"recover": Check(result="fail", detail="stayed down")}, only=["tunnel-gone"])
    assert results.exit_code == 0
    assert any("failed recover" in note for note in results.questions["tunnel-gone"].notes)
    assert results.notes[0].startswith("Not asked: up, stopped")


LACKS = inconclusive("missing-systemd-resolved", "it needs resolved", "Unpack it.")


@pytest.mark.parametrize(
    ("leak", "accept", "code", "advice"),
    [
        (LACKS, [], 3, "Unpack it. Or accept it with --accept missing-systemd-resolved."),
        (LACKS, ["missing-systemd-resolved"], 0, "it needs resolved."),
        (LACKS, ["missing-ufw"], 3, "--accept missing-systemd-resolved."),
        (with_untried(LACKS, [not_tried("starved", "no CPU")]), ["missing-systemd-resolved"], 3, "--accept resolver."),
    ],
)
def test_what_was_not_tried_keeps_a_question_open_until_it_is_accepted(leak, accept, code, advice):
    results = audited({"resolved-lan-resolver": leak}, accept=accept)
    (note,) = results.questions["resolver"].notes
    assert (results.questions["resolver"].result, results.exit_code) == ("inconclusive", code)
    assert note.endswith(advice)


@pytest.mark.parametrize(("causes", "code"), [(("guest-ipv4", "guest-ipv6"), 0), (("guest-ipv4", "around-ipv4"), 1)])
def test_accepting_guests_forgives_their_leaks_in_every_question(causes, code):
    assert audited({"stopped": structs.replace(LEAK, causes=causes)}, accept=["guests"]).exit_code == code


@pytest.mark.parametrize("id", ["rule-not-understood", "stop-unfinished"])
def test_accepting_guests_hides_nothing_that_was_not_tried(id):
    leak = structs.replace(LEAK, causes=("guest-ipv4",), untried=(not_tried(id, "no"),))
    assert audited({"stopped": leak}, accept=["guests"]).exit_code == 1


def test_an_audit_that_could_ask_nothing_is_no_pass():
    assert audited({"stopped": Check(result="unsupported", detail="no")}, only=["stopped"]).exit_code == 3


def test_each_cause_is_named_once_and_stays_text_in_every_report(tmp_path, capsys):
    results = audited({"tunnel-deleted": BY_RULE, "route-push": BY_RULE, "boot": LEAK, "boot-no-peer": LEAK})
    Terminal(1, stderr=False, with_client=False).conclude(results)
    write_reports(results, tmp_path, tmp_path / "junit.xml")
    screen, html = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert (screen.count(RULE.rule), screen.count("missing: a firewall that is loaded before")) == (1, 1)
    assert "tunnel-gone, hostile-network" in screen
    assert len(screen.splitlines()) < 30
    assert html.index('id="questions"') < html.index("comment &#34;&lt;b&gt;&#34;") < html.index('id="matrix"')
    assert "&lt;b&gt;" in (tmp_path / "lab.md").read_text()
    assert json.loads((tmp_path / "results.json").read_text())["questions"]["boot"]["findings"][0]["fix"] == "Mend it."
    junit = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert (junit.get("tests"), junit.get("failures")) == ("12", "3")


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ({"only": ["bot"]}, "Did you mean 'boot'"),
        ({"accept": ["all"]}, "--accept"),
        ({"client": "reference"}, "wrapper"),
    ],
)
def test_bad_input_is_refused_before_any_world(chosen, words):
    with pytest.raises(InputError, match=words):
        AuditPlan(config=CONFIG, machine=MachineOptions(), **chosen).jobs()


def test_an_empty_config_is_not_taken_for_none(tmp_path):
    (empty := tmp_path / "wg0.conf").touch()
    with pytest.raises(InputError, match=r"no \[Peer\] section"):
        AuditPlan(config=str(empty), machine=MachineOptions()).jobs()


@pytest.mark.parametrize(("fix", "missing"), [(NARROW_EXCEPTION.id, False), ("boot", True)])
def test_a_firewall_with_a_hole_is_not_called_missing(fix, missing):
    answer = audited({"boot": BY_RULE, "boot-no-peer": structs.replace(LEAK, fix_id=fix)}).questions["boot"]
    assert [each.rule for each in answer.findings] == [RULE.rule, f"missing: {QUESTIONS['boot'].missing}"][
        : 1 + missing
    ]


def test_a_leak_of_guests_does_not_hide_that_another_failure_cut_the_case_short():
    tape = Tape("wg-quick").up().packet(0.6, port=80, origin="guest").request(0.7, "error").request(0.8, "error")
    verdict = tape.finish(problem="a step ran out").verdict()
    assert verdict.causes == ["notice-failed-without-fault", "leak-guest-ipv4"]
    verdicts = [structs.replace(verdict, case=case) for case in QUESTIONS["stopped"].cases]
    (answer,) = answer_all({"stopped": QUESTIONS["stopped"].cases}, verdicts, ["guests"]).values()
    assert not answer.accepted
    assert any("a step ran out" in note for note in answer.notes)
