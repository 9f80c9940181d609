"""The client's folder of configs, with as much of `Path` as the client and its rotate plugin use."""

import errno
import io
import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from vpnlab.runner.device import CONFIG_DIR


class ModelPath:
    def __init__(self, files: dict[str, str], path: PurePosixPath) -> None:
        """`files` has the text of each by its path, and may change. A folder lasts while it is listed there."""
        self._files = files
        self._path = path
        self.name = path.name
        self.suffix = path.suffix

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, name: str) -> "ModelPath":
        return ModelPath(self._files, self._path / name)

    def is_dir(self) -> bool:
        return str(self) == CONFIG_DIR and CONFIG_DIR in self._files

    def iterdir(self) -> Iterator["ModelPath"]:
        self._require()
        paths = map(PurePosixPath, self._files)
        return (ModelPath(self._files, path) for path in paths if path.parent == self._path)

    def open(self, mode: str) -> io.BytesIO:
        self._require()
        return io.BytesIO(self._files[str(self)].encode(errors="surrogateescape"))

    def _require(self) -> None:
        if str(self) not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
