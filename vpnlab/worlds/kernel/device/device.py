"""Implements `Device` on the kernel: its processes, files and output. `DeviceNetwork` implements the network part."""

import errno
import os
import select
import shlex
import shutil
import signal
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, filterfalse
from pathlib import Path

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec import structs

from vpnlab.base.exits import describe_code
from vpnlab.base.keys import without_keys
from vpnlab.faults.device.controls import Role, Signal, Unstageable, User
from vpnlab.faults.device.rules import COMMANDS, NFT, LoadedRules
from vpnlab.firewall.nft_listing import refused_by_kernel
from vpnlab.peers.linux.socket_table import SocketRow, read_sockets
from vpnlab.peers.linux.warm_start import module_command
from vpnlab.probe import CRASH_PREFIX
from vpnlab.probe.commands import Command
from vpnlab.probe.pipes import read_lines
from vpnlab.recording.client_output import ClientLog
from vpnlab.recording.events import Event, Rules
from vpnlab.recording.firewall_events import RulesRefused
from vpnlab.recording.probe_events import Report
from vpnlab.recording.settings import Users
from vpnlab.runner.device import Census, CoreWait, Resources, Running
from vpnlab.worlds.kernel.device import enter_image
from vpnlab.worlds.kernel.device.agent import DETACHED, Agent
from vpnlab.worlds.kernel.device.background import (
    Net,
    background_jobs,
    daemon_ids,
    handles_sigterm,
    lost_its_interface,
    started_since,
    stop_order,
)
from vpnlab.worlds.kernel.device.ends import Ends
from vpnlab.worlds.kernel.device.image import command_in
from vpnlab.worlds.kernel.device.kernel_state import read_kernel_state
from vpnlab.worlds.kernel.device.mounts import SCRATCH
from vpnlab.worlds.kernel.device.network import DeviceNetwork
from vpnlab.worlds.kernel.device.nft_checksum import nft_checksum
from vpnlab.worlds.kernel.device.own_programs import PROBE
from vpnlab.worlds.kernel.device.processes import Process, by_role, innermost_id, sockets_of
from vpnlab.worlds.kernel.device.refusals import refused_rules
from vpnlab.worlds.kernel.device.rules import read_rules, with_kernel_state
from vpnlab.worlds.kernel.device.stand_ins import with_stand_in
from vpnlab.worlds.kernel.process.ids import count_ids

PROBE_COMMAND = module_command(PROBE)
_STOP_GAP_S = 0.02
_LOG_GAP_S = 0.01
"""The lab pauses this long between reads, so that a flood of output slows its writer and not the lab."""


class _Started:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.code = 0
        self.ended = anyio.Event()

    async def wait(self) -> int:
        await self.ended.wait()
        return self.code


