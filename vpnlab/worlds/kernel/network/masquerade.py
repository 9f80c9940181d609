"""Masquerade for a guest, in a table of its own, so that the user's rules stay as they are."""

import socket
from contextlib import suppress
from ipaddress import ip_address

from pyroute2 import NetlinkError
from pyroute2.nftables.expressions import genex
from pyroute2.nftables.main import NFTables

from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of

TABLE = "vpnlab-guest"

_SOURCE_NAT_PRIORITY = 100
_SOURCE_OFFSETS = {socket.AF_INET: 12, socket.AF_INET6: 8}
_REGISTER, _NETWORK_HEADER, _EQUAL = 1, 1, 0


def add(device: NetworkNamespace, address: str) -> None:
    """As `ip saddr ADDRESS masquerade`. nftables numbers its families `ip` and `ip6` as sockets do."""
    family, source = family_of(address), ip_address(address).packed
    load = {"dreg": _REGISTER, "base": _NETWORK_HEADER, "offset": _SOURCE_OFFSETS[family], "len": len(source)}
    compare = {"sreg": _REGISTER, "op": _EQUAL, "data": {"attrs": [("NFTA_DATA_VALUE", source)]}}
    rule = [genex("payload", load), genex("cmp", compare), {"attrs": [("NFTA_EXPR_NAME", "masq")]}]
    with device.entered(), NFTables(nfgen_family=family) as nft:
        nft.table("add", name=TABLE)
        nft.chain("add", table=TABLE, name="out", hook="postrouting", type="nat", priority=_SOURCE_NAT_PRIORITY)
        nft.rule("add", table=TABLE, chain="out", expressions=[rule])


def remove(device: NetworkNamespace, address: str) -> None:
    """A hook may have flushed it already."""
    with device.entered(), NFTables(nfgen_family=family_of(address)) as nft, suppress(NetlinkError):
        nft.table("del", name=TABLE)
