"""The servers, the probe and the reference client use a host's sockets through these interfaces.

`linux.sockets` implements them on the kernel, and the model in memory. Every failure is an OSError.
"""

from typing import Protocol

Address = tuple[str, int]


class Stream(Protocol):
    """A stream is a TCP connection."""

    @property
    def local(self) -> Address: ...

    async def receive(self) -> bytes:
        """Return the next bytes, or b"" once the other side has stopped sending."""

    async def send(self, data: bytes) -> int:
        """Send some of `data` and return how much, so that the count stays right if the caller is cancelled."""

    def send_eof(self) -> None: ...

    def close(self) -> None:
        """Close the connection normally. Closing twice is harmless."""

    def abort(self) -> None:
        """Close with a reset, and leave nothing for the kernel to send later."""


class Listener(Protocol):
    @property
    def local(self) -> Address: ...

    async def accept(self) -> Stream: ...

    def close(self) -> None: ...


class Datagrams(Protocol):
    """A UDP or ping socket that is connected to one address."""

    def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    def close(self) -> None: ...


class Network(Protocol):
    """A network opens sockets. It takes only numeric addresses, and never looks up a name."""

    async def connect(self, to: Address, from_port: int = 0) -> Stream:
        """Open a TCP connection. `from_port` is only for the policy rules to see, so the model ignores it."""

    def listen(self, at: Address) -> Listener:
        """Listen for TCP connections. Port 0 picks a free port, and `::` takes every address of both families."""

    def datagrams(self, to: Address, from_port: int = 0) -> Datagrams: ...

    def pings(self, host: str) -> Datagrams:
        """Open a socket that sends its data in echo requests, and receives the data of the replies."""


async def send_all(stream: Stream, data: bytes) -> None:
    while data:
        data = data[await stream.send(data) :]
