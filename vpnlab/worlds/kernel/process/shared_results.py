"""Short results that the worlds of one batch share, so that one works each out while the others wait for it."""

import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable
from typing import BinaryIO

from anyio import to_thread

_SLOTS, _SLOT_BYTES = 256, 4096


class SharedResults:
    def __init__(self, file: BinaryIO) -> None:
        """The worlds inherit the file. A key has one slot in it, and a lock on that slot ends with its process."""
        self._fd = file.fileno()

    async def once(self, key: str, work: Callable[[], Awaitable[str]]) -> str:
        """`work` runs unless a world has a result for the key. It gives one line, and one too long is not kept."""
        digest = hashlib.sha256(key.encode(errors="surrogateescape")).digest()
        offset = digest[0] % _SLOTS * _SLOT_BYTES
        await to_thread.run_sync(fcntl.lockf, self._fd, fcntl.LOCK_EX, _SLOT_BYTES, offset)
        try:
            if (slot := os.pread(self._fd, _SLOT_BYTES, offset)).startswith(digest):
                return slot.removeprefix(digest).partition(b"\n")[0].decode()
            result = await work()
            if len(slot := digest + f"{result}\n".encode()) <= _SLOT_BYTES:
                os.pwrite(self._fd, slot, offset)
            return result
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, _SLOT_BYTES, offset)
