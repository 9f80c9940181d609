"""One rule of nftables' JSON to its steps."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from vpnlab.firewall.nft_values import Operand, exactly_if_same_way, operand
from vpnlab.firewall.rules import (
    ACCEPT,
    ALWAYS,
    DROP,
    MISREAD,
    RETURN,
    STATES,
    TCP,
    TRACKED,
    AddressType,
    AllOf,
    Among,
    AnyOf,
    Anything,
    Choose,
    Condition,
    Family,
    Field,
    Jump,
    Not,
    NotUnderstood,
    Read,
    Step,
    Translate,
    Unknown,
    Write,
    all_of,
    among,
    any_of,
)

_VERDICTS = {"accept": ACCEPT, "drop": DROP, "reject": DROP, "return": RETURN}
_ANSWERS: dict[str, Condition] = {"icmp": Family(4), "icmpv6": Family(6), "tcp reset": among("protocol", TCP)}
_NO_EFFECT = ("counter", "log", "continue", "comment", "ct helper", "ct timeout", "ct expectation", "secmark")
_MAY_END_THE_RULE = ("limit", "quota", "meter", "ct count", "set", "map", "last")
_FAMILIES = {"ipv4": 4, "ip": 4, "ipv6": 6, "ip6": 6}
_ALL = 1 << 128
_UNREAD_BY_US = ("nftrace", "priority", "secmark", "dscp", "ecn", "flowlabel", "helper", "label", "event", "zone")
"""A rule may write these freely, as a match on them is unknown anyway."""


class Sets:
    """The named sets and maps of one table."""

    def __init__(self, elements: Mapping[str, list[Any]], growing: set[str]) -> None:
        self._elements = elements
        self._growing = growing
        self._members: dict[tuple[str, str], Condition] = {}

    def elements(self, value: Any) -> list[Any]:
        if isinstance(value, str):
            return self._elements[value.removeprefix("@")]
        return value["set"] if isinstance(value["set"], list) else [value["set"]]

    def grows(self, value: Any) -> bool:
        """Whether rules or programs add to it as packets pass."""
        return isinstance(value, str) and value.removeprefix("@") in self._growing

    def member(self, left: Any, value: Any) -> Condition:
        """Many rules may name one large set, which is then read once."""
        if not isinstance(value, str):
            return _member(_operands(left), self.elements(value))
        key = json.dumps(left), value
        if key not in self._members:
            elements = [each[0] if _is_pair(each, left) else each for each in self.elements(value)]
            listed = _member(_operands(left), elements)
            self._members[key] = any_of(listed, Unknown()) if self.grows(value) else listed
        return self._members[key]


def _is_pair(element: Any, left: Any) -> bool:
    """A map may be used as the set of its keys. A list is also how several flags are listed."""
    return isinstance(element, list) and len(element) == 2 and "flags" not in json.dumps(left)


def steps_of(statements: Sequence[Any], sets: Sets) -> tuple[Step, ...]:
    steps: list[Step] = []
    for statement in statements:
        try:
            steps += list(_steps(statement, sets))
        except MISREAD:
            steps.append(Unknown() if isinstance(statement, dict) and "match" in statement else Anything())
    return tuple(steps)


def _steps(statement: Any, sets: Sets) -> Iterator[Step]:
    ((name, body),) = statement.items()
    if name == "match":
        yield _match(body["left"], body["op"], body["right"], sets)
    elif name in _VERDICTS:
        if name == "reject" and body:  # nft leaves out the matches that the kind of answer implies
            yield _ANSWERS.get(body.get("type"), ALWAYS)
        yield _VERDICTS[name]
    elif name in ("jump", "goto"):
        yield Jump(body["target"], comes_back=name == "jump")
    elif name == "vmap":
        yield from _map(body, sets, lambda verdict: tuple(_steps(verdict, sets)))
    elif name == "mangle":
        yield from _mangle(body["key"], body["value"], sets)
    elif name == "notrack":
        yield Write("state", STATES["untracked"])
    elif name in ("snat", "dnat", "masquerade", "redirect"):
        yield from _translate(name, body or {}, sets)
    elif name == "xt":
        yield from _foreign(body["type"], body["name"])
    elif name in _MAY_END_THE_RULE:
        yield Unknown()
    elif name not in _NO_EFFECT:
        raise NotUnderstood


def _foreign(kind: str, name: str) -> Iterator[Step]:
    """A part of an iptables rule, in a table that iptables-save cannot list. Only its name is known."""
    if kind == "match":
        yield ALWAYS if name == "comment" else Unknown()
    elif name == "REJECT":
        yield DROP
    elif name == "MASQUERADE":
        yield Translate("source", "own")
    elif name not in ("LOG", "NFLOG", "TCPMSS"):
        raise NotUnderstood


def _match(left: Any, op: str, right: Any, sets: Sets) -> Condition:
    if special := _match_by_words(left, op, right):
        return special
    operands = _operands(left)
    key = operands[0]
    condition: Condition
    if (isinstance(right, str) and right.startswith("@")) or (isinstance(right, dict) and "set" in right):
        condition = _negated(op, sets.member(left, right))
    elif len(operands) > 1:
        condition = _negated(op, _member(operands, [right]))
    elif op in ("in", "!") and key.read.field in ("state", "flags"):
        flags = key.number(right)
        none = among(key.read._replace(mask=key.read.mask & flags, xor=key.read.xor & flags), 0)
        condition = none if op == "!" else Not(none)
    elif op in ("<", "<=", ">", ">="):
        n = key.number(right)
        condition = among(key.read, {"<": (0, n - 1), "<=": (0, n), ">": (n + 1, _ALL), ">=": (n, _ALL)}[op])
    else:
        condition = _negated(op, among(key.read, key.span(right)))
    if any(each.read.original for each in operands):
        condition = exactly_if_same_way(condition)
    return all_of(*_needs(operands), condition)


def _match_by_words(left: Any, op: str, right: Any) -> Condition | None:
    """The matches that compare with words, and not with numbers."""
    words = right["set"] if isinstance(right, dict) and "set" in right else right
    words = words if isinstance(words, list) else [words]
    match left:
        case {"meta": {"key": "nfproto" | "protocol"}} | {"payload": {"protocol": "ether", "field": "type"}}:
            return _negated(op, AnyOf(tuple(Family(_FAMILIES[word]) for word in words if word != "arp")))
        case {"fib": {"result": "type", "flags": ["daddr" | "saddr" as side]}}:
            if not set(words) <= {"local", "broadcast", "multicast", "unicast", "anycast"}:
                raise NotUnderstood
            return _negated(op, AddressType("source" if side == "saddr" else "destination", tuple(words)))
        case {"ct": {"key": "status"}}:
            if op not in ("in", "!") or not set(words) <= {"dnat", "snat"}:
                raise NotUnderstood
            translated = AnyOf(tuple(among(word, 1) for word in words))
            return all_of(TRACKED, Not(translated) if op == "!" else translated)
    return None


def _negated(op: str, condition: Condition) -> Condition:
    if op not in ("==", "in", "!="):
        raise NotUnderstood
    return Not(condition) if op == "!=" else condition


def _operands(left: Any) -> list[Operand]:
    return [operand(each) for each in left.get("concat", [left])]


def _needs(operands: Sequence[Operand]) -> Iterator[Condition]:
    return (need for each in operands for need in each.needs)


def _bare(element: Any) -> Any:
    return element["elem"]["val"] if isinstance(element, dict) and "elem" in element else element


def _member(operands: Sequence[Operand], elements: Sequence[Any]) -> Condition:
    rows = []
    for element in map(_bare, elements):
        if element == "*":
            return ALWAYS
        parts = element["concat"] if len(operands) > 1 else (element,)
        rows.append(tuple([key.span(part) for key, part in zip(operands, parts, strict=True)]))
    return Among(tuple(each.read for each in operands), tuple(rows))


def _map(body: Any, sets: Sets, steps_for: Callable[[Any], tuple[Step, ...]]) -> Iterator[Step]:
    operands = _operands(body["key"])
    if sets.grows(body["data"]) or any(each.read.original for each in operands):
        raise NotUnderstood
    keys: dict[str, list[Any]] = {}
    default = None
    for key, value in sets.elements(body["data"]):
        if _bare(key) == "*":
            default = value
        else:
            keys.setdefault(json.dumps(value), []).append(key)
    branches = [(_member(operands, found), steps_for(json.loads(value))) for value, found in keys.items()]
    if default is not None:
        branches.append((Not(AnyOf(tuple(condition for condition, _ in branches))), steps_for(default)))
    yield AllOf(tuple(_needs(operands)))
    yield Choose(tuple(branches))


def _mangle(key: Any, value: Any, sets: Sets) -> Iterator[Step]:
    ((kind, target),) = key.items()
    if kind == "tcp option" or target.get("key", target.get("field")) in _UNREAD_BY_US:
        return
    written = operand(key)
    field: Field = written.read.field
    if field not in ("mark", "ct_mark", "hops"):
        raise NotUnderstood
    if field == "hops":
        yield from written.needs
    if isinstance(value, dict) and "map" in value:
        yield from _map(value["map"], sets, lambda each: (Write(field, written.number(each)),))
    elif not isinstance(value, dict):
        yield Write(field, written.number(value))
    else:
        yield from _copy(field, value)


def _copy(field: Field, value: Any) -> list[Step]:
    try:
        source = operand(value)
    except MISREAD:
        return [Unknown(), Write(field, None)]
    if source.read.field not in ("mark", "ct_mark"):
        return [*source.needs, Write(field, None)]
    return [*source.needs, Write(field, 0, (source.read,))]


def _translate(name: str, body: Any, sets: Sets) -> Iterator[Step]:
    side: Literal["source", "destination"] = "source" if name in ("snat", "masquerade") else "destination"
    addresses, ports = Operand(Read(side)), Operand(Read("port"))
    port = ports.span(body["port"]) if "port" in body else None
    if port is None and "random" in str(body.get("flags")):
        port = 1, 65535
    if "family" in body:
        yield Family(_FAMILIES[body["family"]])

    def to(address: Any) -> tuple[Step, ...]:
        if isinstance(address, dict) and "concat" in address:
            return (Translate(side, addresses.span(address["concat"][0]), ports.span(address["concat"][1])),)
        return (Translate(side, None if address is None else addresses.span(address), port),)

    address = body.get("addr")
    if name in ("masquerade", "redirect"):
        yield Translate(side, "own", port)
    elif isinstance(address, dict) and "map" in address:
        yield from _map(address["map"], sets, to)
    else:
        yield from to(address)
