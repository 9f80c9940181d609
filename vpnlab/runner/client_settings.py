"""Collects the texts in which a client's routing rules may be written, for the step `request = "services"`."""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from vpnlab.base.programs import search_path
from vpnlab.clients.images.image import Image
from vpnlab.clients.images.paths import inside
from vpnlab.clients.script import RUNNER
from vpnlab.jobs.job import Job
from vpnlab.runner.device import SCRATCH, Running

ReadFile = Callable[[str, int], Awaitable[bytes]]

_MOST_BYTES = 256 * 1024
_MOST_FILES = 200
"""At most this many files are listed in one folder, and at most this many are read because another file names them."""
_ALLOWED_IPS = re.compile(r"^[ \t]*AllowedIPs.*", re.IGNORECASE | re.MULTILINE)
"""These lines lead into the tunnel and not around it, and may hold thousands of ranges."""
_PATH = re.compile(r"(?<![\w/:}])(?:\{dir\}|\.{1,2})?(?:/[\w.@+-]+)+|\{dir\}")
_ENDINGS = "json|jsonc|yaml|yml|toml|ini|conf|cfg|txt|list|acl|rules|nft|sh|template|tmpl|tpl|j2|in"
_SETTINGS_FILE = re.compile(rf"(?<![\w./@+-])[\w./@+-]+\.(?:{_ENDINGS})(?![\w.-])")
_SHARED_FOLDER = re.compile(
    r"/(?:etc|tmp|var|var/tmp|var/lib|usr|usr/local|usr/share|opt|srv|root|home|home/[^/]+|proc|sys|dev|run"
    r"|(?:usr/(?:local/)?)?(?:s?bin|lib))?"
)
"""These folders belong to no one client."""
_SEARCH_PATH = re.compile(r"(?:[A-Z]*|\w*LIBRARY_|NODE_)PATH")
"""Matches PATH and PYTHONPATH, but not CONFIG_PATH."""
_RUNTIME_FILE = re.compile(rf"/(?:proc|sys|dev(?!/shm/)|var/log)/|{SCRATCH}|/(?:run|dev)/(?!.*\.(?:{_ENDINGS})$)")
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
_PROGRAM = re.compile(rb"\0|\A#!(?!.*\b(?:(?:a|ba|da|k|z)?sh|nft)\b)")
"""Matches a binary file, and a script for anything but a shell or nft."""
_WORD = re.compile(r"^[ \t]*#.*|\b(?:echo|printf) [^\n;|&`(<]*|([\w.+-]+)", re.MULTILINE)
"""Finds the words of a script. A comment and a message each give an empty one."""
_FILE_OPTION = re.compile(r"-[cf]|--?conf(?:ig)?(?:[-_]?(?:file|path))?")
_FOLDER_OPTION = re.compile(r"-[CDd]|--?(?:conf(?:ig)?[-_]?)?dir(?:ectory)?")
_STREAM = re.compile(r"stdin:?|/dev/stdin|/(?:dev|proc/self)/fd/\d+")
_PASSING_FILE = re.compile(rf"(?!{SCRATCH}/)(?:\S+\.(?:{_ENDINGS})|/(?:tmp|var/tmp|dev/shm|run)/\S+)")
"""After `-c` or `-f` this is a config, and not a command for a shell or an interface."""
_TAKES_NO_CONFIG = "cp", "ln", "mv", "pgrep", "pkill", "readlink", "rm", "tail"
_READS_WORKING_FOLDER = "sing-box", "v2ray", "xray"
"""On the host, the working folder is the user's project, whose config.json means nothing to other programs."""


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
        files = list(islice(_files_in(folder), _MOST_FILES + 1))
        paths |= dict.fromkeys(_confined(job, files[:_MOST_FILES]))
        if files[_MOST_FILES:]:
            cut_files.append(folder)
    unread_files: list[str] = []
    for process in running:
        if job.image and not f"{process.folder}/".startswith(f"{job.image.root}/"):
            continue
        configs = dict(_configs_given_to(job, process))
        unread_files += (word for word, file in configs.items() if not file)
        files = [*_files_of_process(job, process), *_files_found_by(job, process)]
        paths |= dict.fromkeys([*files, *filter(None, configs.values())])
        if files[_MOST_FILES:]:
            cut_files.append(f"what {process.command[0]} is given")
    queue, most = list(paths), len(paths) + _MOST_FILES
    seen = set(map(os.path.realpath, queue))
    scripts = {each for word in job.start for each in _locate(job, word)}  # These need no `#!`, as in `sh up`.
    for path in queue:
        with suppress(OSError):  # Most words of a command name no file.
            content = await read_file(path, _MOST_BYTES + 1)
            if _PROGRAM.search(content):
                continue
            texts.append(text := content.decode(errors="replace"))
            is_script = text.startswith("#!") or path.endswith(".sh") or (path in scripts and _has_no_ending(path))
            used = set(map(os.path.realpath, _files_used_by_script(job, path, text) if is_script else ()))
            scripts |= used
            more = (used | set(map(os.path.realpath, _files_named_by(job, path, text)))) - seen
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
    paths += _PATH.findall(client.config_template)
    paths += (path for path in _PATH.findall(job.config_text or "") if path.endswith(".sh"))
    for path in paths:
        yield from _locate(job, path)
    yield from _commands(job, " ".join(job.start))  # Any word may be the program, as in `tini -- vpn`.


