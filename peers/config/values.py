"""These functions parse the value of each kind of setting."""

import base64
import re
from collections.abc import Callable
from functools import lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
    ip_address,
    ip_interface,
)
from typing import TypeVar, cast

from vpnlab.peers.config.model import ENCODED_KEY, Endpoint
from vpnlab.peers.config.syntax import Line

T = TypeVar("T")

_LOOKS_LIKE_A_KEY = re.compile(r"[A-Za-z0-9+/]{20}")
_PLACEHOLDER_WORD = re.compile(r"privat|your|here|client|xxxx", re.IGNORECASE)
# Refusing 40 letters in a row keeps a key that was pasted in place of a name from being shown later.
_NAME = re.compile(r"(?!.*[A-Za-z0-9]{40})[\w.~-]{1,254}")
_NUMERIC = re.compile(r"[0-9.]+|.*:.*")


def key(line: Line) -> bytes:
    if not ENCODED_KEY.fullmatch(line.value):
        raise line.error(
            f"{line.key} is not a WireGuard key, which is 44 characters of base64 that end in =. "
            f"This has {len(line.value)}. Copy it again, whole and without quotes."
        )
    return base64.b64decode(line.value)


def private_key(line: Line) -> bytes | None:
    """Return the key, or None for a placeholder. A value that looks like a damaged key is refused."""
    is_placeholder = not _LOOKS_LIKE_A_KEY.search(line.value) or _PLACEHOLDER_WORD.search(line.value)
    return None if is_placeholder and not ENCODED_KEY.fullmatch(line.value) else key(line)


def items(line: Line) -> list[str]:
    return line.value.replace(",", " ").split()


def number(line: Line, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", line.value) or not least <= int(line.value) <= most:
        raise line.wrong(line.value, f"a whole number from {least} to {most}")
    return int(line.value)


def number_or_off(line: Line, most: int) -> int | None:
    return None if line.value.lower() == "off" else number(line, 0, most) or None


def fwmark(line: Line) -> int | None:
    if re.fullmatch(r"0x[0-9a-fA-F]{1,8}", line.value):
        return int(line.value, 16) or None
    return number_or_off(line, 2**32 - 1)


def table(line: Line) -> str:
    # wg-quick compares these two with their letter case, and would look for a table named Off.
    if line.value.lower() in ("off", "auto") and not line.value.islower():
        raise line.error(f"Table must be in lower case: write {line.value.lower()}.")
    if not _NAME.fullmatch(line.value):
        raise line.wrong(line.value, "off, auto, or a routing table's number or name")
    return line.value


def boolean(line: Line) -> bool:
    if line.value.lower() not in ("true", "false"):
        raise line.wrong(line.value, "true or false")
    return line.value.lower() == "true"


def addresses(line: Line) -> list[IPv4Interface | IPv6Interface]:
    return [_parsed(ip_interface, item, line, "an address such as 192.0.2.2/24") for item in items(line)]


def networks(line: Line) -> list[IPv4Network | IPv6Network]:
    expected = "a range such as 192.0.2.0/24. Ranges are separated by commas"
    return [_parsed(_network, item, line, expected) for item in items(line)]


def dns(line: Line) -> tuple[list[IPv4Address | IPv6Address], list[str]]:
    """Return the servers and the search domains."""
    servers, domains = [], []
    for item in items(line):
        if _NUMERIC.fullmatch(item):
            servers.append(_parsed(ip_address, item, line, "an IP address"))
        elif _NAME.fullmatch(item):
            domains.append(item)
        else:
            raise line.wrong(item, "an IP address or a search domain")
    return servers, domains


def endpoint(line: Line) -> Endpoint:
    expected = "a host and a port, such as vpn.example.com:51820 or [2001:db8::1]:51820"
    return _parsed(_endpoint, line.value, line, expected)


def _endpoint(text: str) -> Endpoint:
    host, _, port = text.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError
    if _NUMERIC.fullmatch(host):
        return Endpoint(str(ip_address(host)), int(port))
    if not _NAME.fullmatch(host):
        raise ValueError
    return Endpoint(host, int(port))


def _network(text: str) -> IPv4Network | IPv6Network:
    if "." in text.partition("/")[2]:  # wg takes no netmask
        raise ValueError
    return IPv6Network(text, strict=False) if ":" in text else IPv4Network(text, strict=False)


def _parsed(parse: Callable[[str], T], item: str, line: Line, expected: str) -> T:
    # The error is raised outside the handler, as a ValueError quotes its input and must not be its context.
    try:
        if "%" not in item:  # an IPv6 zone names an interface of another machine
            return cast(T, _remembered(parse, item))
    except ValueError:
        pass
    raise line.wrong(item, expected)


@lru_cache(maxsize=256)
def _remembered(parse: Callable[[str], object], item: str) -> object:
    """`ipaddress` is slow, and the configs of one run differ in little but their keys."""
    return parse(item)
