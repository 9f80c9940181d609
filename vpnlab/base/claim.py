"""One run at a time in an out folder. The lock is on the folder itself, so it leaves no file and ends with the run."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vpnlab.base.errors import InputError


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    with refusing(out):
        out.mkdir(parents=True, exist_ok=True)
        folder = os.open(out, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to {out}. Wait for it, or give this one its own folder."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)  # a forked child may still have the descriptor
        os.close(folder)


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Before the run, a place that cannot be written is bad input."""
    try:
        yield
    except OSError as error:
        reason = "It is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write {path}: {reason}. Choose another place.") from None
