"""All that the client's logic touches. `kernel.KernelHost` is the real one; a model's can be in memory."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from vpnlab.peers.config import Config
from vpnlab.peers.link import Link
from vpnlab.peers.network import Network
from vpnlab.peers.wireguard import Device, Notice

DEFAULT_MTU = 1420


class Program(Protocol):
    async def wait(self) -> int:
        """Its exit code, or 128 plus the signal that ended it."""

    def send_signal(self, number: int) -> None: ...

    def close(self) -> None:
        """Kill what is left of it, the processes that it started included."""


class Host(Protocol):
    """The monotonic clock is anyio's, and a `Link` must tell its device the same time."""

    @property
    def random(self) -> random.Random: ...

    @property
    def network(self) -> Network:
        """The device's own network, around the tunnel. The reference client leaves it to the links."""

    @property
    def sealed_network(self) -> Network:
        """The program's network, which has only loopback."""

    def wall_time(self) -> float:
        """Seconds since 1970."""

    async def look_up(self, name: str) -> list[str]:
        """Ask the device's own resolver. Gives at least one address, best first, or raises OSError."""

    def open_tunnel(
        self, config: Config, device: Device, on_notice: Callable[[Notice], None]
    ) -> AbstractContextManager[tuple[Link, Network]]:
        """Plug `device` in. The network has the config's addresses, and the link is its only way out.

        After the block, the network raises OSError when asked for a socket.
        """

    def start_program(self, command: Sequence[str], variables: Mapping[str, str]) -> Program:
        """Run it in the sealed network, with `variables` on top of the environment.

        Raises OSError when it cannot be run, and HostError when it cannot be sealed.
        """

    async def next_signal(self) -> int:
        """Wait for a signal that asks the client to stop."""

    def open_record(self, path: Path) -> AbstractContextManager[Callable[[str], object]]:
        """Create the file, and give a function that writes one line through to it. Both raise OSError."""

    def warn(self, message: str) -> None:
        """Tell the user."""
