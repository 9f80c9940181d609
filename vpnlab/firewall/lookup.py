"""Where policy routing sends each packet."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from vpnlab.firewall.header import Header
from vpnlab.firewall.routing import Route
from vpnlab.firewall.rules import among
from vpnlab.firewall.sets import Packets


@dataclass
class Routed:
    refused: Packets
    """By a rule or a route that is there to refuse them."""
    anywhere: Packets
    """By a rule or route that is not understood."""
    by_link: dict[str, Packets] = field(default_factory=dict)


def look_up(header: Header, counts: Callable[[Route], bool] = lambda _: True, until: str = "") -> Routed:
    """Packets for which there is no route are in none of the sets. Those that reach the table `until` go anywhere."""
    space, routing = header.space, header.routing
    routed, rest = Routed(space.none, space.none, defaultdict(lambda: space.none)), space.all
    for rule in routing.rules:
        asked = rest & header.meeting(rule.condition, "a policy routing rule")
        if rule.table is None or rule.table == until:
            routed.refused |= asked if rule.refuses else space.none
            routed.anywhere |= space.none if rule.refuses else asked
            rest &= ~asked
            continue
        routes = filter(counts, routing.tables.get(rule.table, ()))
        for (length, kind, link), group in groupby(routes, lambda route: (route.length, route.kind, route.link)):
            alike = list(group)
            found = asked & header.meeting(among("destination", *(route.span for route in alike)))
            asked &= ~found
            if alike[0].refuses:
                routed.refused |= found
            elif kind == "throw" or length <= rule.longer_than:
                continue
            elif kind in ("local", "anycast"):
                routed.by_link["lo"] |= found
            elif link is None:
                routed.anywhere |= found
            else:
                routed.by_link[link] |= found
            rest &= ~found
    return routed
