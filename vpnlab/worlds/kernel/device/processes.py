"""Lists the device's processes from the lab's /proc."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vpnlab.faults.device.controls import Role
from vpnlab.peers.linux.files import read_start
from vpnlab.peers.linux.namespaces import process_ids
from vpnlab.runner.device import CoreWait

PARENT_NAMES: dict[Role, str] = {"system": "vpnlab-system", "script": "vpnlab-script"}
"""A command in one of these roles gets a parent of this name, which adopts the processes that the command leaves."""

_ROLES = {name: role for role, name in PARENT_NAMES.items()}
_FORKED_WITHOUT_EXEC = 0x40


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    command: tuple[str, ...]
    is_fork: bool = False
    """It runs the program of the process that forked it, as a subshell does."""
    ignored_signals: int = 0
    """A mask in which the lowest bit stands for signal 1."""
    caught_signals: int = 0
    """The same kind of mask, for the signals that it has a handler for."""

    def usage(self) -> tuple[int, int]:
        """Return the resident memory in bytes and the number of open descriptors, or zeros if the process has ended."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(f"/proc/{self.pid}/fd"))
        return 0, 0

    def working_folder(self) -> str | None:
        with suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/cwd")
        return None

    def variables(self) -> tuple[tuple[str, str], ...]:
        with suppress(OSError):
            listed = os.fsdecode(Path(f"/proc/{self.pid}/environ").read_bytes()).split("\0")
            return tuple(each.partition("=")[::2] for each in listed)
        return ()

    def wait_for_child(self) -> bytes | None:
        """If the process does nothing but wait for a child to end, return a mark that changes whenever it has run."""
        with suppress(OSError):
            alone = len(os.listdir(f"/proc/{self.pid}/task")) == 1
            if alone and read_start(f"/proc/{self.pid}/wchan").startswith(b"do_wait"):
                return read_start(f"/proc/{self.pid}/schedstat")
        return None

    def core_waits(self) -> Iterator[tuple[int, CoreWait]]:
        """Yield each thread's id, and how long it has waited for a CPU core."""
        with suppress(OSError, IndexError):
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                folder = f"/proc/{self.pid}/task/{thread}"
                asleep = not read_start(f"{folder}/stat").rpartition(b") ")[2].startswith(b"R")
                yield int(thread), CoreWait(int(read_start(f"{folder}/schedstat").split()[1]) / 1e9, asleep)


def sockets_of(pid: int) -> Iterator[int]:
    """Yield the inode of each socket that a process holds, as far as the lab may see them."""
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if stat.S_ISSOCK((found := os.stat(f"/proc/{pid}/fd/{fd}")).st_mode):
                    yield found.st_ino


def innermost_id(pid: int) -> int | None:
    """Return the id that a process has in its own PID namespace, or None if it has ended."""
    return next(reversed(process_ids(pid)), None)


def by_role(agent: int, probe_command: Sequence[str]) -> dict[Role, list[Process]]:
    """Group the device's processes by role. The role `program` lists only probes, not the programs that they run."""
    children: dict[int, list[Process]] = {}
    for process in _living(agent):
        children.setdefault(process.parent, []).append(process)
    found: dict[Role, list[Process]] = {"client": [], "program": [], "system": [], "script": []}
    queue: list[tuple[Process, Role]] = [(process, "client") for process in children.get(agent, ())]
    for process, role in queue:
        if process.command[1 : len(probe_command)] == tuple(probe_command[1:]):
            found["program"].append(process)
            continue
        if process.parent == agent and process.name in _ROLES:
            role = _ROLES[process.name]
        else:
            found[role].append(process)
        queue += [(child, role) for child in children.pop(process.pid, ())]
    return found


def _living(agent: int) -> Iterator[Process]:
    """Yield the world's processes but for the lab and the agent."""
    for name in os.listdir("/proc"):
        if not name.isdigit() or int(name) in (1, agent):
            continue
        with suppress(OSError, ValueError):  # it may end while it is read
            head, _, tail = read_start(f"/proc/{name}/stat").decode(errors="replace").rpartition(") ")
            (state, parent, *rest), title = tail.split(), head.partition("(")[2]
            if state != "Z" or int(rest[15]) > 1:  # a dead first thread may leave others running
                line = read_start(f"/proc/{name}/cmdline").decode(errors="replace").rstrip("\0") or title
                is_fork, signal_masks = bool(int(rest[4]) & _FORKED_WITHOUT_EXEC), map(int, rest[28:30])
                yield Process(int(name), int(parent), title, tuple(line.split("\0")), is_fork, *signal_masks)
