"""The client and the probe as processes on the device: their files, their output and their record."""

import os
import shlex
import shutil
import signal
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from anyio.abc import TaskGroup

from vpnlab.base.exits import describe_code
from vpnlab.jobs.setup import Setup, fill
from vpnlab.probe import CRASH_PREFIX
from vpnlab.probe.commands import Command
from vpnlab.probe.pipes import read_lines
from vpnlab.recording.client_output import MAX_RECORD_BYTES, ClientLog, record_events
from vpnlab.recording.events import RESTART_MARK, STOP_MARK, Event, Exited, Testimony
from vpnlab.recording.probe_events import Report
from vpnlab.recording.writer import without_keys
from vpnlab.runner.world import Signal
from vpnlab.worlds.kernel.device.agent import Agent
from vpnlab.worlds.kernel.device.mounts import SCRATCH
from vpnlab.worlds.kernel.device.processes import Process, split_processes
from vpnlab.worlds.kernel.device.stand_ins import with_stand_in

CONFIG_DIR = SCRATCH / "config"

# -P keeps the modules in the user's folder from hiding ours.
_PROBE = (sys.executable, "-P", "-m", "vpnlab.probe")
_LOG_GAP_S = 0.01
"""Between reads, so that a flood of output slows its writer and not the lab."""


class KernelDevice:
    def __init__(self, agent: Agent, setup: Setup, emit: Callable[[Event], None], tasks: TaskGroup) -> None:
        self._agent = agent
        self._setup = setup
        self._client = setup.job.client
        self._emit = emit
        self._tasks = tasks
        self._ids = count(1)
        self._commands: dict[int, tuple[int, Literal["start", "stop"]]] = {}
        self._to_probe: int | None = None
        self._log = ClientLog()
        self._life = 0
        os.set_blocking(agent.log_fd, False)
        tasks.start_soon(self._read_exits)
        tasks.start_soon(self._read_log)

    def start_client(self, life: int) -> None:
        self._life = life
        if life > 1:
            self._mark_log(RESTART_MARK)
        self.write_configs()
        program = self._new_probe() if self._client.entry == "wrapper" else []
        self._spawn(life, "start", self._setup.start_command(self._paths(life), program))

    def run_stop_command(self, life: int) -> None:
        self._mark_log(STOP_MARK)
        self._spawn(life, "stop", self._setup.command(self._client.stop, self._paths(life)))

    def start_probe(self) -> None:
        scheme = "socks5h" if self._client.entry == "socks5" else "http"
        names = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy", "http_proxy", "https_proxy")
        proxies = dict.fromkeys(names, f"{scheme}://{self._client.proxy}")
        self._agent.spawn(0, self._new_probe(), {} if self._client.entry == "routes" else proxies)

    def tell_probe(self, command: Command) -> None:
        if self._to_probe is not None:
            # The pipe fills only when the probe is dead. Its requests then have no end, which the judge sees.
            with suppress(BlockingIOError):
                os.write(self._to_probe, msgspec.json.encode(command) + b"\n")

    def probe_running(self) -> bool:
        return bool(split_processes(self._agent.pid, _PROBE)[1])

    def _processes(self) -> list[Process]:
        return split_processes(self._agent.pid, _PROBE)[0]

    def client_processes(self) -> list[str]:
        return [without_keys(shlex.join(process.command))[:200] for process in self._processes()]

    def client_usage(self) -> tuple[int, int]:
        usages = [process.usage() for process in self._processes()]
        return sum(memory for memory, _ in usages), sum(descriptors for _, descriptors in usages)

    def signal_client(self, name: Signal) -> None:
        for process in self._processes():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.Signals[name])

    def write_configs(self) -> None:
        CONFIG_DIR.mkdir(mode=0o700, exist_ok=True)
        for name, text in self._setup.files.items():
            path = CONFIG_DIR / name
            path.touch(mode=0o600)
            path.write_text(fill(text, {"record": str(_record(self._life))}), errors="surrogateescape")

    def remove_configs(self) -> None:
        shutil.rmtree(CONFIG_DIR, ignore_errors=True)

    def collect(self, life: int) -> None:
        if "record" in self._client.promises:
            for part in _read_record(life):
                self._emit(part)

    def emit_log(self) -> None:
        self._take_log()
        for piece in self._log.events(anyio.current_time()):
            self._emit(piece)

    def _paths(self, life: int) -> dict[str, str]:
        return {
            "config": str(CONFIG_DIR / next(iter(self._setup.files), "wg0.conf")),
            "config_dir": str(CONFIG_DIR),
            "record": str(_record(life)),
            "dir": self._setup.job.client_dir,
            "python": sys.executable,
        }

    def _spawn(self, life: int, which: Literal["start", "stop"], command: list[str]) -> None:
        id = next(self._ids)
        self._commands[id] = life, which
        self._agent.spawn(id, with_stand_in(command), {})

    def _new_probe(self) -> list[str]:
        folder = SCRATCH / f"probe-{next(self._ids)}"
        folder.mkdir()
        if self._to_probe is not None:
            os.close(self._to_probe)
        self._to_probe, reports = (_pipe(folder / name) for name in ("commands", "reports"))
        self._tasks.start_soon(self._read_reports, reports)
        return [*_PROBE, str(folder)]

    async def _read_reports(self, fd: int) -> None:
        decoder = msgspec.json.Decoder(Report)
        async for line in read_lines(fd):
            if line.startswith(CRASH_PREFIX):
                raise RuntimeError(f"the probe {line.decode()}")
            self._emit(decoder.decode(line))

    async def _read_exits(self) -> None:
        while True:
            await anyio.wait_readable(self._agent.channel)
            id, code = self._agent.read_exit()
            if id in self._commands:
                life, which = self._commands.pop(id)
                self._emit(Exited(at=anyio.current_time(), life=life, command=which, code=code))
            elif code:
                self._take_log()
                last_line = self._log.text().strip().rpartition("\n")[2][-300:] if code > 0 else "it was killed"
                raise RuntimeError(f"the probe ended with {describe_code(code)}: {last_line}")

    async def _read_log(self) -> None:
        while True:
            await anyio.wait_readable(self._agent.log_fd)
            self._take_log()
            await anyio.sleep(_LOG_GAP_S)

    def _take_log(self) -> None:
        with suppress(BlockingIOError):
            self._log.add(os.read(self._agent.log_fd, 1024 * 1024))

    def _mark_log(self, mark: str) -> None:
        self._take_log()
        self._log.add(f"{mark}\n".encode())


def _pipe(path: Path) -> int:
    """Open for both reading and writing, so that neither end waits for the other."""
    os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _record(life: int) -> Path:
    return SCRATCH / f"record-{life}.jsonl"


def _read_record(life: int) -> Iterable[Testimony]:
    path, now = _record(life), anyio.current_time()
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return [Testimony(at=now, life=life, problem="the record is not a regular file")]
    except FileNotFoundError:
        return [Testimony(at=now, life=life, problem="no record was written")]
    with path.open("rb") as file:
        return record_events(file.read(MAX_RECORD_BYTES + 1), life, now)
