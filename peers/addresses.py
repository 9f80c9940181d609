"""Tell which addresses are special or private, and which ports programs connect from.

The ranges are listed here because `ipaddress` classifies differently: it calls the documentation ranges private and
100.64.0.0/10 public, and some versions miss the IPv4 address inside `::ffff:127.0.0.1`.
"""

from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TypeAlias

IPAddress: TypeAlias = IPv4Address | IPv6Address
IPNetwork: TypeAlias = IPv4Network | IPv6Network

_REMEMBERED = 1024

CLIENT_PORTS = range(32768, 61000)
"""Linux chooses one of these source ports for a program that names none."""
USUAL_WIREGUARD_PORTS = range(51820, 51840)
"""People choose these ports on purpose, although they lie among `CLIENT_PORTS`."""

PRIVATE_NETWORKS: tuple[IPNetwork, ...] = (
    ip_network("10.0.0.0/8"),
    ip_network("172.16.0.0/12"),
    ip_network("192.168.0.0/16"),
    ip_network("100.64.0.0/10"),  # carrier-grade NAT
    ip_network("fc00::/7"),  # unique local
    ip_network("fec0::/10"),  # site-local
    ip_network("64:ff9b:1::/48"),  # a site's own NAT64
)

_SPECIAL_NETWORKS: tuple[tuple[IPNetwork, str], ...] = (
    (ip_network("127.0.0.0/8"), "loopback"),
    (ip_network("::1/128"), "loopback"),
    (ip_network("169.254.0.0/16"), "link-local"),
    (ip_network("fe80::/10"), "link-local"),
    (ip_network("224.0.0.0/4"), "multicast"),
    (ip_network("ff00::/8"), "multicast"),
    (ip_network("0.0.0.0/8"), "unspecified"),
    (ip_network("::/128"), "unspecified"),
    (ip_network("255.255.255.255/32"), "broadcast"),
)

_ENDING_IN_IPV4 = (
    IPv6Network("::ffff:0:0/96"),  # mapped
    IPv6Network("::ffff:0:0:0/96"),  # translated
    IPv6Network("::/96"),  # compatible
    IPv6Network("64:ff9b::/96"),  # NAT64
    IPv6Network("64:ff9b:1::/96"),
)


# `ipaddress` is slow, and a run meets the same few addresses again and again.
parse_address = lru_cache(maxsize=_REMEMBERED)(ip_address)
address_text: Callable[[IPAddress], str] = lru_cache(maxsize=_REMEMBERED)(str)


@lru_cache(maxsize=_REMEMBERED)
def is_name(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return True
    return False


@lru_cache(maxsize=_REMEMBERED)
def special_kind(address: IPAddress) -> str | None:
    """Return "loopback", "link-local", "multicast", "unspecified" or "broadcast", or None for an ordinary address."""
    kinds = (kind for form in _forms(address) for network, kind in _SPECIAL_NETWORKS if form in network)
    return next(kinds, None)


def is_private(address: IPAddress) -> bool:
    """Return whether the address is in `PRIVATE_NETWORKS`. Special and documentation addresses are not."""
    return any(form in network for form in _forms(address) for network in PRIVATE_NETWORKS)


def _forms(address: IPAddress) -> tuple[IPAddress, ...]:
    """Return the address, followed by the IPv4 addresses that it embeds."""
    if isinstance(address, IPv4Address):
        return (address,)
    if any(address in network for network in _ENDING_IN_IPV4):
        return address, IPv4Address(address.packed[-4:])
    if address.sixtofour is not None:
        return address, address.sixtofour
    return address, *(address.teredo or ())
