"""Text from users and clients stays text: on a terminal, and in Markdown."""

import re

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(r"[\\`*_\[\]|~$!#@]|(?<=\w):(?=//)|(?<=www)\.")
_HTML = {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}


def plain(text: str) -> str:
    """Control characters, and so terminal escapes, are spelled out. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def markdown(text: object) -> str:
    """Safe in a paragraph and in a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", one_line(str(text))).translate(_HTML)


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{plain(text)}\n{fence}"
