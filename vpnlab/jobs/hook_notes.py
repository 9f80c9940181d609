"""Warns of hooks whose meaning depends on the version of wg-quick."""

import re
import shutil
from pathlib import Path

from vpnlab.base.programs import search_path
from vpnlab.peers.config.hooks import WHOLE_HOOKS_SINCE, hooks_with_hash

_MOST_NAMED = 5


def hook_notes(text: str, source: str) -> list[str]:
    """`text` is a config, or a client file's template for one."""
    hooks = [f"{name} on line {number}" for number, name in hooks_with_hash(text)]
    if not hooks:
        return []
    named = ", ".join(hooks[:_MOST_NAMED]) + (" and more" if hooks[_MOST_NAMED:] else "")
    if _installed_wg_quick_cuts():
        fact = (
            "The wg-quick on this machine cuts the line there, so the rest is not tested, "
            f"and a pass does not hold for wg-quick {WHOLE_HOOKS_SINCE} or later, which runs all of it."
        )
    else:
        fact = (
            f"A wg-quick older than {WHOLE_HOOKS_SINCE} cuts the line there, "
            "so the verdicts hold only for one that reads it as the tested one does."
        )
    return [
        f"{source}: a hook has a # that starts no shell comment ({named}). {fact} "
        "Write the hook without #, or move it into a script."
    ]


def _installed_wg_quick_cuts() -> bool:
    """It has no version to ask for. The old script gives hooks the same cut value as other settings."""
    path = shutil.which("wg-quick", path=search_path())
    try:
        script = Path(path).read_bytes() if path else b""
    except OSError:
        return False
    return re.search(rb'PostUp\) POST_UP\+=\( "\$value" \)', script) is not None
