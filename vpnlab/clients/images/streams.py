"""Reads the bytes of an archive: within a limit, decompressed, with their digest, and as the entries of a tar file."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

MOST_BYTES = 4 * 2**30
"""The limit for an archive, and for all of its layers together once they are decompressed."""
CHUNK_BYTES = 2**20

_MOST_AT_ONCE = 16 * CHUNK_BYTES
"""The limit on one read, because tarfile reads an entry's extended header whole, however long it claims to be."""


class BadImage(Exception):
    """The image cannot be used. The message is a sentence that follows the image's name."""


def damaged(problem: object) -> BadImage:
    return BadImage(f"it is damaged: {problem}. Save or copy the image again.")


def too_large() -> BadImage:
    return BadImage(f"it is over the limit of {MOST_BYTES / 2**30:g} GiB, which holds both packed and unpacked.")


def _open_zstd(file: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(file)


_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # pzstd begins with a frame that readers skip.
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9]1AY": bz2.open,
}


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return the file's plain bytes. Its first bytes say how it is compressed, because tools mislabel their layers."""
    start = file.read(8)
    file.seek(0)
    return next((opener(file) for magic, opener in _OPENERS.items() if re.match(magic, start)), file)


class Digesting(io.RawIOBase):
    """Reads a file once from start to end, and refuses to go past `most_bytes`."""

    def __init__(self, file: IO[bytes], most_bytes: int, algorithm: str = "sha256") -> None:
        self._file = file
        self._most_bytes = most_bytes
        self._hash = hashlib.new(algorithm)
        self._at = 0
        self.last_read = b""

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _MOST_AT_ONCE:
            raise damaged("an entry's header has an impossible length")
        try:
            data = self._file.read(size)
        except Exception as error:  # Each decompressor has errors of its own.
            raise damaged(error) from None
        self.require_room(len(data))
        self._at += len(data)
        self._hash.update(data)
        self.last_read = data
        return data

    def require_room(self, size_bytes: int) -> None:
        if self._at + size_bytes > self._most_bytes:
            raise too_large()

    def tell(self) -> int:
        return self._at

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._at:
            raise damaged("an entry has an impossible length")
        while self._at < offset and self.read(min(CHUNK_BYTES, offset - self._at)):
            pass
        return self._at

    def finish(self) -> str:
        """Read the rest, and return the digest of the whole, as in `sha256:...`."""
        while self.read(CHUNK_BYTES):
            pass
        return f"{self._hash.name}:{self._hash.hexdigest()}"


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the many errors that tarfile has for a bad header into `BadImage`."""
    try:
        yield
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise damaged(f"{what} cannot be read ({error})") from None


def entries(stream: Digesting, what: str) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield each entry of a tar file. Like container engines, accept one that is empty or lacks its last padding."""
    with reading(what):
        tar = None
        try:
            with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:", encoding="utf-8") as tar:
                for entry in tar:
                    if entry.size < 0:
                        raise tarfile.HeaderError("an entry has an impossible length")
                    yield tar, entry
        except tarfile.ReadError:
            if stream.tell() >= (tar.offset if tar else 1):
                raise
        else:
            if any(stream.last_read):  # tarfile takes a bad header for the end, and leaves out all that follows it.
                raise tarfile.HeaderError("an entry's header is invalid")
