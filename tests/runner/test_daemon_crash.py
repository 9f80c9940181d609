"""The lab sees how a daemon ends that is not the start command, and stops a supervisor before its daemons."""

import os
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs
from support import need, nightly
from support.live import ROOT, jobs

from vpnlab.base.units import Duration
from vpnlab.batch.running import open_batch
from vpnlab.reports.explain import explain
from vpnlab.worlds.kernel.device.background import Net, daemon_ids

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


def test_a_udp_socket_on_the_configs_port_makes_a_daemon(monkeypatch):
    inode, own = -1, SimpleNamespace(pid=os.getpid(), parent=0)
    background = "vpnlab.worlds.kernel.device.background"
    monkeypatch.setattr(f"{background}.sockets_of", lambda _: [inode])

    def is_daemon(port, listen_port):
        row = SimpleNamespace(listens=True, transport="udp", address=ip_address("0.0.0.0"), port=port, inode=inode)
        monkeypatch.setattr(f"{background}.read_sockets", lambda _: [row])
        return own.pid in daemon_ids([own], Net(Path("/proc/net"), listen_port))

    assert is_daemon(48213, 48213) and is_daemon(51821, None) and is_daemon(443, None)
    assert not is_daemon(48213, 51820)


SHAPES = "{python}", str(ROOT / "tests/support/setups/shapes.py"), "{config}"
TRAPS = "sh", "-c", 'trap : TERM; "$@"', "sh", "{python}", "-c"
SLOW_DAEMON = """
import fcntl, os, signal, struct, subprocess, sys, time
subprocess.run(["wg-quick", "up", sys.argv[1]], check=True)
fcntl.ioctl(os.open("/dev/net/tun", os.O_RDWR), 0x400454CA, struct.pack("16sH22x", b"own0", 1))  # TUNSETIFF
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.sigwait([signal.SIGTERM])
time.sleep(1.5)
sys.exit(subprocess.call(["wg-quick", "down", sys.argv[1]]))
"""
ENDS_LISTENER = """
set -e; wg-quick up "$0"
"$1" -c 'import socket; socket.create_server(("127.0.0.1", 8099)).accept()' &
trap 'wg-quick down "$0"; kill $!; exit' TERM; wait
"""
ASKS_IN_VAIN = """
wg-quick up "$0"; trap 'wg-quick down "$0"; exit' TERM
timeout 3 "$1" -c 'import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.sendto(b"?", ("10.9.0.1", 9)); s.recv(1)'
sleep 300 & wait
"""
BACKS_OFF = """
wg-quick up "$0"; trap 'wg-quick down "$0"; sleep 0.5; exit' TERM
(while :; do if ip link show wg0 >/dev/null; then sleep 0.2; else sleep 300; fi; done &)
sleep 300 & wait
"""
CLEANS_UP = BACKS_OFF.replace("(while", "( (trap : EXIT; while").replace("done &)", "done) &)")


@pytest.mark.live
@pytest.mark.parametrize(
    ("start", "has_stop", "outcome"),
    [
        pytest.param((*SHAPES, "foreground", "during", "0"), False, "pass", id="a supervisor's child holds the TUN"),
        nightly((*TRAPS, SLOW_DAEMON, "{config}"), False, "pass", id="a shell only waits for its slow daemon"),
        nightly(("bash", "-c", ENDS_LISTENER, "{config}", "{python}"), False, "pass", id="a child listens"),
        nightly(("bash", "-c", ASKS_IN_VAIN, "{config}", "{python}"), False, "pass", id="a UDP request fails"),
        nightly(("bash", "-c", BACKS_OFF, "{config}"), False, "inconclusive", id="a watchdog begins to sleep"),
        nightly(("bash", "-c", CLEANS_UP, "{config}"), False, "inconclusive", id="so does one with a trap"),
        nightly((*SHAPES, "detached", "before", "2"), True, "ended-early", id="an error, with a stop command"),
        nightly((*SHAPES, "detached", "before", "0"), True, "pass", id="a listener has done its work"),
    ],
)
def test_each_shape_of_client_gets_its_verdict(tmp_path, start, has_stop, outcome):
    need("wg-quick", "wireguard-tools")
    (job,) = jobs("wake-from-sleep" if {"before", ASKS_IN_VAIN} & set(start) else "steady", client="wg-quick")
    bounds = structs.replace(job.client.bounds, settle_s=Duration(1))
    client = structs.replace(job.client, start=start, stop=job.client.stop if has_stop else (), bounds=bounds)
    with open_batch([replace(job, client=client)], tmp_path / "out") as batch:
        (verdict,) = (each.result() for each in batch.verdicts)
    assert (" ".join(verdict.checks["exit"].causes) or verdict.checks["exit"].result) == outcome, explain(verdict)
