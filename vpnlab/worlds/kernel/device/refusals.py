"""The rules that the device's kernel or tools refused because they name a user or group which it does not have."""

import grp
import os
import pwd
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from vpnlab.base.keys import without_keys
from vpnlab.base.programs import search_path
from vpnlab.worlds.kernel.device.mounts import SCRATCH, bind
from vpnlab.worlds.kernel.process.ids import count_ids

_FOLDER = SCRATCH / "refusals"
_COVERED = {"ip": "ip", "iptables-nft": "xtables-nft-multi", "iptables-legacy": "xtables-legacy-multi"}
"""With the file that each is a link to. Any other, such as BusyBox, is left alone."""
_ADVICE = "vpnlab: the device has no user but root, so no rule can name another. `vpnlab doctor` gives the fix.\n"
_NAMED = re.compile(r"""(?:--([ug])i?d?-?o?w?n?e?r?|uidrange)[ =]+["']?([^\s"']+)""")
_ADDS = re.compile(r"(?:^|\s)(?:-[AIR]|--append|--insert|--replace)\s")
_NFT_ERROR = re.compile(r"Error: (?:User|Group) does not exist\n(.*)")
_MOST_BYTES = 1024 * 1024
_MOST_RULES = 10


def watch_refusals() -> None:
    """Before the device's namespaces are made. The script covers the programs, so a full path finds it too."""
    _FOLDER.mkdir()
    (_FOLDER / "advice").write_text(_ADVICE * (count_ids() == 1))
    script = Path(__file__).with_suffix(".sh").read_text().replace("@FOLDER@", str(_FOLDER))
    for name, program in _COVERED.items():
        if (found := shutil.which(name, path=search_path())) and (real := Path(found).resolve()).name == program:
            (_FOLDER / program).touch()
            bind(real, _FOLDER / program)
            (cover := _FOLDER / f"{program}.sh").write_text(script.replace("@PROGRAM@", program))
            cover.chmod(0o755)
            bind(cover, real)


def refused_rules(log: str, id_count: int) -> list[str]:
    """nft loads any number, and says in the `log` that it does not know a name."""
    failed = []
    if os.path.isfile(path := _FOLDER / "refused"):
        with path.open(errors="replace") as file:
            failed = file.read(_MOST_BYTES).splitlines()
    rules = [*_not_as_at_home(failed, id_count), *_NFT_ERROR.findall(log)]
    return [without_keys(rule.strip())[:300] for rule in dict.fromkeys(rules)][:_MOST_RULES]


def _not_as_at_home(failed: Iterable[str], id_count: int) -> list[str]:
    """The others failed as they would at home, as when a script deletes a rule that is not there.

    An iptables rule that could not be added counts for any id: an ordinary user may be unable to load the match.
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
    """The kernel compares the host's numbers, so a range from 0 is empty if the user's own is above the others."""
    firsts = [int(word) for word in Path("/proc/self/uid_map").read_text().split()[1::3]]
    return firsts != sorted(firsts)
