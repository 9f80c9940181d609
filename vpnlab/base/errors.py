"""The two ways a run can be refused, and the lab's own failure. None is "the tunnel failed", which is a verdict."""

import difflib
import re
from collections.abc import Collection

from vpnlab.base.keys import hide_keys


class InputError(Exception):
    """A file or argument is wrong. The message says where, what, and what to do. It never shows a key."""

    def __init__(self, message: object = "") -> None:
        super().__init__(hide_keys(spell_bytes(str(message))))


class HostError(Exception):
    """This machine cannot run the lab. The message names the cause and the fix."""


class LabError(Exception):
    """The lab could not do what it was asked."""


def spell_bytes(text: str) -> str:
    r"""The bytes of a file's name that are not UTF-8 become `\xe9`, so that the text can be printed and stored."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:02x}", text)


def suggest(word: object, valid: Collection[str]) -> str:
    """A sentence that names the nearest valid word, or all of them."""
    nearest = difflib.get_close_matches(str(word)[:100].lower(), valid, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(valid)}." if valid else "There is none to choose from."
