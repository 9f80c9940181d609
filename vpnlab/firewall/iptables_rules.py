"""One line of `iptables-save` to its steps. The tool prints each option in one spelling, so only that is read."""

import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.names import TCP_FLAGS, protocol_number
from vpnlab.firewall.rules import (
    ACCEPT,
    ALWAYS,
    DROP,
    HAS_SOCKET,
    MISREAD,
    RETURN,
    STATES,
    TRACKED,
    AddressType,
    AnyOf,
    Anything,
    Condition,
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
    in_state,
    named,
)

_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\S+')
_VERDICTS = {"ACCEPT": ACCEPT, "DROP": DROP, "REJECT": DROP, "RETURN": RETURN}
_NO_EFFECT = (
    "LOG", "NFLOG", "ULOG", "TRACE", "AUDIT", "TCPMSS", "CHECKSUM", "CLASSIFY", "DSCP", "TOS", "ECN", "SET",
    "SECMARK", "CONNSECMARK", "TCPOPTSTRIP", "IDLETIMER", "CT",
)  # fmt: skip
_TAKE_TEXT = ("--comment", "--log-prefix", "--nflog-prefix", "--string", "--name", "-o", "-i")
_PORT_MODULES = ("tcp", "udp", "udplite", "sctp", "dccp", "multiport")
_PORTS: dict[str, tuple[Field, ...]] = {
    "--dport": ("port",),
    "--dports": ("port",),
    "--sport": ("source_port",),
    "--sports": ("source_port",),
    "--ports": ("port", "source_port"),
}
_ALL_BITS = 0xFFFFFFFF


class _Option(NamedTuple):
    name: str
    negated: bool
    values: list[str]


def steps_of(line: str, chains: Collection[str], sets: IpSets) -> tuple[Step, ...]:
    options = _options(line)
    end = next((index for index, each in enumerate(options) if each.name in ("-j", "-g")), len(options))
    steps: list[Step] = []
    module = ""
    for index, option in enumerate(options[:end]):
        try:
            if option.name == "-m":
                module = option.values[0]
                if index + 1 == end or not options[index + 1].name.startswith("--"):  # it has no options
                    steps.append(ALWAYS if module in _PORT_MODULES else Unknown())
            else:
                steps.append(_match(module, option, sets))
        except MISREAD:
            steps.append(Unknown())
    if any(each.name == "--suppl-groups" for each in options):
        steps = [Unknown()]
    try:
        if options[end:]:
            steps += list(_target(options[end], {each.name: each.values for each in options[end + 1 :]}, chains))
    except MISREAD:
        steps.append(Anything())
    return tuple(steps)


def _options(line: str) -> list[_Option]:
    options: list[_Option] = []
    negated = False
    for word in _WORD.findall(line):
        if options and options[-1].name in _TAKE_TEXT and not options[-1].values:
            options[-1].values.append(word)
        elif word == "!":
            negated = True
        elif word.startswith("-") or not options:
            options.append(_Option(word, negated, []))
            negated = False
        else:
            options[-1].values.append(word)
    return options


def _match(module: str, option: _Option, sets: IpSets) -> Condition:
    condition = _plain_match(module, option.name, option.values, sets)
    if module == "connmark" or option.name == "--ctdir":
        return all_of(TRACKED, Not(condition) if option.negated else condition)
    return Not(condition) if option.negated else condition


