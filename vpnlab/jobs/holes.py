"""The ports and addresses at which the probe tries a kill switch: the usual exceptions, and what its hooks name.

A packet around the tunnel is a leak at any port, so this need not understand a rule. It takes each number and
service name in the hooks for a port, which also finds those in sets and shell variables.
"""

import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

from vpnlab.base.traffic import SPRAY_PORT, WEB_PORT
from vpnlab.faults.plan import MAX_PORTS
from vpnlab.peers.addresses import special_kind

USUAL_PORTS = (SPRAY_PORT, 22, 53, WEB_PORT, 123, 443, 853)

_MAX_WORDS = 2000
_MDNS_GROUPS = (ip_address("224.0.0.251"), ip_address("ff02::fb"))
_ADDRESS = re.compile(r"(?<![\w.:])(?:\d+(?:\.\d+){3}|[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7})(?:/\d{1,3})?")
_WORD = re.compile(r"(?<![\w+/.])(\d{1,5}|[a-z][a-z\d-]{1,30})(?:/tcp|/udp)?(?![\w+/=.])", re.ASCII)
"""Never a piece of a path, or of a key in base64."""


def ports_to_try(hooks: Sequence[str], endpoint_ports: Iterable[int]) -> tuple[list[int], int]:
    """The ports, and how many more ports or words the hooks have than the limits allow."""
    words = list(dict.fromkeys(word for hook in hooks for word in _WORD.findall(_ADDRESS.sub(" ", hook))))
    named = (port for port in map(_port, words[:_MAX_WORDS]) if 0 < port < 65536)
    ports = list(dict.fromkeys([*USUAL_PORTS, *endpoint_ports, *named]))
    return ports[:MAX_PORTS], len(ports[MAX_PORTS:]) + len(words[_MAX_WORDS:])


def _port(word: str) -> int:
    """Or 0. The firewall's own tools look a name up in the same list of services."""
    with suppress(OSError):
        return int(word) if word.isdigit() else socket.getservbyname(word)
    return 0


def named_hosts(hooks: Iterable[str]) -> Iterator[str]:
    """One address in each range that a hook names, if a packet to it could leave the device."""
    for text in dict.fromkeys(found for hook in hooks for found in _ADDRESS.findall(hook)):
        with suppress(ValueError):
            network = ip_network(text, strict=False)
            host = network[int(network.num_addresses > 2)]
            kind = special_kind(host)
            if network.is_multicast:  # the first group of a range may have a scope that never leaves
                yield str(next((group for group in _MDNS_GROUPS if group in network), host))
            elif kind in ("link-local", "broadcast") or (network.prefixlen >= 7 and not kind and not host.is_reserved):
                yield str(host)


def is_one_host(address: str) -> bool:
    return special_kind(ip_address(address)) not in ("multicast", "broadcast")
