"""Loads the user's `--firewall` files and `--before` script on the device, and reloads them as a service would."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

import anyio

from vpnlab.base.errors import InputError
from vpnlab.base.exits import describe_code
from vpnlab.base.keys import without_keys
from vpnlab.base.text import one_line
from vpnlab.faults.device.controls import Role, Unstageable
from vpnlab.firewall.nft_listing import REFUSAL_REMEDY, refusal_of, refused_by_kernel
from vpnlab.jobs.machine import FirewallFile, Machine, Script
from vpnlab.runner.device import SCRATCH, Device

LIMIT_S = 60
"""The time limit for each command."""

FIREWALLD_RUNS = f"{SCRATCH}/firewalld-runs"
"""This file exists once firewalld has been started on the device."""

_FOLDER = f"{SCRATCH}/machine"
_OUTPUT_BYTES = 1024 * 1024
_NOT_FOUND = 127
_DEFINES_AND_BRACES = re.compile(r'#.*|"[^"]*"|[{}]|\b(?:re|(?P<undo>un))?define\s+(?P<name>[\w./-]+)')
_LINE_NUMBER = re.compile(r"(\bline:? )(\d{1,9})\b")
_FAMILIES = {"iptables": "ip", "ip6tables": "ip6"}
_CHAINS = {
    "filter": "INPUT FORWARD OUTPUT",
    "mangle": "PREROUTING INPUT FORWARD OUTPUT POSTROUTING",
    "nat": "PREROUTING INPUT OUTPUT POSTROUTING",
    "raw": "PREROUTING OUTPUT",
}
_MANAGERS = (
    ("/etc/ufw/ufw.conf", rb"(?im)^ENABLED=yes", ["ufw", "reload"]),
    (FIREWALLD_RUNS, rb"", ["firewall-cmd", "--reload"]),
)
"""For each manager of a firewall: a file, what that holds while the manager is on, and its command to reload."""


class NotLoaded(InputError):
    """The user's firewall or script failed on the device, so no case can be run with it."""


class Firewall:
    def __init__(self, device: Device, machine: Machine) -> None:
        self._device = device
        self.machine = machine
        self._files = 0
        self.loaded = False

    async def load_first(self) -> None:
        """Load the firewall files and run the script.

        The script may add to the firewall, so it runs second. If a file needs something that the script makes, such
        as an ipset, that file is loaded again afterwards.
        """
        self.loaded = True
        if self.machine.user and max(self.machine.user) >= self._device.id_count:
            raise NotLoaded("--user: the lab's device has no such user on this machine. `vpnlab doctor` gives the fix.")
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
        copy = await self.copy(self.machine.loadable(file))
        command = [*_nft([file]), copy] if file.format == "nft" else [f"{file.format}-restore", copy]
        try:
            await self.must(command, f"{file.path}: {command[0]} could not load this firewall", {copy: file.path})
        except NotLoaded as error:
            added_lines = 1 if file.listed_table else 0
            raise NotLoaded(
                _LINE_NUMBER.sub(lambda found: f"{found[1]}{int(found[2]) - added_lines}", str(error))
            ) from None

    async def load_together(self, commands: list[str], files: list[FirewallFile]) -> None:
        """Run these nft commands and then load the files, all in one transaction."""
        copies = {await self.copy(self.machine.loadable(file)): file.path for file in files}
        lines = list(commands)
        for number, (copy, file) in enumerate(zip(copies, files, strict=True), 1):
            # Files that were loaded one by one may define the same variable, but included ones share their scope.
            # Only those are undefined, because nft 1.0.6 crashes if that is done to a set with one element.
            again = (name for name in _defined_in(file) if any(name in each.text for each in files[number:]))
            lines += [f'include "{copy}"', *(f"undefine {name}" for name in again)]
        text = "\n".join([*lines, ""])
        await self.must([*_nft(files), await self.copy(text)], "nft refused", copies)

    async def reload_manager(self) -> bool:
        """Reload ufw or firewalld with its own command. Return False if neither is switched on."""
        for path, pattern, command in _MANAGERS:
            with suppress(OSError):
                if re.search(pattern, await self._device.read_file(path)):
                    await self.must(command, f"`{shlex.join(command)}` failed", {})
                    return True
        return False

    async def _run_script(self, script: Script) -> None:
        """Run the script in place, so that it finds the files beside it. If it came from a pipe, run a copy."""
        path, found = os.path.abspath(script.path), b""
        with suppress(OSError):
            found = await self._device.read_file(path)
        if found.rstrip(b"\n") != _encode(script.text).rstrip(b"\n"):
            path = await self.copy(script.text)
        first_line = script.text.partition("\n")[0]
        interpreter = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else []
        what = f"{script.path}: this --before script failed"
        if output := await self.must([*(interpreter or ["bash"]), path], what, {path: script.path}, "script"):
            await self._device.mark_log(output.rstrip("\n"))

    async def must(self, command: list[str], what: str, names: dict[str, str], role: Role = "system") -> str:
        """Return the command's output, or raise `NotLoaded`. `names` maps our copies to the user's file names."""
        code, output = await self.run(command, role)
        if code == 0:
            return output
        for ours, theirs in names.items():
            output = output.replace(ours, theirs)
        lines = [line for line in output.splitlines() if line.strip(" ^~\t")]
        said = " | ".join(one_line(line)[:300] for line in (lines[-4:] if role == "script" else lines[:4]))
        if refused := refused_by_kernel(output):
            said = f"The file may be right, but {refusal_of(one_line(refused[0]))}. {REFUSAL_REMEDY}"
        if code == _NOT_FOUND and command[0].endswith(("nft", "-restore")):
            said = f"It is not installed. On Debian: apt install {'nftables' if command[0] == 'nft' else 'iptables'}."
        how = f"it did not end within {LIMIT_S} s" if code is None else describe_code(code)
        raise NotLoaded(without_keys(f"{what} ({how}). {said or 'It printed nothing.'}"))

    async def run(self, command: list[str], role: Role = "system", limit_s: float = LIMIT_S) -> tuple[int | None, str]:
        """Run a command. Return its exit code, or None if it did not end, and its output."""
        log, code = await self.copy(""), None
        started = await self._device.start(role, command, output=log)
        with anyio.move_on_after(limit_s):
            code = await started.wait()
        return code, (await self._device.read_file(log, _OUTPUT_BYTES)).decode(errors="replace")

    async def copy(self, text: str) -> str:
        """Write the text to a new file on the device, and return its path."""
        self._files += 1
        await self._device.make_folder(_FOLDER)
        await self._device.write_file(path := f"{_FOLDER}/{self._files}.txt", _encode(text))
        return path


