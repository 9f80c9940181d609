"""What released versions wrote still opens, and means the same. Each folder in released/ was made by that version."""

import json
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from vpnlab import Verdict
from vpnlab.cli.main import main

RELEASED = Path(__file__).with_name("released")


def each(pattern):
    paths = sorted(RELEASED.glob(pattern))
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
    """Later versions may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return old == new


@each("*/runs/*")
def test_recordings_get_the_same_verdicts(path):
    assert verdicts(vpnlab_json("judge", path)) == verdicts(json.loads((path / "results.json").read_text()))


@each("*/*.jsonl")
def test_the_recording_of_a_shell_gets_the_same_verdict(path):
    assert verdicts(vpnlab_json("judge", path)) == verdicts(json.loads(path.with_suffix(".json").read_text()))


@each("*/runs/*/results.json")
def test_results_open_whole(path):
    for case in json.loads(path.read_text())["cases"]:
        assert within(case, json.loads(msgspec.json.encode(msgspec.convert(case, Verdict))))


@each("*/c*/*.toml")
def test_case_and_client_files_read_the_same(path):
    assert within(json.loads(path.with_suffix(".json").read_text()), vpnlab_json("describe", path))
