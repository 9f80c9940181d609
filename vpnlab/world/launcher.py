"""The caller's side: it starts the fork server, and opens a channel to a new world for each job."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, Self

from vpnlab.faults.errors import HostError
from vpnlab.job import Job
from vpnlab.world.diagnosis import check_machine
from vpnlab.world.spool import new_spool

_END_WAIT_S = 5


class Channel:
    """The world lives until its recording ends, or until this is closed."""

    def __init__(self, sock: socket.socket, spool: BinaryIO | None = None) -> None:
        self._socket = sock
        self.spool = spool
        """The frames of a job with `pcap`, to be read once `lines` has ended."""

    def lines(self, silence_s: float | None = None) -> Iterator[bytes]:
        """The recording, as it is written. It stops short if the lab says nothing for `silence_s`."""
        self._socket.settimeout(silence_s)
        with suppress(OSError, ValueError), self._socket.makefile("rb") as reader:
            yield from reader

    def send(self, table: dict[str, Any] | None) -> None:
        """A step or an order for a live job, once the header has come. None ends the case in good order."""
        self._socket.sendall((json.dumps(table) if table else "").encode() + b"\n")

    def kill(self) -> None:
        """Safe from any thread. `lines` ends once every process of the world is gone."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
        if self.spool:
            self.spool.close()


class Launcher:
    """Use it in a `with` block. Any thread may open channels."""

    def __init__(self) -> None:
        check_machine()
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "vpnlab.world.fork_server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, job: Job) -> Channel:
        ours, theirs = socket.socketpair()
        channel = Channel(ours, new_spool() if job.pcap else None)
        try:
            with theirs, self._lock:
                socket.send_fds(self._control, [b"w"], [each.fileno() for each in (theirs, channel.spool) if each])
            ours.sendall(json.dumps(job.table()).encode() + b"\n")
        except OSError as error:
            channel.close()
            raise HostError(f"The process that builds the worlds has ended ({error.strerror}).") from None
        return channel

    def close(self) -> None:
        self._control.close()
        try:
            self._server.wait(_END_WAIT_S)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()