def _nft(files: list[FirewallFile]) -> list[str]:
    """Return an nft command under which `include` searches beside the user's files, and not beside our copies."""
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(file.path)) for file in files)
    return ["nft", *(word for folder in folders for word in ("-I", folder)), "-f"]


def _defined_in(file: FirewallFile) -> set[str]:
    """Return the variables that an nftables file leaves defined. One inside a table ends with that table."""
    names: set[str] = set()
    depth = 0
    for found in _DEFINES_AND_BRACES.finditer(file.text):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if found["name"] and not depth:
            names = names - {found["name"]} if found["undo"] else names | {found["name"]}
    return names


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


async def reload_firewall(firewall: Firewall, files: Sequence[FirewallFile]) -> None:
    """Reload without a gap in the files' rules: iptables replaces a table at once, and nft uses one transaction.

    ufw and firewalld flush only their own rules. Beside them, each file is loaded again as it stands.
    """
    restored: set[tuple[str, str]] = {(file.format, table) for file in files for table in _tables_of(file)}
    try:
        if await firewall.reload_manager():
            for file in files:
                await firewall.load(file)
            return
        for file in files:
            if file.format != "nft":
                await firewall.load(file)
        code, listing = await firewall.run(["nft", "list", "tables"])
        if code != _NOT_FOUND:
            kept = {f"table {_FAMILIES[program]} {table}" for program, table in restored}
            others = (line for line in listing.splitlines() if line.startswith("table ") and line not in kept)
            flush = [f"delete {line}" for line in others] if kept else ["flush ruleset"]
            await firewall.load_together(flush, [file for file in files if file.format == "nft"])
    except NotLoaded as error:
        raise Unstageable(f"the firewall could not be reloaded: {str(error).rstrip('.')}") from None
    for program in _FAMILIES:
        await _empty_the_rest(firewall, program, restored, has_nft=code != _NOT_FOUND)


async def _empty_the_rest(firewall: Firewall, program: str, restored: set[tuple[str, str]], *, has_nft: bool) -> None:
    """Empty the iptables tables that nft's flush did not reach. A table that the kernel lacks holds no rule."""
    is_legacy = "nf_tables" not in (await firewall.run([program, "--version"]))[1]
    kept = {table for each, table in restored if each == program}
    commands = {f"{program}-restore": kept} if is_legacy or not has_nft else {}
    names = f"/proc/net/{_FAMILIES[program]}_tables_names"  # it is there once the kernel has the legacy back end
    if not is_legacy and (await firewall.run(["test", "-e", names]))[0] == 0:
        commands[f"{program}-legacy-restore"] = set()
    for command, skipped in commands.items():
        texts = [await firewall.copy(_empty(table)) for table in _CHAINS if table not in skipped]
        await firewall.run(["sh", "-c", 'for file; do "$0" "$file"; done', command, *texts])


def _empty(table: str) -> str:
    return "\n".join([f"*{table}", *(f":{chain} ACCEPT [0:0]" for chain in _CHAINS[table].split()), "COMMIT\n"])


def _tables_of(file: FirewallFile) -> list[str]:
    return re.findall(r"(?m)^\s*\*(\w+)\s*$", file.loadable) if file.format != "nft" else []