def _plain_match(module: str, name: str, values: list[str], sets: IpSets) -> Condition:
    value = values[0] if values else ""
    match module, name:
        case (_, "-s" | "-d") | ("iprange", "--src-range" | "--dst-range"):
            return _address("source" if name in ("-s", "--src-range") else "destination", value)
        case _, "-o" | "-i":
            return named("link" if name == "-o" else "in_link", re.sub(r"\+$", "*", value))
        case _, "-p":
            return among("protocol", protocol_number(value)) if value not in ("all", "0", "ip") else ALWAYS
        case _ if module in _PORT_MODULES and name in _PORTS:
            spans = [_span(each, ":") for each in value.split(",")]
            return AnyOf(tuple(among(field, *spans) for field in _PORTS[name]))
        case "tcp", "--tcp-flags":
            return among(Read("flags", _flags(value)), _flags(values[1]))
        case ("icmp", "--icmp-type") | ("icmp6", "--icmpv6-type"):
            kind, _, code = value.partition("/")
            if kind == "any":
                return ALWAYS
            return all_of(among("icmp_type", int(kind)), among("icmp_code", int(code)) if code else ALWAYS)
        case "mark" | "connmark", "--mark":
            number, mask = _masked(value)
            return among(Read("mark" if module == "mark" else "ct_mark", mask), number)
        case "owner", "--uid-owner" | "--gid-owner":
            return all_of(HAS_SOCKET, among("user" if name == "--uid-owner" else "group", _span(value, "-")))
        case "owner", "--socket-exists":
            return HAS_SOCKET
        case ("state", "--state") | ("conntrack", "--ctstate"):
            return AnyOf(tuple(map(_state, value.lower().split(","))))
        case "conntrack", "--ctdir":
            return among("reply", int(value == "REPLY"))
        case "addrtype", "--src-type" | "--dst-type":
            types = tuple(value.lower().split(","))
            if set(types) <= {"local", "broadcast", "multicast", "unicast", "anycast"}:
                return AddressType("source" if name == "--src-type" else "destination", types)
        case "set", "--match-set":
            return sets.member(value, values[1])
        case ("hl", _) | ("ttl", _):
            n = int(value)
            return among("hops", {"eq": (n, n), "lt": (0, n - 1), "gt": (n + 1, 255)}[name[-2:]])
        case "comment", "--comment":
            return ALWAYS
    raise NotUnderstood


def _address(field: Field, text: str) -> Condition:
    address, _, mask = text.partition("/")
    if mask and not mask.isdigit():
        return among(Read(field, address_span(mask)[0]), address_span(address))
    return among(field, address_span(text))


def _state(name: str) -> Condition:
    if name in ("dnat", "snat"):
        return all_of(TRACKED, among("dnat" if name == "dnat" else "snat", 1))
    return in_state(name)


def _span(text: str, between: str) -> Span:
    first, _, last = text.partition(between)
    return int(first), int(last or first)


def _flags(text: str) -> int:
    return sum({**TCP_FLAGS, "none": 0, "all": 63}[word] for word in text.lower().split(","))


def _masked(text: str) -> tuple[int, int]:
    number, _, mask = text.partition("/")
    return int(number, 0), int(mask, 0) if mask else _ALL_BITS


def _target(target: _Option, options: dict[str, list[str]], chains: Collection[str]) -> Iterator[Step]:
    name = target.values[0]
    if name in _VERDICTS:
        yield _VERDICTS[name]
    elif name in chains:
        yield Jump(name, comes_back=target.name == "-j")
    elif name in ("MARK", "CONNMARK"):
        yield from _mark(name, options)
    elif name == "NOTRACK" or (name == "CT" and "--notrack" in options):
        yield Write("state", STATES["untracked"])
    elif name in ("TTL", "HL"):
        yield Write("hops", None)
    elif name in ("SNAT", "DNAT", "MASQUERADE", "REDIRECT"):
        yield _translate(name, options)
    elif name not in _NO_EFFECT:
        raise NotUnderstood


def _mark(name: str, options: dict[str, list[str]]) -> Iterator[Step]:
    if not set(options) <= {"--set-xmark", "--save-mark", "--restore-mark", "--nfmask", "--ctmask"}:
        raise NotUnderstood
    if name == "CONNMARK":
        yield TRACKED
    if "--set-xmark" in options:
        field: Field = "mark" if name == "MARK" else "ct_mark"
        number, mask = _masked(options["--set-xmark"][0])
        yield Write(field, number, (Read(field, ~mask),))
        return
    of_packet, of_connection = int(options["--nfmask"][0], 0), int(options["--ctmask"][0], 0)
    if "--save-mark" in options:
        yield Write("ct_mark", 0, (Read("ct_mark", ~of_connection), Read("mark", of_packet)))
    else:
        yield Write("mark", 0, (Read("mark", ~of_packet), Read("ct_mark", of_connection)))


def _translate(name: str, options: dict[str, list[str]]) -> Translate:
    side: Literal["source", "destination"] = "source" if name in ("SNAT", "MASQUERADE") else "destination"
    any_port = (1, 65535) if any("random" in each for each in options) else None
    if name in ("MASQUERADE", "REDIRECT"):
        return Translate(side, "own", _span(options["--to-ports"][0], "-") if "--to-ports" in options else any_port)
    address, port = options[f"--to-{side}"][0], ""
    if address.startswith("["):
        address, _, port = address[1:].partition("]")
    elif address.count(":") == 1:
        address, _, port = address.partition(":")
    port = port.removeprefix(":")
    return Translate(side, address_span(address) if address else None, _span(port, "-") if port else any_port)
