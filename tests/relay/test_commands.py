"""`vpnlab relay` as a process of its own, driven by `vpnlab ctl`."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile

import pytest
from click.testing import CliRunner

from vpnlab.base.errors import HostError, InputError
from vpnlab.cli.relay import ctl, relay
from vpnlab.relay.standalone import leads_back, show_address


@pytest.fixture(autouse=True)
def runtime_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.delenv("VPNLAB_CONTROL", raising=False)
        yield folder


@pytest.fixture
def udp():
    with contextlib.ExitStack() as stack:

        def make(host="127.0.0.1"):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            sock = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            sock.bind((host, 0))
            sock.settimeout(10)
            return sock

        yield make


def name_of(sock):
    return show_address(sock.getsockname())


@contextlib.contextmanager
def running(server, *arguments, listen="127.0.0.1:0"):
    command = [sys.executable, "-c", "from vpnlab.cli.relay import relay; relay()"]
    command += ["--listen", listen, "--to", name_of(server), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            host, port = re.match(r"listening on \[?(\S+?)\]?:(\d+) ", process.stdout.readline()).groups()
            yield process, (host, int(port))
        finally:
            process.kill()


def invoke(command, *arguments):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_ctl_injects_lifts_and_reports_through_the_default_socket(udp):
    client, server, other = udp(), udp(), udp()
    arguments = ["--fault", "duplicate:rate=1", "--target", f"impostor={name_of(other)}"]
    with running(server, *arguments) as (_, address):
        client.sendto(b"twice", address)
        assert [server.recv(99), server.recv(99)] == [b"twice", b"twice"]

        invoke(ctl, "inject", "redirect")
        invoke(ctl, "lift", "duplicate")
        client.sendto(b"elsewhere", address)
        assert other.recv(99) == b"elsewhere"
        status = json.loads(invoke(ctl, "status"))
        assert status["faults"] == [
            {"kind": "redirect", "spec": "redirect", "spent": False, "effects": {"redirected": 1}}
        ]
        assert status["traffic"]["up"] == {"packets": 2, "size_bytes": 14, "delivered": 2}
        assert (status["flows"], status["overflow"]) == (1, {})

        with pytest.raises(InputError, match="Did you mean 'redirect'"):
            invoke(ctl, "lift", "redirct")
        with pytest.raises(InputError, match="raw socket"):
            invoke(ctl, "inject", "port-unreachable")
        with pytest.raises(InputError, match="is in use"):
            invoke(relay, "--listen", "127.0.0.1:0", "--to", name_of(server))

        invoke(ctl, "lift")
        client.sendto(b"ping", address)
        data, source = server.recvfrom(99)
        server.sendto(b"pong", source)
        assert (data, client.recvfrom(99)) == (b"ping", (b"pong", address))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly(udp, runtime_folder, monkeypatch, number):
    path = f"{runtime_folder}/named"
    with running(udp(), "--control", path, "--seed", "7") as (process, _):
        monkeypatch.setenv("VPNLAB_CONTROL", path)
        assert json.loads(invoke(ctl, "status"))["seed"] == 7
        process.send_signal(number)
        assert (process.communicate(timeout=10), process.returncode) == (("", ""), 0)
    with pytest.raises(HostError, match="No such file"):
        invoke(ctl, "--control", path, "status")


def test_it_relays_over_ipv6(udp):
    client, server = udp("::1"), udp("::1")
    with running(server, listen="[::1]:0") as (_, address):
        client.sendto(b"ping", address)
        server.sendto(*server.recvfrom(99))
        assert client.recv(99) == b"ping"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--listen 51820", "must be HOST:PORT"),
        ("--listen :51820", "must be HOST:PORT"),
        ("--listen ::1:51820", "must be HOST:PORT"),
        ("--listen 127.0.0.1:65536", "from 0 to 65535"),
        ("--to 127.0.0.1:0", "from 1 to 65535"),
        ("--to a..b:1", "cannot be looked up"),
        ("--target 127.0.0.1:1", "NAME=HOST:PORT"),
        ("--idle 30", "with a unit"),
        ("--fault loss:rate=30", "from 0 to 1"),
        ("--fault redirect", "no target 'impostor'"),
        ("--fault silence:peer=spare", "one endpoint"),
        ("--fault endpoint-moves", "the lab's resolver"),
        ("--fault delay " * 65, "limit of 64 faults"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_arguments_are_refused_with_the_reason(udp, arguments, reason):
    with pytest.raises(InputError, match=reason):
        invoke(relay, "--listen", "127.0.0.1:0", "--to", name_of(udp()), *arguments.split())


def test_a_taken_port_is_named(udp):
    with pytest.raises(HostError, match="already in use"):
        invoke(relay, "--listen", name_of(udp()), "--to", name_of(udp()))


@pytest.mark.parametrize(
    ("target", "listen", "loops"),
    [
        (("192.0.2.1", 5), ("192.0.2.1", 5), True),
        (("127.0.0.1", 5), ("0.0.0.0", 5), True),
        (("192.0.2.1", 5), ("0.0.0.0", 5), False),
        (("127.0.0.1", 6), ("127.0.0.1", 5), False),
        (("::1", 5), ("0.0.0.0", 5), False),
    ],
)
def test_a_target_that_is_the_relay_itself_is_recognised(target, listen, loops):
    assert leads_back(target, listen) is loops
