"""A datagram to each host every millisecond, for the moments in which a firewall changes.

It runs in a process of its own, so that nothing else the probe does can hold it up. It measures its own longest pause,
which is the longest gap in a firewall that it could have missed.
"""

import ctypes
import gc
import os
import platform
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from vpnlab.base.traffic import MARKER, SPRAY_HOPS, SPRAY_PORT
from vpnlab.peers.linux.sockets import family_of
from vpnlab.recording.probe_events import FastSprayed, Report

ROUND_S = 0.0007
"""Well under the promised 2 ms, to leave room for the scheduler."""
_REPORT_S = 0.25
_TEXT = MARKER.encode()
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}
_SLICE_NS = 100_000


class FastSprayer:
    def __init__(self, report: Callable[[Report], None], reports_fd: int) -> None:
        self._report = report
        self._reports_fd = reports_fd
        self._child: tuple[int, int] | None = None

    def aim(self, hosts: Sequence[str]) -> None:
        """With no host, stop."""
        if self._child:
            pid, keeps_going = self._child
            os.close(keeps_going)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            self._child = None
        if hosts:
            ended, keeps_going = os.pipe()
            if (pid := os.fork()) == 0:
                try:
                    gc.disable()  # it would pause, and close descriptors that are no longer the probe's
                    _close_all_but(ended, self._reports_fd)
                    _ask_for_short_turns()
                    self._send(hosts, ended)
                finally:
                    os._exit(0)  # after a crash its last report is missing, which the judge sees
            os.close(ended)
            self._child = pid, keeps_going

    def _send(self, hosts: Sequence[str], ended: int) -> None:
        sockets = {host: _open(host) for host in hosts}
        since = last = time.monotonic()
        gap_s, rounds, first, final = 0.0, 0, True, False
        while True:
            began = time.monotonic()
            for host, sock in sockets.items():
                with suppress(OSError):
                    sock.sendto(_TEXT, (host, SPRAY_PORT))
            # A packet left at some moment of its round, so the pause counts from one's start to the next one's end.
            now = time.monotonic()
            gap_s, last, rounds = max(gap_s, now - last), began, rounds + 1
            if first or final or now - since >= _REPORT_S:
                self._report(FastSprayed(at=since, until=now, rounds=rounds, longest_gap_s=round(gap_s, 5), last=final))
                since, gap_s, rounds, first = now, 0.0, 0, False
            if final:
                return
            final = bool(select.select([ended], [], [], ROUND_S)[0])


def _open(host: str) -> socket.socket:
    sock = socket.socket(family_of(host), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    hops = (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS) if ":" in host else (socket.IPPROTO_IP, socket.IP_TTL)
    sock.setsockopt(*hops, SPRAY_HOPS)
    return sock


def _close_all_but(*kept: int) -> None:
    """A copy of a socket would keep the probe's connection open."""
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with suppress(OSError):
            os.close(fd)


def _ask_for_short_turns() -> None:
    """Since Linux 6.12, a process that asks for short turns is run sooner when it wakes. It needs no privilege."""
    if number := _SCHED_SETATTR.get(platform.machine()):
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))
