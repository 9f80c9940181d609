"""The machine is what the other tests take it for."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from support.live import ROOT, vpnlab


def test_the_user_is_an_ordinary_one():
    status = dict(line.split(":\t") for line in Path("/proc/self/status").read_text().splitlines())
    assert 0 not in (*os.getresuid(), *os.getresgid(), *os.getgroups())
    assert int(status["CapPrm"], 16) == 0
    assert Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    refused = subprocess.run(["ip", "link", "add", "wg9", "type", "wireguard"], capture_output=True, text=True)
    assert "Operation not permitted" in refused.stderr


def test_there_is_no_network_card():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    classes = [path.read_text() for path in Path("/sys/bus/pci/devices").glob("*/class")]
    assert classes
    assert not any(each.startswith("0x02") for each in classes)


def test_the_hosts_files_are_read_only():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    assert [target for _, target, kind, options, *_ in mounts if kind == "9p" and options.startswith("rw")] == [
        os.environ["VM_OUT"]
    ]


@pytest.mark.live
def test_doctor_finds_all_that_it_needs():
    done = vpnlab("doctor", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok       the kernel's WireGuard" in done.stdout
    assert "ok       more users" in done.stdout
    assert "broken" not in done.stdout
