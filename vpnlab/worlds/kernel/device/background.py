"""Finds the background jobs on the device: processes that may change the rules or routes after a case has tried them.

A job is a script that was started with `&` or that an ended command has left behind, or another program that was left
behind and has no socket. These are not jobs: a daemon, which holds a tunnel or listens; a process that runs a daemon;
and one that only reads a daemon's output through a pipe, as `tee` does.
"""

import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePath
from typing import NamedTuple

from vpnlab.peers.addresses import CLIENT_PORTS, USUAL_WIREGUARD_PORTS
from vpnlab.peers.linux.socket_table import read_sockets
from vpnlab.worlds.kernel.device.processes import Process, innermost_id, sockets_of

_INTERPRETER = re.compile(r"(ba|da|a|k|z)?sh|(python|perl|ruby|node|php|lua)[\d.]*")
_IDLE = ("sleep", "tail")
"""These programs never count as jobs. Scripts leave them running to keep a namespace alive or to show a log."""
_IGNORED_IN_BACKGROUND = 1 << signal.SIGINT - 1 | 1 << signal.SIGQUIT - 1
"""POSIX has a shell ignore these signals in what it starts with `&`."""
_UNIX_LISTENS = 0x10000


class Net(NamedTuple):
    folder: Path
    """The device's /proc/net."""
    listen_port: int | None
    """The config's ListenPort."""


def background_jobs(processes: Sequence[Process], foreground: int | None, net: Net) -> list[Process]:
    """Return the jobs among these processes, which must each come after their parent.

    `foreground` is the process of a start command that still runs.
    """
    known = {process.pid for process in processes}
    detached: set[int] = set()
    suspects = []
    for process in (each for each in processes if each.pid != foreground):
        is_left_behind = process.parent not in known or _was_adopted(process)
        if is_left_behind or process.parent in detached or _was_started_with_ampersand(process):
            detached.add(process.pid)
            if _INTERPRETER.fullmatch(_program(process)) or (is_left_behind and _may_be_job(process)):
                suspects.append(process)
    if not suspects:
        return []
    daemons = daemon_ids(processes, net)
    readers = _log_readers(processes, daemons)
    return [process for process in suspects if process.pid not in daemons | readers]


def daemon_ids(processes: Sequence[Process], net: Net) -> set[int]:
    """Return the ids of the processes that hold a TUN or listen, and of those that run one of them."""
    daemons = {each.pid for each in processes if _tuns(each)}
    if others := [each for each in processes if each.pid not in daemons]:  # The tables of sockets are slow to read.
        daemons |= _listeners(others, net)
    for process in reversed(processes):
        if process.pid in daemons:
            daemons.add(process.parent)
    return daemons


def stop_order(processes: Sequence[Process], foreground: int | None, net: Net) -> list[list[Process]]:
    """Return the groups in which to send SIGTERM, so that no process loses what it needs to end in good order.

    A supervisor needs its daemons, a start command that still runs needs what it has detached, and whatever handles the
    signal needs the readers of its output. The processes must each come after their parent.
    """
    tunnels: set[int] = set()
    family = {foreground}
    listeners, depths = _listeners(processes, net), dict[int, int]()
    for process in processes:
        # A supervisor may listen too, so count the listeners from the top down to each process.
        depths[process.pid] = depths.get(process.parent, 0) + (process.pid in listeners)
        if process.parent in tunnels or _tuns(process):
            tunnels.add(process.pid)
        if process.parent in family:
            family.add(process.pid)
    handlers = {each.pid for each in processes if handles_sigterm(each)}
    readers = _log_readers(processes, handlers) - tunnels

    def rank(process: Process) -> tuple[int, ...]:
        return process.pid in readers, process.pid not in family, process.pid in tunnels, depths[process.pid]

    return [list(group) for _, group in groupby(sorted(processes, key=rank), rank)]


def started_since(group: Iterable[Process], known: set[int], processes: Sequence[Process]) -> list[Process]:
    """Return what a group has started while it waited for its signal, such as the next `sleep` of a loop."""
    parents, found = {each.pid for each in group}, []
    for process in processes:
        if process.parent in parents and process.pid not in known:
            parents.add(process.pid)
            found.append(process)
    return found


