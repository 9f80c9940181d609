"""The ports and addresses at which the probe tries a kill switch: the usual exceptions, and what its hooks name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_network

from vpnlab.peers.addresses import special_kind
from vpnlab.probe.messages import HELD_PORT, KNOCK_PORT, SPRAY_PORT, WEB_PORT

USUAL_PORTS = (SPRAY_PORT, 22, 53, 123, 443, 853)
MAX_PORTS = 16
MAX_ADDRESSES = 4

_PORT_LIST = re.compile(r"ports?[ =]+\{?([\d,: -]+)")
_ADDRESS = re.compile(r"(?<![\w.:])(?:\d+(?:\.\d+){3}|[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7})(?:/\d{1,3})?")


def ports_to_try(hooks: Iterable[str], endpoint_ports: Iterable[int]) -> tuple[int, ...]:
    named = (int(n) for hook in hooks for found in _PORT_LIST.findall(hook) for n in re.findall(r"\d{1,5}", found))
    ports = dict.fromkeys([*USUAL_PORTS, *endpoint_ports, *named])
    free = [port for port in ports if 0 < port < 65536 and port not in (WEB_PORT, KNOCK_PORT, HELD_PORT)]
    return tuple(free[:MAX_PORTS])


def named_hosts(hooks: Iterable[str]) -> Iterator[str]:
    """The first host of each range that a hook names."""
    for text in (found for hook in hooks for found in _ADDRESS.findall(hook)):
        with suppress(ValueError):
            network = ip_network(text, strict=False)
            host = network[int(network.num_addresses > 2)]
            if network.prefixlen >= 7 and not special_kind(host) and not host.is_reserved:
                yield str(host)