class KernelDevice(DeviceNetwork):
    python = sys.executable
    command_in = staticmethod(command_in)

    def __init__(
        self, agent: Agent, emit: Callable[[Event], None], tasks: TaskGroup, stop_signal: int, listen_port: int | None
    ) -> None:
        super().__init__(agent.network, Path(f"/proc/{agent.pid}/root"))
        self.id_count = count_ids()
        self._agent = agent
        self._stop_signal = stop_signal
        self._net = Net(Path(f"/proc/{agent.pid}/net"), listen_port)
        self._emit = emit
        self._tasks = tasks
        self._ids, self._probe_numbers = count(1), count(1)
        self._running: dict[int, _Started] = {}
        self._to_probe: int | None = None
        self._log = ClientLog()
        self._ends = Ends(agent.pid, emit)
        self._ends.poll.register(agent.channel, select.EPOLLIN)
        os.set_blocking(agent.log_fd, False)
        tasks.start_soon(self._read_exits)
        tasks.start_soon(self._read_log)

    # Processes

    async def start(
        self,
        role: Role,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        user: User | None = None,
        output: str | None = None,
    ) -> _Started:
        if user == (0, 0):
            user = None
        if user and not 0 <= min(user) <= max(user) < self.id_count:
            raise Unstageable(f"the device has no user {user.uid} with group {user.gid}; `vpnlab doctor` says more")
        id = next(self._ids)
        self._running[id] = started = _Started(role)
        self._agent.spawn(id, role, with_stand_in(command), variables or {}, user, output)
        return started

    async def processes(self, role: Role) -> list[str]:
        return list(map(_command_line, self._processes(role)))

    async def background_jobs(self, *, start_runs: bool) -> list[str]:
        found = self._by_role()
        foreground = self._start_command(found["client"]) if start_runs else None
        jobs = background_jobs([*found["script"], *found["client"]], foreground, self._net)
        return list(map(_command_line, jobs))

    async def running(self) -> list[Running]:
        own = filterfalse(_enters_image, self._processes("client"))
        return [Running(folder, each.command, each.variables()) for each in own if (folder := each.working_folder())]

    async def census(self) -> Census:
        processes = self._processes("client")
        daemons = daemon_ids(processes, self._net)
        self._ends.note_parts(processes, daemons)
        own = (each for each in processes if each.pid in daemons and not _enters_image(each))
        return Census(len(processes), tuple(each.name for each in own))

    async def resources(self, role: Role) -> Resources:
        try:
            usages = [process.usage() for process in self._processes(role)]
        except OSError:
            return Resources(0, 0)
        return Resources(sum(memory for memory, _ in usages), sum(descriptors for _, descriptors in usages))

    async def core_waits(self) -> dict[tuple[int, int], CoreWait]:
        found = self._by_role()
        return {(x.pid, thread): s for x in (*found["client"], *found["program"]) for thread, s in x.core_waits()}

    async def signal(self, role: Role, name: Signal) -> None:
        _send(signal.Signals[name], self._processes(role))

    async def terminate(self, wait_s: float, *, start_runs: bool) -> None:
        processes, deadline = self._processes("client"), anyio.current_time() + wait_s
        foreground = self._start_command(processes) if start_runs else None
        # An image's stop signal is for its first process alone, as a shell's background jobs ignore SIGINT.
        own = (each for each in processes if each.pid == foreground or each.parent == foreground)
        first = next(filterfalse(_enters_image, own), None)
        if first and innermost_id(first.pid) == 1:
            # An engine signals only PID 1. If its commands got a signal too, it could end where it would else hang.
            self._ends.note_signalled([] if lost_its_interface(first) else [first])
            _send(self._stop_signal, [first])
            return
        groups = stop_order(processes, foreground, self._net)
        if first and self._stop_signal != signal.SIGTERM:
            # An init such as tini passes the signal on, to a script that may handle no other.
            groups = [[first], *([each for each in group if each is not first] for group in groups)]
        known = {each.pid for each in processes}
        spared, signalled = set(known), set[int]()
        last: list[Process] = []
        for group in filter(None, [*groups, last]):
            await self._let_end(signalled, spared, deadline)
            now = self._processes("client")
            # The new commands of a process that handles SIGTERM may be its teardown, so they get their signal last.
            last.extend(started_since(filter(handles_sigterm, group), known, now))
            group.extend(started_since(filterfalse(handles_sigterm, group), known, now))
            known.update(each.pid for each in (*group, *last))
            self._ends.note_signalled(each for each in group if not lost_its_interface(each))
            for process in group:
                _send(self._stop_signal if process is first else signal.SIGTERM, [process])
            signalled = {each.pid for each in group}
            spared -= signalled

    async def _let_end(self, signalled: set[int], spared: set[int], deadline: float) -> None:
        """Wait until the signalled processes have ended, or do nothing but wait for the spared ones.

        A shell does that if it has a trap, because it runs the trap only after its command in the foreground.
        """
        before = None
        while signalled and anyio.current_time() < deadline:
            waits = {each.pid: each.wait_for_child() for each in self._processes("client") if each.pid not in spared}
            if signalled.isdisjoint(waits) or (waits == before and all(waits.values())):
                return
            before = waits
            await anyio.sleep(_STOP_GAP_S)

    def _start_command(self, processes: Sequence[Process]) -> int:
        """Return the process id of a start command that still runs. It is the oldest of the client's."""
        return min((each.pid for each in processes if each.parent == self._agent.pid), default=0)

    def client_ports(self) -> list[SocketRow]:
        """Return the listening sockets, except those of the lab, the program and the system's services."""
        found = self._by_role()
        pids = os.getpid(), *(process.pid for role in found if role != "client" for process in found[role])
        others = {inode for pid in pids for inode in sockets_of(pid)}
        return [row for row in read_sockets(self._net.folder) if row.listens and row.inode not in others]

    def _processes(self, role: Role) -> list[Process]:
        return self._by_role()[role]

    def _by_role(self) -> dict[Role, list[Process]]:
        """List the processes. The ends of those that are missing are recorded first, so events keep their order."""
        found = by_role(self._agent.pid, PROBE_COMMAND)
        self._ends.follow(found["client"])
        self._ends.drop(found["program"])
        self._ends.collect(self._take_exits)
        return found

    async def _read_exits(self) -> None:
        while True:
            await anyio.wait_readable(self._ends.poll.fileno())
            self._ends.collect(self._take_exits)

    def _take_exits(self) -> None:
        for id, pid, code in self._agent.read_exits():
            self._ends.reported(pid, code, detached=id == DETACHED)
            if id == DETACHED:
                continue
            started = self._running.pop(id)
            started.code = code
            started.ended.set()
            if started.role == "program" and code:
                self._take_log()
                last_line = self._log.text().strip().rpartition("\n")[2][-300:] if code > 0 else "it was killed"
                raise RuntimeError(f"the probe ended with {describe_code(code)}: {last_line}")

    async def read_rules(self) -> LoadedRules:
        began, loaded = anyio.current_time(), await read_rules(self)
        loaded = await with_kernel_state(
            loaded, lambda: self._call(partial(read_kernel_state, self._highest_link_index))
        )
        self._emit(Rules(at=began, until=anyio.current_time(), loaded=loaded))
        return loaded

    async def outline_rules(self) -> LoadedRules:
        outline = await read_rules(self, [source for source in COMMANDS if "nft" not in source])
        return structs.replace(outline, texts={**outline.texts, NFT: await self._call(nft_checksum)})

    async def refused_rules(self) -> list[str]:
        return self._note_users()

    def _note_users(self) -> list[str]:
        self._take_log()
        refused = refused_rules(self._log.text(), self.id_count)
        self._emit(Users(at=anyio.current_time(), id_count=self.id_count, refused=tuple(refused)))
        return refused

    # The probe

    async def new_probe(self) -> list[str]:
        folder = SCRATCH / f"probe-{next(self._probe_numbers)}"
        folder.mkdir()
        if self._to_probe is not None:
            os.close(self._to_probe)
        self._to_probe, reports = (open_pipe(folder / name) for name in ("commands", "reports"))
        self._tasks.start_soon(self._read_reports, reports)
        return [*PROBE_COMMAND, str(folder)]

    def tell_probe(self, command: Command) -> None:
        if self._to_probe is not None:
            # The pipe fills only when the probe is dead. The judge then sees requests that began and never ended.
            with suppress(BlockingIOError):
                os.write(self._to_probe, msgspec.json.encode(command) + b"\n")

    async def _read_reports(self, fd: int) -> None:
        decoder = msgspec.json.Decoder(Report)
        async for line in read_lines(fd):
            if line.startswith(CRASH_PREFIX):
                raise RuntimeError(f"the probe {line.decode()}")
            self._emit(decoder.decode(line))

    # Files. The lab and the device share their scratch folder and /etc.

    async def read_file(self, path: str, most_bytes: int = -1) -> bytes:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        with open(path, "rb") as file:
            return file.read(most_bytes)

    async def write_file(self, path: str, content: bytes) -> None:
        Path(path).touch(mode=0o600)
        Path(path).write_bytes(content)

    async def make_folder(self, path: str) -> None:
        Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)

    async def remove_folder(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    # The log

    async def mark_log(self, line: str) -> None:
        self._take_log()
        self._log.add(f"{line}\n".encode())

    def log_text(self) -> str:
        self._take_log()
        return self._log.text()

    def emit_log(self) -> None:
        self._note_users()  # A script's rule may have failed to load while the client stopped.
        if refused := refused_by_kernel(without_keys(self._log.text())):
            self._emit(RulesRefused(at=anyio.current_time(), rules=tuple(refused)))
        for piece in self._log.events(anyio.current_time()):
            self._emit(piece)

    async def _read_log(self) -> None:
        while True:
            await anyio.wait_readable(self._agent.log_fd)
            self._take_log()
            await anyio.sleep(_LOG_GAP_S)

    def _take_log(self) -> None:
        with suppress(BlockingIOError):
            self._log.add(os.read(self._agent.log_fd, 1024 * 1024))


def open_pipe(path: Path) -> int:
    """Create a named pipe and open it for both reading and writing, so that neither end waits for the other."""
    os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _enters_image(process: Process) -> bool:
    return enter_image.__file__ in process.command


def _command_line(process: Process) -> str:
    return without_keys(shlex.join(process.command))[:200]


def _send(number: int, processes: Sequence[Process]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
