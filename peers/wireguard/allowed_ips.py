"""Cryptokey routing (whitepaper 2): which peer owns an address, by longest prefix."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import Generic, TypeVar

Owner = TypeVar("Owner")

_MOST_REMEMBERED = 4096


class AllowedIPs(Generic[Owner]):
    """One hash table for each prefix length in use, behind a cache of the addresses lately asked for."""

    def __init__(self) -> None:
        # By the address's size in bytes, then by the count of host bits, then by the network's other bits.
        self._tables: dict[int, dict[int, dict[int, Owner]]] = {4: {}, 16: {}}
        self._remembered: dict[bytes, Owner] = {}

    def add(self, networks: Iterable[IPv4Network | IPv6Network], owner: Owner) -> None:
        """A network that had an owner passes to the new one."""
        for network in networks:
            host_bits = network.max_prefixlen - network.prefixlen
            table = self._tables[network.max_prefixlen // 8].setdefault(host_bits, {})
            table[int(network.network_address) >> host_bits] = owner
        self._tables = {size: dict(sorted(tables.items())) for size, tables in self._tables.items()}
        self._remembered.clear()

    def remove(self, owner: Owner) -> None:
        for tables in self._tables.values():
            for host_bits, table in tables.items():
                tables[host_bits] = {prefix: other for prefix, other in table.items() if other is not owner}
        self._remembered.clear()

    def owner(self, address: bytes) -> Owner | None:
        """`address` is packed, as in an IP header."""
        if (found := self._remembered.get(address)) is not None:
            return found
        number = int.from_bytes(address, "big")
        for host_bits, table in self._tables[len(address)].items():
            if (found := table.get(number >> host_bits)) is not None:
                if len(self._remembered) >= _MOST_REMEMBERED:
                    self._remembered.clear()
                self._remembered[address] = found
                return found
        return None
