"""What `vpnlab doctor` says of the device's users, and how to get more of them."""

import os
import shutil
from pathlib import Path

from vpnlab.worlds.kernel.process.ids import MOST_IDS, granted_ranges

_WHAT = "more users and groups, for rules that name them"
_FIRST_SUBORDINATE = 100_000


def users_finding(id_count: int) -> str:
    """`id_count` is what a world really got."""
    if id_count >= MOST_IDS - 1:
        return f"ok       {_WHAT}"
    has = "only root" if id_count == 1 else f"only the ids below {id_count:,}"
    return f"missing  {_WHAT}\n         The device has {has}. {' '.join(_fixes(id_count))}"


def _fixes(id_count: int) -> list[str]:
    fixes = []
    if not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        fixes.append("Install newuidmap and newgidmap (package uidmap).")
    if id_count > 1 or not all(granted_ranges()):
        first = _first_free()
        ids = f"{first}-{first + MOST_IDS - 1}"
        fixes.append(f'Run `sudo usermod --add-subuids {ids} --add-subgids {ids} "$(id -un)"`.')
    return fixes or [
        "newuidmap was refused the ranges in /etc/subuid and /etc/subgid. It must be setuid root, outside a sandbox "
        "that sets no_new_privs, and in a container the ranges must lie within the container's own ids."
    ]


def _first_free() -> int:
    ends = [_FIRST_SUBORDINATE]
    for path in filter(lambda each: os.access(each, os.R_OK), (Path("/etc/subuid"), Path("/etc/subgid"))):
        lines = (line.strip().split(":")[1:] for line in path.read_text(errors="replace").splitlines())
        ends += [sum(map(int, numbers)) for numbers in lines if len(numbers) == 2 and all(map(str.isdecimal, numbers))]
    return max(ends)
