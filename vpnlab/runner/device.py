"""The only interface through which the lab reaches the device. The kernel's world and the model both implement it."""

import socket
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from vpnlab.clients.images.image import Image
from vpnlab.faults.device.controls import Controls, Namespace, Role
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.probe.commands import Command

SCRATCH = "/run/vpnlab"
CONFIG_DIR = f"{SCRATCH}/config"
IMAGE_ROOT = "/run/vpnlab-image/root"
"""A world's own copy of the client's image, with what the client has written there."""
IMAGE_ENDED = 125
"""A status command gets this exit code, and is not run, if the PID 1 of its image has ended."""

Purpose = Literal["start", "stop", "status"]


class Resources(NamedTuple):
    memory_bytes: int
    descriptors: int


class Census(NamedTuple):
    processes: int
    daemons: tuple[str, ...] = ()
    """The names of the processes that hold a TUN, listen, or run such a process."""


class Running(NamedTuple):
    folder: str
    """The process's working folder, as the lab sees it."""
    command: tuple[str, ...]
    variables: tuple[tuple[str, str], ...] = ()


class CoreWait(NamedTuple):
    total_s: float
    asleep: bool
    """At this moment the thread is neither running nor waiting for a core."""


class Device(Controls, Protocol):
    """Adds what only the runner needs to the processes, files, links, addresses and routes of `Controls`."""

    python: str

    async def new_probe(self) -> list[str]:
        """Return the command for a new probe, whose reports are recorded. Any earlier probe gets no more orders."""

    def tell_probe(self, command: Command) -> None: ...

    def command_in(
        self, image: Image, command: Sequence[str], variables: Mapping[str, str], *, with_pid_1: Purpose | None
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command and the variables that run `command` in the client's image.

        If the client's start command runs as PID 1 of the image, `with_pid_1` says whether `command` is the start, stop
        or status command. Otherwise it is None.
        """

    async def terminate(self, wait_s: float, *, start_runs: bool) -> None:
        """Send SIGTERM to all of the client: a supervisor before its daemons, and readers of logs last.

        Each group gets the signal once the one before it has ended, and all have it after `wait_s`.
        """

    async def background_jobs(self, *, start_runs: bool) -> list[str]:
        """Return the commands that the client or the `--before` script has running in the background, but no daemon."""

    async def running(self) -> list[Running]:
        """Return the client's processes. Their commands and variables may hold keys."""

    async def census(self) -> Census:
        """Count the client's processes. Each now has its `part` in the event that will record its end."""

    async def resources(self, role: Role) -> Resources:
        """Return what the role's processes use together. Both numbers are 0 if a process cannot be read."""

    async def core_waits(self) -> dict[tuple[int, int], CoreWait] | None:
        """Return how long each thread of the client and the program has waited for a core, by process and thread id."""

    async def namespaces(self) -> list[Namespace]: ...

    async def outline_rules(self) -> LoadedRules:
        """Read the rules without recording them. Those of nftables are slow to list, and give only a checksum."""

    async def read_settings(self) -> dict[str, list[str]]:
        """Return the device's network settings, as the `lines` of a `Settings` event."""

    async def mark_log(self, line: str) -> None:
        """Add a line of the lab's own to the log, after all that was printed so far."""

    def open_socket(self, family: int, kind: int) -> socket.socket:
        """Open a socket in the device's network, for a witness that must listen or send there."""
