"""Implements `Device` in memory. The client and the probe are tasks, with files, signals and output."""

import errno
import io
import shlex
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import count
from random import Random
from urllib.parse import urlsplit

import trio

from vpnlab.clients.images.image import Image
from vpnlab.faults.device.controls import CannotApply, Namespace, Role, Signal, User
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.peers.tunnel import exits
from vpnlab.probe.commands import Command, Quit, Spray
from vpnlab.probe.fetch import Way
from vpnlab.probe.program import run_probe
from vpnlab.recording.client_output import ClientLog
from vpnlab.recording.events import Event
from vpnlab.runner.device import Census, Purpose, Resources, Running
from vpnlab.worlds.model.daemon import DaemonHost
from vpnlab.worlds.model.host import ModelHost
from vpnlab.worlds.model.network import ModelUplink
from vpnlab.worlds.model.routes import Routes
from vpnlab.worlds.model.sockets import ModelNetwork
from vpnlab.worlds.model.spray import ModelSprayer
from vpnlab.worlds.model.stack import Stack
from vpnlab.worlds.model.streams import os_error
from vpnlab.worlds.model.waiting import Inbox

_PROBE = ("python", "-P", "-m", "vpnlab.probe")
_STARTING_S = 0.05
"""A process takes this long to start."""
_REAPING_S = 0.001


class _Process:
    """Implements `Program`. It ends with its task, or at once on a signal that it does not catch."""

    def __init__(self, command: Sequence[str], main: Callable[[], Awaitable[int]], on_exit: Callable[[], None]) -> None:
        self.command = command
        self.task: trio.lowlevel.Task | None = None
        self.code: int | None = None
        """The exit code is negative if a signal ended the process."""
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


class _Reaped:
    """Implements `Started`. It reports the exit a moment later, as a parent process would."""

    def __init__(self, process: _Process) -> None:
        self._process = process

    async def wait(self) -> int:
        await self._process.wait()
        await trio.sleep(_REAPING_S)
        assert self._process.code is not None
        return self._process.code


