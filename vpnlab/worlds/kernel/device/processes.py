"""The processes on the device, read from the lab's /proc."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vpnlab.faults.device.controls import Role
from vpnlab.runner.device import CoreWait

SYSTEM_PARENT = "vpnlab-system"
"""The name of the process that stays above each system command, and adopts the daemons that it leaves."""


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    command: tuple[str, ...]

    def usage(self) -> tuple[int, int]:
        """Resident bytes, and open descriptors. A process that has just ended has none."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(f"/proc/{self.pid}/fd"))
        return 0, 0

    def core_waits(self) -> Iterator[tuple[int, CoreWait]]:
        """Of each thread, the seconds that it has spent in the scheduler's queue."""
        with suppress(OSError, IndexError):
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                with open(f"/proc/{self.pid}/task/{thread}/stat", "rb", buffering=0) as file:
                    asleep = not file.read(100).rpartition(b") ")[2].startswith(b"R")
                with open(f"/proc/{self.pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
                    yield int(thread), CoreWait(int(file.read(100).split()[1]) / 1e9, asleep)


def by_role(agent: int, probe_command: Sequence[str]) -> dict[Role, list[Process]]:
    """Of the program only the probes are listed. A user's programs run below them, and are theirs to end."""
    children: dict[int, list[Process]] = {}
    for process in _living():
        children.setdefault(process.parent, []).append(process)
    found: dict[Role, list[Process]] = {"client": [], "program": [], "system": []}
    queue: list[tuple[Process, Role]] = [(process, "client") for process in children.get(agent, ())]
    for process, role in queue:
        if process.command[1 : len(probe_command)] == tuple(probe_command[1:]):
            found["program"].append(process)
            continue
        if process.parent == agent and process.name == SYSTEM_PARENT:
            role = "system"
        else:
            found[role].append(process)
        queue += [(child, role) for child in children.pop(process.pid, ())]
    return found


def _living() -> Iterator[Process]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):  # it may end while it is read
            head, _, tail = Path(f"/proc/{name}/stat").read_text(errors="replace").rpartition(") ")
            (state, parent, *rest), title = tail.split(), head.partition("(")[2]
            if state != "Z" or int(rest[15]) > 1:  # a dead first thread may leave others running
                with Path(f"/proc/{name}/cmdline").open("rb") as file:
                    line = file.read(4096).decode(errors="replace").rstrip("\0") or title
                yield Process(int(name), int(parent), title, tuple(line.split("\0")))
