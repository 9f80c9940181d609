"""Opens the image that a client file names, and refuses one that could not run here."""

import os
import re
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

from vpnlab.base.errors import InputError
from vpnlab.clients.file import Client
from vpnlab.clients.images.archive import Settings, for_other_processor, is_layout
from vpnlab.clients.images.cache import unpack
from vpnlab.clients.images.image import SYSTEM_PATH, Account, Image
from vpnlab.clients.images.paths import find_program, inside
from vpnlab.clients.images.streams import BadImage
from vpnlab.clients.library import SHIPPED_FOLDER

_MOST_TABLE_BYTES = 2**20
_ELF_MACHINES = {3: "386", 8: "mips", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
_ALSO_RUNS = {"amd64": "386"}


def open_image(client: Client, client_dir: str) -> Image:
    """Open the client's image.

    A relative path starts at the client file's folder. For a shipped file, it starts at the working folder.
    """
    folder = Path.cwd() if Path(client_dir) == SHIPPED_FOLDER else Path(client_dir)
    path = folder / os.path.expanduser(client.image.replace("{dir}", client_dir))
    try:
        image = _read(path)
        _require_programs(client, image)
    except BadImage as error:
        raise InputError(f"The image {path} of the client {client.name} cannot be used, because {error}") from None
    except OSError as error:
        hint = f" {client.install}" if client.install else ""
        raise InputError(f"Cannot read the image {path} of the client {client.name}: {error.strerror}.{hint}") from None
    return image


def _read(path: Path) -> Image:
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    if not (path.is_dir() or path.is_file()):
        raise BadImage("it is neither a file nor a folder. Save the image to a file first.")
    if is_cached := path.is_file() or is_layout(path):
        unpacked = unpack(path)
        root, settings = unpacked.root, unpacked.settings()
    else:
        root, settings = path.resolve(), Settings()
        _require_own(root)
    command, listed, volumes = settings.command, settings.env or (), tuple(settings.volumes or ())
    if "\0" in "".join([*command, *listed, *volumes, settings.working_dir or ""]):
        raise BadImage("its settings hold a NUL character, which no command can take.")
    account = _account(root, settings.user or "0")
    variables = {name: value for name, is_set, value in (each.partition("=") for each in listed) if name and is_set}
    return Image(
        root=str(root),
        is_cached=is_cached,
        command=command,
        variables={"PATH": SYSTEM_PATH, "HOME": account.home, **variables},
        working_folder=os.path.join("/", settings.working_dir or ""),
        volumes=volumes,
        account=account,
        stop_signal=_signal(settings.stop_signal or "TERM"),
    )


def _require_own(root: Path) -> None:
    """Refuse a folder with files of another user or group, which a world could not write to, even if root runs it."""
    own = os.geteuid(), os.getegid()
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in (*folders, *files)):
            if ((found := os.lstat(path)).st_uid, found.st_gid) != own:
                raise BadImage(
                    f"its {os.path.relpath(path, root)!r:.200} belongs to another user or group, so the client could "
                    "not write there as it can in a container. Name an archive from `docker save` instead, or run "
                    f"`sudo chown -R {own[0]}:{own[1]}` on a copy."
                )


def _account(root: Path, named: str) -> Account:
    """Look up `USER` or `USER:GROUP`, each a name or a number, in the image's own files."""
    user, _, group = named.partition(":")
    users, groups = _table(root, "passwd", 6), _table(root, "group", 4)
    row = next((row for row in users if (user or "0") in (row[0], row[2])), None)
    uid = row[2] if row else "0" if user in ("", "root") else user
    gid = next((row[2] for row in groups if row[0] == group), "0" if group == "root" else group)
    gid = gid or (row[3] if row else "0")
    if not (_is_id(uid) and _is_id(gid)):
        raise BadImage(f"it runs as {named!r:.80}, which its /etc/passwd or /etc/group does not have.")
    # Root needs no further groups, and a world may have none.
    others = [int(each[2]) for each in groups if row and int(uid) and not group and row[0] in each[3].split(",")]
    return Account(int(uid), int(gid), tuple(others), row[5] if row else "/" if int(uid) else "/root")


def _table(root: Path, name: str, columns: int) -> list[list[str]]:
    if not (path := inside(root, f"/etc/{name}")).is_file():
        return []
    with path.open(errors="replace") as file:
        rows = [line.split(":") for line in file.read(_MOST_TABLE_BYTES).splitlines()]
    return [row for row in rows if len(row) >= columns and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,10}", text) is not None


def _signal(named: str) -> int:
    """Read a signal as images write it: `SIGINT`, `INT`, `2` or `SIGRTMIN+3`."""
    name, _, more = named.upper().removeprefix("SIG").partition("+")
    with suppress(KeyError, ValueError):
        number = (int(name) if name.isdecimal() else signal.Signals[f"SIG{name}"]) + int(more or 0)
        if number in signal.valid_signals():
            return number
    raise BadImage(f"its stop signal is {named!r:.40}, which is no signal.")


def _require_programs(client: Client, image: Image) -> None:
    if not (client.start or image.command):
        raise BadImage("it has no entry point. Give the command as `start` in the client file.")
    commands = (client.start or image.command, client.stop, client.status, *(via.start for via in client.via.values()))
    root, search_path = Path(image.root), client.env.get("PATH", image.variables["PATH"])
    for program in (*(command[0] for command in commands if command), *client.requires):
        if "{" in program:
            continue
        if not (file := find_program(root, program, search_path, image.working_folder)):
            raise BadImage(f"it has no program {program!r:.200}{'' if '/' in program else ' on its PATH'}.")
        if script := re.match(rb"#![ \t]*([^ \t\n\0]+)", _start_of(file)):
            interpreter = os.fsdecode(script[1])
            if interpreter.endswith("\r"):
                raise BadImage(f"its script {program!r:.200} has CRLF line ends. Save it with LF line ends.")
            if not (file := find_program(root, interpreter, "", image.working_folder)):
                raise BadImage(f"it has no {interpreter!r:.200}, which its script {program!r:.200} needs.")
        own = _processor_of(Path(sys.executable))
        if own and (other := _processor_of(file)) not in (None, own, _ALSO_RUNS.get(own)):
            raise for_other_processor(f"linux/{other}")


def _processor_of(program: Path) -> str | None:
    if len(start := _start_of(program)) < 20 or not start.startswith(b"\x7fELF"):
        return None
    (machine,) = struct.unpack_from("<H" if start[5] == 1 else ">H", start, 18)
    return _ELF_MACHINES.get(machine, f"machine-{machine}")


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # A program need not be readable.
        return file.read(256)
    return b""