class ModelDevice(ModelUplink):
    python = _PROBE[0]
    id_count = 1

    _host: ModelHost
    _client: _Process

    def __init__(
        self,
        stack: Stack,
        resolver: str,
        random: Callable[[str], Random],
        emit: Callable[[Event], None],
        tasks: trio.Nursery,
    ) -> None:
        super().__init__(stack)
        self._resolver = resolver
        self._routes_of_program = Routes(stack, resolver)
        self._random = random
        self._emit = emit
        self._tasks = tasks
        self._starts = count(1)
        self._files: dict[str, str] = {}
        self._records: dict[str, list[str]] = {}
        self._processes: dict[Role, list[_Process]] = {"client": [], "program": [], "system": [], "script": []}
        self._commands: Inbox[Command] = Inbox()
        self._log = ClientLog()

    def command_in(
        self, image: Image, command: Sequence[str], variables: Mapping[str, str], *, with_pid_1: Purpose | None
    ) -> tuple[list[str], dict[str, str]]:
        raise CannotApply("the model runs no images")

    async def start(
        self,
        role: Role,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        user: User | None = None,
        output: str | None = None,
    ) -> _Reaped:
        if user:
            raise CannotApply("the model has no users")

        def on_exit() -> None:
            host.end()
            self._stack.clock.thaw()

        if role == "program" and tuple(command) == _PROBE and not variables:
            return _Reaped(self._start_routed_probe())
        if role != "client":
            raise CannotApply("the model runs only its own clients and the probe")
        self._host = host = (ModelHost if _PROBE[-1] in command else DaemonHost)(
            self._stack,
            resolver=self._resolver,
            routes=self._routes_of_program,
            files=self._files,
            random=self._random(f"client {next(self._starts)}"),
            spawn=self._spawn,
            log=lambda text: self._log.add(text.encode()),
        )
        self._records = host.records
        self._client = client = _Process(command, lambda: host.run(command), on_exit)
        self._processes["client"].append(client)
        self._tasks.start_soon(client.run)
        return _Reaped(client)

    def program_stack(self, host: str) -> Stack:
        """Return the stack through which a program without a proxy reaches `host`."""
        return self._routes_of_program.stack_for(host)

    async def processes(self, role: Role) -> list[str]:
        return [shlex.join(process.command)[:200] for process in self._processes[role] if process.code is None]

    async def background_jobs(self, *, start_runs: bool) -> list[str]:
        return []  # the model runs no script

    async def running(self) -> list[Running]:
        return []  # its processes read no file of their own

    async def census(self) -> Census:
        return Census(len(await self.processes("client")))  # the start command is all there is

    async def refused_rules(self) -> list[str]:
        raise CannotApply("the model has no firewall")

    async def read_settings(self) -> dict[str, list[str]]:
        raise CannotApply("the model holds no settings to compare")

    async def namespaces(self) -> list[Namespace]:
        return []

    async def read_rules(self) -> LoadedRules:
        raise CannotApply("the model has no firewall")

    async def outline_rules(self) -> LoadedRules:
        return LoadedRules(texts={})

    async def resources(self, role: Role) -> Resources:
        raise CannotApply("the model has no memory or descriptors to count")

    async def core_waits(self) -> None:
        return None

    async def signal(self, role: Role, name: Signal) -> None:
        if name == "SIGKILL":
            for process in self._processes[role]:
                process.close()
        elif role != "client" or self._client.code is not None:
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

    async def terminate(self, wait_s: float, *, start_runs: bool) -> None:
        await self.signal("client", "SIGTERM")

    async def new_probe(self) -> list[str]:
        self._commands = Inbox()
        return list(_PROBE)

    def tell_probe(self, command: Command) -> None:
        self._commands.put(command)

    async def read_file(self, path: str, most_bytes: int = -1) -> bytes:
        text = "".join(self._records.get(path, ())) or self._files.get(path)
        if text is None:
            raise os_error(errno.ENOENT)
        return io.BytesIO(text.encode(errors="surrogateescape")).read(most_bytes)

    async def write_file(self, path: str, content: bytes) -> None:
        self._files[path] = content.decode(errors="surrogateescape")

    async def make_folder(self, path: str) -> None:
        self._files[path] = ""

    async def remove_folder(self, path: str) -> None:
        for each in [each for each in self._files if f"{each}/".startswith(f"{path}/")]:
            del self._files[each]

    async def mark_log(self, line: str) -> None:
        self._log.add(f"{line}\n".encode())

    def emit_log(self) -> None:
        for piece in self._log.events(trio.current_time()):
            self._emit(piece)

    def _start_routed_probe(self) -> _Process:
        def on_other(command: Command) -> None:
            if isinstance(command, Spray | Quit):
                sprayer.aim(command.aims if isinstance(command, Spray) else ())

        async def probe() -> int:
            await run_probe(way, commands, self._emit, on_other)
            return 0

        routes, commands, random = self._routes_of_program, self._commands, self._random("probe")
        way = Way(network=routes, mode="routes", proxy=None, resolvers=lambda: routes.resolvers, random=random)
        sprayer = ModelSprayer(self._stack.clock, routes, self._emit)
        self._processes["program"].append(process := _Process(_PROBE, probe, lambda: sprayer.aim(())))
        self._tasks.start_soon(process.run)
        return process

    def _spawn(self, command: Sequence[str], variables: Mapping[str, str], sealed: Stack) -> _Process:
        """Start the probe or `sleep`, which are the only programs in the model."""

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
            self._processes["program"].append(process := _Process(command, probe, network.close))
        elif command[0] == "sleep":
            self._processes["client"].append(process := _Process(command, sleep, network.close))
        else:
            raise os_error(errno.ENOENT)
        self._tasks.start_soon(process.run)
        return process
