"""Asks the programs and their packages which version they are."""

import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

from tools.clients_md.plan import Client, Version
from tools.vm import parts
from vpnlab.base.errors import HostError

TOOLS = parts.CHECKOUT / ".tools"


def versions_of(client: Client) -> str:
    return ", ".join(f"{each.name} {_ask(each)}" for each in client.versions)


def _ask(version: Version) -> str:
    try:
        match version.ask:
            case "python":
                return metadata.version(version.name)
            case "debian":
                return _first_number(_output("dpkg-query", "--show", "--showformat=${Version}", version.name))
            case "tools":
                return _first_number(_output(TOOLS / version.command[0], *version.command[1:]))
            case "guest-kernel":
                parts.fetch()
                return parts.modules().name
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, parts.NoMachine) as error:
        raise HostError(f"Cannot ask {version.name} for its version. Is it installed? {error}") from None


def _output(*command: str | Path) -> str:
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(parts.library_folders(TOOLS))}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def _first_number(text: str) -> str:
    """With Debian's revision, which names its patches."""
    if not (found := re.search(r"\d[\w.+~:-]*", text)):
        raise OSError(f"It answered {text!r:.80}.")
    return found[0]
