"""The client and the probe as tasks: their files, their signals, their output and their record."""

import errno
import shlex
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from random import Random
from urllib.parse import urlsplit

import trio

from vpnlab.jobs.setup import Setup, fill
from vpnlab.peers.tunnel import exits
from vpnlab.probe.commands import Command
from vpnlab.probe.fetch import Way
from vpnlab.probe.program import run_probe
from vpnlab.recording.client_output import ClientLog, record_events
from vpnlab.recording.events import RESTART_MARK, Event, Exited, Testimony
from vpnlab.runner.world import Signal, Unstageable
from vpnlab.worlds.model.files import CONFIG_DIR
from vpnlab.worlds.model.host import ModelHost
from vpnlab.worlds.model.sockets import ModelNetwork
from vpnlab.worlds.model.stack import Stack
from vpnlab.worlds.model.streams import os_error
from vpnlab.worlds.model.waiting import Inbox

_PROBE = ("python", "-P", "-m", "vpnlab.probe")
_STARTING_S = 0.05
"""From a command to the first thing that its process does."""
_REAPING_S = 0.001
_ONLY_WRAPPERS = "the model runs only a client that wraps its program"


class _Process:
    """`Program`. It ends with its task, or at once by a signal that it does not catch."""

    def __init__(self, command: Sequence[str], main: Callable[[], Awaitable[int]], on_exit: Callable[[], None]) -> None:
        self.command = command
        self.task: trio.lowlevel.Task | None = None
        self.code: int | None = None
        """Negative for a signal."""
        self._main = main
        self._on_exit = on_exit
        self._scope = trio.CancelScope()
        self._exited = trio.Event()

    async def run(self) -> None:
        self.task = trio.lowlevel.current_task()
        with self._scope:
            await trio.sleep(_STARTING_S)
            self._exit(await self._main())

    async def wait(self) -> int:
        await self._exited.wait()
        assert self.code is not None
        return self.code if self.code >= 0 else exits.SIGNALLED - self.code

    def send_signal(self, number: int) -> None:
        self._scope.cancel()
        self._exit(-number)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _exit(self, code: int) -> None:
        if self.code is None:
            self.code = int(code)
            self._on_exit()
            self._exited.set()


class ModelDevice:
    """`Processes`."""

    _host: ModelHost
    _client: _Process

    def __init__(
        self,
        stack: Stack,
        setup: Setup,
        random: Callable[[str], Random],
        emit: Callable[[Event], None],
        tasks: trio.Nursery,
    ) -> None:
        self._stack = stack
        self._setup = setup
        self._random = random
        self._emit = emit
        self._tasks = tasks
        self._files: dict[str, str] = {}
        self._processes: list[_Process] = []
        self._probe: _Process | None = None
        self._commands: Inbox[Command] = Inbox()
        self._log = ClientLog()

    def start_client(self, life: int) -> None:
        def on_exit() -> None:
            host.end()
            clock.thaw()
            clock.call_at(clock.now + _REAPING_S, reap)

        def reap() -> None:
            assert client.code is not None
            self._emit(Exited(at=trio.current_time(), life=life, command="start", code=client.code))

        clock = self._stack.clock
        if life > 1:
            self._log.add(f"{RESTART_MARK}\n".encode())
        self.write_configs()
        self._commands = Inbox()
        self._host = host = ModelHost(
            self._stack,
            resolver=self._setup.plan.lan.router[0],
            files=self._files,
            random=self._random(f"client {life}"),
            spawn=self._spawn,
            log=lambda text: self._log.add(text.encode()),
        )
        command = self._setup.start_command(self._paths(), _PROBE)
        self._client = client = _Process(command, lambda: host.run(command), on_exit)
        self._processes.append(client)
        self._tasks.start_soon(client.run)

    def run_stop_command(self, life: int) -> None:
        raise Unstageable(_ONLY_WRAPPERS)

    def start_probe(self) -> None:
        raise Unstageable(_ONLY_WRAPPERS)

    def client_usage(self) -> tuple[int, int]:
        raise Unstageable("the model has no memory or descriptors to count")

    def tell_probe(self, command: Command) -> None:
        self._commands.put(command)

    def probe_running(self) -> bool:
        return self._probe is not None and self._probe.code is None

    def client_processes(self) -> list[str]:
        return [shlex.join(process.command)[:200] for process in self._processes if process.code is None]

    def signal_client(self, name: Signal) -> None:
        if name == "SIGKILL":
            for process in self._processes:
                process.close()
        elif self._client.code is not None:
            return
        elif name == "SIGTERM":
            self._host.signals.put(signal.SIGTERM)
        elif name == "SIGSTOP":
            self._stack.clock.freeze(lambda: self._client.task)
            for link in self._host.links:
                link.freeze()
        else:
            self._stack.clock.thaw()
            for link in self._host.links:
                link.thaw()

    def write_configs(self) -> None:
        self._files[str(CONFIG_DIR)] = ""
        for name, text in self._setup.files.items():
            self._files[f"{CONFIG_DIR}/{name}"] = fill(text, {"record": self._paths()["record"]})

    def remove_configs(self) -> None:
        self._files.clear()

    def collect(self, life: int) -> None:
        if "record" not in self._setup.job.client.promises:
            return
        record, now = self._host.record, trio.current_time()
        if not record:
            self._emit(Testimony(at=now, life=life, problem="no record was written"))
            return
        for part in record_events("".join(record).encode(), life, now):
            self._emit(part)

    def emit_log(self) -> None:
        for piece in self._log.events(trio.current_time()):
            self._emit(piece)

    def _paths(self) -> dict[str, str]:
        return {
            "config": f"{CONFIG_DIR}/{next(iter(self._setup.files), 'wg0.conf')}",
            "config_dir": str(CONFIG_DIR),
            "record": f"{CONFIG_DIR.parent}/record.jsonl",
            "python": "python",
        }

    def _spawn(self, command: Sequence[str], variables: Mapping[str, str], sealed: Stack) -> _Process:
        """The device has two programs: the probe, and `sleep`."""

        async def probe() -> int:
            proxy = urlsplit(variables["ALL_PROXY"])
            way = Way(
                network=network,
                mode="socks5",
                proxy=(proxy.hostname or "", proxy.port or 0),
                resolvers=list,
                random=self._random("probe"),
            )
            await run_probe(way, commands, self._emit, lambda _: None)
            return 0

        async def sleep() -> int:
            await trio.sleep(float(command[1]))
            return 0

        network, commands = ModelNetwork(sealed), self._commands
        if tuple(command) == _PROBE:
            self._probe = process = _Process(command, probe, network.close)
        elif command[0] == "sleep":
            self._processes.append(process := _Process(command, sleep, network.close))
        else:
            raise os_error(errno.ENOENT)
        self._tasks.start_soon(process.run)
        return process
