"""Write the client's record of its connections, with one JSON object on each line."""

import json
from collections.abc import Callable
from datetime import UTC, datetime

import anyio

from vpnlab.peers.tunnel.host import Host

CUT_OFF = "cut off: the run ended"

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Record:
    """Writes the record. It keeps lines in memory until `start`, because a run that gets no tunnel leaves no file."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._run = f"r-{host.random.getrandbits(32):08x}"
        self._early: list[str] = []
        self._write: Callable[[str], object] = self._early.append
        self.failed = False

    def start(self, write: Callable[[str], object]) -> None:
        self._write = write
        for line in self._early:
            self._put(line)

    def add(self, kind: str, conn: int | None, fields: dict[str, object]) -> None:
        moment = datetime.fromtimestamp(self._host.wall_time(), UTC)
        stamp = moment.isoformat("T", "microseconds").replace("+00:00", "Z")
        line = {"v": 1, "ts": stamp, "type": kind, "run": self._run}
        if conn is not None:
            line["conn"] = conn
        if given := {key: value for key, value in fields.items() if value is not None}:
            line["fields"] = given
        self._put(_encode(line) + "\n")

    def _put(self, line: str) -> None:
        if self.failed:
            return
        try:
            self._write(line)
        except OSError as error:
            self.failed = True
            self._host.warn(f"cannot write the record, so it stops here: {reason_of(error)}")


def ms_since(start: float) -> int:
    return round((anyio.current_time() - start) * 1000)


def reason_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
