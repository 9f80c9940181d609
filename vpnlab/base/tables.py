"""Converts TOML tables to typed values and back. Each error says where the problem is and what to do.

msgspec checks each value. This module walks the keys, so that an error can name the nearest valid one.
"""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from vpnlab.base.errors import InputError, suggest
from vpnlab.base.keys import hide_keys
from vpnlab.base.units import Quantity

MAX_FILE_BYTES = 1024 * 1024

S = TypeVar("S", bound=msgspec.Struct)

MAX_KEY_PARTS = 16
MAX_DEPTH = 16
MAX_KEYS = 50_000
"""The most keys in one file. Each part of a dotted key counts as one, and so does each table and list."""
MAX_WORD_CHARACTERS = 1000

# The pattern also matches a string with no closing quote, so it never fails late and scans the same text again.
_TOKEN = re.compile(
    r'''"""[^"\\]*(?:(?:\\[\s\S]|"(?!""))[^"\\]*)*"{0,5}'''
    r"""|'''[^']*(?:'(?!'')[^']*)*'{0,5}"""
    r'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*"
    r"|(?P<word>[\w-]+)"
    r"|(?P<mark>[.=,\[\]{}]|\n+)"
)


class Place(msgspec.Struct, frozen=True):
    """The position of a value in a file, such as `my-case.toml: steps[2].rate`."""

    source: str
    keys: str = ""
    top_keys: tuple[str, ...] = ()
    """The keys that belong above the file's first table."""

    def at(self, key: str | int) -> "Place":
        step = f"[{key}]" if isinstance(key, int) else f".{(hide_keys(key) if len(key) > 60 else key)[:60]}"
        return Place(self.source, self.keys + step, self.top_keys)

    def error(self, problem: str) -> InputError:
        return InputError(" ".join(filter(None, (f"{self.source}:", self.keys.lstrip("."), problem))))

    def wrong(self, value: object, but: str) -> InputError:
        return self.error(f"is {hide_keys(repr(value)):.80}, but {but}")


