"""The client and the probe as processes on the device: their files, their output and their record."""

import os
import shlex
import shutil
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from anyio.abc import TaskGroup

from vpnlab.events import STOP_MARK, Event, Exited, Log, Testimony
from vpnlab.probe.messages import Command, Report
from vpnlab.probe.pipes import read_lines
from vpnlab.runner.recorder import without_keys
from vpnlab.runner.world import Signal
from vpnlab.setup import Setup, fill
from vpnlab.world.agent import Agent
from vpnlab.world.mounts import SCRATCH
from vpnlab.world.processes import Process, split_processes

CONFIG_DIR = SCRATCH / "config"
MAX_RECORD_BYTES = 32 * 1024 * 1024
MAX_RECORD_LINES = 250_000

# -P keeps the modules in the user's folder from hiding ours.
_PROBE = (sys.executable, "-P", "-m", "vpnlab.probe")
_LOG_BYTES = 16 * 1024
_LOG_GAP_S = 0.01
"""Between reads, so that a flood of output slows its writer and not the lab."""
_RECORD_LINE_CHARS = 4096
_LINES_AN_EVENT = 500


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
        self._log = b""
        self._life = 0
        os.set_blocking(agent.log_fd, False)
        tasks.start_soon(self._read_exits)
        tasks.start_soon(self._read_log)

    def start_client(self, life: int) -> None:
        self._life = life
        self.write_configs()
        program = self._new_probe() if self._client.entry == "wrapper" else []
        self._spawn(life, "start", self._setup.start_command(self._paths(life), program))

    def run_stop_command(self, life: int) -> None:
        self._take_log()
        self._log += f"{STOP_MARK}\n".encode()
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
        if "record" not in self._client.promises:
            return
        lines, problem = _read_record(_record(life))
        for start in range(0, len(lines) or 1, _LINES_AN_EVENT):
            part = tuple(lines[start : start + _LINES_AN_EVENT])
            self._emit(Testimony(at=anyio.current_time(), life=life, lines=part, problem=problem))

    def emit_log(self) -> None:
        self._take_log()
        if self._log:
            self._emit(Log(at=anyio.current_time(), text=without_keys(self._log.decode(errors="replace"))))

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
        self._agent.spawn(id, command, {})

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
            self._emit(decoder.decode(line))

    async def _read_exits(self) -> None:
        while True:
            await anyio.wait_readable(self._agent.channel)
            id, code = self._agent.read_exit()
            if id in self._commands:
                life, which = self._commands.pop(id)
                self._emit(Exited(at=anyio.current_time(), life=life, command=which, code=code))

    async def _read_log(self) -> None:
        while True:
            await anyio.wait_readable(self._agent.log_fd)
            self._take_log()
            await anyio.sleep(_LOG_GAP_S)

    def _take_log(self) -> None:
        with suppress(BlockingIOError):
            self._log = (self._log + os.read(self._agent.log_fd, 65536))[-_LOG_BYTES:]


def _pipe(path: Path) -> int:
    """Open for both reading and writing, so that neither end waits for the other."""
    os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _record(life: int) -> Path:
    return SCRATCH / f"record-{life}.jsonl"


def _read_record(path: Path) -> tuple[list[str], str | None]:
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return [], "the record is not a regular file"
    except FileNotFoundError:
        return [], "no record was written"
    with path.open("rb") as file:
        content = file.read(MAX_RECORD_BYTES + 1)
    if len(content) > MAX_RECORD_BYTES or content.count(b"\n") > MAX_RECORD_LINES:
        return [], f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB or {MAX_RECORD_LINES} lines"
    lines = content.decode("utf-8-sig", errors="replace").removesuffix("\n").split("\n")
    return [without_keys(line[:_RECORD_LINE_CHARS]) for line in lines], None
