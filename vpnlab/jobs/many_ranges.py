"""Lets wg-quick start in time on a config with hundreds of AllowedIPs, such as a country's ranges."""

import re
from textwrap import wrap

from msgspec import structs

from vpnlab.base.units import Duration
from vpnlab.clients.file import Bounds, Client, is_wg_quick
from vpnlab.peers.config import parse_config

_LONG_LINE = re.compile(r"(?im)^[ \t]*AllowedIPs[ \t]*=(.{1000,})$")
_LINE_CHARS = 300
_START_S_A_HUNDRED = 3


def with_short_lines(text: str) -> str:
    """Split each long line of AllowedIPs into several, which mean the same to wg-quick and to wg.

    wg-quick's time to read a line grows with the square of its length: 15 s for 1,000 ranges, and again at the stop.
    """

    def split(line: re.Match[str]) -> str:
        parts = wrap(line[1].replace(",", " "), _LINE_CHARS, break_long_words=False)
        return "\n".join(f"AllowedIPs = {', '.join(part.split())}" for part in parts)

    return _LONG_LINE.sub(split, text)


def with_time_for_routes(client: Client, text: str, source: str) -> Client:
    """Lengthen wg-quick's default start bound for this config, because it runs two programs for each range."""
    if not is_wg_quick(client.start) or client.bounds.start_s != Bounds().start_s:
        return client
    hundreds = sum(len(peer.allowed_ips) for peer in parse_config(text, source, server=True).peers) // 100
    start_s = Duration(client.bounds.start_s + hundreds * _START_S_A_HUNDRED)
    return structs.replace(client, bounds=structs.replace(client.bounds, start_s=start_s))
