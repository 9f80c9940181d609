"""The stand-in for `wg`, in front of an `echo` that shows what the real one would be given."""

import shutil
import subprocess
from pathlib import Path

import pytest

from vpnlab.worlds.kernel.device import stand_ins

LATE_KEY = "(sleep 0.1; echo secret)"


@pytest.mark.parametrize(
    ("hook", "passed_on"),
    [
        (f"{LATE_KEY} | ./wg set wg0 private-key /dev/stdin", ""),
        (f"{LATE_KEY} | ./wg set wg0 peer P preshared-key /dev/fd/0 endpoint E", "set wg0 peer P endpoint E\n"),
        ("./wg set wg0 private-key missing.key fwmark 1", "set wg0 fwmark 1\n"),
        ("echo unread | { ./wg set wg0 private-key <(echo secret); cat; }", "unread\n"),
        ("./wg set wg0 peer P allowed-ips ''", "set wg0 peer P allowed-ips \n"),
    ],
)
def test_a_hook_succeeds_and_its_keys_are_left_out(tmp_path, hook, passed_on):
    Path(shutil.copy(Path(stand_ins.__file__).with_name("wg.sh"), tmp_path / "wg")).chmod(0o755)
    (tmp_path / "real-wg").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "real-wg").chmod(0o755)
    as_wg_quick = ["bash", "-e", "-o", "pipefail", "-c", hook]
    assert subprocess.check_output(as_wg_quick, cwd=tmp_path, text=True, timeout=20) == passed_on
