"""Reads the policy rules and routes of one family, from `ip -j rule` and `ip -j route show table all`."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vpnlab.firewall.names import protocol_number
from vpnlab.firewall.rules import (
    ALWAYS,
    MISREAD,
    AllOf,
    Condition,
    Field,
    Not,
    Read,
    Span,
    Unknown,
    Unreadable,
    address_span,
    all_of,
    among,
    any_of,
    name_span,
    named,
)

_REFUSING = ("blackhole", "unreachable", "prohibit")
_SELECTORS = {
    "priority", "not", "src", "srclen", "dst", "dstlen", "fwmark", "fwmask", "iif", "oif", "iif_detached",
    "oif_detached", "uid_start", "uid_end", "ipproto", "sport", "sport_start", "sport_end", "dport", "dport_start",
    "dport_end", "table", "action", "suppress_prefixlen", "protocol", "goto", "nop",
}  # fmt: skip
_ROUTE_KEYS = {"dst", "type", "dev", "gateway", "table", "protocol", "scope", "prefsrc", "metric", "metrics", "pref"}
_EVERYWHERE = 0, 1 << 128
_FIXED = {
    4: {"local": ["127.0.0.0/8"], "multicast": ["224.0.0.0/4"], "broadcast": ["255.255.255.255", "0.0.0.0"]},
    6: {"local": ["::1"], "multicast": ["ff00::/8"]},
}


class Route(NamedTuple):
    span: Span
    length: int
    metric: int
    kind: str
    link: str | None
    """The route's link, or None if it has several or none."""
    is_sure: bool
    """False if the route holds only for some packets or for some time."""

    @property
    def refuses(self) -> bool:
        return self.kind in _REFUSING


class PolicyRule(NamedTuple):
    condition: Condition
    """The packets that the rule selects. For the device's own, `in_link` is `lo` and `link` is the socket's link."""
    table: str | None
    refuses: bool
    longer_than: int
    """The rule's `suppress_prefixlen`: routes with this prefix length or a shorter one are ignored."""


@dataclass
class Routing:
    rules: list[PolicyRule] = field(default_factory=list)
    tables: dict[str, list[Route]] = field(default_factory=dict)
    """The routes of each table, with the most specific first."""
    address_types: dict[str, list[Span]] = field(default_factory=dict)
    of_uncertain_type: list[Span] = field(default_factory=list)
    """The addresses whose type the table `local` does not settle."""
    encapsulated: list[Span] = field(default_factory=list)
    """The destinations of the routes that wrap a packet in another one."""
    own_addresses: list[Span] = field(default_factory=list)
    """The loopback addresses and those of the links, without those that only a route makes local."""
    links: tuple[str, ...] = ()
    """The links that have a route."""
    local_comes_first: bool = True
    """Whether the first policy rule is the kernel's, which keeps in what is for the device's own addresses."""
    tunnel_marks: tuple[int, ...] = ()
    """The marks in rules like wg-quick's, which send every packet into a table unless it has that mark."""


def listed_rules(text: str) -> list[dict[str, Any]]:
    """Return the policy rules as `ip -j rule` lists them. Raise ValueError if that is no valid JSON."""
    return list(json.loads(text or "[]"))


def read_routing(version: int, rules: str, routes: str, unlisted: Collection[str] = ()) -> Routing:
    """Parse the policy rules and routes that `ip` listed for one IP version.

    `unlisted` names, as "VERSION PRIORITY", each policy rule with a selector that an older `ip` leaves out.
    """
    types = defaultdict(list, {kind: list(map(address_span, found)) for kind, found in _FIXED[version].items()})
    tables, encapsulated, own = defaultdict(list), [], list(types["local"])
    try:
        for entry in json.loads(routes or "[]"):
            route, table = _route(entry, version), str(entry.get("table", "main"))
            tables[table].append(route)
            if _may_wrap(entry):
                encapsulated.append(route.span)
            if table == "local" and route.kind in ("local", "broadcast", "anycast"):
                types[route.kind].append(route.span)
                if route.kind != "broadcast" and entry.get("protocol") == "kernel" and route.span[0] == route.span[1]:
                    own.append(route.span)
        ordered = {name: sorted(found, key=_rank) for name, found in tables.items()}
        listed = listed_rules(rules) or [{"table": "local"}, {"table": "main"}]
        listed = [each | {"more": True} if f"{version} {each.get('priority')}" in unlisted else each for each in listed]
        links = tuple(dict.fromkeys(route.link for found in ordered.values() for route in found if route.link))
        return Routing(
            rules=[_rule(each, links) for each in listed if "nop" not in each],
            tables=ordered,
            address_types=dict(types),
            of_uncertain_type=_of_uncertain_type(version, listed, ordered),
            encapsulated=encapsulated,
            own_addresses=own,
            links=links,
            local_comes_first=_local_comes_first(listed),
            tunnel_marks=tuple(int(each["fwmark"], 0) for each in listed if {"not", "fwmark", "table"} <= set(each)),
        )
    except MISREAD as error:
        raise Unreadable(f"the routes that ip listed cannot be read ({error})") from None


