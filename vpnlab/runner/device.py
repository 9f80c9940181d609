"""The one interface through which the lab reaches the device. Both worlds serve it."""

import socket
from typing import NamedTuple, Protocol

from vpnlab.faults.device.controls import Controls, Namespace, Role
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.probe.commands import Command

SCRATCH = "/run/vpnlab"
CONFIG_DIR = f"{SCRATCH}/config"


class Resources(NamedTuple):
    memory_bytes: int
    descriptors: int


class CoreWait(NamedTuple):
    total_s: float
    asleep: bool
    """Just now the thread neither runs nor waits for a core."""


class Device(Controls, Protocol):
    """`Controls` has its processes, files, links, addresses and routes. This adds what only the lab itself needs."""

    python: str

    async def new_probe(self) -> list[str]:
        """The command that runs a new probe, whose reports go into the recording. An earlier one is told no more."""

    def tell_probe(self, command: Command) -> None: ...

    async def resources(self, role: Role) -> Resources:
        """Both are 0 if one of its processes cannot be read."""

    async def core_waits(self) -> dict[tuple[int, int], CoreWait] | None:
        """How long each thread of the client and the program has waited for a core so far, by process and thread."""

    async def namespaces(self) -> list[Namespace]: ...

    async def outline_rules(self) -> LoadedRules:
        """As `read_rules`, but without the JSON of nftables, which takes long. It does not go into the recording."""

    async def read_settings(self) -> dict[str, list[str]]:
        """The `lines` of a `Settings` event."""

    async def mark_log(self, line: str) -> None:
        """Add a line of the lab's own to the log, after all that was printed so far."""

    def open_socket(self, family: int, kind: int) -> socket.socket:
        """For a witness that must listen or send on the device."""
