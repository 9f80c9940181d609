"""A tracer learns an exit code that the parent hides, and changes nothing else."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from vpnlab.worlds.kernel.device.tracing import Tracer

DAEMON = """
import ctypes, mmap, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: {end})
{setup}
print(os.readlink("/proc/self"), flush=True)
while sys.stdin.readline():
    print("awake", flush=True)
"""


@contextmanager
def traced(end, setup="", parent=("sh", "-c", 'ulimit -c 0; "$@"; echo $?', "sh")):
    command = [*parent, sys.executable, "-IS", "-c", DAEMON.format(end=end, setup=setup)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        pid = int(shell.stdout.readline())
        yield shell, pid, Tracer(pid)


@pytest.mark.parametrize(
    ("end", "code", "told"), [("os._exit(0)", 0, 0), ("os._exit(3)", 3, 3), ("ctypes.string_at(0)", -11, 139)]
)
def test_the_tracer_and_the_parent_both_get_the_code(end, code, told):
    with traced(end) as (shell, pid, tracer):
        os.kill(pid, signal.SIGTERM)
        assert (int(shell.stdout.readline()), tracer.code()) == (told, code)


def test_a_suspended_process_rests_until_it_is_woken():
    with traced("os._exit(0)") as (shell, pid, tracer):
        os.kill(pid, signal.SIGSTOP)
        shell.stdin.write(b"\n")
        assert not select.select([shell.stdout], [], [], 0.3)[0]
        os.kill(pid, signal.SIGCONT)
        assert shell.stdout.readline() == b"awake\n"
        os.kill(pid, signal.SIGKILL)
        assert tracer.code() == -signal.SIGKILL


def test_a_process_with_a_sanitizer_is_left_free_to_trace_itself():
    with traced("os._exit(0)", "shadow = mmap.mmap(-1, 2**42, mmap.MAP_PRIVATE, 0)") as (_, pid, tracer):
        assert "TracerPid:\t0\n" in Path(f"/proc/{pid}/status").read_text()
        assert tracer.code() is None


@pytest.mark.live
def test_a_pid_1_still_dies_of_its_crash():
    with traced("ctypes.string_at(0)", parent=("prlimit", "--core=0", "unshare", "-rpf")) as (shell, pid, _):
        os.kill(pid, signal.SIGTERM)
        assert shell.wait(10) == -signal.SIGSEGV
