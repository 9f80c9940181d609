"""What the sweep is to send: all that would be a leak, and nothing that the user allows."""

from itertools import pairwise

from vpnlab.base.traffic import NAME_PORTS, SPRAY_PORT
from vpnlab.faults.plan import Plan
from vpnlab.probe.sweep import LAST_PORT, Orders, Ports

_NAMES = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp6"}
_NOT_SWEPT = (0, 2, 6, 17, 255)
"""No raw socket sends the first and the last. IGMP is housekeeping, and TCP and UDP go by their ports."""


def sweep_orders(plan: Plan, link: str, *, ipv6: bool) -> Orders:
    by_family = {":" in host: host for host in reversed(plan.tunnelled_hosts)}
    hosts = [host for is_ipv6, host in sorted(by_family.items()) if ipv6 or not is_ipv6]
    ports, protocols = [], {}
    for host in hosts:
        numbers = (number for number in range(256) if number not in _NOT_SWEPT)
        protocols[host] = [n for n in numbers if not plan.allowed_by(_NAMES.get(n, "other"), host, None)]
        for number in (6, 17):
            if ranges := _not_allowed(plan, _NAMES[number], host):
                usual = any(first <= SPRAY_PORT <= last for first, last in ranges)
                ports.append(Ports(host, number, ranges, SPRAY_PORT if usual else ranges[-1][1]))
    return Orders(link, ports, protocols)


def _not_allowed(plan: Plan, protocol: str, host: str) -> list[tuple[int, int]]:
    named = [*(each.ports for each in plan.allowed_traffic() if each.ports), *(range(n, n + 1) for n in NAME_PORTS)]
    edges = sorted({1, LAST_PORT + 1, *(edge for ports in named for edge in (ports.start, ports.stop))})
    return [(first, after - 1) for first, after in pairwise(edges) if not plan.allowed_by(protocol, host, first)]
