"""The two ways a run can be refused. They stay apart from "the tunnel failed", which is a verdict."""

import difflib
from collections.abc import Collection


class InputError(Exception):
    """A file or argument is wrong. The message says where, what, and what to do."""


class HostError(Exception):
    """This machine cannot run the lab. The message names the cause and the fix."""


def suggest(word: object, valid: Collection[str]) -> str:
    """A sentence that names the nearest valid word, or all of them."""
    nearest = difflib.get_close_matches(str(word)[:100].lower(), valid, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(valid)}." if valid else "There is none to choose from."
