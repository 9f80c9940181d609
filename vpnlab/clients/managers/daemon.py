"""What the network managers have in common. The methods that act run on the device, as the client."""

import os
import shutil
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

from vpnlab.base.programs import SYSTEMD_FOLDERS

PID_FILE = Path("/run/vpnlab/manager.pid")
"""It is there from the daemon's first start on."""
METRIC = 100
"""Of the uplink's routes, as the lab sets them."""

Section = tuple[str, Sequence[tuple[str, object]]]

_WAIT_S = 60
"""The lab ends a command that misses its bound long before this."""
_GAP_S = 0.02


class Failed(Exception):
    pass


class UplinkSettings(NamedTuple):
    """What the LAN has given the device. Addresses have their prefix length."""

    link: str
    addresses: tuple[str, ...]
    routers: tuple[str, ...]
    resolvers: tuple[str, ...]
    domain: str = ""
    dhcp: bool = False
    """The manager also asks for a lease."""


class Manager(ABC):
    title: str
    command: tuple[str, ...]
    """That runs the daemon in front."""
    packages: ClassVar[Mapping[str, str]]
    """Of each program that it needs."""
    needs_resolved = False
    hidden: tuple[str, ...]
    """The host's files and folders that it must not see, such as its settings there."""
    state_folder: str | None = None
    """It does not start without this one."""
    uplink_file: Path

    @abstractmethod
    def files(self, uplink: UplinkSettings) -> dict[Path, str]:
        """The daemon's settings, with `uplink_file` among them."""

    @abstractmethod
    def reload_commands(self, link: str) -> list[list[str]]:
        """They put a changed `uplink_file` in force."""

    @abstractmethod
    def await_start(self) -> None: ...

    @abstractmethod
    def bring_up(self, config: Path) -> None:
        """Returns when the manager says that the tunnel is set up. Its interface is named after the file."""

    @abstractmethod
    def take_down(self, link: str) -> None: ...

    def start(self) -> None:
        name, *arguments = self.command
        program = shutil.which(name, path=":".join([os.environ["PATH"], *SYSTEMD_FOLDERS])) or name
        variables = {**os.environ, "SYSTEMD_LOG_TARGET": "console"}
        PID_FILE.write_text(str(os.posix_spawn(program, [program, *arguments], variables)))
        self.await_start()

    def end(self) -> None:
        """As its service is stopped. The uplink stays as it is."""
        if pid := self._pid():
            os.kill(pid, signal.SIGTERM)

    def wait_until(self, condition: Callable[[], object], what: str, gap_s: float = _GAP_S) -> None:
        deadline = time.monotonic() + _WAIT_S
        while not condition():
            if not self._pid():
                raise Failed(f"{self.title} ended before {what}.")
            if time.monotonic() > deadline:
                raise Failed(f"{self.title} ran for {_WAIT_S} s, and it never came to be that {what}.")
            time.sleep(gap_s)

    def _pid(self) -> int | None:
        with suppress(OSError, ValueError):
            pid = int(PID_FILE.read_text())
            if "(zombie)" not in Path(f"/proc/{pid}/status").read_text():
                return pid
        return None


def run(*command: str) -> None:
    """What it prints goes into the client's log."""
    if code := subprocess.call(command):
        raise Failed(f"`{' '.join(command)}` ended with code {code}.")


def answer_of(command: Sequence[str]) -> str | None:
    """None if it failed."""
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"})
    return None if done.returncode else done.stdout.strip()


def link_index(name: str) -> int | None:
    with suppress(OSError):
        return socket.if_nametoindex(name)
    return None


def sections(*parts: Section) -> str:
    """The text of a settings file. A key whose value is None is left out."""
    return "\n".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in settings if value is not None)
        for name, settings in parts
    )
