"""Commands as text that a shell reads back, whatever bytes their file names hold."""

import os
import shlex
from collections.abc import Iterable


def shell_command(words: Iterable[str]) -> str:
    """Like `shlex.join`, but the result is always one line that can be printed and stored as UTF-8."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escaped, word)) + "'"


def _escaped(character: str) -> str:
    if character in "\\'":
        return f"\\{character}"
    return character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