def _rank(route: Route) -> tuple[int, ...]:
    """Return the sort key that puts the routes which may win first.

    A route for one source or type of service wins whatever its metric. Any route may win among those with the same
    metric, so one that lets packets out comes before one that refuses them.
    """
    return -route.length, route.is_sure, route.metric, route.refuses


def _may_wrap(entry: Any) -> bool:
    """Whether the route has `encap`, or shows only the number of its next hop, which may have it."""
    is_hidden = "nhid" in entry and entry.keys().isdisjoint(("dev", "nexthops"))
    return is_hidden or any("encap" in each for each in (entry, *entry.get("nexthops", ())))


def _local_comes_first(listed: list[dict[str, Any]]) -> bool:
    return {"src": "all", **listed[0], "priority": 0} == {"priority": 0, "src": "all", "table": "local"}


def _of_uncertain_type(version: int, listed: list[dict[str, Any]], tables: dict[str, list[Route]]) -> list[Span]:
    """Return the addresses whose type, such as local or broadcast, the table `local` does not settle.

    IPv6 finds the type of an address by routing it. IPv4 asks the table `local`, which may be joined with `main`.
    """
    if version == 6 and not _local_comes_first(listed):
        return [_EVERYWHERE]
    typed = ("local", "broadcast", "anycast", "multicast")
    others = [name for name in tables if name != "local" and (version == 6 or name == "main")]
    spans = [route.span for name in others for route in tables[name] if route.kind in typed]
    groups = [address_span(each) for each in _FIXED[version]["multicast"]]
    return spans + [x.span for x in tables.get("local", ()) if x.kind not in typed[:3] and x.span not in groups]


def _route(entry: Any, version: int) -> Route:
    target = entry["dst"]
    length = 0 if target == "default" else int(target.partition("/")[2] or (32 if version == 4 else 128))
    span = address_span(target) if length else _EVERYWHERE
    is_sure = {key for key, value in entry.items() if value != []} <= _ROUTE_KEYS
    return Route(span, length, entry.get("metric", 0), entry.get("type", "unicast"), entry.get("dev"), is_sure)


def _rule(entry: Any, known_links: tuple[str, ...]) -> PolicyRule:
    try:
        condition: Condition = AllOf(tuple(_selectors(entry, known_links)))
    except MISREAD:
        condition = Unknown()
    table = str(entry["table"]) if "table" in entry else None
    refuses = entry.get("action") in _REFUSING
    return PolicyRule(
        Not(condition) if "not" in entry else condition, table, refuses, entry.get("suppress_prefixlen", -1)
    )


def _selectors(entry: Any, known_links: tuple[str, ...]) -> Iterator[Condition]:
    yield ALWAYS if set(entry) <= _SELECTORS else Unknown()
    addresses: dict[str, Field] = {"src": "source", "dst": "destination"}
    for key, name in addresses.items():
        if entry.get(key, "all") != "all":
            length = f"/{entry[f'{key}len']}" if f"{key}len" in entry else ""
            yield among(name, address_span(entry[key] + length))
    if "fwmark" in entry:
        mask = int(entry.get("fwmask", "0xffffffff"), 0)
        yield among(Read("mark", mask), int(entry["fwmark"], 0) & mask)
    links: dict[str, Field] = {"iif": "in_link", "oif": "link"}
    for key, name in links.items():
        if key in entry:
            # This selector has no wildcards. If its link is missing, it applies as soon as a link has that name.
            by_name = among(name, name_span(entry[key], None))
            is_plain = entry[key] in ("lo", *known_links) or f"{key}_detached" in entry
            by_other_name = all_of(Not(named(name, "", "lo")), Unknown(False, f"which link is also named {entry[key]}"))
            yield by_name if is_plain else any_of(by_name, by_other_name)
    if "ipproto" in entry:
        yield among("protocol", protocol_number(entry["ipproto"].removeprefix("ipproto-")))
    numbers: dict[str, Field] = {"uid": "user", "sport": "source_port", "dport": "port"}
    for key, name in numbers.items():
        if key in entry or f"{key}_start" in entry:
            yield among(name, int(entry[key]) if key in entry else (entry[f"{key}_start"], entry[f"{key}_end"]))