def _named_folders(job: Job) -> Iterator[str]:
    """Yield the folders that `start` or `config_at` names, and those in `{dir}` or the image that a variable names."""
    variables = (job.image.variables if job.image else {}) | job.client.env
    own = ("{dir}", "/") if job.image else "{dir}"
    values = [value for name, value in variables.items() if value.startswith(own) and not _SEARCH_PATH.fullmatch(name)]
    for path in _paths_in([*job.start, *values, os.path.dirname(job.client.config_at or "")]):
        if path and not _SHARED_FOLDER.fullmatch(os.path.normpath(path)):
            yield from filter(os.path.isdir, _locate(job, path))


def _paths_in(words: Collection[str]) -> list[str]:
    """Return what may be a path in these words. One of them may be a whole command for a shell."""
    inner = (path for word in words for pattern in (_PATH, _SETTINGS_FILE) for path in pattern.findall(word))
    return [*(word.rpartition("=")[2] for word in words), *inner]


def _files_in(folder: str) -> Iterator[str]:
    """Yield the files that may hold settings, down to two folders below this one. The lab's own reports are skipped."""
    for parent, folders, files in os.walk(folder):
        if "results.json" in files and "lab.md" in files:
            folders[:] = files[:] = []
        is_deep = len(Path(parent).relative_to(folder).parts) == 2
        folders[:] = [] if is_deep else sorted(name for name in folders if name[0] != "." and name != "node_modules")
        for name in sorted(files):
            if "." not in name or name.rpartition(".")[2] in _ENDINGS.split("|"):
                yield os.path.join(parent, name)


def _files_of_process(job: Job, process: Running) -> Iterator[str]:
    """Yield the files that its command leads to, as if that were a script in its working folder."""
    script, text = os.path.join(process.folder, "script"), " ".join(process.command)
    for file in (*_files_named_by(job, script, text), *_files_used_by_script(job, script, text)):
        yield from [file] if job.image else _locate(job, file)  # A daemon's folder is `/`, beside the host's files.


def _configs_given_to(job: Job, process: Running) -> Iterator[tuple[str, str | None]]:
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


def _files_found_by(job: Job, process: Running) -> Iterator[str]:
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
        is_shared = _SHARED_FOLDER.fullmatch(place.removeprefix(root) or "/etc") or place == "/"
        files = [f"{place}/config.yaml", f"{place}/config.json"] if is_shared else _files_in(place)
        for file in (place, *islice(filter(_SETTINGS_FILE.search, files), 2 * _MOST_FILES)):
            yield from filter(os.path.isfile, _locate(job, file.removeprefix(root)))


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


