"""The model repeats itself, and touches nothing of the machine."""

import os
import platform
import socket
import subprocess
import sys
import time

from vpnlab.worlds.model.run import record

CASES = ["peer-returns", "loss", "rotate-download", "client-killed", "endpoint-moves", "all-handshakes-lost"]

DIGESTS = """
import hashlib, sys
import vpnlab.batch.model, vpnlab.batch.running
from vpnlab.worlds.model.run import record
from vpnlab.jobs.selection import Selection

for case in sys.argv[1:]:
    job = Selection(cases=[case], seed=5, model=True).jobs()[-1]
    print(case, hashlib.sha256(b"".join(record(job))).hexdigest())
kernel = [name for name in sys.modules if name.startswith(("vpnlab.worlds.kernel", "vpnlab.peers.linux", "pyroute2"))]
assert not kernel, kernel
"""


def test_other_processes_give_the_same_bytes_in_any_order_and_import_no_kernel_code():
    def digests(hash_seed, cases):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        done = subprocess.run([sys.executable, "-c", DIGESTS, *cases], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return sorted(done.stdout.splitlines())

    first = digests("1", CASES)
    assert len(first) == len(CASES)
    assert first == digests("2", CASES[::-1])


def test_another_seed_gives_other_events(job_of):
    assert record(job_of("loss", seed=1))[1:] != record(job_of("loss", seed=2))[1:]


def test_a_recording_says_nothing_of_this_machine(job_of):
    text = b"".join(record(job_of("peer-silent"))).decode()
    assert '"world":"model"' in text
    for private in (sys.executable, platform.release(), time.strftime("%Y-%m-%d")):
        assert private not in text


def test_no_network_socket_process_or_real_clock_is_used(job_of, monkeypatch):
    jobs = [job_of("endpoint-moves"), job_of("rotate-timed"), job_of("peer-silent", "planted:falls-back")]
    expected = [record(job) for job in jobs]
    used, real_socket = [], socket.socket.__init__

    def open_socket(self, family=-1, *arguments, **keywords):
        used.append("socket")
        real_socket(self, family, *arguments, **keywords)

    forbidden = {
        time: ["time", "time_ns", "monotonic", "perf_counter", "sleep"],
        os: ["fork", "posix_spawn", "urandom"],
        socket: ["getaddrinfo"],
        subprocess: ["Popen"],
    }
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "__init__", open_socket)
        for module, names in forbidden.items():
            for name in names:
                patch.setattr(module, name, lambda *_, name=name, **__: used.append(name))
        recorded = [record(job) for job in jobs]
    assert not used
    assert recorded == expected
