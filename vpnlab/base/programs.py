"""Where the programs of a world are looked for."""

import os
import shutil
import sys
from pathlib import Path

from vpnlab.base.errors import InputError

TOOLS_VARIABLE = "VPNLAB_TOOLS"

_TOOL_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin")


def search_path() -> str:
    """The caller's PATH, with the programs beside this Python and the system's network tools."""
    folders = os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)
    return ":".join([*folders, "/usr/local/sbin", "/usr/sbin", "/sbin"])


def tools_tree() -> Path | None:
    """The unpacked packages that the device sees over the host's files."""
    if not (given := os.environ.get(TOOLS_VARIABLE)):
        return None
    if not os.path.isdir(given) or not os.access(given, os.R_OK | os.X_OK):
        raise InputError(
            f"{TOOLS_VARIABLE} is {given!r:.200}, which is not a folder that you can read. "
            "Name one that packages were unpacked into, as `make tools` does, or unset it."
        )
    return Path(given).resolve()


def search_path_with_tools(*more_folders: str) -> str:
    """For a process outside a world that asks which programs the device will have."""
    tree = tools_tree()
    folders = (*_TOOL_FOLDERS, *(folder.lstrip("/") for folder in more_folders))
    return ":".join([*(str(tree / folder) for folder in folders if tree), search_path(), *more_folders])


def device_has(program: str, *more_folders: str) -> bool:
    return shutil.which(program, path=search_path_with_tools(*more_folders)) is not None
