"""The model repeats itself, and touches nothing of the machine."""

import os
import platform
import random
import socket
import subprocess
import sys
import time

import pytest
import trio
from trio._core import _run as trio_run

from vpnlab.worlds.model.clock import Clock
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
        if family != socket.AF_UNIX:  # trio wakes itself through a socket pair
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


def order_of_cancelled_tasks(seed):
    """Trio keeps a scope's tasks in a set, so on its own it would cancel them by their addresses."""
    order = []

    async def task(number):
        try:
            await trio.sleep_forever()
        finally:
            order.append(number)

    async def main():
        with trio.move_on_after(3600):
            async with trio.open_nursery() as tasks:
                for number in range(50):
                    tasks.start_soon(task, number)

    Clock(random.Random(seed), pytest.fail).run(main)
    return order


def test_the_seed_alone_orders_trios_tasks_and_its_settings_are_put_back():
    before = trio_run._r, trio_run._ALLOW_DETERMINISTIC_SCHEDULING
    orders = [order_of_cancelled_tasks(seed) for seed in (1, 1, 1, 2)]
    assert orders[0] == orders[1] == orders[2] != orders[3]
    assert before == (trio_run._r, trio_run._ALLOW_DETERMINISTIC_SCHEDULING)
