"""The placeholders of a client file, and how they are filled in.

{name}        the value as text, and a list with commas
{name|json}   the value as JSON: a string in quotes, a number, or an array
{name?}       if the value is empty, the whole line, argument or variable is left out; also {name|json?}
"""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from vpnlab.base.errors import suggest

INTERFACE_FIELDS = (
    *("wg_quick", "private_key", "mtu", "listen_port"),
    *("address", "address_v4", "address_v6", "addresses", "dns", "dns_server"),
)
PEER_FIELDS = ("public_key", "preshared_key", "endpoint", "endpoint_host", "endpoint_port", "allowed_ips", "keepalive")
CONFIG_FIELDS = (*INTERFACE_FIELDS, *PEER_FIELDS)
TARGET_FIELDS = ("target", "target_host", "target_port")
TEMPLATE_FIELDS = (*CONFIG_FIELDS, *TARGET_FIELDS, "record", "dir")
COMMAND_FIELDS = (*TEMPLATE_FIELDS, "config", "config_dir", "python")
WHOLE_ARGUMENTS = ("{program}", "{deny_private}")

_PLACEHOLDER = re.compile(r"(?<!\$)\{(?P<name>[a-z_]+|address_v[46])(?:\|(?P<form>\w+))?(?P<optional>\?)?\}")
"""Matches a placeholder. Other braces, and a shell's `${name}`, are plain text."""
_NAMES = "|".join((*COMMAND_FIELDS, "peers"))
_LOOSE = re.compile(rf"(?<!\$)\{{ *(?P<name>{_NAMES}) *(?:\? *)?(?P<json>\| *(?i:json) *)?(?:\? *)?\}}")
"""Also matches a placeholder that has spaces, or its question mark before the bar."""
_WORDS_IN_BRACES = re.compile(r"(?<!\$)\{(?P<name> *[\w-]{1,40} *)(?P<rest>[?|][\w ?|]{0,40})?\}")
_FORMAT_PREFIX = re.compile(r"[%$@]\w{1,20}\Z|%\Z")
"""What precedes the braces of curl's `%{http_code}` and `%header{etag}`, and of Perl's `$hash{key}`."""
_TEMPLATE_MARKS = ("{", "#", "@", "\\")
"""What precedes the braces of `{{end}}` in Go, `#{name}` in Ruby and tmux, `@{upstream}` in git, and escaped ones."""
_AWK_STATEMENTS = ("print", "exit", "next")
_PRESHARED_LINE = re.compile(r"(?i)\s*PresharedKey\s*=\s*\{preshared_key\}\s*(#.*)?")


@dataclass(frozen=True)
class Pieces:
    """The value of `{peers}`: the filled-in `peer_template` of each peer, which is inserted without quoting."""

    texts: tuple[str, ...]


Value = str | int | list[str] | Pieces
Values = Mapping[str, Value]


@lru_cache(maxsize=256)
def _tidied(text: str) -> str:
    """Rewrite loose placeholders in their usual form. `{ name }` stays plain text, because nftables and jq use it."""

    def usual(match: re.Match[str]) -> str:
        marks = ("|json" if match["json"] else "") + ("?" if "?" in match[0] else "")
        return f"{{{match['name']}{marks}}}" if marks else match[0]

    return _LOOSE.sub(usual, text)


def names_in(text: str) -> set[str]:
    return {match["name"] for match in _PLACEHOLDER.finditer(_tidied(text))}


def near_misses(text: str) -> Iterator[str]:
    """Yield each piece of plain text that looks like a mistyped placeholder."""
    for match in _WORDS_IN_BRACES.finditer(_tidied(text)):
        name = match["name"].strip().lower().replace("-", "_")
        is_meant = name in (*COMMAND_FIELDS, "peers") or "json" in (match["rest"] or "").lower()
        if is_meant and not _PLACEHOLDER.fullmatch(match[0]):
            yield match[0]


