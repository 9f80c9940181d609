"""Finds the firewall and routing rules that failed to load because they name a user or group that the device lacks."""

import grp
import pwd
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from vpnlab.base.errors import HostError
from vpnlab.base.keys import without_keys
from vpnlab.base.programs import search_path
from vpnlab.worlds.kernel.device.mounts import SCRATCH, bind, read_or_empty
from vpnlab.worlds.kernel.process.ids import count_ids

_FOLDER = SCRATCH / "refusals"
_COVERED = {"ip": "ip", "iptables-nft": "xtables-nft-multi", "iptables-legacy": "xtables-legacy-multi"}
"""Each of these programs is wrapped only if it resolves to the file named here. BusyBox, for one, is left alone."""
_ADVICE = "vpnlab: the device has no user but root, so no rule can name another. `vpnlab doctor` gives the fix.\n"
_NAMED = re.compile(r"""(?:--([ug])i?d?-?o?w?n?e?r?|uidrange)[ =]+["']?([^\s"']+)""")
_ADDS = re.compile(r"(?:^|\s)(?:-[AIR]|--append|--insert|--replace)\s")
_NFT_ERROR = re.compile(r"Error: (?:User|Group) does not exist\n(.*)")
_MOST_BYTES = 1024 * 1024
_MOST_RULES = 10


def watch_refusals() -> None:
    """Mount refusals.sh over `ip` and the iptables programs, to note the rules that they fail to load.

    A mount also catches calls by full path. Call this before the device is made.
    """
    _FOLDER.mkdir()
    _FOLDER.chmod(0o777)  # A program with file capabilities loads rules as another user.
    (_FOLDER / "refused").touch()
    (_FOLDER / "refused").chmod(0o666)
    (_FOLDER / "advice").write_text(_ADVICE if count_ids() == 1 else "")
    _cover(_loaders(lambda name: shutil.which(name, path=search_path())), _FOLDER)


def watch_refusals_in(find_in_image: Callable[[str], Path | None]) -> None:
    """Mount refusals.sh over an image's own `ip`, iptables and nft. Call this after `watch_refusals`."""
    loaders = _loaders(find_in_image, _COVERED | {"nft": "nft"})
    if find_in_image("/bin/sh"):
        (folder := _FOLDER / "image").mkdir()
        _cover(loaders, folder)
    elif any("nft" in each.name for each in loaders):
        raise HostError(
            "The image has nft or iptables-nft but no /bin/sh. They can load only a few hundred rules at once on the "
            "device, and the lab could not see a load fail. Add a shell to the image."
        )
    elif count_ids() == 1 and loaders:
        raise HostError(
            "The image has `ip` or iptables but no /bin/sh, and the device has no user but root. A rule that names "
            "another user would fail to load, and the lab could not see that. Add a shell to the image, or give the "
            "device more users, as `vpnlab doctor` says."
        )


def _loaders(find: Callable[[str], str | Path | None], covered: dict[str, str] = _COVERED) -> list[Path]:
    found = ((find(name), program) for name, program in covered.items())
    return [real for path, program in found if path and (real := Path(path).resolve()).name == program]


def _cover(loaders: Iterable[Path], folder: Path) -> None:
    """Mount the wrapper over each program, and the program itself in `folder`."""
    script = Path(__file__).with_suffix(".sh").read_text()
    script = script.replace("@FOLDER@", str(_FOLDER)).replace("@REAL@", str(folder))
    for real in loaders:
        (folder / real.name).touch()
        bind(real, folder / real.name)
        (cover := folder / f"{real.name}.sh").write_text(script.replace("@PROGRAM@", real.name))
        cover.chmod(0o755)
        bind(cover, real)


def refused_rules(log: str, id_count: int) -> list[str]:
    """Return the rules that failed to load. nft's are read from `log`: it refuses only unknown user or group names."""
    failed = read_or_empty(_FOLDER / "refused", _MOST_BYTES).splitlines()
    rules = [*_refused_for_ids(failed, id_count), *_NFT_ERROR.findall(log)]
    return [without_keys(rule.strip())[:300] for rule in dict.fromkeys(rules)][:_MOST_RULES]


def _refused_for_ids(failed: Iterable[str], id_count: int) -> list[str]:
    """Keep only the rules that failed because of a user or group id, and so would load on the user's machine.

    An iptables rule that could not be added is kept whichever id it names, because an ordinary user may be unable to
    load the kernel module of the `owner` match.
    """
    return [
        rule
        for rule in failed
        if any((kind and _ADDS.search(rule)) or _is_absent(kind, id, id_count) for kind, id in _NAMED.findall(rule))
    ]


def _is_absent(kind: str, named: str, id_count: int) -> bool:
    if numbers := re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", named):
        low, high = int(numbers[1]), int(numbers[2] or numbers[1])
        return high >= id_count or (low == 0 < high and _root_is_not_first())
    try:
        return (grp.getgrnam(named).gr_gid if kind == "g" else pwd.getpwnam(named).pw_uid) >= id_count
    except (KeyError, ValueError):
        return True


def _root_is_not_first() -> bool:
    """Return whether root's host id is above another user's. The kernel then takes an id range from 0 as empty."""
    firsts = [int(word) for word in Path("/proc/self/uid_map").read_text().split()[1::3]]
    return firsts != sorted(firsts)
