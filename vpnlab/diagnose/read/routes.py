"""Reads routes and policy rules. It asks the kernel which route it would choose, so that all rules and tables count."""

import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import Any

from vpnlab.diagnose.observations import LOOPBACK, Route
from vpnlab.diagnose.read.system import Refused, ip, lines_of, sysctl
from vpnlab.diagnose.target import as_address
from vpnlab.peers.addresses import IPAddress, IPNetwork

_SELECTORS = {"ipproto": "ipproto", "dport": "dport", "sport": "sport", "uid": "uidrange", "tos": "tos", "dscp": "dscp"}
_ASKED_PROTOCOLS = ("tcp", "udp", "icmp", "ipv6-icmp", "ipproto-6", "ipproto-17", "ipproto-1", "ipproto-58")
_KNOWN_KEY = re.compile(
    r"priority|not|(src|dst)(len)?|tos|fwmark|fwmask|[io]if(_detached)?|ipproto|([sd]port|uid)(_start|_end)?|l3mdev"
    r"|table|suppress_\w+|action|goto|unresolved|nop|protocol|flow_(from|to)"
)


def route_to(address: IPAddress, *, mark: int = 0, link: str | None = None, flow: Sequence[str] = ()) -> Route:
    """Return the kernel's route. `flow` holds more arguments for `ip route get`, such as a protocol and a port."""
    asked = [str(address).partition("%")[0], *(["mark", str(mark)] if mark else []), *(["oif", link] if link else [])]
    asked += flow
    try:
        chosen = ip("route", "get", *asked)[0]
    except Refused:
        return Route(link=None, text="no route")
    matched = chosen
    with suppress(Refused):  # `fibmatch` fails before Linux 4.13, and if `link` has no route to the address
        matched = ip("route", "get", "fibmatch", *asked)[0]
    gateway = chosen.get("gateway") or chosen.get("via", {}).get("host")
    words = {"via": gateway, "dev": chosen.get("dev"), "table": matched.get("table"), "proto": matched.get("protocol")}
    return Route(
        link=chosen.get("dev"),
        prefix_length=_destination(matched, address.version).prefixlen,
        gateway=gateway,
        source=as_address(chosen.get("prefsrc", "")),
        is_own_address=chosen.get("type") == "local",
        text=" ".join([matched["dst"], *(f"{word} {value}" for word, value in words.items() if value)]),
    )


def routed_by(
    address: IPAddress, protocol: str, ports: Sequence[int], link: str | None = None
) -> tuple[str, ...] | None:
    """Return the links that the kernel would choose for a probe that could not be captured. This takes account of
    policy rules, but not of the firewall's marks and NAT."""
    routes = (route_to(address, link=link, flow=["ipproto", protocol, "dport", str(port)]) for port in ports)
    return tuple(route.link for route in routes if route.link) or None


def routed_into(link: str) -> tuple[IPNetwork, ...]:
    routes = listed_routes("table", "all", "dev", link)
    return tuple(dict.fromkeys(network for network, route in routes if route.get("type", "unicast") == "unicast"))


def listed_routes(*selectors: str) -> list[tuple[IPNetwork, dict[str, Any]]]:
    found = []
    for version in (4, 6):
        with suppress(Refused):  # the kernel may have no IPv6
            found += [(_destination(x, version), x) for x in ip(f"-{version}", "route", "show", *selectors)]
    return found


def _destination(route: dict[str, Any], version: int) -> IPNetwork:
    everything = "0.0.0.0/0" if version == 4 else "::/0"
    return ip_network(everything if route["dst"] == "default" else route["dst"], strict=False)


def selectors_of(rule: dict[str, Any]) -> dict[str, str]:
    """Return the selectors of a rule from `ip -json rule`, under the names that `ip rule` uses."""
    found = {}
    for key, word in _SELECTORS.items():
        if key in rule:
            found[word] = str(rule[key])
        elif f"{key}_start" in rule:
            found[word] = f"{rule[f'{key}_start']}-{rule[f'{key}_end']}"
    return found


def can_be_asked(rule: dict[str, Any]) -> bool:
    """Return whether `ip route get` can describe the traffic that a rule selects. It takes only a few protocols."""
    keys = (key for key, value in rule.items() if not (key.endswith("port_mask") and value == "0xffff"))
    return all(map(_KNOWN_KEY.fullmatch, keys)) and rule.get("ipproto", "tcp") in _ASKED_PROTOCOLS


def policy_rules(version: int, arrives_by: str | None = LOOPBACK) -> list[dict[str, Any]]:
    """Return the rules that apply to packets from a link, or all rules. Own packets count as coming from loopback."""
    with suppress(Refused):  # the kernel may have no policy routing
        return [x for x in ip(f"-{version}", "rule") if arrives_by in (None, x.get("iif", arrives_by)) or "not" in x]
    return []


def rule_range(rule: dict[str, Any], version: int, end: str = "dst") -> IPNetwork | None:
    """Return the destinations that a rule selects, or its sources if `end` is `src`. None stands for all."""
    if rule.get(end, "all") in ("all", "0"):
        return None
    return ip_network(f"{rule[end]}/{rule.get(f'{end}len', 32 if version == 4 else 128)}", strict=False)


def rule_text(rule: dict[str, Any], version: int) -> str:
    ranges = {"from": rule_range(rule, version, "src"), "to": rule_range(rule, version)}
    words = [f"{word} {value}" for word, value in (ranges | selectors_of(rule)).items() if value]
    if "not" in rule:
        words.insert(0, "not")
    action = f"lookup {rule['table']}" if "table" in rule else rule.get("action", f"goto {rule.get('goto')}")
    return f"ip -{version} rule {rule['priority']}: {' '.join(words)} {action}"


def strict_links() -> tuple[str, ...]:
    """Return the links with strict reverse-path filtering. The higher of a link's setting and that of `all` holds."""
    for_all = sysctl("ipv4/conf/all/rp_filter") or 0
    names = (name for _, name in socket.if_nameindex())
    return tuple(name for name in names if max(for_all, sysctl(f"ipv4/conf/{name}/rp_filter") or 0) == 1)


def reverse_path_drops() -> int:
    """Return the kernel's count of the packets that rp_filter has dropped."""
    rows = [line.split() for line in lines_of("/proc/net/netstat") if line.startswith("TcpExt:")]
    return int(dict(zip(*rows, strict=True)).get("IPReversePathFilter", 0)) if rows else 0