def _files_named_by(job: Job, file: str, text: str) -> Iterator[str]:
    """Yield the files of settings that this file names."""
    for path in dict.fromkeys(_SETTINGS_FILE.findall(text)):
        found = _places(job, file, path)
        yield from (each for each in found if os.path.isfile(each) and not each.endswith("/resolv.conf"))


def _files_used_by_script(job: Job, file: str, text: str) -> Iterator[str]:
    """Yield the files that a shell script may run, source or read, also in the folders that it names."""
    yield from _commands(job, text)
    yield from filter(_is_for_script, _mentioned(job, text, [os.path.dirname(file)]))  # as in `"$HERE/helper"`
    for path in dict.fromkeys(_PATH.findall(text)):
        if _SHARED_FOLDER.fullmatch(os.path.normpath(path)) or path.endswith("/..") or not _may_hold_rules(path):
            continue
        for place in _places(job, file, path):
            if os.path.isdir(place):
                files = _confined(job, _files_in(place))
                wanted = (each for each in files if not _has_no_ending(each) or _is_runnable(each))
                yield from islice(wanted, 2 * _MOST_FILES)  # So many are reported as too many.
            elif _is_for_script(place):
                yield place


def _commands(job: Job, text: str) -> Iterator[str]:
    """Yield the shell scripts on the client's PATH that this text names, but no shim of pyenv and its like."""
    path = job.client.env.get("PATH", job.image.variables["PATH"]) if job.image else search_path()
    folders = (
        found for each in path.split(":") if each and not each.endswith("/shims") for found in _locate(job, f"{each}/")
    )
    return filter(_is_runnable, _mentioned(job, text, folders))


def _mentioned(job: Job, script: str, folders: Iterable[str]) -> Iterator[str]:
    """Yield the files in these folders whose names are words of the script."""
    words = set(_WORD.findall(script))
    for folder in folders:
        with suppress(OSError):
            names = sorted(words.intersection(os.listdir(folder or ".")))
            yield from _confined(job, (os.path.join(folder, name) for name in names))


def _has_no_ending(path: str) -> bool:
    return "." not in os.path.basename(path)


def _is_for_script(path: str) -> bool:
    """Whether a script that names this file may take rules from it, although it has no ending of a settings file."""
    return _is_runnable(path) or ((_has_no_ending(path) or path.endswith(".env")) and _is_text(path))


def _is_runnable(path: str) -> bool:
    return os.access(path, os.X_OK) and _is_text(path)


def _is_text(path: str) -> bool:
    """Look at the file's start, so that the programs which a script calls do not count towards `_MOST_FILES`."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return not _PROGRAM.search(file.read(256))
    return False


def _places(job: Job, file: str, path: str) -> list[str]:
    """Return where a path in this file may lead.

    It may be relative to the file, or follow a variable, as in `$(dirname "$0")/rules.json`.
    """
    folder, beside = os.path.dirname(os.path.abspath(file)), (path.lstrip("/"), path.partition("/")[2])
    return [*_locate(job, path), *_confined(job, (os.path.join(folder, each) for each in beside))]


def _locate(job: Job, path: str) -> Iterator[str]:
    """Yield where the lab finds what this path names for the client, if it may hold rules."""
    if job.image and not path.startswith("{dir}"):
        yield from _in_image(job.image, path)
    elif _may_hold_rules(path) and not _SYSTEM_FILE.match(path):
        yield path.replace("{dir}", job.client_dir)


def _confined(job: Job, files: Iterable[str]) -> Iterator[str]:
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
        if _may_hold_rules(f"/{file.relative_to(root)}"):
            yield str(file)


def _may_hold_rules(path: str) -> bool:
    is_of_machine = _RUNTIME_FILE.match(path) or _STOCK_FILE.fullmatch(path)
    return not (path == RUNNER or path.endswith(_SOURCE_ENDINGS) or is_of_machine)
