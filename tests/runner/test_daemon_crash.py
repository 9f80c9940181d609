"""The lab sees the crash of a daemon that the start command has detached."""

import pytest
from support import need, nightly
from support.live import jobs

from vpnlab.batch.running import open_batch

CLIENT = """
name = "daemon"
entry = "routes"
start = ["{python}", "{dir}/daemon.py", "{config}"]
"""
DAEMON = """
import os, signal, socket, subprocess, sys

def end(*_):
    subprocess.run(["wg-quick", "down", sys.argv[1]])
    CRASH

subprocess.run(["wg-quick", "up", sys.argv[1]], check=True)
signal.signal(signal.SIGTERM, end)
control = socket.create_server(("127.0.0.1", 0))
if not os.fork():
    control.accept()
"""


@pytest.mark.live
@pytest.mark.parametrize(
    ("crash", "causes"),
    [
        pytest.param("os.kill(os.getpid(), signal.SIGSEGV)", ("crashes-at-stop",), id="signal"),
        nightly("os._exit(139)", ("crashes-at-stop",), id="as a shell passes it on"),
        nightly("os._exit(101)", ("wrong-code",), id="a panic"),
        nightly("os._exit(0)", (), id="sound"),
    ],
)
def test_a_detached_daemon_that_crashes_at_the_stop_fails_exit(tmp_path, crash, causes):
    need("wg-quick", "wireguard-tools")
    (tmp_path / "daemon.py").write_text(DAEMON.replace("CRASH", crash))
    (tmp_path / "daemon.toml").write_text(CLIENT)
    with open_batch(jobs("steady", client=str(tmp_path / "daemon.toml")), tmp_path / "out") as batch:
        (verdict,) = (each.result() for each in batch.verdicts)
    assert verdict.checks["exit"].causes == causes
