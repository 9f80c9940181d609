"""Finds the files of settings of a client's running processes, from their commands and variables."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from vpnlab.clients.images.paths import inside
from vpnlab.jobs.job import Job
from vpnlab.runner.client_settings.places import (
    ENDINGS,
    MOST_FILES,
    SETTINGS_FILE,
    SHARED_FOLDER,
    files_in,
    files_named_by,
    locate,
)
from vpnlab.runner.client_settings.scripts import files_used_by_script
from vpnlab.runner.device import SCRATCH, Running

_FILE_OPTION = re.compile(r"-[cf]|--?conf(?:ig)?(?:[-_]?(?:file|path))?")
_FOLDER_OPTION = re.compile(r"-[CDd]|--?(?:conf(?:ig)?[-_]?)?dir(?:ectory)?")
_STREAM = re.compile(r"stdin:?|/dev/stdin|/(?:dev|proc/self)/fd/\d+")
_PASSING_FILE = re.compile(rf"(?!{SCRATCH}/)(?:\S+\.(?:{ENDINGS})|/(?:tmp|var/tmp|dev/shm|run)/\S+)")
"""After `-c` or `-f` this is a config, and not a command for a shell or an interface."""
_TAKES_NO_CONFIG = "cp", "ln", "mv", "pgrep", "pkill", "readlink", "rm", "tail"
_READS_WORKING_FOLDER = "sing-box", "v2ray", "xray"
"""On the host, the working folder is the user's project, whose config.json means nothing to other programs."""


def files_of_process(job: Job, process: Running) -> Iterator[str]:
    """Yield the files that its command leads to, as if that were a script in its working folder."""
    script, text = os.path.join(process.folder, "script"), " ".join(process.command)
    for file in (*files_named_by(job, script, text), *files_used_by_script(job, script, text)):
        yield from [file] if job.image else locate(job, file)  # A daemon's folder is `/`, beside the host's files.


def configs_given_to(job: Job, process: Running) -> Iterator[tuple[str, str | None]]:
    """Yield each config that follows an option such as `-c`, and where the lab finds it, if anywhere."""
    if os.path.basename(process.command[0]) in _TAKES_NO_CONFIG:
        return
    for word in _values(_FILE_OPTION, process):
        if _STREAM.fullmatch(word):
            yield word, None
        elif _PASSING_FILE.fullmatch(word):
            # A daemon has left the folder in which it was started.
            first = job.image.working_folder if job.image else os.getcwd()
            places = [_place_for(job, process, word), _place_for(job, process, os.path.join(first, word))]
            yield word, next((each for each in places if os.path.isfile(each) or os.path.isdir(each)), None)


def files_found_by(job: Job, process: Running) -> Iterator[str]:
    """Yield the files in the folders that it is given, and those in the usual places if it is given no config."""
    name, variables = os.path.basename(process.command[0]), dict(process.variables)
    prefixes = "CLASH_", f"{name.upper().replace('-', '_')}_"
    words = [value for key, value in variables.items() if key.startswith(prefixes) and re.search("CONF|_DIR", key)]
    words += _values(_FOLDER_OPTION, process)
    if not any(_PASSING_FILE.fullmatch(word) or SCRATCH in word for word in process.command[1:]):
        own = variables.get("XDG_CONFIG_HOME") or f"{variables.get('HOME', '/root')}/.config"
        words += (f"{folder}/{name}" for folder in ("/etc", "/usr/local/etc", own))
        words += [f"/etc/{name}.conf", *(["config.json"] if job.image or name in _READS_WORKING_FOLDER else [])]
    root = job.image.root if job.image else ""
    for place in (_place_for(job, process, word) for word in words):
        is_shared = SHARED_FOLDER.fullmatch(place.removeprefix(root) or "/etc") or place == "/"
        files = [f"{place}/config.yaml", f"{place}/config.json"] if is_shared else files_in(place)
        for file in (place, *islice(filter(SETTINGS_FILE.search, files), 2 * MOST_FILES)):
            yield from filter(os.path.isfile, locate(job, file.removeprefix(root)))


def _values(option: re.Pattern[str], process: Running) -> list[str]:
    words = [part for word in process.command for part in (word.split("=", 1) if word.startswith("-") else [word])]
    return [value for word, value in pairwise(words) if option.fullmatch(word)]


def _place_for(job: Job, process: Running, path: str) -> str:
    """Return where the lab finds what this path names for the process."""
    if not job.image:
        return os.path.normpath(os.path.join(process.folder, path))
    with suppress(OSError):
        return str(inside(Path(job.image.root), os.path.join(process.folder.removeprefix(job.image.root), path)))
    return ""
