"""BPF programs that neither tc nor ip shows. A test attaches one only to a link of its own sandbox."""

import ctypes
import errno
import os
import platform
import socket
import struct
import subprocess
from contextlib import contextmanager

import pytest
from support import need
from support.live import VPNLAB
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab.base import bpf
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.snapshot.file import read_snapshot

LOAD, LINK_CREATE, SCHED_CLS, TCX_EGRESS, CLONE_REDIRECT = 5, 28, 3, 47, 13
SKB, SOCK, SOCK_OPS, DEVICE, SOCK_ADDR, SYSCTL, SOCKOPT, LSM = 8, 9, 13, 15, 18, 23, 25, 29
SYSTEMD = [
    (DEVICE, "sd_devices"),
    (DEVICE, ""),
    (SKB, "sd_fw_egress"),
    (SKB, "sd_fw_ingress"),
    (SKB, "sd_restrictif_e"),
    (SOCK_ADDR, "sd_bind4"),
    (SOCK_ADDR, "sd_bind6"),
    (SYSCTL, "sysctl_monitor"),
    (LSM, "restrict_filesy"),
]


def kernel_with(monkeypatch, programs=(), hooks=()):
    """Answer the call `bpf` as a kernel does that has these programs, and one on each of these hooks of `lo`."""

    def call(command, request):
        first, second = struct.unpack_from("II", request + bytes(4))
        if command == 16 and second >= 54 and second not in hooks:
            raise OSError(errno.ENXIO, "not a netkit link")
        if command == 16:
            return 0, struct.pack("24xI", first == 1 and second in hooks)
        if command == 11 and first == len(programs):
            raise OSError(errno.ENOENT, "no more")
        if command == 11:
            return 0, struct.pack("4xI", first + 1)
        if command == 13:
            opened.append(programs[first - 1])
            return os.open(os.devnull, os.O_RDONLY), b""
        kind, name = opened.pop()
        ctypes.memmove(struct.unpack_from("8xQ", request)[0], struct.pack("I60x16s", kind, name.encode()), 80)
        return 0, b""

    opened = []
    monkeypatch.setattr(bpf, "_bpf", call)


def test_the_programs_of_systemd_do_not_count(monkeypatch):
    kernel_with(monkeypatch, SYSTEMD)
    assert bpf.diverting_programs() == []


@pytest.mark.parametrize("kind", [SOCK, SOCK_ADDR, SOCK_OPS, SOCKOPT])
def test_a_program_that_can_rebind_or_mark_a_socket_counts(kind, monkeypatch):
    kernel_with(monkeypatch, [*SYSTEMD, (kind, "bypass"), *SYSTEMD])
    assert [each.endswith(" bypass)") for each in bpf.diverting_programs()] == [True]


@pytest.mark.parametrize(("hook", "name"), [(46, "tcx ingress"), (54, "netkit"), (55, "netkit peer")])
def test_each_hook_of_a_link_counts(hook, name, monkeypatch):
    kernel_with(monkeypatch, hooks=[hook])
    assert bpf.diverting_programs() == [f"BPF program on lo ({name})"]


def test_a_refusal_counts_only_outside_a_container(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EPERM, "refused")

    monkeypatch.setattr(bpf, "_bpf", refuse)
    monkeypatch.setattr(bpf, "_ONLY_ON_THE_HOST", marker := tmp_path / "setting")
    assert bpf.diverting_programs() == []
    marker.touch()
    with pytest.raises(PermissionError):
        bpf.diverting_programs()


@contextmanager
def copying(link, to):
    """Attach a program that copies each packet which leaves by `link` to the link `to`."""
    # r2 = to; r3 = 0; bpf_clone_redirect(); return TCX_NEXT
    steps = (0xB7, 2, socket.if_nametoindex(to)), (0xB7, 3, 0), (0x85, 0, CLONE_REDIRECT), (0xB7, 0, -1), (0x95, 0, 0)
    code = ctypes.create_string_buffer(b"".join(struct.pack("BB2xi", *step) for step in steps))
    licence = ctypes.create_string_buffer(b"MIT")
    try:
        addresses = ctypes.addressof(code), ctypes.addressof(licence)
        request = struct.pack("IIQQ24x16s", SCHED_CLS, len(steps), *addresses, b"copying")
        with open(bpf._bpf(LOAD, request)[0], "rb", 0) as program:
            request = struct.pack("III", program.fileno(), socket.if_nametoindex(link), TCX_EGRESS)
            attached = bpf._bpf(LINK_CREATE, request)[0]
    except OSError as error:
        pytest.skip(f"tcx needs Linux 6.6 and the host's root: {error}")
    try:
        yield
    finally:
        os.close(attached)


TUNNEL = f"""
ip link add wg0 up arp off type veth peer name far; ip link set far up; ip route add {OUTSIDE} dev wg0
nft 'table inet own {{ chain out {{ type filter hook postrouting priority 0; oifname eth0 udp dport 9 drop; }}; }}'
"""


@pytest.mark.live
@pytest.mark.skipif(os.geteuid() != 0 or platform.machine() != "x86_64", reason="only root may load a program")
def test_a_program_that_leaks_by_tcx_is_in_the_snapshot(tmp_path):
    need("nft", "nftables")

    def on_links(name):
        subprocess.run([*VPNLAB, "snapshot", "--out", tmp_path / name], check=True, capture_output=True)
        return [each for each in read_snapshot(str(tmp_path / name)).bypasses if "for a cgroup" not in each]

    with sandbox() as net:
        net.home()
        net.sh(MACHINE, TUNNEL)
        machine = NetworkNamespace(os.open(f"/proc/{net._process.pid}/root/run/netns/{MACHINE}", os.O_RDONLY))
        with machine.entered():
            assert {name for _, name in socket.if_nameindex()} >= {"wg0", "far"}, "this must not run on the host"
            assert not net.arrives(MACHINE, ROUTER, OUTSIDE, expected=False) and on_links("before") == []
            with copying("wg0", to="eth0"):
                assert net.arrives(MACHINE, ROUTER, OUTSIDE, expected=True)
                assert on_links("after") == ["BPF program on wg0 (tcx egress)"]
                assert (SCHED_CLS, "copying") in bpf._loaded()
