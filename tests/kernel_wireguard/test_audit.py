"""The audit, from the command line, of a config without a kill switch and with the one that `harden` writes."""

import json
import subprocess

import pytest
from support.live import SETUPS, VPNLAB

from vpnlab.audit.questions import QUESTIONS

pytestmark = pytest.mark.live


def audited(command, out, *more):
    arguments = [command, str(SETUPS / "wg0.conf"), "--jobs", "2", "--out", str(out), *more]
    done = subprocess.run([*VPNLAB, *arguments], capture_output=True, text=True)
    assert "wg-quick ran on kernel WireGuard." in done.stdout, done.stdout + done.stderr
    results = json.loads((out / "results.json").read_text())
    return done, results, {name: answer["result"] for name, answer in results["questions"].items()}


def test_the_firewall_of_harden_holds(out):
    done, results, answers = audited("harden", out / "hardened")
    assert (done.returncode, answers) == (0, dict.fromkeys(QUESTIONS, "pass")), done.stdout
    assert {case["checks"]["leak"]["result"] for case in results["cases"]} == {"pass"}
