"""Turns one line of `iptables-save` into its steps. Only the spelling in which that tool prints an option is read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.names import TCP_FLAGS, protocol_number
from vpnlab.firewall.rules import (
    ACCEPT,
    ALWAYS,
    DROP,
    HAS_SOCKET,
    HAS_TRANSPORT_HEADER,
    MISREAD,
    RETURN,
    STATES,
    TRACKED,
    AnyOf,
    Anything,
    Condition,
    Copy,
    Field,
    Jump,
    Not,
    NotUnderstood,
    Read,
    Span,
    Step,
    Translate,
    Unknown,
    Write,
    address_span,
    all_of,
    among,
    any_of,
    in_state,
    name_span,
    of_types,
)
from vpnlab.firewall.understood import IPTABLES_MATCHES, IPTABLES_TARGETS

_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\S+', re.DOTALL)
_VERDICTS = {"ACCEPT": ACCEPT, "DROP": DROP, "REJECT": DROP, "RETURN": RETURN}
_TAKE_TEXT = (
    "--comment", "--log-prefix", "--nflog-prefix", "--string", "--name", "--path", "--match-set", "--add-set",
    "--del-set", "--hashlimit-name", "--physdev-in", "--physdev-out", "--object-pinned", "-o", "-i",
)  # fmt: skip
"""The options that take free text. Their value may itself look like an option."""
_READ_THE_TRANSPORT_HEADER = ("tcp", "udp", "multiport", "icmp", "icmp6")
_PORTS: dict[str, tuple[Field, ...]] = {
    "--dport": ("port",),
    "--dports": ("port",),
    "--sport": ("source_port",),
    "--sports": ("source_port",),
    "--ports": ("port", "source_port"),
}
_ALIASES = {"state": "conntrack", "NOTRACK": "CT"}
_ALL_BITS = 0xFFFFFFFF


class _Option(NamedTuple):
    name: str
    negated: bool
    values: list[str]


class _Part(NamedTuple):
    """A match or a target with its options. The first part of a rule has the options that need no `-m`."""

    flag: str
    name: str
    options: list[_Option]


def steps_of(line: str, version: int, chains: Collection[str], sets: IpSets) -> tuple[Step, ...]:
    return tuple(step for part in _parts(line) for step in _steps(part, version, chains, sets))


def extensions_of(line: str, version: int, sets: IpSets) -> dict[str, list[tuple[Step, ...]]]:
    """Return the steps of each match and target of the line, by the name that the kernel has for it."""
    found = defaultdict(list)
    for part in _parts(line)[1:]:
        kind = "match" if part.flag == "-m" else "target"
        found[f"{kind} {_ALIASES.get(part.name, part.name)}"].append(_steps(part, version, (), sets))
    return found


def _steps(part: _Part, version: int, chains: Collection[str], sets: IpSets) -> tuple[Step, ...]:
    try:
        return tuple(_match(part, version, sets) if part.flag == "-m" else _target(part, chains))
    except MISREAD:
        return (Copy(), Anything()) if part.name == "TEE" else (Anything(skips_routing=part.name == "FLOWOFFLOAD"),)


def _parts(line: str) -> list[_Part]:
    parts, negated, words = [_Part("-m", "", [])], False, iter(_WORD.findall(line))
    latest, values = parts[0].options, list[str]()
    for word in words:
        options = parts[0].options if word in (IPTABLES_MATCHES[""].options or ()) else latest
        if word in ("-m", "-j", "-g"):
            parts.append(_Part(word, next(words, "?"), latest := []))
        elif word == "!":
            negated = True
        elif word.startswith("-"):
            options.append(_Option(word, negated, [next(words, "")] if word in _TAKE_TEXT else []))
            negated, values = False, options[-1].values
        else:
            values.append(word)
    return parts


def _match(part: _Part, version: int, sets: IpSets) -> Iterator[Step]:
    row, names = IPTABLES_MATCHES[part.name], {option.name for option in part.options}
    used_up = row.options is None or names <= row.options
    if row.meaning == "either" and not used_up:
        raise NotUnderstood
    if row.meaning == "either" or not used_up:
        yield Unknown(usually=True if part.name == "limit" else None)
        return
    if part.name in _READ_THE_TRANSPORT_HEADER:
        yield HAS_TRANSPORT_HEADER
    if part.name == "connmark" or names == {"--ctdir"}:
        yield TRACKED
    for option in part.options:
        try:
            condition = _condition(part.name, option, version, sets)
        except MISREAD:
            condition = Unknown()
        yield Not(condition) if option.negated else condition


def _condition(module: str, option: _Option, version: int, sets: IpSets) -> Condition:
    """Return what the option tests, without its `!`."""
    match option.name, option.values:
        case "-s" | "--src-range", [value]:
            return _address("source", value)
        case "-d" | "--dst-range", [value]:
            return _address("destination", value)
        case "-o" | "-i" as name, [value]:
            return among("link" if name == "-o" else "in_link", name_span(value, "+"))
        case "-p", [value]:
            return among("protocol", protocol_number(value)) if value not in ("all", "0", "ip") else ALWAYS
        case "-f", []:  # a packet that is too short for its transport header is no fragment to this test
            return all_of(Not(HAS_TRANSPORT_HEADER), Unknown(usually=True))
        case name, [value] if name in _PORTS:
            spans = [_span(each, ":") for each in value.split(",")]
            return AnyOf(tuple(among(field, *spans) for field in _PORTS[name]))
        case "--tcp-flags", [tested, value]:
            return among(Read("flags", _flags(tested)), _flags(value))
        case "--icmp-type" | "--icmpv6-type", [value]:
            return _icmp(value)
        case "--mark", [value]:
            number, mask = _masked(value)
            return among(Read("mark" if module == "mark" else "ct_mark", mask), number)
        case "--uid-owner" | "--gid-owner" as name, [value]:
            return all_of(HAS_SOCKET, among("user" if name == "--uid-owner" else "group", _span(value, "-")))
        case "--socket-exists", []:  # some of the kernel's own packets have one too, but none that it forwards
            return any_of(HAS_SOCKET, all_of(among("in_link", name_span("")), Unknown()))
        case "--state" | "--ctstate", [value]:
            return AnyOf(tuple(map(_state, value.lower().split(","))))
        case "--ctdir", ["ORIGINAL" | "REPLY" as value]:  # with --ctstate, it matches untracked and invalid too
            return any_of(among("reply", int(value == "REPLY")), Not(TRACKED))
        case "--src-type" | "--dst-type" as name, [value]:
            return _address_type("source" if name == "--src-type" else "destination", value.lower().split(","), version)
        case "--match-set", [name, sides]:
            return sets.member(name, sides)
        case name, [value] if module in ("hl", "ttl"):
            hops = int(value)
            return among("hops", {"eq": (hops, hops), "lt": (0, hops - 1), "gt": (hops + 1, 255)}[name[-2:]])
        case "--comment", [_]:
            return ALWAYS
    raise NotUnderstood


def _address(field: Field, text: str) -> Condition:
    address, _, mask = text.partition("/")
    if mask and not mask.isdigit():
        return among(Read(field, address_span(mask)[0]), address_span(address))
    return among(field, address_span(text))


def _icmp(text: str) -> Condition:
    if text == "any":
        return ALWAYS
    kind, _, code = text.partition("/")
    return among("source_port", int(kind) << 8 | int(code)) if code else among("icmp_type", int(kind))


def _address_type(field: Field, types: Sequence[str], version: int) -> Condition:
    """Return the condition for a list of address types.

    A list is not understood for IPv6, where the kernel requires some of its types to hold together.
    """
    if not set(types) <= {"local", "broadcast", "multicast", "unicast"} or (version == 6 and len(types) > 1):
        raise NotUnderstood
    return of_types(field, *types)


def _state(name: str) -> Condition:
    if name in ("dnat", "snat"):
        return all_of(TRACKED, among("dnat" if name == "dnat" else "snat", 1))
    return in_state(name)


def _span(text: str, between: str) -> Span:
    first, _, last = text.partition(between)
    if int(first) > int(last or first):  # the back ends differ in what such a range means
        raise NotUnderstood
    return int(first), int(last or first)


def _flags(text: str) -> int:
    return sum({**TCP_FLAGS, "none": 0, "all": 63}[word] for word in text.lower().split(","))


def _masked(text: str) -> tuple[int, int]:
    number, _, mask = text.partition("/")
    return int(number, 0), int(mask, 0) if mask else _ALL_BITS


def _target(part: _Part, chains: Collection[str]) -> Iterator[Step]:
    name, options = part.name, {option.name: " ".join(option.values) for option in part.options}
    if name in chains and name not in IPTABLES_TARGETS and not options:
        yield Jump(name, comes_back=part.flag == "-j")
    elif name in chains or not options.keys() <= (IPTABLES_TARGETS[name].options or set()):
        raise NotUnderstood
    elif name in _VERDICTS:
        yield _VERDICTS[name]
    elif name in ("MARK", "CONNMARK"):
        yield from _mark(name, options)
    elif name == "NOTRACK" or "--notrack" in options:
        yield Write("state", STATES["untracked"])
    elif name == "CT":
        yield Write("state", STATES["new"])
        if "--helper" in options:
            yield Write("helper", 1)
    elif name in ("TTL", "HL"):
        hops = options.get(f"--{name.lower()}-set")
        yield Write("hops", int(hops) if hops else None)
    elif name in ("TOS", "DSCP"):
        yield Write("tos", None)
    elif name in ("SNAT", "DNAT", "MASQUERADE", "REDIRECT"):
        yield _translate(name, options)


def _mark(name: str, options: dict[str, str]) -> Iterator[Step]:
    if name == "CONNMARK":
        yield TRACKED
    if "--set-xmark" in options:
        field: Field = "mark" if name == "MARK" else "ct_mark"
        number, mask = _masked(options["--set-xmark"])
        yield Write(field, number, (Read(field, ~mask),))
        return
    of_packet, of_connection = int(options["--nfmask"], 0), int(options["--ctmask"], 0)
    if "--save-mark" in options:
        yield Write("ct_mark", 0, (Read("ct_mark", ~of_connection), Read("mark", of_packet)))
    else:
        yield Write("mark", 0, (Read("mark", ~of_packet), Read("ct_mark", of_connection)))


def _translate(name: str, options: dict[str, str]) -> Translate:
    side: Literal["source", "destination"] = "source" if name in ("SNAT", "MASQUERADE") else "destination"
    any_port: Literal["any"] | None = "any" if any("random" in each for each in options) else None
    if name in ("MASQUERADE", "REDIRECT"):
        return Translate(side, "own", _span(options["--to-ports"], "-") if "--to-ports" in options else any_port)
    address, port = options[f"--to-{side}"], ""
    if address.startswith("["):
        address, _, port = address[1:].partition("]")
    elif address.count(":") == 1:
        address, _, port = address.partition(":")
    port = port.removeprefix(":")
    return Translate(side, address_span(address) if address else None, _span(port, "-") if port else any_port)
