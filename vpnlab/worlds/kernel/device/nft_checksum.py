"""Tells whether two devices have the same rules in nftables, at a small share of the cost of listing them."""

import hashlib
import re
import socket
from contextlib import suppress

from vpnlab.base import netlink
from vpnlab.firewall.nft_dump import attributes

_NETLINK_NETFILTER = 12
_GET_CHAINS, _GET_RULES = 10 << 8 | 4, 10 << 8 | 7
_HEAD_BYTES = 4
_CHAIN_COUNTS = 8
_RULE_COUNTS = re.compile(rb"counter\0.{28}", re.DOTALL)


def nft_checksum() -> str:
    """Return a checksum of the chains and rules in the calling thread's network namespace.

    It leaves out counts, the elements of sets, and wg-quick's own rules, which name an address that is random.
    """
    digest = hashlib.sha256()
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as sock:
        for chain in netlink.ask(sock, _GET_CHAINS, bytes(_HEAD_BYTES)):
            digest.update(repr(attributes(chain[_HEAD_BYTES:]) | {_CHAIN_COUNTS: b""}).encode())
        rules = netlink.ask(sock, _GET_RULES, bytes(_HEAD_BYTES))
        digest.update(_RULE_COUNTS.sub(b"", b"".join(x[_HEAD_BYTES:] for x in rules if b"wg-quick" not in x)))
    return digest.hexdigest()
