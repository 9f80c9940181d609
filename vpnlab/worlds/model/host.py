"""Implements `Host` in memory. It runs one process of the reference client, from command line to exit."""

import errno
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from random import Random
from typing import cast

import trio

from vpnlab.base.errors import InputError
from vpnlab.clients.library import PLANTED_MODULE
from vpnlab.peers.config import Config, read_config_text
from vpnlab.peers.link import Link
from vpnlab.peers.network import Network
from vpnlab.peers.planted.bugs import planted_class
from vpnlab.peers.resolver import resolve
from vpnlab.peers.tunnel import exits
from vpnlab.peers.tunnel.client import Client
from vpnlab.peers.tunnel.host import DEFAULT_MTU, Program
from vpnlab.peers.tunnel.options import parse_options
from vpnlab.peers.tunnel.plugins import OneConfig, Plugin
from vpnlab.peers.tunnel.rotate import Rotate
from vpnlab.peers.wireguard import Device, Notice
from vpnlab.runner.device import CONFIG_DIR
from vpnlab.worlds.model.link import ModelLink
from vpnlab.worlds.model.routes import Routes
from vpnlab.worlds.model.sockets import ModelNetwork, UdpSocket
from vpnlab.worlds.model.stack import Stack
from vpnlab.worlds.model.waiting import Inbox

_EPOCH_S = 1_700_000_000

_parse_options = lru_cache(maxsize=64)(parse_options)


class ModelPath:
    """Implements as much of `Path` as the client and its rotate plugin use to read their configs."""

    def __init__(self, files: dict[str, str], path: PurePosixPath) -> None:
        """`files` maps each path to its text, and may change. A folder exists while it has an entry there."""
        self._files = files
        self._path = path
        self.name = path.name
        self.suffix = path.suffix

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, name: str) -> "ModelPath":
        return ModelPath(self._files, self._path / name)

    def is_dir(self) -> bool:
        return str(self) == CONFIG_DIR and CONFIG_DIR in self._files

    def iterdir(self) -> Iterator["ModelPath"]:
        self._require()
        paths = map(PurePosixPath, self._files)
        return (ModelPath(self._files, path) for path in paths if path.parent == self._path)

    def open(self, mode: str) -> io.BytesIO:
        self._require()
        return io.BytesIO(self._files[str(self)].encode(errors="surrogateescape"))

    def _require(self) -> None:
        if str(self) not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))


@dataclass(eq=False)
class ModelHost:
    device: Stack
    resolver: str
    routes: Routes
    files: dict[str, str]
    random: Random
    spawn: Callable[[Sequence[str], Mapping[str, str], Stack], Program]
    """Runs a program in the stack that it is given."""
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._sealed = Stack(self.device.clock, self.device.ports, ())
        self.network, self.sealed_network = ModelNetwork(self.device), ModelNetwork(self._sealed)
        self.signals: Inbox[int] = Inbox()
        self.links: list[ModelLink] = []
        self.records: dict[str, list[str]] = {}
        self.ended = False

    async def run(self, command: Sequence[str]) -> int:
        """Behave like `python -P -m MODULE ARGUMENTS...`, and return the exit code."""
        try:
            return await self._main(command)
        except InputError as error:
            self.warn(str(error))
            return exits.USAGE
        except Exception as error:
            self.warn(f"internal error: {error!r}")
            return exits.INTERNAL

    async def _main(self, command: Sequence[str]) -> int:
        module, *arguments = command[3:]
        client_class = planted_class(arguments.pop(0)) if module == PLANTED_MODULE else Client
        options = _parse_options(tuple(arguments))
        plugin: Plugin
        if options.wireguard is not None:
            plugin = OneConfig(str(options.wireguard), read_config_text(self._path(options.wireguard)))
        else:
            plugin = Rotate(options.plugin_folder and self._path(options.plugin_folder), options.plugin_settings)
        return await client_class(options, plugin, self).run()

    def end(self) -> None:
        """Close the process's sockets, so that nothing that its tasks do while they unwind has any effect."""
        self.ended = True
        for link in self.links:
            link.close()
        self.network.close()
        self.sealed_network.close()

    def _path(self, path: Path) -> Path:
        return cast(Path, ModelPath(self.files, PurePosixPath(path)))

    # The client calls the following methods.

    def wall_time(self) -> float:
        return _EPOCH_S + trio.current_time()

    async def look_up(self, name: str) -> list[str]:
        found = await resolve(self.network, [self.resolver], name, families=(4, 6), random=self.random)
        return [str(address) for address in sorted(found, key=lambda address: -address.version)]  # as glibc does

    @contextmanager
    def open_tunnel(
        self, config: Config, device: Device, on_notice: Callable[[Notice], None]
    ) -> Iterator[tuple[Link, Network]]:
        addresses = [str(address.ip) for address in config.addresses]
        stack = Stack(self.device.clock, self.device.ports, addresses, config.mtu or DEFAULT_MTU)
        network = ModelNetwork(stack)
        with closing(ModelLink(device, stack, partial(UdpSocket, self.device), on_notice=on_notice)) as link:
            self.links.append(link)
            try:
                yield link, network
            finally:
                network.down = True
                self.links.remove(link)

    def start_program(self, command: Sequence[str], variables: Mapping[str, str]) -> Program:
        return _Child(self.spawn(command, variables, self._sealed), self)

    async def next_signal(self) -> int:
        return await self.signals.get()

    @contextmanager
    def open_record(self, path: Path) -> Iterator[Callable[[str], object]]:
        def write(line: str) -> None:
            if not self.ended:
                lines.append(line)

        lines = self.records[str(path)] = []
        yield write

    def warn(self, message: str) -> None:
        if not self.ended:
            self.log(f"vpnlab-tunnel: {message}\n")


@dataclass
class _Child:
    """Wraps the client's program, so that it keeps running when the client is killed."""

    _program: Program
    _host: ModelHost

    async def wait(self) -> int:
        return await self._program.wait()

    def send_signal(self, number: int) -> None:
        if not self._host.ended:
            self._program.send_signal(number)

    def close(self) -> None:
        if not self._host.ended:
            self._program.close()
