"""Records how and when the client's processes end, whoever their parent is.

The agent reports those that it has adopted. Each other process is followed through a pidfd from the first time that the
lab lists it. Its exit code can be read until its parent has collected it, and from Linux 6.15 also afterwards.
An older kernel's daemons are traced instead.
"""

import fcntl
import os
import re
import select
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import anyio
from msgspec.structs import replace

from vpnlab.base.exits import CRASH_CODES
from vpnlab.peers.linux.files import read_start
from vpnlab.peers.linux.namespaces import call_libc, process_ids
from vpnlab.recording.events import Event, ProcessEnded
from vpnlab.worlds.kernel.device.processes import Process
from vpnlab.worlds.kernel.device.tracing import Tracer

KERNEL_KEEPS_EXIT_CODES = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)
_PIDFD_OPEN, _PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 434, 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")
"""The mask and the exit status of the kernel's `struct pidfd_info`."""


@dataclass
class _Followed:
    fd: int
    end: ProcessEnded
    """What is known of its end so far."""
    tracer: Tracer | None = None


class Ends:
    """Its methods take the ids that processes have in the lab. The agent and the recording use those on the device."""

    def __init__(self, agent: int, emit: Callable[[Event], None]) -> None:
        self._agent = agent
        self._emit = emit
        self._followed: dict[int, _Followed] = {}
        self._told: set[int] = set()
        """The device's ids of the zombies whose end is recorded. The agent may yet adopt one, and report it again."""
        self._daemon_names: set[str] = set()
        self.poll = select.epoll()
        """It is readable when a process has ended."""

    def follow(self, processes: Iterable[Process]) -> None:
        for process in processes:
            if process.pid in self._followed:
                self._note(process.pid, name=process.name)  # it changes at an exec
            elif ids := process_ids(process.pid)[1:]:
                with suppress(OSError):  # it has just ended
                    fd = call_libc("syscall", _PIDFD_OPEN, process.pid, 0)
                    end = ProcessEnded(at=0, pid=ids[0], name=process.name, code=None)
                    self._followed[process.pid] = _Followed(fd, end)
                    self._told.discard(end.pid)
                    self.poll.register(fd, select.EPOLLIN | select.EPOLLONESHOT)

    def drop(self, processes: Iterable[Process]) -> None:
        """Stop following processes that only looked like the client's, as a wrapper's program does before its exec."""
        for pid in self._followed.keys() & {each.pid for each in processes}:
            self._forget(pid)

    def note_parts(self, processes: Iterable[Process], daemons: set[int]) -> None:
        """Note which processes are daemons and which are helpers. A daemon stays one."""
        for process in processes:
            if process.pid in daemons:
                self._daemon_names.add(process.name)
                self._note(process.pid, part="daemon")
                followed = self._followed.get(process.pid)
                if followed and not (KERNEL_KEEPS_EXIT_CODES or followed.tracer or process.parent == self._agent):
                    followed.tracer = Tracer(process.pid)
            elif process.pid in self._followed and not self._followed[process.pid].end.part:
                self._note(process.pid, part="helper")

    def note_signalled(self, processes: Iterable[Process]) -> None:
        for process in processes:
            self._note(process.pid, signalled=True)

    def collect(self, take_reports: Callable[[], None]) -> None:
        """Record the ends so far. `take_reports` passes what the agent has reported to `reported`."""
        ended = {fd for fd, _ in self.poll.poll(0)}
        found = {pid: _read_end(pid, each) for pid, each in self._followed.items() if each.fd in ended}
        for pid in found:
            self._note(pid, at=anyio.current_time())
        take_reports()  # The agent reports a child before it collects it, so none of those that are gone is its own.
        for pid, (parent, code) in found.items():
            if pid in self._followed and parent != self._agent:
                end = self._forget(pid)
                if parent:
                    self._told.add(end.pid)
                self._record(replace(end, code=code))

    def reported(self, device_id: int, code: int, *, detached: bool) -> None:
        """Take the agent's report of a child. If that was not detached, it was a command, which has its own event."""
        pid = next((pid for pid, each in self._followed.items() if each.end.pid == device_id), None)
        end = self._forget(pid) if pid else ProcessEnded(at=0, pid=device_id, code=None)
        if detached and device_id not in self._told:
            self._record(replace(end, code=code, detached=True))
        self._told.discard(device_id)

    def _note(self, pid: int, **facts: object) -> None:
        if followed := self._followed.get(pid):
            followed.end = replace(followed.end, **facts)

    def _forget(self, pid: int) -> ProcessEnded:
        followed = self._followed.pop(pid)
        self.poll.unregister(followed.fd)
        os.close(followed.fd)
        return followed.end

    def _record(self, end: ProcessEnded) -> None:
        """Leave out the many short commands of a script, unless one crashes."""
        may_matter = end.detached if end.part else end.name in self._daemon_names  # it may have replaced a daemon
        if end.part == "daemon" or end.code in CRASH_CODES or (may_matter and end.code != 0):
            self._emit(replace(end, at=end.at or anyio.current_time()))


def _read_end(pid: int, followed: _Followed) -> tuple[int | None, int | None]:
    """Return the parent of a process that has ended, if that has yet to collect it, and its exit code, if known."""
    with suppress(OSError, IndexError):
        fields = read_start(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
        if fields[0] in (b"Z", b"X"):
            return int(fields[1]), os.waitstatus_to_exitcode(int(fields[49]))
    if not KERNEL_KEEPS_EXIT_CODES:
        return None, followed.tracer.code() if followed.tracer else None
    with suppress(OSError):
        info = fcntl.ioctl(followed.fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(info)
        if mask & _PIDFD_INFO_EXIT:
            return None, os.waitstatus_to_exitcode(status)
    return None, None
