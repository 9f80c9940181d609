"""A world's /run and /dev/shm begin empty. This finds what a user keeps there, and the world must see all the same."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from vpnlab.base.programs import TOOLS_VARIABLE

_EMPTIED = re.compile(r"(/run/user/\d+|/run|/dev/shm)(?:/([^/]+)|/?$)")
_OF_THE_SYSTEM = {"systemd", "dbus", "nscd", "resolvconf", "NetworkManager", "netns", "wireguard", "vpnlab", "user"}
"""Through their sockets a lookup or a command would reach the host."""
_MOST_FILES = 1000


def own_files(given: Iterable[str]) -> list[Path]:
    """Of the `given` folders, the working folder, the tools, Python and PATH."""
    python = (sys.executable, sys.prefix, sys.base_prefix, __file__, *sys.path)
    folders = (*given, ".", os.environ.get(TOOLS_VARIABLE, "."), *python, *os.environ.get("PATH", "").split(":"))
    found: set[Path] = set()
    for folder in folders:
        with suppress(OSError):
            found.update(*(to_keep(path) for path in (os.path.abspath(folder), os.path.realpath(folder))))
    return sorted(filter(os.path.exists, found))


def to_keep(path: str) -> Iterator[Path]:
    """The whole folder at the top of the emptied place, so that a project sees all of itself."""
    if not (match := _EMPTIED.match(path)):
        return
    place, name = match.groups()
    if name is None:
        yield from [each for each in Path(place).iterdir() if each.is_file()][:_MOST_FILES]
    elif name not in _OF_THE_SYSTEM:
        yield Path(place, name)