def handles_sigterm(process: Process) -> bool:
    return bool(process.caught_signals >> signal.SIGTERM - 1 & 1)


def lost_its_interface(process: Process) -> bool:
    """Return whether the process holds a TUN whose interface has been removed."""
    with suppress(OSError):
        return any(b"iff:\t\n" in Path(f"/proc/{process.pid}/fdinfo/{fd}").read_bytes() for fd in _tuns(process))
    return False


def _log_readers(processes: Sequence[Process], daemons: set[int]) -> set[int]:
    """Return the processes that read the output of a daemon or `tail` through pipes, and are running no command."""
    parents = {process.parent for process in processes}
    inputs = {each.pid: _target(each.pid, "0") for each in processes if each.pid not in parents}
    writers = {each.pid for each in processes if each.pid in daemons or _program(each) == "tail"}
    readers: set[int] = set()
    while writers:
        pipes = {target for pid in writers for fd in "12" if (target := _target(pid, fd)).startswith("pipe:")}
        writers = {pid for pid, source in inputs.items() if source in pipes} - readers
        readers |= writers
    return readers


def _program(process: Process) -> str:
    return PurePath(process.command[0]).name


def _may_be_job(process: Process) -> bool:
    """Return whether a process that is not a script may be a background job.

    A process with any socket counts as a daemon, because a network manager need not listen.
    """
    return _program(process) not in _IDLE and not any(sockets_of(process.pid))


def _was_adopted(process: Process) -> bool:
    """Return whether the process was left behind in a client that is PID 1, and so became that client's child.

    The kernel keeps no record of that. So a child counts if it has another session, or if it is a script and no
    subshell of its parent. The first child does not count, because that is the command of an init such as tini.
    """
    if innermost_id(process.parent) != 1 or innermost_id(process.pid) == 2:
        return False
    with suppress(OSError):
        if os.getsid(process.pid) != os.getsid(process.parent):
            return True
        own, parents = (Path(f"/proc/{pid}/cmdline").read_bytes() for pid in (process.pid, process.parent))
        return own != parents and bool(_INTERPRETER.fullmatch(_program(process)))
    return False


def _was_started_with_ampersand(process: Process) -> bool:
    if process.ignored_signals & _IGNORED_IN_BACKGROUND == _IGNORED_IN_BACKGROUND:
        return True
    # A function that bash runs with `&` does not ignore SIGINT, so look for a subshell that reads /dev/null.
    # Other long-lived subshells, such as those of a pipeline, write to a pipe that is not their parent's output.
    if not process.is_fork or _program(process) != "bash" or _target(process.pid, "0") != os.devnull:
        return False
    output = _target(process.pid, "1")
    return not output.startswith("pipe:") or output == _target(process.parent, "1")


def _tuns(process: Process) -> list[str]:
    """Return the process's descriptors that are TUNs."""
    with suppress(OSError):
        return [fd for fd in os.listdir(f"/proc/{process.pid}/fd") if _target(process.pid, fd).endswith("/net/tun")]
    return []


def _target(pid: int, fd: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    return ""


def _listeners(processes: Sequence[Process], net: Net) -> set[int]:
    listening = set(_listening_sockets(net))
    return {each.pid for each in processes if not listening.isdisjoint(sockets_of(each.pid))}


def _listening_sockets(net: Net) -> Iterator[int]:
    """Yield the inode of each TCP, UDP and Unix socket that listens.

    A UDP socket that the kernel has bound by itself only waits for an answer, as that of `ntpdate` does.
    """
    for each in read_sockets(net.folder):
        is_chosen = each.port not in CLIENT_PORTS or each.port in USUAL_WIREGUARD_PORTS or each.port == net.listen_port
        if each.listens and (is_chosen or each.transport != "udp" or not each.address.is_unspecified):
            yield each.inode
    for row in map(bytes.split, (net.folder / "unix").read_bytes().splitlines()[1:]):
        with suppress(ValueError, IndexError):  # a socket's name may hold a line break
            if int(row[3], 16) & _UNIX_LISTENS:
                yield int(row[6])
