"""The real command. Those that bring a tunnel up do so in fresh namespaces with no link out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import need

from vpnlab.peers.tunnel.cli import main

ROTATE = "--tunnel rotate --plugin-folder rotate=."


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-- true", "--wireguard --tunnel is required"),
        ("--wireguard bad.conf", "name the program after --"),
        ("--wireguard bad.conf true", "name the program after --"),
        ("--wireguard bad.conf --fast -- true", "no option --fast"),
        ("--wireguard none.conf -- true", "none.conf: cannot read it"),
        ("--wireguard bad.conf -- true", "bad.conf:2"),
        ("--wireguard bad.conf --set rotate.every=1s -- true", "PLUGIN.KEY=VALUE"),
        ("--tunnel rotor -- true", "Installed: rotate"),
        ("--tunnel rotate -- true", "--plugin-folder rotate=DIR"),
        ("--tunnel rotate --plugin-folder rotate=none -- true", "none is not a folder"),
        (f"{ROTATE} --set rotate.every=5 -- true", "with a unit"),
        (f"{ROTATE} --set rotate.every=0s -- true", "at least 100ms"),
        (f"{ROTATE} --set rotate.evry=5s -- true", "rotate.every"),
    ],
)
def test_bad_arguments_give_121_and_the_cause(arguments, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad.conf").write_text("[Interface]\nAdress = 10.9.0.2\n")
    assert main(arguments.split()) == 121
    assert said in capsys.readouterr().err


def test_start_up_imports_nothing_heavy():
    code = "import sys, vpnlab.peers.tunnel.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyroute2", "trio", "rich", "jinja2", "importlib.metadata"}.intersection(loaded)


@pytest.fixture
def live(tmp_path):
    def run(*program, flags="--wireguard wg0.conf --out record"):
        world = [sys.executable, Path(__file__).with_name("live_world.py"), tmp_path]
        command = [*world, "vpnlab.peers.tunnel", *flags.split(), "--", *program]
        # Output is read to its end, so a process left behind runs into the timeout.
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.live
def test_curl_works_through_each_kind_of_proxy(live, tmp_path):
    need("curl", "curl")
    script = """
        curl -sS http://203.0.113.80/plain
        curl -sS --proxytunnel http://203.0.113.80/connect
        curl -sS --proxy "$ALL_PROXY" http://web.test/socks
        curl -sS http://127.0.0.1/
    """
    done = live("sh", "-c", script, flags=f"{ROTATE} --out record")
    assert (done.returncode, done.stderr) == (120, "")
    assert done.stdout.splitlines() == [
        *(f"/{path} for 10.9.0.2" for path in ("plain", "connect", "socks")),
        "vpnlab-tunnel: refused: 127.0.0.1 is a special address (loopback)",
    ]
    lines = [json.loads(line) for line in (tmp_path / "record").read_text().splitlines()]
    assert [line["fields"]["bytes_down"] for line in lines if line["type"] == "connection.close"] == [
        39,
        41,
        39,
    ]
    assert not (tmp_path / "hook-ran").exists()


SEALED = """
import os, socket
print([name for _, name in socket.if_nameindex() if name in ("lo", "wg0")])
print(os.strerror(socket.socket().connect_ex(("203.0.113.80", 80))))
try:
    os.readlink(f"/proc/{os.getppid()}/ns/net")
except PermissionError:
    print("the client's namespaces are out of reach")
"""


@pytest.mark.live
def test_the_program_is_sealed(live):
    lines = live(sys.executable, "-c", SEALED).stdout.splitlines()
    assert lines == ["['lo']", "Network is unreachable", "the client's namespaces are out of reach"]


@pytest.mark.live
def test_sigterm_goes_to_the_program_and_no_process_is_left(live):
    done = live("sh", "-c", "trap 'exit 9' TERM; (sleep 100 & sleep 100) & kill $PPID; wait")
    assert done.returncode == 9


@pytest.mark.live
def test_sigkill_takes_the_outside_process_too(live):
    assert live("sh", "-c", "kill -KILL $PPID").returncode == 256 - 9


@pytest.mark.parametrize(("program", "code"), [("./none", 127), ("./wg0.conf", 126)])
@pytest.mark.live
def test_a_program_that_cannot_run(live, program, code):
    done = live(program)
    assert done.returncode == code
    assert done.stderr.startswith(f"vpnlab-tunnel: cannot run {program}: ")


@pytest.mark.parametrize(("path", "code"), [("none/record", 121), ("/dev/full", 124)])
@pytest.mark.live
def test_a_record_that_cannot_be_written(live, path, code):
    done = live("true", flags=f"--wireguard wg0.conf --out {path}")
    assert done.returncode == code
    assert done.stderr.startswith("vpnlab-tunnel: cannot write the record")
