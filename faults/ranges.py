"""AllowedIPs, merged: what a tunnel covers, and whether that makes it a full tunnel."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network, summarize_address_range
from itertools import pairwise

IPNetwork = IPv4Network | IPv6Network

_PUBLIC = (ip_network("0.0.0.0/0"), ip_network("2000::/3"))
_PUBLIC_SHARE = {4: 0.86, 6: 1.0}
"""The share of each of those blocks that is public. The rest of IPv4 is private, multicast or reserved."""


class Ranges:
    def __init__(self, networks: Iterable[IPNetwork]) -> None:
        self._spans: dict[int, list[tuple[int, int]]] = {4: [], 6: []}
        for version, first, last in sorted((n.version, int(n[0]), int(n[-1])) for n in networks):
            spans = self._spans[version]
            if spans and first <= spans[-1][1] + 1:
                spans[-1] = spans[-1][0], max(last, spans[-1][1])
            else:
                spans.append((first, last))

    def covers(self, address: str) -> bool:
        parsed = ip_address(address)
        spans = self._spans[parsed.version]
        index = bisect_right(spans, int(parsed), key=lambda span: span[0])
        return index > 0 and int(parsed) <= spans[index - 1][1]

    @property
    def full(self) -> bool:
        """Whether most public addresses of either family are covered. Half of all IPv4 addresses is enough."""
        return any(self._covered(b) > b.num_addresses * _PUBLIC_SHARE[b.version] / 2 for b in _PUBLIC)

    def gaps(self) -> Iterator[IPNetwork]:
        """Yield the widest network of each gap between two covered ranges."""
        for block in _PUBLIC:
            address = type(block[0])
            for (_, before), (after, _) in pairwise(self._spans[block.version]):
                parts: Iterator[IPNetwork] = summarize_address_range(address(before + 1), address(after - 1))
                yield min(parts, key=lambda part: part.prefixlen)

    def _covered(self, block: IPNetwork) -> int:
        low, high = int(block[0]), int(block[-1])
        return sum(max(0, min(last, high) - max(first, low) + 1) for first, last in self._spans[block.version])
