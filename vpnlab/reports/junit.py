"""JUnit XML: a suite for each client, and a test for each case."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from vpnlab.base.output import replacing
from vpnlab.base.text import one_line
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.explain import explain, label
from vpnlab.reports.results import Results

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def write_junit(results: Results, path: Path) -> None:
    root = Element("testsuites", _totals(results.cases), name="vpnlab", time=str(results.seconds))
    for client in dict.fromkeys(verdict.client for verdict in results.cases):
        own = [verdict for verdict in results.cases if verdict.client == client]
        seconds = sum(verdict.seconds for verdict in own)
        suite = SubElement(root, "testsuite", _totals(own), name=one_line(client), time=f"{seconds:.2f}")
        suite.extend(_test(verdict, verdict.seed - results.seed + 1) for verdict in own)
    indent(root)
    with replacing(path) as file:
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _outcome(verdict: Verdict) -> str | None:
    if verdict.fails_the_run:
        return "failure"
    return {"pass": None, "inconclusive": "error"}.get(verdict.result, "skipped")


def _totals(verdicts: Sequence[Verdict]) -> dict[str, str]:
    outcomes = list(map(_outcome, verdicts))
    return {"tests": str(len(outcomes)), **{name: str(outcomes.count(tag)) for name, tag in _COUNTS.items()}}


def _test(verdict: Verdict, round: int) -> Element:
    # The seed is not in the name, so that a CI server can follow a test from run to run.
    name = f"{verdict.case} via {verdict.via}" + " in the model" * (verdict.world == "model")
    name += f", round {round}" * (round > 1)
    test = Element("testcase", classname=one_line(verdict.client), name=one_line(name), time=str(verdict.seconds))
    if tag := _outcome(verdict):
        message = one_line(f"{label(verdict)}: {verdict.happened}")
        SubElement(test, tag, message=message).text = explain(verdict)
    return test
