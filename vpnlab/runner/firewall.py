"""The machine's own firewall and first script, which are in force before its link is up."""

import os
import shlex
from contextlib import suppress

import anyio

from vpnlab.base.errors import InputError
from vpnlab.base.exits import describe_code
from vpnlab.base.keys import without_keys
from vpnlab.base.text import one_line
from vpnlab.jobs.machine import FirewallFile, Machine, Script
from vpnlab.runner.device import SCRATCH, Device

LIMIT_S = 60
"""For each command."""

_FOLDER = f"{SCRATCH}/machine"
_OUTPUT_BYTES = 1024 * 1024
NOT_FOUND = 127


class NotLoaded(InputError):
    """The user's firewall or script failed on the device, so no case can be run with it."""


class Firewall:
    def __init__(self, device: Device, machine: Machine) -> None:
        self._device = device
        self.machine = machine
        self._files = 0
        self.loaded = False

    async def load_first(self) -> None:
        """The script may add to the firewall, so it goes second, unless the firewall needs what it makes: an ipset."""
        self.loaded = True
        script, waiting, refused = self.machine.before, list(self.machine.firewalls), ""
        if script:
            try:
                while waiting:
                    await self.load(waiting[0])
                    del waiting[0]
            except NotLoaded as error:
                refused = f" Before that, {error}"
            try:
                await self._run_script(script)
            except NotLoaded as error:
                raise NotLoaded(f"{error}{refused}") from None
        for file in waiting:
            await self.load(file)

    async def load(self, file: FirewallFile) -> None:
        copy = await self.copy(file.text)
        command = [*_nft([file]), copy] if file.format == "nft" else [f"{file.format}-restore", copy]
        await self._must(command, f"{file.path}: {command[0]} could not load this firewall", {copy: file.path})

    async def load_together(self, commands: list[str], files: list[FirewallFile]) -> None:
        """These commands of nft, and then the files, in one transaction."""
        copies = {await self.copy(file.text): file.path for file in files}
        text = "\n".join([*commands, *(f'include "{copy}"' for copy in copies), ""])
        await self._must([*_nft(files), await self.copy(text)], "nft refused", copies)

    async def _run_script(self, script: Script) -> None:
        """Where it lies, so that it finds the files beside it. One that had to be cleaned of CRLF runs as a copy."""
        path, found = os.path.abspath(script.path), b""
        with suppress(OSError):
            found = await self._device.read_file(path)
        if found.rstrip(b"\n") != _encode(script.text).rstrip(b"\n"):
            path = await self.copy(script.text)
        first_line = script.text.partition("\n")[0]
        interpreter = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else []
        what = f"{script.path}: this --before script failed"
        if output := await self._must([*(interpreter or ["bash"]), path], what, {path: script.path}):
            await self._device.mark_log(output.rstrip("\n"))

    async def _must(self, command: list[str], what: str, names: dict[str, str]) -> str:
        """Returns what it printed. `names` are the user's for the files that the command is given."""
        code, output = await self.run(command)
        if code == 0:
            return output
        for ours, theirs in names.items():
            output = output.replace(ours, theirs)
        lines = [line for line in output.splitlines() if line.strip(" ^~\t")]
        said = " | ".join(one_line(line)[:300] for line in (lines[-4:] if "--before" in what else lines[:4]))
        if code == NOT_FOUND and command[0].endswith(("nft", "-restore")):
            said = f"It is not installed. On Debian: apt install {'nftables' if command[0] == 'nft' else 'iptables'}."
        how = f"it did not end within {LIMIT_S} s" if code is None else describe_code(code)
        raise NotLoaded(without_keys(f"{what} ({how}). {said or 'It printed nothing.'}"))

    async def run(self, command: list[str]) -> tuple[int | None, str]:
        """As the system. Returns its exit code, which is None if it did not end, and what it printed."""
        log, code = await self.copy(""), None
        started = await self._device.start(
            "system", ["sh", "-c", f'exec "$@" >{shlex.quote(log)} 2>&1', "sh", *command]
        )
        with anyio.move_on_after(LIMIT_S):
            code = await started.wait()
        return code, (await self._device.read_file(log, _OUTPUT_BYTES)).decode(errors="replace")

    async def copy(self, text: str) -> str:
        """The path of a new file on the device."""
        self._files += 1
        await self._device.make_folder(_FOLDER)
        await self._device.write_file(path := f"{_FOLDER}/{self._files}.txt", _encode(text))
        return path


def _nft(files: list[FirewallFile]) -> list[str]:
    """A file's `include` looks beside the user's file, and not beside the copy."""
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(file.path)) for file in files)
    return ["nft", *(word for folder in folders for word in ("-I", folder)), "-f"]


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
