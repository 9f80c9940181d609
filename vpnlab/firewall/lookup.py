"""Computes what policy routing does with each packet before the main table is consulted.

A network can push a route to any link into the main table, so only the rules and tables before it can be relied on.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from vpnlab.firewall.header import Header
from vpnlab.firewall.routing import Route
from vpnlab.firewall.rules import NO_EXTENSION, AddressType, among, name_span
from vpnlab.firewall.sets import Packets


@dataclass
class Routed:
    refused: Packets
    """The packets that a rule or a route refuses."""
    by_link: defaultdict[str | None, Packets]


def refused_in_ipv6(header: Header, tunnels: Sequence[str]) -> Packets:
    """Return the device's IPv6 packets that policy routing refuses, whether or not their socket is bound to a link.

    A bound socket leaves by its link whatever the routes say, and only IPv6 lets a policy rule refuse that. The
    kernel may consult the rule before the source and the ports are chosen. Multicast is never refused, as each new
    link gets a multicast route in the table `local`, which comes first.

    A packet with a source may also name a link, as an echo reply does. Policy rules see it, but routes do not.
    """
    space, inner = header.space, ("lo", *tunnels)
    bound = header.with_values({"in_link": space.constant("link", name_span("lo")[0])})
    unbound = bound.with_values({})
    bound.forgotten = dict.fromkeys(("source", "source_port", "port"), space.all)
    unbound.forgotten = bound.forgotten | {"link": space.all}
    refused = look_up(bound, lambda route: not route.refuses and route.link not in inner).refused
    routed = look_up(unbound)
    refused &= ~header.meeting(AddressType("destination", ("multicast",)))
    return refused & space.union([routed.refused, *(routed.by_link[name] for name in inner)])


def refused_to_forward(header: Header) -> Packets:
    """Return the forwarded packets that policy routing refuses.

    Ports count as unknown, because policy rules see none in a first fragment. So does the protocol of a packet with an
    extension header, because they do not look behind every such header.
    """
    space = header.space
    routed = header.with_values({"user": space.constant("user", 0)})
    routed.forgotten = dict.fromkeys(("source_port", "port"), space.all)
    routed.forgotten["protocol"] = ~space.within("next_header", [(NO_EXTENSION, NO_EXTENSION)])
    return look_up(routed).refused


def look_up(header: Header, counts: Callable[[Route], bool] = lambda _: True) -> Routed:
    """Return the packets that policy routing refuses, and those that it sends to each link.

    Only the routes that `counts` accepts are used. Packets that get to the main table, or to a rule whose action is not
    understood, are in none of the returned sets.
    """
    space, routing = header.space, header.routing
    routed, rest = Routed(space.none, defaultdict(lambda: space.none)), space.all
    for rule in routing.rules:
        asked = rest & header.meeting(rule.condition, "a policy routing rule")
        if rule.table is None or rule.table == "main":
            routed.refused |= asked if rule.refuses else space.none
            rest &= ~asked
            continue
        routes = filter(counts, routing.tables.get(rule.table, ()))
        for (length, kind, link, sure), group in groupby(routes, lambda x: (x.length, x.kind, x.link, x.is_sure)):
            alike = list(group)
            found = asked & header.meeting(among("destination", *(route.span for route in alike)))
            if not sure:
                found &= space.unknown("a route that is not understood", usually=True)
            asked &= ~found
            if kind == "throw" or length <= rule.longer_than:
                continue
            if alike[0].refuses:
                routed.refused |= found
            else:
                routed.by_link["lo" if kind in ("local", "anycast") else link] |= found
            rest &= ~found
    return routed
