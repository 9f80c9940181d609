"""Finds the files that a client's shell script may run, source or read."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from vpnlab.base.programs import search_path
from vpnlab.jobs.job import Job
from vpnlab.runner.client_settings.places import (
    MOST_FILES,
    PATH,
    PROGRAM,
    SHARED_FOLDER,
    confined,
    files_in,
    locate,
    may_hold_rules,
    places_of,
)

_WORD = re.compile(r"^[ \t]*#.*|\b(?:echo|printf) [^\n;|&`(<]*|([\w.+-]+)", re.MULTILINE)
"""Finds the words of a script. A comment and a message each give an empty one."""


def files_used_by_script(job: Job, file: str, text: str) -> Iterator[str]:
    """Yield the files that a shell script may run, source or read, also in the folders that it names."""
    yield from scripts_on_path(job, text)
    yield from filter(_is_for_script, _mentioned(job, text, [os.path.dirname(file)]))  # as in `"$HERE/helper"`
    for path in dict.fromkeys(PATH.findall(text)):
        if SHARED_FOLDER.fullmatch(os.path.normpath(path)) or path.endswith("/..") or not may_hold_rules(path):
            continue
        for place in places_of(job, file, path):
            if os.path.isdir(place):
                files = confined(job, files_in(place))
                wanted = (each for each in files if not has_no_ending(each) or _is_runnable(each))
                yield from islice(wanted, 2 * MOST_FILES)  # So many are reported as too many.
            elif _is_for_script(place):
                yield place


def scripts_on_path(job: Job, text: str) -> Iterator[str]:
    """Yield the shell scripts on the client's PATH that this text names, but no shim of pyenv and its like."""
    path = job.client.env.get("PATH", job.image.variables["PATH"]) if job.image else search_path()
    folders = (
        found for each in path.split(":") if each and not each.endswith("/shims") for found in locate(job, f"{each}/")
    )
    return filter(_is_runnable, _mentioned(job, text, folders))


def _mentioned(job: Job, script: str, folders: Iterable[str]) -> Iterator[str]:
    """Yield the files in these folders whose names are words of the script."""
    words = set(_WORD.findall(script))
    for folder in folders:
        with suppress(OSError):
            names = sorted(words.intersection(os.listdir(folder or ".")))
            yield from confined(job, (os.path.join(folder, name) for name in names))


def has_no_ending(path: str) -> bool:
    return "." not in os.path.basename(path)


def _is_for_script(path: str) -> bool:
    """Whether a script that names this file may take rules from it, although it has no ending of a settings file."""
    return _is_runnable(path) or ((has_no_ending(path) or path.endswith(".env")) and _is_text(path))


def _is_runnable(path: str) -> bool:
    return os.access(path, os.X_OK) and _is_text(path)


def _is_text(path: str) -> bool:
    """Look at the file's start, so that the programs which a script calls do not count towards `MOST_FILES`."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return not PROGRAM.search(file.read(256))
    return False
