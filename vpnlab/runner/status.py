"""Runs the client's status command again and again, and records whether it says "connected".

The command has the system role, so it is not killed, frozen or measured with the client. While the client is not up,
the command runs only after the status bound has passed. An earlier answer could not be wrong, and a command that
tests the tunnel by sending would send around it.
"""

import re
from contextlib import suppress
from math import inf

import anyio

from vpnlab.base.keys import hide_keys
from vpnlab.base.text import one_line
from vpnlab.clients.file import Client
from vpnlab.recording.events import ClientStarted, Event, Stopping
from vpnlab.recording.status import WITNESS, Said, Status
from vpnlab.runner.commands import ClientCommands
from vpnlab.runner.device import IMAGE_ENDED, SCRATCH
from vpnlab.runner.driver import Driver
from vpnlab.runner.world import World

EVERY_S = 0.5
"""The pause between one answer and the next question."""

_FOLDER = f"{SCRATCH}/status"
_OUTPUT_BYTES = 65536
_KEPT_CHARACTERS = 200
_NO_ANSWER_CODES = range(126, 160)
"""A shell exits with these codes if it could not run the command, or if a signal ended the command."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_KEEP = f"dd bs=1 count={_OUTPUT_BYTES} of={_FOLDER}/output 2>/dev/null"
"""Saves the start of the output. `head` would hold back what a command has printed before it hangs."""
_RUN = f"""echo $$ >{_FOLDER}/group
{{ (exec "$@"); echo $? >{_FOLDER}/code; }} 2>&1 | {{ {_KEEP}; cat >/dev/null; }}
kill -KILL 0"""
"""Each command on the device leads a process group. This script ends by killing whatever is left in its group."""
_KILL = f'read -r group <{_FOLDER}/group && kill -KILL "-$group" 2>/dev/null'


def read_answer(client: Client, code: int | None, output: str) -> Said:
    def has(words: str) -> bool:
        return bool(words) and re.search(rf"(?<!\w){re.escape(words)}(?!\w)", output) is not None

    if code is None or code in _NO_ANSWER_CODES:
        return "nothing"
    if client.pid_1 and code == IMAGE_ENDED:
        return "disconnected"
    if has(client.status_disconnected):  # tested first, because "not connected" contains both phrases
        return "disconnected"
    if not client.status_connected:
        return "disconnected" if code else "connected"
    if has(client.status_connected):
        return "connected"
    return "nothing" if client.status_disconnected else "disconnected"


class StatusWatch:
    def __init__(self, world: World, driver: Driver) -> None:
        self._device = world.device
        self._recorder = world.recorder
        self._driver = driver
        self._commands = ClientCommands(world.device, world.setup, world.recorder)
        self._client = world.setup.job.client
        self._bounds = self._client.bounds
        self._request_every_s = world.setup.job.case.workload.every_s
        self._down_since = inf
        self._last: Status | None = None
        self._asking = self._caught_up = self._ending = False
        self.watches = WITNESS in world.recorder.witnesses
        if self.watches:
            self._recorder.listen(self._on_event)

    async def run(self) -> None:
        while self.watches and not self._ending:
            if self._driver.ready or anyio.current_time() >= self._down_since + self._bounds.status_s:
                self._asking = True
                self._last = await self._ask()
                self._asking = False
                self._recorder.emit(self._last)
                await anyio.sleep(EVERY_S)
            else:
                await self._recorder.until(lambda: self._driver.ready, EVERY_S)

    async def catch_up(self) -> None:
        """Once traffic flows, wait until the command says "connected", or has denied that for too long."""
        if not self.watches:
            return
        now, lag_s = anyio.current_time(), self._bounds.status_lag_s
        self._caught_up = True

        def settled() -> bool:
            last = self._last
            return last is not None and last.at >= (now + lag_s if last.said == "disconnected" else now)

        await self._recorder.until(settled, lag_s + self._longest_s(2))
        if self._last and self._last.said == "disconnected":
            await anyio.sleep(2 * self._request_every_s)  # a later request shows that traffic still flowed

    async def outlast_bound(self, answers: int) -> str | None:
        """Wait out the status bound and then this many answers. Return what went wrong, if anything did."""
        if not self.watches:
            return "the client file has no status command"
        await anyio.sleep(self._bounds.status_s)
        for _ in range(answers):
            if not await self._next_answer():
                return "the status command was not asked"
        return None

    async def last_answer(self) -> None:
        """Get one answer while the tunnel works, for a case that never waited for traffic."""
        if self._driver.ready and not self._caught_up:
            await self.catch_up()

    async def end(self) -> None:
        """Stop asking. This comes before the client's stop, or the command could send while there is no tunnel."""
        self._ending = True
        await self._recorder.until(lambda: not self._asking, inf)

    async def _next_answer(self) -> bool:
        now = anyio.current_time()
        return await self._recorder.until(lambda: self._last and self._last.at > now, self._longest_s(2))

    def _longest_s(self, answers: int) -> float:
        return answers * (self._bounds.status_answer_s + EVERY_S) + 1

    async def _ask(self) -> Status:
        device, began = self._device, anyio.current_time()
        await device.remove_folder(_FOLDER)
        await device.make_folder(_FOLDER)
        command, variables = self._commands.status(self._driver.start_number)
        started = await device.start("system", ["sh", "-c", _RUN, "status", *command], variables)
        with anyio.move_on_after(self._bounds.status_answer_s) as patience:
            await started.wait()
        code, until = (await self._read("code")).strip(), anyio.current_time()
        if patience.cancelled_caught:
            await (await device.start("system", ["sh", "-c", _KILL])).wait()
            code = ""  # it may have exited, but something of it still held its output back
        number, output = int(code) if code.isdecimal() else None, _COLOUR.sub("", await self._read("output"))
        kept = one_line(hide_keys(output[: 10 * _KEPT_CHARACTERS]))[:_KEPT_CHARACTERS].strip()
        said = read_answer(self._client, number, output)
        return Status(at=began, until=until, said=said, code=number, output=kept)

    async def _read(self, name: str) -> str:
        with suppress(OSError):
            return (await self._device.read_file(f"{_FOLDER}/{name}", _OUTPUT_BYTES)).decode(errors="replace")
        return ""

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ClientStarted | Stopping):
            self._down_since = event.at
