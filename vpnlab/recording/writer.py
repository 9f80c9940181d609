"""Writes what the witnesses see, and lets the runner wait for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, Literal

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vpnlab.base.errors import spell_bytes
from vpnlab.base.keys import without_keys
from vpnlab.jobs.setup import Setup
from vpnlab.peers.script import events as protocol
from vpnlab.recording import status
from vpnlab.recording.events import FORMAT, WITNESSES, End, Header


class Recorder:
    """Writes events as JSON lines. Their times come from the event loop's clock, and become seconds since `origin`."""

    def __init__(self, write: Callable[[bytes], None], origin: float) -> None:
        self.witnesses: tuple[str, ...] = WITNESSES
        self._write = write
        self._origin = origin
        self._encode = msgspec.json.Encoder().encode
        self._lines: defaultdict[type[Struct], int] = defaultdict(int)
        self._listeners: list[tuple[Callable[[Any], None], type | UnionType]] = []
        self._listeners_of: dict[type, list[Callable[[Any], None]]] = {}
        self._waiters: dict[anyio.Event, Callable[[], object]] = {}

    def begin(self, setup: Setup, world: Literal["kernel", "model"], versions: Mapping[str, str]) -> None:
        job = setup.job
        if world == "kernel":
            self.witnesses += "users", "firewall"
            if "leaves-nothing" in job.client.promises:
                self.witnesses += ("settings",)
            if job.client.status:
                self.witnesses += (status.WITNESS,)
        if job.peer == "builtin" or job.case.scripts:
            self.witnesses += (protocol.WITNESS,)
        header = Header(
            format=FORMAT,
            case=job.case.table(),
            client=job.client.table_without_keys(),
            via=job.via,
            seed=job.seed,
            peer=job.peer,
            world=world,
            config=job.config_path and spell_bytes(job.config_path),
            repro=job.repro,
            versions=dict(versions),
            plan=setup.plan,
            witnesses=self.witnesses,
            interactive=job.interactive,
            loaded_first=tuple(map(spell_bytes, job.machine.paths)),
        )
        self._write(without_keys(self._encode(header).decode()).encode() + b"\n")

    def listen(self, listener: Callable[[Any], None], kinds: type | UnionType = object) -> None:
        """Call `listener` with each event of a type or of a union of types."""
        self._listeners.append((listener, kinds))
        self._listeners_of.clear()

    def emit(self, event: Any) -> None:
        at = round(event.at - self._origin, 6)
        if "until" in event.__struct_fields__:
            moved = replace(event, at=at, until=round(event.until - self._origin, 6))
        else:
            moved = replace(event, at=at)
        self._write(self._encode(moved) + b"\n")
        self._lines[kind := type(event)] += 1
        if kind not in self._listeners_of:
            self._listeners_of[kind] = [listener for listener, kinds in self._listeners if issubclass(kind, kinds)]
        for listener in self._listeners_of[kind]:
            listener(event)
        self.wake()

    def wake(self) -> None:
        """Make each waiting task test its condition again."""
        for waiter, condition in self._waiters.items():
            if condition():
                waiter.set()

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait until `condition` is true. It is called after every event, so it must be cheap."""
        if condition():
            return True
        waiter = anyio.Event()
        self._waiters[waiter] = condition
        try:
            with anyio.move_on_after(timeout_s):
                await waiter.wait()
        finally:
            del self._waiters[waiter]
        return waiter.is_set()

    def end(self, now: float) -> None:
        counts = ((str(kind.__struct_config__.tag), count) for kind, count in self._lines.items())
        self.emit(End(at=now, lines=dict(sorted(counts))))
