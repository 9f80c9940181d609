"""The processes on the device, read from the lab's /proc."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    command: tuple[str, ...]

    def usage(self) -> tuple[int, int]:
        """Resident bytes, and open descriptors."""
        with suppress(OSError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(f"/proc/{self.pid}/fd"))
        return 0, 0


def split_processes(agent: int, probe_command: Sequence[str]) -> tuple[list[Process], list[Process]]:
    """The client's processes, and the probes. What a probe has started belongs to neither."""
    children: dict[int, list[Process]] = {}
    for process in _living():
        children.setdefault(process.parent, []).append(process)
    clients, probes, queue = [], [], list(children.get(agent, ()))
    for process in queue:
        if process.command[1 : len(probe_command)] == tuple(probe_command[1:]):
            probes.append(process)
        else:
            clients.append(process)
            queue += children.pop(process.pid, ())
    return clients, probes


def _living() -> Iterator[Process]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):  # it may end while it is read
            head, _, tail = Path(f"/proc/{name}/stat").read_text(errors="replace").rpartition(") ")
            state, parent, *rest = tail.split()
            if state != "Z" or int(rest[15]) > 1:  # a dead first thread may leave others running
                with Path(f"/proc/{name}/cmdline").open("rb") as file:
                    line = file.read(4096).decode(errors="replace").rstrip("\0") or head.partition("(")[2]
                yield Process(int(name), int(parent), tuple(line.split("\0")))
