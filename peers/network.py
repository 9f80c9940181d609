"""One host's sockets, as the servers, the probe and the reference client see them.

The kernel implements this in `linux.sockets`, and the model in memory. Every failure is an OSError.
"""

from typing import Protocol

Address = tuple[str, int]


class Stream(Protocol):
    """A TCP connection."""

    @property
    def local(self) -> Address: ...

    async def receive(self) -> bytes:
        """The next bytes, or none once the other side has stopped sending."""

    async def send(self, data: bytes) -> int:
        """Wait until some of `data` is taken, and return how much, so that a cancelled send is counted."""

    def send_eof(self) -> None: ...

    def close(self) -> None:
        """Close in good order. Closing twice is harmless."""

    def abort(self) -> None:
        """Close with a reset, and leave nothing for the kernel to send later."""


class Listener(Protocol):
    @property
    def local(self) -> Address: ...

    async def accept(self) -> Stream: ...

    def close(self) -> None: ...


class Datagrams(Protocol):
    """A connected UDP socket."""

    def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    def close(self) -> None: ...


class Network(Protocol):
    """Addresses are numeric: nothing here looks up a name."""

    async def connect(self, to: Address) -> Stream: ...

    def listen(self, at: Address) -> Listener:
        """Port 0 picks a free port, and `::` takes every address of both families."""

    def datagrams(self, to: Address) -> Datagrams: ...


async def send_all(stream: Stream, data: bytes) -> None:
    while data:
        data = data[await stream.send(data) :]
