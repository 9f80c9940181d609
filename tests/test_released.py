"""What released versions wrote still opens, and means the same. See released/README.md."""

import json
import shlex
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from vpnlab import Verdict
from vpnlab.audit.answering import answer_all
from vpnlab.audit.audit import Audit
from vpnlab.challenge.ids import puzzle_of
from vpnlab.cli.main import main
from vpnlab.reports.results import Results

RELEASED = Path(__file__).with_name("released")


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in RELEASED.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASED)))


def vpnlab_json(*arguments):
    return json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def verdicts(results):
    return {
        (case["case"], case["via"]): (case["result"], case["known_failure"], checks(case))
        for case in results["cases"]
        if case["recording"]
    }


def checks(case):
    """A later version may add a check, which is unsupported for these recordings."""
    judged = ((name, check) for name, check in case["checks"].items() if check["result"] != "unsupported")
    return {name: (check["result"], check["cause"], check["kinds"]) for name, check in judged}


def within(old, new):
    """Return whether `new` has all that `old` has. Later versions may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def stored(path):
    return json.loads(path.read_text())


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def answers(questions):
    """Return what an audit's answers say, without their wording. A missing rule is described, not quoted."""
    return {
        name: (
            answer["result"],
            answer["cases"],
            answer["accepted"],
            [("missing" if f["rule"].startswith("missing") else f["rule"], f["captured"]) for f in answer["findings"]],
        )
        for name, answer in questions.items()
    }


@each("*/runs/*/results.json", "*/audits/*/results.json")
def test_recordings_get_the_same_verdicts(path):
    assert verdicts(vpnlab_json("judge", path.parent)) == verdicts(stored(path))


@each("*/*.jsonl")
def test_a_single_recording_gets_the_same_verdict(path):
    assert verdicts(vpnlab_json("judge", path)) == verdicts(stored(path.with_suffix(".json")))


@each("*/runs/*/results.json", "*/audits/*/results.json")
def test_results_open_whole(path):
    assert within(stored(path), as_json(msgspec.convert(stored(path), Results)))


@each("*/cases/*.toml", "*/clients/*.toml")
def test_case_and_client_files_read_the_same(path):
    assert within(stored(path.with_suffix(".json")), vpnlab_json("describe", path))


@each("*/audits/*.json")
def test_an_audit_opens_whole(path):
    assert within(stored(path), as_json(msgspec.convert(stored(path), Audit)))


@each("*/audits/*.json")
def test_the_recordings_of_an_audit_give_the_same_answers(path):
    questions = stored(path)["questions"]
    judged = msgspec.convert(vpnlab_json("judge", path.with_suffix(""))["cases"], list[Verdict])
    accepted = [name for name, answer in questions.items() if answer["accepted"]]
    cases_of = {name: answer["cases"] for name, answer in questions.items()}
    assert answers(as_json(answer_all(cases_of, judged, accepted))) == answers(questions)


@each("*/hunts/*/cases.json")
def test_a_hunt_generates_the_same_cases(path):
    hunt = stored(path)
    choice = "--seed", hunt["seed"], "--cases", len(hunt["cases"]), "--generator", hunt["generator"]
    now = vpnlab_json("hunt", *choice, "--model", "--dry-run")
    assert within(hunt, now)
    assert [each["case"] for each in now["cases"]] == [each["case"] for each in hunt["cases"]]


@each("*/hunts/*/hunt.json")
def test_the_report_of_a_hunt_opens_whole(path, tmp_path):
    report, merged = stored(path), vpnlab_json("hunt", "--merge", path, "--out", tmp_path)
    for finding in report["findings"]:  # these two name the folder
        del finding["verdict"]["repro"], finding["verdict"]["recording"]
    assert report["findings"] and within(report, merged)


@each("*/hunts/*/hunt.json")
def test_the_findings_of_a_hunt_are_judged_and_replayed_the_same(path, tmp_path):
    for finding in stored(path)["findings"]:
        saved, verdict = path.with_name("findings") / finding["fingerprint"], finding["verdict"]
        (judged,) = vpnlab_json("judge", saved.with_suffix(".jsonl"))["cases"]
        options = shlex.split(verdict["repro"])[3:]
        (replayed,) = vpnlab_json("run", saved.with_suffix(".toml"), *options, "--out", tmp_path)["cases"]
        assert checks(judged) == checks(verdict)
        assert replayed["result"] == "fail"
        assert replayed["checks"][finding["fingerprint"].partition("-")[0]]["result"] == "fail"


@each("*/puzzles.json")
def test_puzzle_ids_stand_for_the_same_puzzles(path):
    for row in stored(path):
        assert within(row["plan"], vpnlab_json("challenge", *row["arguments"], "--dry-run")), row
        assert puzzle_of(row["plan"]["id"]).staging.before_start == row["before_start"], row


@each("*/starters.json")
def test_starter_packs_keep_their_ids(path):
    packs = {pack["pack"]: pack["ids"] for pack in vpnlab_json("starters")}
    assert within({pack["pack"]: pack["ids"] for pack in stored(path)}, packs)


@each("*/games/*.json")
def test_a_shared_game_names_the_same_puzzle(path):
    game = stored(path)
    plan = vpnlab_json(*game["share"].splitlines()[-1].split()[1:], "--dry-run")
    assert plan["answer"] == game["truth"]
    assert all(plan[key] == game[key] for key in ("id", "difficulty", "target"))
