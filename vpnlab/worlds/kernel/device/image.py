"""Mounts a client's image in a world, and gives it what a container engine would.

The image lies under an overlay, so each world writes to a copy of its own, which lasts across the client's restarts.
The client stays a process of the device, in the device's network. So every witness sees it as it sees any other client.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vpnlab.base.errors import HostError
from vpnlab.clients.images.cache import Unpacked
from vpnlab.clients.images.image import CLIENT_DIR, Image
from vpnlab.clients.images.paths import find_program, inside
from vpnlab.clients.templates import fill, names_in
from vpnlab.jobs.setup import Setup
from vpnlab.runner.device import CONFIG_DIR, IMAGE_ROOT, Purpose
from vpnlab.worlds.kernel.device import enter_image, refusals
from vpnlab.worlds.kernel.device.mounts import RECURSIVE, SCRATCH, bind, make_mount_point, make_shared, mount, overlay
from vpnlab.worlds.kernel.process.ids import count_ids

ROOT = Path(IMAGE_ROOT)
_HOME = ROOT.parent

_SIZE = "size=512m"
_SHARED_FILES = ("/etc/resolv.conf", "/etc/hosts")
_NAMED_NETWORKS = "/run/netns"
_FILES_OF_NETWORKS = "/etc/netns"
"""`ip netns exec` gives the program the resolv.conf that the client has put here."""
_FROM_DEVICE = ("/proc", _NAMED_NETWORKS)
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "net/tun", "pts", "shm")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_OWN_RESOLVCONF = "/run/vpnlab-own/resolvconf"
"""The path of the image's own resolvconf, to which the lab's resolvconf.sh passes each call."""


def mount_image(setup: Setup, image: Image) -> None:
    """Mount the image at `ROOT`, with the files that it shares with the device.

    Call it in the lab, after `stand_ins.install` and before the device's namespaces are made.
    """
    if max(image.account.uid, image.account.gid, *image.account.groups) >= count_ids():
        raise HostError(
            f"The image of {setup.job.client.name} runs as user {image.account.uid} with group {image.account.gid}, "
            "which the device does not have. `vpnlab doctor` says how to give it more users than root."
        )
    try:
        _mount_root(image, setup)
        _mount_devices(inside(ROOT, "/dev"))
        _cover_resolvconf(image)
    except OSError as error:
        raise HostError(
            f"The image in {image.root} cannot be mounted ({error.strerror}). "
            "You must be able to read all of it, and nothing may be mounted in it."
        ) from None
    for path in _SHARED_FILES:
        bind(path, path)  # As in a container, it can now be written but not replaced, so both sides keep one file.
        bind(path, inside(ROOT, path))
    os.makedirs(_FILES_OF_NETWORKS, exist_ok=True)
    bind(inside(ROOT, _FILES_OF_NETWORKS), _FILES_OF_NETWORKS)
    if setup.job.by_routes:
        refusals.watch_refusals_in(lambda name: find_program(ROOT, name, image.search_path))
    os.mkdir(CLIENT_DIR)
    bind(setup.job.client_dir, CLIENT_DIR, RECURSIVE)
    bind(SCRATCH, scratch := inside(ROOT, str(SCRATCH)), RECURSIVE)
    mount("tmpfs", scratch / "nft")  # The lab's loader of large rules needs the host's Python.
    os.chown(SCRATCH, image.account.uid, image.account.gid)  # It may write its record there.


def _mount_root(image: Image, setup: Setup) -> None:
    lower, upper, work = Path(image.root), _HOME / "upper", _HOME / "work"
    _HOME.mkdir()
    mount("tmpfs", _HOME, f"{_SIZE},mode=755")
    for folder in (ROOT, upper, work):
        folder.mkdir()
    upper.chmod(0o755)

    # Mount points are made in the upper layer first, because a folder may belong to a user whom the world lacks.
    def add_folder(path: str) -> Path:
        made = upper
        for name in inside(lower, path).relative_to(lower).parts:
            (made := made / name).mkdir(exist_ok=True)
            theirs = lower / made.relative_to(upper)
            made.chmod(theirs.stat().st_mode & 0o1777 if theirs.is_dir() else 0o755)
        return made

    for path in (*_FROM_DEVICE, _FILES_OF_NETWORKS, "/sys", "/dev", str(SCRATCH), image.working_folder):
        add_folder(path)
    for path in _SHARED_FILES:
        (add_folder("/etc") / os.path.basename(path)).touch()
    if config_at := setup.job.client.config_at:
        folder_name, name = os.path.split(config_at)
        _place_config(add_folder(folder_name) / name, setup, image)
    add_folder("/tmp").chmod(0o1777)
    overlay(ROOT, [lower], f",upperdir={upper},workdir={work}")
    if image.is_cached:
        _restore_attributes(Unpacked(lower.parent))
    for path in image.volumes:
        with suppress(FileExistsError):
            inside(ROOT, path).mkdir(parents=True)


def _place_config(path: Path, setup: Setup, image: Image) -> None:
    """Write the config as a regular file, which `find -type f` sees. One that changes with each start is a link."""
    name, text = next(iter(setup.files.items()), ("wg0.conf", None))
    if text is None or "record" in names_in(text):
        path.symlink_to(f"{CONFIG_DIR}/{name}")
        return
    path.touch(mode=0o600)
    path.write_bytes(fill(text, {}).encode(errors="surrogateescape"))
    os.chown(path, image.account.uid, image.account.gid)


def _cover_resolvconf(image: Image) -> None:
    """Mount the lab's resolvconf script over the image's, so that a fault can break it.

    Until then the script passes each call to the image's own resolvconf, which is part of the client.
    """
    folder = next((each for each in image.search_path.split(":") if find_program(ROOT, "resolvconf", each)), None)
    if folder is None or not find_program(ROOT, "/bin/sh", ""):
        return
    (own := inside(ROOT, _OWN_RESOLVCONF)).parent.mkdir(parents=True, exist_ok=True)
    own.touch()
    bind(inside(ROOT, f"{folder}/resolvconf"), own)
    if (place := inside(ROOT, folder) / "resolvconf").is_symlink():  # Its target may be all of BusyBox.
        place.unlink()
        place.touch()
    bind(SCRATCH / "bin/resolvconf", place)


def _restore_attributes(unpacked: Unpacked) -> None:
    """Restore the files' owners, set-user-id bits and capabilities. Skip files whose owner the world does not have."""
    id_count = count_ids()
    for name, wanted in unpacked.attributes():
        path = ROOT / os.fsdecode(name)
        if path.is_symlink() or not path.exists() or max(wanted.uid, wanted.gid) >= id_count:
            continue
        os.chown(path, wanted.uid, wanted.gid)
        path.chmod(wanted.mode)
        if wanted.capabilities:
            with suppress(OSError):  # A container engine also goes on if it cannot set capabilities.
                os.setxattr(path, "security.capability", wanted.capabilities)


