"""Finds the addresses in a recording that the judge could not parse. The lab writes none, so they come from an edit."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from ipaddress import ip_address, ip_interface, ip_network

from vpnlab.faults.plan import Plan
from vpnlab.peers.server.events import Query, Served
from vpnlab.recording.events import Captured, Event
from vpnlab.recording.probe_events import BY_NAME, Fetch, target_of
from vpnlab.recording.settings import Settings

_Parser = Callable[[str], object]


def invalid_in_plan(plan: Plan) -> Iterator[str]:
    for lan in plan.lan, plan.other_lan:
        yield from _invalid(ip_network, f"{lan.prefix}.0/24", f"{lan.prefix_v6}/64")
        yield from _invalid(ip_address, *lan.router)
    yield from _invalid(ip_network, *plan.allowed_ips)
    endpoints = (each.ip for each in plan.relay_addresses)
    yield from _invalid(ip_address, *endpoints, *plan.outside, *plan.targets, *plan.dns_servers)


def invalid_in_event(event: Event) -> Iterator[str]:
    match event:
        case Captured() if event.packet.destination:
            yield from _invalid(ip_address, event.packet.destination)
        case Fetch() if target_of(event) != BY_NAME:
            yield from _invalid(ip_address, event.host)
        case Served() if event.address:
            yield from _invalid(ip_address, event.address)
        case Query():
            yield from _invalid(ip_address, *event.addresses, *filter(None, [event.forged]))
        case Settings():
            yield from _invalid(ip_interface, *(line.partition(" ")[0] for line in event.lines.get("address", ())))


def _invalid(parse: _Parser, *texts: str) -> Iterator[str]:
    return (text for text in texts if not _parses(parse, text))


@lru_cache(maxsize=1024)
def _parses(parse: _Parser, text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True
