"""`vpnlab relay` under a low limit on open files."""

import contextlib
import re
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from vpnlab.relay import control


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def control_socket(stack):
    return Path(stack.enter_context(tempfile.TemporaryDirectory()), "control")


@pytest.fixture
def start(stack, control_socket):
    """The relay's process, and its port if it came up."""
    server = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    server.bind(("127.0.0.1", 0))
    to = f"127.0.0.1:{server.getsockname()[1]}"

    def start(soft, hard, *arguments):
        command = ["bash", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "-", sys.executable]
        command += ["-m", "vpnlab", "relay", "--listen", "127.0.0.1:0", "--to", to, "--target", f"other={to}"]
        command += ["--control", control_socket, *arguments]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        listening = re.match(r"listening on \S+:(\d+) ", process.stdout.readline())
        return process, listening and int(listening[1])

    return start


@pytest.fixture
def flood(stack, control_socket):
    """Send from many ports, and give the status once the relay has read it all."""

    def flood(port, clients):
        for _ in range(clients):
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).sendto(b"x", ("127.0.0.1", port))
            status = control.ask(control_socket, control.Status())
        return status

    return flood


def errors_at_the_end(process):
    process.terminate()
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 0, errors
    return errors


def test_too_many_flows_are_refused_with_a_number_that_fits(start):
    process, port = start(100, 100, "--max-flows", "2000")
    assert port is None
    fitting = int(re.search(r"Use --max-flows (\d+)", process.stderr.read())[1])
    assert process.wait() == 2
    assert 30 < fitting < 50
    assert start(100, 100, "--max-flows", str(fitting))[1]


def test_the_soft_limit_is_raised(start, flood):
    process, port = start(40, 300, "--max-flows", "100")
    assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[0] > 200
    assert flood(port, 60)["overflow"] == {}
    assert errors_at_the_end(process) == ""


def test_the_default_shrinks(start, flood):
    process, port = start(50, 50)
    status = flood(port, 60)
    assert list(status["overflow"]) == ["flow cap"]
    assert f"only {status['flows']} flows" in errors_at_the_end(process)


def test_the_control_socket_answers_when_descriptors_run_out(start, flood):
    process, port = start(1000, 1000)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (30, 30))
    assert list(flood(port, 60)["overflow"]) == ["opening a socket (Too many open files)"]
    assert errors_at_the_end(process) == ""