def unknown_in_script(argument: str) -> Iterator[str]:
    """Yield each unknown `{word}` that `problems` lets pass only because the argument is a script."""
    for match in _PLACEHOLDER.finditer(argument):
        if _is_foreign(match, in_command=True) and not _is_foreign(match, in_command=False):
            yield match[0]


def _is_foreign(match: re.Match[str], *, in_command: bool) -> bool:
    """Return whether these braces belong to another program's syntax, and are no misspelt placeholder."""
    name, before = match["name"], match.string[max(0, match.start() - 21) : match.start()]
    known = (*COMMAND_FIELDS, "peers", "every", "program", "deny_private")
    if name in known or match["form"] or match["optional"]:
        return False
    if _FORMAT_PREFIX.search(before) or name in _AWK_STATEMENTS:
        return True
    is_script = in_command and re.search(r"[\s'\"]", match.string) is not None
    return (is_script or before.endswith(_TEMPLATE_MARKS)) and not difflib.get_close_matches(name, known, cutoff=0.75)


def problems(text: str, fields: Collection[str], *, in_command: bool = False) -> Iterator[str]:
    text = _tidied(text)
    for match in _PLACEHOLDER.finditer(text):
        name, form = match["name"], match["form"]
        if _is_foreign(match, in_command=in_command):
            continue
        if f"{{{name}}}" in WHOLE_ARGUMENTS:
            yield f"has {match[0]}, which must be a whole argument of start."
        elif name not in fields:
            if form in (None, "json"):  # anything else may be a pipe in a script
                yield (
                    f"has the unknown placeholder {match[0]}. {suggest(name, fields)} "
                    "Braces with a space inside are plain text."
                )
        elif form not in (None, "json"):
            yield f"has {match[0]:.80}, but only json may follow the bar, as in {{{name}|json}}."
        elif form and text[match.start() - 1 : match.start()] == '"' == text[match.end() : match.end() + 1]:
            yield f"has {match[0]} in quotes, but it brings its own. Remove them."


def fill(text: str, values: Values) -> str:
    """Fill in the placeholders. One that has no value stays as it is."""

    def written(match: re.Match[str]) -> str:
        if match["name"] not in values or match["form"] not in (None, "json"):
            return match[0]
        return _as_json(values[match["name"]]) if match["form"] else _as_text(values[match["name"]])

    return _PLACEHOLDER.sub(written, _tidied(text))


def is_left_out(text: str, values: Values) -> bool:
    matches = _PLACEHOLDER.finditer(_tidied(text))
    return any(match["optional"] and not values.get(match["name"], True) for match in matches)


def fill_lines(template: str, values: Values) -> str:
    """Fill in a template, leaving out optional lines that are empty, and an empty `PresharedKey =`, which is
    invalid."""
    kept: list[str] = []
    lost_last_member = False
    for line in template.split("\n"):
        if is_left_out(line, values) or (values.get("preshared_key") == "" and _PRESHARED_LINE.fullmatch(line)):
            lost_last_member = not line.rstrip().endswith(",")
            continue
        if lost_last_member and line.lstrip().startswith(("}", "]")):
            _remove_last_comma(kept)
        lost_last_member &= not line.strip()
        kept.append(line)
    return fill("\n".join(kept), values)


def _remove_last_comma(lines: list[str]) -> None:
    """Remove the comma that ends the last line, because JSON allows none before a closing bracket."""
    while lines and not lines[-1].strip():
        lines.pop()
    if lines:
        lines[-1] = lines[-1].rstrip().removesuffix(",")


def _as_text(value: Value) -> str:
    if isinstance(value, Pieces):
        return "\n".join(value.texts)
    return ",".join(value) if isinstance(value, list) else str(value)


def _as_json(value: Value) -> str:
    if isinstance(value, Pieces):
        return "[" + ",\n".join(text.strip().removesuffix(",") for text in value.texts) + "]"
    return json.dumps(value, ensure_ascii=False)
