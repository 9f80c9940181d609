"""Runs in the caller's process. It starts the fork server, and opens a channel to a new world for each job."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, Self

from vpnlab.base.errors import HostError
from vpnlab.base.exits import describe_code
from vpnlab.base.keys import without_keys
from vpnlab.jobs.job import Job
from vpnlab.recording.frames import memory_file
from vpnlab.worlds.kernel.device.own_programs import PROBE
from vpnlab.worlds.kernel.process.diagnosis import check_machine

_END_WAIT_S = 5
_DEATH_WAIT_S = 0.5
_LAST_WORDS_BYTES = 4096


class Channel:
    """Connects the caller to one world, which lives until its recording ends or the channel is closed."""

    def __init__(self, sock: socket.socket, spool: BinaryIO | None, crash: Callable[[], HostError]) -> None:
        self._socket = sock
        self._crash = crash
        self._killed = False
        self.spool = spool
        """This file receives the captured frames of a job with `pcap`. Read it once `lines` has ended."""

    def lines(self, silence_s: float | None = None) -> Iterator[bytes]:
        """Yield the recording's lines as they are written. Stop early if the lab is silent for `silence_s`."""
        self._socket.settimeout(silence_s)
        line = b""
        with suppress(OSError, ValueError), self._socket.makefile("rb") as reader:
            for line in reader:
                yield line
        if not line and not self._killed:
            raise self._crash()

    def send(self, table: dict[str, Any] | None) -> None:
        """Send a step or an order to an interactive world, once its header has arrived. None ends the case cleanly."""
        self._socket.sendall((json.dumps(table) if table else "").encode() + b"\n")

    def kill(self) -> None:
        """Kill the world, from any thread. `lines` ends once all its processes are gone."""
        self._killed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
        if self.spool:
            self.spool.close()


class Launcher:
    """Owns the fork server for the length of a `with` block. Any thread may open channels."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        check_machine()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self._errors = memory_file()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "vpnlab.worlds.kernel.process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=variables,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, job: Job) -> Channel:
        ours, theirs = socket.socketpair()
        channel = Channel(ours, memory_file() if job.pcap else None, self._crash)
        try:
            with theirs, self._lock:
                fds = [each.fileno() for each in (theirs, channel.spool) if each]
                socket.send_fds(self._control, [(job.own_module or PROBE).encode()], fds)
            ours.sendall(json.dumps(job.table()).encode() + b"\n")
        except OSError:
            channel.close()
            raise self._crash() from None
        return channel

    def _crash(self) -> HostError:
        """Return an error that says why a world ended before its first line, from what its processes printed."""
        ending = ""
        with suppress(subprocess.TimeoutExpired):  # The fork server still runs if only a keeper died.
            ending = f" with {describe_code(self._server.wait(_DEATH_WAIT_S))}"
        fd = self._errors.fileno()
        printed = os.pread(fd, _LAST_WORDS_BYTES, max(0, os.fstat(fd).st_size - _LAST_WORDS_BYTES))
        lines = without_keys(printed.decode(errors="replace")).splitlines()[-8:] or ["It printed nothing."]
        return HostError("\n".join([f"The process that builds the worlds ended{ending}.", *lines]))

    def close(self) -> None:
        self._control.close()
        try:
            self._server.wait(_END_WAIT_S)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()
        self._errors.close()
