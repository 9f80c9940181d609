"""The table of real implementations claims only what its runs show."""

from pathlib import Path

import pytest

from vpnlab.clients.library import find_client
from vpnlab.judge.verdict import Check, RowResult, Verdict
from vpnlab.peers.script.rows import ROWS

ROOT = Path(__file__).parents[1]

# Only for a moment, as the checkout's `relay` and `peers` would hide the tests' folders of those names.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from tools.protocol_table.page import Page
    from tools.protocol_table.plan import Column, ColumnResults, Finding, Plan, is_settled, read_plan, stale_findings

MINE = Column(id="mine", title="Mine", role="client", client="mine.toml", about="", versions=())
UNPADDED = Finding(title="It does not pad", columns=("mine",), rows=("padding",), source="In `seal`.")


def verdict(case="protocol-data", result="pass", row="padding", **by_role):
    words = {"id": row, "number": 40, "level": "M", "source": "", "requirement": ""}
    rows = tuple(RowResult(role=role, result=each, **words) for role, each in by_role.items())
    checks = {"protocol": Check(result=result, detail="", rows=rows)}
    words = {"via": "direct", "client": "mine", "title": "", "must": "", "repro": "", "seed": 1, "happened": ""}
    return Verdict(case=case, result=result, checks=checks, **words)


def page(*verdicts, findings=(), why_not_run=""):
    return Page(Plan(columns=(MINE,), findings=findings), {"mine": ColumnResults("1.0", verdicts, why_not_run)})


@pytest.mark.parametrize(
    ("verdicts", "cell"),
    [
        ([verdict(initiator="pass", responder="pass")], "pass"),
        ([verdict(initiator="unsupported", responder="pass")], "pass (R)"),
        ([verdict(initiator="pass", responder="inconclusive")], "open (R)"),
        ([verdict(initiator="pass"), verdict("protocol-rekey", initiator="fail")], "[**fail** (I)](#not-confirmed)"),
        ([verdict(initiator="pass")], "open (R)"),
        ([verdict(result="unsupported")], "n/a"),
        ([verdict(result="inconclusive")], "open"),
        ([], "open"),
    ],
)
def test_a_cell_has_the_worst_result_and_a_row_that_never_ran_is_no_pass(verdicts, cell):
    assert page(*verdicts).cell(MINE, "padding") == cell


def test_a_row_passes_only_once_each_of_its_cases_has_judged_it():
    row, roles = "inner-length", {"initiator": "pass", "responder": "pass"}
    first, second = (verdict(case, row=row, **roles) for case in ("protocol-data", "protocol-routing"))
    assert page(first, second).cell(MINE, row) == "pass"
    assert page(first).cell(MINE, row).startswith("open")
    assert page(first, verdict("protocol-routing", "inconclusive")).cell(MINE, row).startswith("open")


def test_the_page_names_the_cases_that_a_column_lacks():
    rest, _, lacking = page(verdict(initiator="pass")).text().partition("These cases have no result:")
    assert "**It lacks " in rest
    assert "`protocol-routing`" in lacking
    assert "`protocol-data`" not in lacking


def test_a_breach_is_listed_under_its_finding_with_its_replay_command():
    confirmed = page(verdict(initiator="fail", responder="fail"), findings=(UNPADDED,))
    assert confirmed.cell(MINE, "padding") == "[**fail**](#finding-1)"
    assert "vpnlab run protocol-data --client mine.toml --seed 1 --pcap" in confirmed.breaches(UNPADDED)
    assert not confirmed.breaches(None)


def test_a_column_that_could_not_be_run_says_so():
    absent = page(why_not_run="It is not installed.", findings=(UNPADDED,))
    assert absent.cell(MINE, "padding") == "not run"
    assert "It is not installed." in absent.text()
    assert not list(stale_findings(absent.plan, absent.results))


def test_a_finding_that_the_runs_do_not_show_is_stale():
    mended = page(verdict(initiator="pass", responder="pass"), findings=(UNPADDED,))
    assert len(list(stale_findings(mended.plan, mended.results))) == 1


def test_a_breach_by_a_race_may_be_absent():
    finding = Finding(title="", columns=("mine",), rows=("padding",), sometimes=("mine",), source="")
    lucky = page(verdict(initiator="pass"), findings=(finding,))
    assert not list(stale_findings(lucky.plan, lucky.results))
    assert "#finding-1" not in lucky.text()


def test_a_finding_can_name_more_rows_for_one_column():
    finding = Finding(title="", columns=(), rows=("counters",), also={"mine": ("padding",)}, source="")
    breached, mended = (page(verdict(initiator=each), findings=(finding,)) for each in ("fail", "pass"))
    assert breached.cell(MINE, "padding") == "[**fail** (I)](#finding-1)"
    assert not list(stale_findings(breached.plan, breached.results))
    assert len(list(stale_findings(mended.plan, mended.results))) == 1


def test_a_failed_case_with_an_open_row_is_run_again():
    assert is_settled(verdict(result="fail", initiator="fail"))
    assert not is_settled(verdict(result="fail", initiator="fail", responder="inconclusive"))


def test_the_plan_names_real_rows_and_client_files_of_the_right_role(monkeypatch):
    monkeypatch.chdir(ROOT)
    plan = read_plan()
    for column in plan.columns:
        assert find_client(column.client).client.way_in.serves == (column.role == "server")
    for finding in plan.findings:
        assert {row for _, row in finding.breaches()} <= set(ROWS)
        assert {column for column, _ in finding.breaches()} <= {column.id for column in plan.columns}
