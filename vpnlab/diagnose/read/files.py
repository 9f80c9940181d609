"""The machine's small text files."""

import os

_MOST_BYTES = 16 * 2**20


def lines_of(path: str) -> list[str]:
    """Without comments and empty lines. A file that cannot be read has none."""
    try:
        if not os.path.isfile(path):  # a pipe would hang
            return []
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MOST_BYTES)
    except OSError:
        return []
    return [content for line in text.splitlines() if (content := line.partition("#")[0].strip())]
