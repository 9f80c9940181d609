"""The expressions of nftables' JSON: what a match reads, and the values that it compares with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from vpnlab.firewall.names import ICMP_CODES, ICMP_TYPES, PROTOCOLS, TCP_FLAGS
from vpnlab.firewall.rules import (
    HAS_SOCKET,
    ICMP,
    STATES,
    TRACKED,
    Condition,
    Family,
    Field,
    NotUnderstood,
    Read,
    Span,
    Unknown,
    address_span,
    all_of,
    among,
    any_of,
    name_span,
)

_ADDRESSES: dict[str, Field] = {"saddr": "source", "daddr": "destination"}
_PORTS: dict[str, Field] = {"sport": "source_port", "dport": "port"}
_HEADER: dict[str, Field] = {"protocol": "protocol", "nexthdr": "protocol", "ttl": "hops", "hoplimit": "hops"}
_VERSIONS = {"ip": 4, "ip6": 6, "icmp": 4, "icmpv6": 6}


@dataclass(frozen=True)
class Operand:
    read: Read
    needs: tuple[Condition, ...] = ()
    """A packet that does not meet these has no such field, and the rule ends for it."""
    names: Mapping[str, int] | None = None
    by_index: bool = False
    """It is a link's number, which is listed as the link's name while the link exists."""

    def span(self, value: Any) -> Span:
        match value:
            case int():
                return (-1, -1) if self.by_index else (value, value)
            case str() if self.read.field in ("source", "destination"):
                return address_span(value)
            case str() if self.read.field in ("link", "in_link"):
                return (-1, -1) if self.by_index and value.isdigit() else name_span(value)
            case str():
                number = self.names[value] if self.names and value in self.names else int(value, 0)
                return number, number
            case {"prefix": {"addr": address, "len": length}}:
                return address_span(f"{address}/{length}")
            case {"range": [first, last]}:
                return self.span(first)[0], self.span(last)[1]
            case list(flags) | {"|": list(flags)}:
                number = reduce(or_, map(self.number, flags))
                return number, number
        raise NotUnderstood

    def number(self, value: Any) -> int:
        first, last = self.span(value)
        if first != last:
            raise NotUnderstood
        return first


def operand(expression: Any) -> Operand:
    match expression:
        case {"payload": {"protocol": protocol, "field": field}}:
            return _payload(protocol, field)
        case {"meta": {"key": key}}:
            return _META[key]
        case {"ct": {"key": key, "dir": "original"}}:
            return _original(key)
        case {"ct": {"key": key}} if "dir" not in expression["ct"] or key == "protocol":
            return _CONNECTION[key]
        case {"&": [left, right]} | {"|": [left, right]} | {"^": [left, right]}:
            inner = operand(left)
            number, mask, xor = inner.number(right), inner.read.mask, inner.read.xor
            if "&" in expression:
                mask, xor = mask & number, xor & number
            elif "|" in expression:
                mask, xor = mask & ~number, xor | number
            else:
                xor ^= number
            return replace(inner, read=inner.read._replace(mask=mask, xor=xor))
    raise NotUnderstood


def _payload(protocol: str, field: str) -> Operand:
    if protocol in ("ip", "ip6"):
        names = PROTOCOLS if field in ("protocol", "nexthdr") else None
        return Operand(Read((_ADDRESSES | _HEADER)[field]), (Family(_VERSIONS[protocol]),), names)
    if protocol in ("icmp", "icmpv6"):
        version = _VERSIONS[protocol]
        needs = Family(version), among("protocol", ICMP[version])
        if field == "type":
            return Operand(Read("icmp_type"), needs, ICMP_TYPES[version])
        if field == "code":
            return Operand(Read("icmp_code"), needs, ICMP_CODES[version])
        raise NotUnderstood
    if protocol == "th":  # of a protocol without ports, it reads whatever bytes stand there
        return Operand(Read(_PORTS[field]))
    is_it = (among("protocol", PROTOCOLS[protocol]),)
    if (protocol, field) == ("tcp", "flags"):
        return Operand(Read("flags"), is_it, TCP_FLAGS)
    return Operand(Read(_PORTS[field]), is_it)


def _original(key: str) -> Operand:
    """Of a connection's first packet, which is known only for the packets that go the same way."""
    family, _, name = key.rpartition(" ")
    if not family and name in _ADDRESSES:
        raise NotUnderstood
    fields: dict[str, Field] = {**_ADDRESSES, "proto-src": "source_port", "proto-dst": "port"}
    needs = (TRACKED, Family(_VERSIONS[family])) if family else (TRACKED,)
    return Operand(Read(fields[name], original=True), needs)


def exactly_if_same_way(condition: Condition) -> Condition:
    """For a match on a connection's first packet."""
    same_way = all_of(among("reply", 0), among("state", STATES["new"], STATES["established"]))
    other_way = any_of(among("reply", 1), among("state", STATES["related"]))
    return any_of(all_of(same_way, condition), all_of(other_way, Unknown()))


_META = {
    "l4proto": Operand(Read("protocol"), names=PROTOCOLS),
    "mark": Operand(Read("mark")),
    "skuid": Operand(Read("user"), (HAS_SOCKET,), {"root": 0}),
    "skgid": Operand(Read("group"), (HAS_SOCKET,), {"root": 0}),
    "oifname": Operand(Read("link")),
    "iifname": Operand(Read("in_link")),
    "oif": Operand(Read("link"), by_index=True),
    "iif": Operand(Read("in_link"), by_index=True),
}
_CONNECTION = {
    "state": Operand(Read("state"), names=STATES),
    "mark": Operand(Read("ct_mark"), (TRACKED,)),
    "direction": Operand(Read("reply"), (TRACKED,), {"original": 0, "reply": 1}),
}
