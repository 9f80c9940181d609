"""The script behind action.yml, started as the action starts it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DEFAULTS = {
    name: value.strip('"')
    for name, value in re.findall(
        r"^  (\w+):\n(?:    .*\n)+?    default: (.*)$", (ROOT / "action.yml").read_text(), re.M
    )
}
LEAKING = {"client": "planted:one-packet", "args": "slow-path --via direct --model"}


@pytest.fixture
def act(tmp_path):
    """Run the step `run`, with this environment's vpnlab as the one that `install` made."""
    (tmp_path / "vpnlab").mkdir()
    (tmp_path / "vpnlab/venv").symlink_to(sys.prefix)

    def run(**inputs):
        files = {"GITHUB_OUTPUT": str(tmp_path / "output"), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        environment = os.environ | files | {"RUNNER_TEMP": str(tmp_path), "INPUTS": json.dumps(DEFAULTS | inputs)}
        command = [sys.executable, ROOT / "tools/action.py", "run"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def report_in(tmp_path):
    return Path((tmp_path / "output").read_text().splitlines()[-1].removeprefix("report="))


def test_a_failure_fails_the_job_until_the_proposed_baseline_is_committed(act, tmp_path):
    first = act(**LEAKING)
    assert first.returncode == 1
    assert "commit the artifact's 'vpnlab-baseline.toml'" in first.stdout
    assert "slow-path" in (tmp_path / "summary").read_text()
    assert {"lab.md", "report.html", "junit.xml"} <= {each.name for each in report_in(tmp_path).iterdir()}
    shutil.copy(report_in(tmp_path) / "vpnlab-baseline.toml", tmp_path)
    assert act(**LEAKING).returncode == 0


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({}, "nothing of yours"),
        ({"command": "harden", "config": "wg0.conf"}, "run or audit"),
        ({"client": "reference", "args": "--exclude 'dns-*"}, "`args` cannot be read"),
        ({"client": "reference", "args": "'$(touch made)'"}, "$(touch made)"),
        ({"client": "absent.toml", "args": "steady --model --via direct --junit"}, "--junit"),
        ({"client": "reference", "args": "--help"}, "nothing was tested"),
        ({"client": "reference", "args": "steady --model --out=elsewhere"}, "cannot have --out"),
        ({"client": "reference", "args": "steady --model", "confg": "wg0.conf"}, "'confg' is no input"),
        ({"client": "reference", "args": "steady --model --update-baseline"}, "forgives every new failure"),
        ({"command": "audit", "config": "-h"}, "-h: cannot read it"),
    ],
)
def test_bad_inputs_fail_the_job_and_stay_text(act, tmp_path, inputs, said):
    done = act(**inputs)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert said in done.stderr
    assert not (tmp_path / "made").exists()


def test_inputs_are_read_as_github_and_a_shell_read_them(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    from tools import action

    assert tuple(DEFAULTS) == action.INPUTS
    inputs = action.read_inputs(json.dumps(DEFAULTS | {"Client": "vpn.toml", "args": "--quick \\\n  --pcap\n"}))
    assert action.arguments(inputs, tmp_path, None)[-3:] == ["--client=vpn.toml", "--quick", "--pcap"]


def test_install_leaves_the_runners_resolver_and_firewall_alone(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    from tools import action

    commands = []
    (restriction := tmp_path / action.RESTRICTION.name).touch()
    monkeypatch.setattr(action, "RESTRICTION", restriction)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(list(map(str, command))))
    action.install(tmp_path)
    (apt,) = (each for each in commands if "apt-get" in each and "install" in each)
    assert {"--no-install-recommends", "wireguard-tools", "nftables"} <= set(apt)
    assert not {"systemd-resolved", "ufw"} & set(apt)
    assert commands[-1][-1] == "kernel.apparmor_restrict_unprivileged_userns=0"
    assert f"TOOLS := {' '.join(action.UNPACKED)}\n" in (ROOT / "Makefile").read_text()
