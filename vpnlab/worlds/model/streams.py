"""These classes model one end of a connection as a program sees it, with the errors that Linux would raise."""

import errno
import os
from abc import ABC, abstractmethod

from trio.lowlevel import checkpoint_if_cancelled

from vpnlab.peers.network import Address
from vpnlab.worlds.model.waiting import Waiter


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class ModelStream(ABC):
    """Implements `Stream`. It has no receive window, so all that arrives is kept until it is read."""

    _established = True

    def __init__(self, local: Address) -> None:
        self.local = local
        self._readable = Waiter()
        self._arrived: list[bytes] = []
        self._got_eof = self._sent_eof = self._closed = self._broken = False
        self._error = 0

    async def receive(self) -> bytes:
        if self._arrived or self._got_eof or self._broken or self._closed:
            await checkpoint_if_cancelled()
        else:
            await self._readable.wait()
        if self._closed:
            raise os_error(errno.EBADF)
        if self._arrived:
            data = b"".join(self._arrived)
            self._arrived.clear()
            return data
        if self._error and not self._got_eof:
            raise self._take_error()
        return b""

    @abstractmethod
    async def send(self, data: bytes) -> int: ...

    def send_eof(self) -> None:
        if self._closed or self._broken:
            raise os_error(errno.EBADF if self._closed else errno.ENOTCONN)
        if not self._sent_eof:
            self._sent_eof = True
            self._finish()

    def close(self) -> None:
        if self._arrived or not self._established:  # the other side must learn of bytes that were never read
            self.abort()
        elif not self._closed:
            if not self._broken:
                self.send_eof()
            self._closed = True
            self._wake()

    def abort(self) -> None:
        if not self._closed:
            self._closed = True
            if not self._broken:
                self._reset()
            self._wake()

    @abstractmethod
    def _finish(self) -> None:
        """Send the end of the stream."""

    @abstractmethod
    def _reset(self) -> None:
        """Send a reset, and nothing after it."""

    def _wake(self) -> None:
        self._readable.wake()

    def _break(self, number: int) -> None:
        self._broken, self._error = True, number
        self._wake()

    def _take_error(self) -> OSError:
        """Return the pending error and clear it, because a socket reports its error only once."""
        number, self._error = self._error, 0
        return os_error(number or errno.EPIPE)

    def _require_writable(self) -> None:
        if self._closed:
            raise os_error(errno.EBADF)
        if self._broken or self._sent_eof:
            raise self._take_error()


class LoopbackStream(ModelStream):
    """A connection on loopback. No fault or capture applies there, so its bytes go straight to the other end."""

    _other: "LoopbackStream"

    @classmethod
    def pair(cls, source: Address, destination: Address) -> tuple["LoopbackStream", "LoopbackStream"]:
        ours, theirs = cls(source), cls(destination)
        ours._other, theirs._other = theirs, ours
        return ours, theirs

    async def send(self, data: bytes) -> int:
        await checkpoint_if_cancelled()
        self._require_writable()
        if self._other._closed:
            self._break(errno.EPIPE)
        elif data:
            self._other._arrived.append(data)
            self._other._readable.wake()
        return len(data)

    def _finish(self) -> None:
        self._other._got_eof = True
        self._other._readable.wake()

    def _reset(self) -> None:
        if not (self._sent_eof and self._got_eof):
            self._other._break(errno.EPIPE if self._sent_eof else errno.ECONNRESET)
