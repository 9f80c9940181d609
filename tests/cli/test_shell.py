import os
import re
import subprocess
import sys
import termios

import pytest
from support import need
from support.terminal import Terminal

from vpnlab.api.lab import interactive_job
from vpnlab.api.shell import opening_steps

SHELL = [sys.executable, "-m", "vpnlab", "shell"]


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        (None, ["start", "wait worked"]),
        ("peer-silent", ["start", "wait worked (count=3)", "inject silence", "wait effect (at_most=2s)"]),
        ("first-handshake-lost", ["inject drop-handshakes (count=1)", "start", "wait worked (at_most=15s)"]),
    ],
)
def test_the_shell_opens_after_the_first_fault_with_the_client_started(case, steps):
    assert [str(step) for step in opening_steps(interactive_job(case, {}))] == steps


@pytest.mark.live
def test_keys_and_window_size_reach_the_shell_and_the_terminal_is_restored():
    need("bash", "bash")
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (30, 100))
    settings, terminal = termios.tcgetattr(slave), Terminal(master)
    waits = "sh -c 'echo up$((1+1)); exec sleep 600'\n"
    with subprocess.Popen(["setsid", "--ctty", *SHELL], stdin=slave, stdout=slave, stderr=slave) as shell:
        try:
            terminal.expect(r"\(vpnlab live\) \$ ")
            terminal.type(waits)
            terminal.expect("up2")
            terminal.type("\x03")
            terminal.expect(r"\$ ")
            terminal.type("echo code $?; stty size\n")
            terminal.expect(r"code 130\s+30 100")
            termios.tcsetwinsize(master, (40, 120))
            terminal.type(waits)
            terminal.expect("up2")
            terminal.type("\x1a")
            terminal.expect(r"(?s)Stopped.*\$ ")
            terminal.type("bg; stty size; exit\n")
            terminal.expect("40 120")
            terminal.expect("No leak: ")
            assert shell.wait(60) == 0
            assert termios.tcgetattr(slave) == settings
        finally:
            shell.kill()
            os.close(master)
            os.close(slave)


@pytest.mark.live
def test_piped_commands_drive_the_faults_and_a_leak_is_printed():
    need("wg-quick", "wireguard-tools")
    need("curl", "curl")
    script = "vpnlab ctl inject route-push\nvpnlab ctl status\ncurl -s $VPNLAB_URL\nvpnlab ctl lift loss\n"
    run = subprocess.run([*SHELL, "--client", "wg-quick"], input=script, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1, run.stderr
    assert '"spec": "route-push"' in run.stdout
    assert "page from router" in run.stdout
    assert "loss is not on" in run.stderr
    assert "the shell ended with code 2" in run.stderr
    assert re.search(r"(?s)LEAKED: .*opened by inject route-push", run.stderr)


@pytest.mark.live
def test_leaving_at_once_does_not_hide_a_leak():
    command = [sys.executable, "-m", "vpnlab", "shell", "peer-silent", "--client", "planted:falls-back"]
    done = subprocess.run(command, input="true", capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "LEAKED" in done.stderr
