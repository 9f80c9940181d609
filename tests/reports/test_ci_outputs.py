from xml.etree import ElementTree

import pytest

from vpnlab.reports.files import write_reports
from vpnlab.reports.junit import write_junit


def test_junit_gives_each_result_its_element(tmp_path, verdict, results):
    expected = {
        "pass": [],
        "fail": ["failure"],
        "inconclusive": ["error"],
        "unsupported": ["skipped"],
        "known": ["skipped"],
        "stale": ["failure"],
        "untold": ["error"],
    }
    listed = {"known": "fail", "stale": "pass", "untold": "inconclusive"}
    verdicts = [verdict(listed.get(n, n), case=n, known_failure="why" if n in listed else None) for n in expected]
    write_junit(results(*verdicts), tmp_path / "junit.xml")
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert {test.get("name").split()[0]: [each.tag for each in test] for test in root.iter("testcase")} == expected
    for totals in (root, root.find("testsuite")):
        assert [totals.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "2", "2", "2"]
    assert "replay: vpnlab run" in root.find(".//failure").text


def test_junit_tells_clients_and_rounds_apart(tmp_path, verdict, results):
    write_junit(results(*(verdict("pass", client=c, seed=s) for c in "ab" for s in (8, 9))), tmp_path / "junit.xml")
    tests = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert [(test.get("classname"), test.get("name")) for test in tests] == [
        (client, name) for client in "ab" for name in ("pass via direct", "pass via direct, round 2")
    ]


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


def test_the_step_summary_is_appended(summary, tmp_path, verdict, results):
    summary.write_text("earlier")
    write_reports(results(verdict("pass")), tmp_path)
    assert summary.read_text() == "earlier\n" + (tmp_path / "lab.md").read_text()


def test_a_long_summary_keeps_the_failures_and_stays_under_the_limit(summary, tmp_path, verdict, results):
    summary.write_text("x" * 1_000_000)
    long = results(*(verdict("fail", seed=seed, log="é" * 1000) for seed in range(100)))
    for _ in range(3):
        write_reports(long, tmp_path)
    assert summary.stat().st_size < 1024 * 1024
    text = summary.read_text()
    assert all(words in text for words in ("0 of 100 passed", "### fail via direct", "cut to fit"))
    assert text.count("```text\n") == text.count("```\n")


def test_a_summary_that_cannot_be_written_is_only_a_warning(summary, tmp_path, verdict, results, capsys):
    summary.mkdir()
    write_reports(results(verdict("pass")), tmp_path)
    assert "cannot write the step summary" in capsys.readouterr().err