def _mount_devices(folder: Path) -> None:
    mount("tmpfs", folder, "size=1m,mode=755")
    (folder / "net").mkdir()
    for name in _DEVICES:
        if (source := Path("/dev", name)).exists():
            make_mount_point(folder / name, source)
            bind(source, folder / name, RECURSIVE)
    for name, target in _DEVICE_LINKS.items():
        (folder / name).symlink_to(target)


def share_sys() -> None:
    """If there is an image, mount the device's /sys in it.

    Call this in the lab, before the device's mount namespace is made. `ip -n` fails on a /sys that it can unmount.
    """
    if ROOT.is_dir():
        bind("/sys", inside(ROOT, "/sys"), RECURSIVE)


def finish_on_device() -> None:
    """If there is an image, mount the device's /proc and /run/netns in it. Call this in the agent."""
    if ROOT.is_dir():
        os.makedirs(_NAMED_NETWORKS, exist_ok=True)
        bind(_NAMED_NETWORKS, _NAMED_NETWORKS)
        make_shared(_NAMED_NETWORKS)  # The lab must find a tunnel that the client moves to another namespace.
        for path in _FROM_DEVICE:
            bind(path, inside(ROOT, path), RECURSIVE)


def command_in(
    image: Image, command: Sequence[str], variables: Mapping[str, str], *, with_pid_1: Purpose | None
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that run `command` in the image, and let its user read the config."""
    account = image.account
    for path in (Path(CONFIG_DIR), *Path(CONFIG_DIR).glob("*")):
        with suppress(FileNotFoundError):  # A fault may have removed the folder.
            os.lchown(path, account.uid, account.gid)
    ids = ":".join(map(str, (account.uid, account.gid, *account.groups)))
    options, how = (["-P"], with_pid_1) if with_pid_1 else (["-I", "-S"], enter_image.PLAIN)
    enter = [sys.executable, *options, enter_image.__file__, str(ROOT), image.working_folder, ids, how]
    given = {"VPNLAB_WORLD": "1", **image.variables, **variables}
    return [*enter, *command], {enter_image.PREFIX + name: value for name, value in given.items()}
