"""Collects the texts in which a client's routing rules may be written, for the step `request = "services"`."""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from vpnlab.jobs.job import Job
from vpnlab.runner.client_settings.places import (
    MOST_FILES,
    PATH,
    PROGRAM,
    SETTINGS_FILE,
    SHARED_FOLDER,
    confined,
    files_in,
    files_named_by,
    locate,
)
from vpnlab.runner.client_settings.processes import configs_given_to, files_found_by, files_of_process
from vpnlab.runner.client_settings.scripts import files_used_by_script, has_no_ending, scripts_on_path
from vpnlab.runner.device import Running

ReadFile = Callable[[str, int], Awaitable[bytes]]

_MOST_BYTES = 256 * 1024
_ALLOWED_IPS = re.compile(r"^[ \t]*AllowedIPs.*", re.IGNORECASE | re.MULTILINE)
"""These lines lead into the tunnel and not around it, and may hold thousands of ranges."""
_SEARCH_PATH = re.compile(r"(?:[A-Z]*|\w*LIBRARY_|NODE_)PATH")
"""Matches PATH and PYTHONPATH, but not CONFIG_PATH."""


class Settings(NamedTuple):
    text: str
    cut_files: tuple[str, ...]
    """The files and folders of which `text` holds only the beginning."""
    unread_files: tuple[str, ...]
    """The configs that a process was given, and that are gone or were a stream."""


async def client_settings(job: Job, read_file: ReadFile, running: Iterable[Running] = ()) -> Settings:
    """Return the client's settings, and the text of the files that they name.

    The commands of its `running` processes name the files that a supervisor has passed on.
    """
    client, before = job.client, job.machine.before
    of_image = job.image.variables.values() if job.image else ()
    texts = [client.config_template, client.peer_template, job.config_text, *job.start, *of_image, *client.env.values()]
    texts.append(before.text if before else None)
    paths, cut_files = dict.fromkeys(_named_paths(job)), []
    for folder in dict.fromkeys(_named_folders(job)):
        files = list(islice(files_in(folder), MOST_FILES + 1))
        paths |= dict.fromkeys(confined(job, files[:MOST_FILES]))
        if files[MOST_FILES:]:
            cut_files.append(folder)
    unread_files: list[str] = []
    for process in running:
        if job.image and not f"{process.folder}/".startswith(f"{job.image.root}/"):
            continue
        configs = dict(configs_given_to(job, process))
        unread_files += (word for word, file in configs.items() if not file)
        files = [*files_of_process(job, process), *files_found_by(job, process)]
        paths |= dict.fromkeys([*files, *filter(None, configs.values())])
        if files[MOST_FILES:]:
            cut_files.append(f"what {process.command[0]} is given")
    queue, most = list(paths), len(paths) + MOST_FILES
    seen = set(map(os.path.realpath, queue))
    scripts = {each for word in job.start for each in locate(job, word)}  # These need no `#!`, as in `sh up`.
    for path in queue:
        with suppress(OSError):  # Most words of a command name no file.
            content = await read_file(path, _MOST_BYTES + 1)
            if PROGRAM.search(content):
                continue
            texts.append(text := content.decode(errors="replace"))
            is_script = text.startswith("#!") or path.endswith(".sh") or (path in scripts and has_no_ending(path))
            used = set(map(os.path.realpath, files_used_by_script(job, path, text) if is_script else ()))
            scripts |= used
            more = (used | set(map(os.path.realpath, files_named_by(job, path, text)))) - seen
            if len(content) > _MOST_BYTES or len(queue) + len(more) > most:
                cut_files.append(path)
            else:
                queue += sorted(more)
                seen |= more
    text = _ALLOWED_IPS.sub("", "\n".join(filter(None, texts)))
    return Settings(text, tuple(cut_files), tuple(unread_files))


def _named_paths(job: Job) -> Iterator[str]:
    """Yield each word of the client file that may name a file of rules, and each shell script that a hook names."""
    client = job.client
    paths = _paths_in([*job.start, *client.env.values(), *(job.image.variables.values() if job.image else ())])
    paths += PATH.findall(client.config_template)
    paths += (path for path in PATH.findall(job.config_text or "") if path.endswith(".sh"))
    for path in paths:
        yield from locate(job, path)
    yield from scripts_on_path(job, " ".join(job.start))  # Any word may be the program, as in `tini -- vpn`.


def _named_folders(job: Job) -> Iterator[str]:
    """Yield the folders that `start` or `config_at` names, and those in `{dir}` or the image that a variable names."""
    variables = (job.image.variables if job.image else {}) | job.client.env
    own = ("{dir}", "/") if job.image else "{dir}"
    values = [value for name, value in variables.items() if value.startswith(own) and not _SEARCH_PATH.fullmatch(name)]
    for path in _paths_in([*job.start, *values, os.path.dirname(job.client.config_at or "")]):
        if path and not SHARED_FOLDER.fullmatch(os.path.normpath(path)):
            yield from filter(os.path.isdir, locate(job, path))


def _paths_in(words: Collection[str]) -> list[str]:
    """Return what may be a path in these words. One of them may be a whole command for a shell."""
    inner = (path for word in words for pattern in (PATH, SETTINGS_FILE) for path in pattern.findall(word))
    return [*(word.rpartition("=")[2] for word in words), *inner]