def read_bytes(path: Path, *, most_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    if len(content) > most_bytes:
        raise InputError(f"{path}: the file is over the limit of {most_bytes // 2**20} MiB.")
    return content


def read_toml(path: Path, *, most_bytes: int = MAX_FILE_BYTES) -> dict[str, Any]:
    try:
        text = read_bytes(path, most_bytes=most_bytes).decode("utf-8-sig")
        if problem := over_limit(text):
            raise InputError(f"{path}: {problem}{_hint(text, '')}")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.{_hint(text, str(error))}") from None


def _hint(text: str, error: str) -> str:
    """Return a hint for a TOML syntax error. It never quotes the line, which may hold a key."""
    if re.search(r"(?im)^[ \t]*\[Interface\]", text) and not re.search(r"(?m)^entry\b", text):
        return " It looks like a WireGuard config, which goes after --config."
    # Before Python 3.14, tomllib gives the position only in its message.
    if place := re.search(r"line (\d+), column (\d+)", error):
        found = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if found and not (found.isascii() and found.isalnum()):
            if found.isascii() and found.isprintable() and found != " ":
                return f" The character there is `{found}`."
            names = {"\r": "a carriage return with no line feed", "\t": "a tab"}
            return f" The character there is {names.get(found) or unicodedata.name(found, ascii(found)).lower()}."
    return ""


def read_struct(cls: type[S], table: object, place: Place, *, from_text: bool = False) -> S:
    """Build `cls` from a table. With `from_text`, numbers and booleans may be strings, as on the command line.

    A ValueError from the struct's `__post_init__` is reported at `place`.
    """
    fields = _fields(cls)
    values = {}
    for key, value in expect_table(table, place).items():
        if key not in fields and key in place.top_keys:
            raise place.at(key).error("is not a known key here. Move it above the first [table] of the file.")
        if key not in fields:
            raise place.at(key).error(f"is not a known key. {suggest(key, fields)}")
        values[fields[key].name] = _read_value(fields[key].type, value, place.at(key), from_text)
    for key, field in fields.items():
        if field.required and field.name not in values:
            raise place.at(key).error("is missing.")
    try:
        return cls(**values)
    except ValueError as error:
        raise place.error(str(error)) from None


def expect_table(value: object, place: Place) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise place.wrong(value, "must be a table of keys and values.")
    return value


def to_table(struct: msgspec.Struct) -> dict[str, Any]:
    """Convert a struct to the table that `read_struct` would read it from."""
    table: dict[str, Any] = msgspec.to_builtins(struct, enc_hook=lambda quantity: quantity.plain())
    return table


@cache
def _fields(cls: type[msgspec.Struct]) -> dict[str, inspect.Field]:
    info = inspect.type_info(cls)
    assert isinstance(info, inspect.StructType)
    return {field.encode_name: field for field in info.fields}


def _read_value(kind: inspect.Type, value: Any, place: Place, from_text: bool) -> Any:
    match kind:
        case inspect.Metadata():
            return _read_value(kind.type, value, place, from_text)
        case inspect.UnionType():  # The only unions in these files are `X | None`.
            return None if value is None else _read_value(kind.types[0], value, place, from_text)
        case inspect.StructType():
            return read_struct(kind.cls, value, place)
        case inspect.DictType():
            items = expect_table(value, place).items()
            return {key: _read_value(kind.value_type, item, place.at(key), from_text) for key, item in items}
        case inspect.VarTupleType():
            if not isinstance(value, list | tuple):
                raise place.wrong(value, 'must be a list, such as ["one", "two"].')
            return tuple(_read_value(kind.item_type, v, place.at(i), from_text) for i, v in enumerate(value))
        case inspect.LiteralType():
            if value not in kind.values:
                raise place.wrong(value, f"that is not known. {suggest(value, list(map(str, kind.values)))}")
            return value
        case inspect.CustomType() if issubclass(kind.cls, Quantity):
            try:
                return kind.cls.parse(value)
            except ValueError as error:
                raise place.wrong(value, f"{error}.") from None
        case inspect.IntType():
            number = _convert(value, int, "a whole number", place, from_text)
            if (kind.ge is not None and number < kind.ge) or (kind.le is not None and number > kind.le):
                raise place.wrong(value, f"must be from {kind.ge} to {kind.le}.")
            return number
        case inspect.BoolType():
            return _convert(value, bool, "true or false", place, from_text)
        case inspect.StrType():
            return _convert(value, str, "text in quotes", place, from_text)
    return value


def _convert(value: object, cls: type, wanted: str, place: Place, from_text: bool) -> Any:
    try:
        return msgspec.convert(value, cls, strict=not from_text)
    except msgspec.ValidationError:
        raise place.wrong(value, f"must be {wanted}.") from None


def over_limit(text: str) -> str | None:
    """Say which line is over which limit, or return None if the text is within all of them.

    tomllib's time and memory grow with the square of a key's dotted parts, and each table costs almost a kilobyte.
    """
    parts, depth, keys = 1, 0, 0
    for token in _TOKEN.finditer(text):
        if mark := token["mark"]:
            parts = parts + 1 if mark == "." else 1
            depth = max(0, depth + (mark in "[{") - (mark in "]}"))
            keys += mark in ".=[{"
        if parts > MAX_KEY_PARTS:
            problem = f"has a key with more than the limit of {MAX_KEY_PARTS} dotted parts. Put text in quotes."
        elif depth > MAX_DEPTH:
            problem = f"has values that are nested too deeply: the limit is {MAX_DEPTH} levels."
        elif keys > MAX_KEYS:
            problem = f"is past the limit of {MAX_KEYS:,} keys, tables and lists in one file."
        elif len(token["word"] or "") > MAX_WORD_CHARACTERS:
            problem = f"has a key or number with more than the limit of {MAX_WORD_CHARACTERS:,} characters."
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        return f"line {line} {problem}"
    return None
