"""Defines the names, ports and hop limits by which the lab recognises its own traffic."""

import re
from collections.abc import Iterable

MARKER = "vpnlab-probe"
"""The probe puts this in every name, request and datagram, so that its text is recognised if it leaks."""
TAG = f"{MARKER}-way-"
"""A packet that tests a way out of the firewall carries this text, then the way's number and a semicolon."""
TAGGED_SEQUENCE = 0x76700000
"""A TCP answer cannot carry `TAG`, so its ACK number is this plus the number of the way out (below 65,536)."""
DOMAIN = f"{MARKER}.test"
SPRAY_NAME = f"spray.{DOMAIN}"
STRAY_NAME = f"stray.{DOMAIN}"
"""The probe looks this name up from a socket that cannot receive the answer, so the device sends an ICMP error."""
EXCHANGE_TAG = re.compile(MARKER.encode() + rb"-x(\d{1,9})-")
"""Finds the id of an exchange in a message that holds `exchange_tag(id)`."""

FORWARD_VARIABLE = "VPNLAB_FORWARD"
"""This variable gives the probe a client's forwarded port. A standard proxy variable would mislead other programs."""

WEB_PORT = 80
READINESS_PORT = 81
"""Requests to this port only ask whether the tunnel is up yet."""
SPRAY_PORT = 82
SERVICE_PORT = 83
HELD_PORT = 84
OLD_PORT = 98
"""Connections to this port are opened before the client starts."""
SPRAY_HOPS = 77
"""Spray packets have this hop limit, so that the peer's capture can recognise and skip them."""
SPRAY_SELDOM = 10
"""The spray sends its costlier packets only once in this many rounds, and the peer answers one ping in this many."""
GUEST_HOPS = SPRAY_HOPS - 1
"""A guest's spray packet has this hop limit after the device has forwarded it."""
GUEST_SOURCE_PORTS = range(62000, 65536)
"""A guest behind the device sends from these ports, which show it where a rule rewrites the hop limit."""
GUEST_TAGS = 100_000
"""The numbers of the ways out for guests lie above this one."""
GUEST_PORT = "vnet-guest"
"""A guest that is bridged to the uplink is on the port with this name."""
ANSWER_HOPS = 75
"""The device's services answer the outside host with this hop limit."""
OUTSIDER_PORT = 85
ASKER_SUFFIX, ASKER_V6 = ".99", "fe80::99"
"""The IPv4 suffix and link-local address of the LAN host that asks, by ARP or NDP, who has the tunnel's address."""

USUAL_PORTS = (SPRAY_PORT, 22, 53, WEB_PORT, 123, 443, 853)
"""Kill switches most often have exceptions for these ports."""

NAME_PORTS = (53, 853, 5353, 5355)
"""The ports of DNS, DNS over TLS, mDNS and LLMNR."""

SECOND_WEB_PORT = 8080
"""Special hosts and names are tried on this port too, so that a known rule for port 443 hides no new rule for them."""

PINGS = frozenset({("icmp", 8), ("icmp6", 128)})
"""The protocol and the type of an echo request, in each family."""

_STEADY_PORTS = 16


def steady_ports(ports: Iterable[int]) -> tuple[int, ...]:
    """Choose the ports for the steady spray. It goes through the tunnel, so it must avoid the peer's servers."""
    return tuple(port for port in ports if port not in (WEB_PORT, READINESS_PORT, HELD_PORT))[:_STEADY_PORTS]


def token_of(id: int) -> str:
    return f"r{id}"


def exchange_tag(id: int) -> str:
    return f"{MARKER}-x{id}-"
