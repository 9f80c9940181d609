"""Recognises what may be a secret key, so that no message shows one."""

import re

_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}={0,2}")
_WHOLE_KEY = re.compile(r"[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=")
_HEX_KEY = re.compile(r"(?<![\w/.-])[0-9a-fA-F]{64}(?![\w/.-])")
_LABELLED = re.compile(r"(?i)((?:private|preshared)[_-]?key[ \t]{0,40}[=:][ \t]{0,40})[A-Za-z0-9+/]{8,}=?")


def hide_keys(text: str) -> str:
    """Keys in base64 and in hex become `(key)`, also damaged ones, and so does a whole file in base64."""
    return _HEX_KEY.sub("(key)", _BASE64.sub(_hidden, _LABELLED.sub(r"\1(key)", text)))


def _hidden(match: re.Match[str]) -> str:
    """A path is made of the same characters, but has more slashes or fewer capitals."""
    run = match[0]
    capitals, small = sum(map(str.isupper, run)), sum(map(str.islower, run))
    if min(capitals, small) * 5 >= len(run) and run.count("/") * 10 <= len(run):
        return "(key)"
    return _WHOLE_KEY.sub("(key)", run)
