"""Finds where a path of the client leads on the host or in its image, and whether the file there may hold rules."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from vpnlab.clients.images.image import Image
from vpnlab.clients.images.paths import inside
from vpnlab.clients.script import RUNNER
from vpnlab.jobs.job import Job
from vpnlab.runner.device import SCRATCH

MOST_FILES = 200
"""At most this many files are listed in one folder, and at most this many are read because another file names them."""
PATH = re.compile(r"(?<![\w/:}])(?:\{dir\}|\.{1,2})?(?:/[\w.@+-]+)+|\{dir\}")
ENDINGS = "json|jsonc|yaml|yml|toml|ini|conf|cfg|txt|list|acl|rules|nft|sh|template|tmpl|tpl|j2|in"
SETTINGS_FILE = re.compile(rf"(?<![\w./@+-])[\w./@+-]+\.(?:{ENDINGS})(?![\w.-])")
SHARED_FOLDER = re.compile(
    r"/(?:etc|tmp|var|var/tmp|var/lib|usr|usr/local|usr/share|opt|srv|root|home|home/[^/]+|proc|sys|dev|run"
    r"|(?:usr/(?:local/)?)?(?:s?bin|lib))?"
)
"""These folders belong to no one client."""
_RUNTIME_FILE = re.compile(rf"/(?:proc|sys|dev(?!/shm/)|var/log)/|{SCRATCH}|/(?:run|dev)/(?!.*\.(?:{ENDINGS})$)")
"""In /run and /dev/shm, only a file with the ending of a settings file may be the client's."""
_STOCK_FILE = re.compile(
    r"/etc/(?:services|protocols|hosts|passwd|group|g?shadow|fstab|mtab)"
    r"|/usr/share/(?:zoneinfo|common-licenses)(?:/.*)?"
    r"|.*/s?bin/(?:wg-quick|resolvconf|ip|nft|xtables-\w+-multi)"
)
"""These have no rules of their own, and their numbers would take most of the ports that the lab tries.

The last three are scripts where the lab has wrapped them.
"""
_SYSTEM_FILE = re.compile(r"/(?:s?bin|lib|usr(?!/local))/")
"""These files belong to the host's packages. In an image they may be the client's own."""
_SOURCE_ENDINGS = ".py", ".js", ".mjs", ".pl", ".rb"
PROGRAM = re.compile(rb"\0|\A#!(?!.*\b(?:(?:a|ba|da|k|z)?sh|nft)\b)")
"""Matches a binary file, and a script for anything but a shell or nft."""


def files_in(folder: str) -> Iterator[str]:
    """Yield the files that may hold settings, down to two folders below this one. The lab's own reports are skipped."""
    for parent, folders, files in os.walk(folder):
        if "results.json" in files and "lab.md" in files:
            folders[:] = files[:] = []
        is_deep = len(Path(parent).relative_to(folder).parts) == 2
        folders[:] = [] if is_deep else sorted(name for name in folders if name[0] != "." and name != "node_modules")
        for name in sorted(files):
            if "." not in name or name.rpartition(".")[2] in ENDINGS.split("|"):
                yield os.path.join(parent, name)


def files_named_by(job: Job, file: str, text: str) -> Iterator[str]:
    """Yield the files of settings that this file names."""
    for path in dict.fromkeys(SETTINGS_FILE.findall(text)):
        found = places_of(job, file, path)
        yield from (each for each in found if os.path.isfile(each) and not each.endswith("/resolv.conf"))


def places_of(job: Job, file: str, path: str) -> list[str]:
    """Return where a path in this file may lead.

    It may be relative to the file, or follow a variable, as in `$(dirname "$0")/rules.json`.
    """
    folder, beside = os.path.dirname(os.path.abspath(file)), (path.lstrip("/"), path.partition("/")[2])
    return [*locate(job, path), *confined(job, (os.path.join(folder, each) for each in beside))]


def locate(job: Job, path: str) -> Iterator[str]:
    """Yield where the lab finds what this path names for the client, if it may hold rules."""
    if job.image and not path.startswith("{dir}"):
        yield from _in_image(job.image, path)
    elif may_hold_rules(path) and not _SYSTEM_FILE.match(path):
        yield path.replace("{dir}", job.client_dir)


def confined(job: Job, files: Iterable[str]) -> Iterator[str]:
    """Resolve each file that is in the client's image within that image, so that no link leads to the host's files."""
    for file in files:
        if job.image and file.startswith(f"{job.image.root}/"):
            yield from _in_image(job.image, file.removeprefix(job.image.root))
        elif not _STOCK_FILE.fullmatch(file):
            yield file


def _in_image(image: Image, path: str) -> Iterator[str]:
    """Yield where the lab finds the file that this path names in the image, if it may hold rules."""
    with suppress(OSError):
        file = inside(root := Path(image.root), os.path.join(image.working_folder, path))
        if may_hold_rules(f"/{file.relative_to(root)}"):
            yield str(file)


def may_hold_rules(path: str) -> bool:
    is_of_machine = _RUNTIME_FILE.match(path) or _STOCK_FILE.fullmatch(path)
    return not (path == RUNNER or path.endswith(_SOURCE_ENDINGS) or is_of_machine)
