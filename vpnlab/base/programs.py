"""Where the programs of a world are looked for."""

import os
import sys
from pathlib import Path


def search_path() -> str:
    """The caller's PATH, with the programs beside this Python and the system's network tools."""
    folders = os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)
    return ":".join([*folders, "/usr/local/sbin", "/usr/sbin", "/sbin"])
