"""Run the probe on the kernel: open its pipes, and find its proxy and its resolvers."""

import os
import re
from collections.abc import AsyncIterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from vpnlab.base.traffic import FORWARD_VARIABLE
from vpnlab.peers.linux.files import read_start
from vpnlab.peers.linux.sockets import KernelNetwork
from vpnlab.peers.network import Address
from vpnlab.probe.children import Children
from vpnlab.probe.commands import Command, Kill, Launch, Quit, Spray, SprayFast
from vpnlab.probe.diallers import dialler_name
from vpnlab.probe.fetch import Way
from vpnlab.probe.pipes import read_lines
from vpnlab.probe.ports import FreshPorts
from vpnlab.probe.program import run_probe
from vpnlab.recording.probe_events import Mode, Report

if TYPE_CHECKING:
    from vpnlab.probe.fast_spray import FastSprayer
    from vpnlab.probe.spray import Sprayer


def _proxy() -> tuple[Mode, Address | None]:
    for name in (FORWARD_VARIABLE, "ALL_PROXY", "all_proxy", "HTTP_PROXY", "http_proxy"):
        url = urlsplit(os.environ.get(name, ""))
        if url.hostname and url.port:
            host = "127.0.0.1" if url.hostname == "localhost" else url.hostname
            return dialler_name(url.scheme), (host, url.port)
    return "routes", None


def _resolvers() -> Sequence[str]:
    """Return the DNS servers that /etc/resolv.conf names at this moment."""
    try:
        return _resolvers_in(read_start("/etc/resolv.conf", 65536))
    except OSError:
        return _resolvers_in(b"")


@lru_cache(maxsize=1)
def _resolvers_in(settings: bytes) -> Sequence[str]:
    return re.findall(r"(?m)^nameserver\s+([0-9a-fA-F:.]+)", settings.decode(errors="replace")) or ["127.0.0.1"]


async def _commands(path: Path) -> AsyncIterator[Command]:
    decoder = msgspec.json.Decoder(Command)
    async for line in read_lines(os.open(path, os.O_RDONLY)):
        yield decoder.decode(line)


async def main(folder: Path) -> None:
    with (folder / "reports").open("wb", buffering=0) as reports:

        def report(message: Report) -> None:
            reports.write(msgspec.json.encode(message) + b"\n")

        @cache
        def sprayer() -> "Sprayer":
            from vpnlab.probe.spray import Sprayer

            return Sprayer(_resolvers, report, ports)

        @cache
        def fast_sprayer() -> "FastSprayer":
            from vpnlab.probe.fast_spray import FastSprayer

            return FastSprayer(report, reports.fileno())

        mode, proxy = _proxy()
        children = Children()

        def on_other(command: Command) -> None:
            if isinstance(command, Spray | Quit) and mode == "routes":
                sprayer().aim(command.aims if isinstance(command, Spray) else ())
            match command:
                case SprayFast():
                    fast_sprayer().aim(command.hosts)
                case Launch():
                    children.launch(command.id, Path(command.folder))
                case Kill():
                    children.kill(command.id, command.signal)
                case Quit():
                    children.end()

        ports = FreshPorts(by_proxy=proxy is not None)
        network = KernelNetwork(ports)
        way = Way(network=network, mode=mode, proxy=proxy, resolvers=_resolvers, random=Random())
        await run_probe(way, _commands(folder / "commands"), report, on_other)
