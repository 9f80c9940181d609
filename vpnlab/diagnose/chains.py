"""Works out what a firewall does with the first packet of a connection. Nothing here does I/O.

It reads the common matches of nft's listing, into which it also translates iptables. Any other match may be true or
false, so a packet can have several possible outcomes, called fates. It is sure to be dropped only if all are drops.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from ipaddress import ip_network
from typing import NamedTuple

from vpnlab.peers.addresses import IPAddress, IPNetwork

_MATCH = re.compile(
    r"\b([io]if(?:name)?|ip6? [sd]addr|ct (?:state|status|direction)|meta (?:l4proto|nfproto|mark)|ip protocol"
    r"|ip6 nexthdr|(?:tcp|udp|th) [sd]port|icmp(?:v6)? type|fib daddr type|rt type) (!=? )?(\{[^}]*\}|\S+)"
)
_VERDICT = re.compile(
    r'(?:\b(jump|goto) (\S+)|(?:xt target "|# xt_|\b)(accept|drop|reject|return|masquerade|snat)\b.*)$', re.IGNORECASE
)
_NEW_DESTINATION = re.compile(
    r'(?:\b(jump|goto) (\S+)|(?:xt target "|# xt_|\b)(accept|return|dnat|redirect)\b.*)$', re.IGNORECASE
)
_PROTOCOLS = {"6": "tcp", "17": "udp", "1": "icmp", "58": "icmp", "ipv6-icmp": "icmp", "icmpv6": "icmp"}
_IDLE = re.compile(
    r'comment "[^"]*"|xt match "comment"|\bcounter\b(?: packets \d+ bytes \d+)?|\blog\b(?: prefix "[^"]*")?'
)
_BASE_CHAIN = re.compile(r"(?m)^\s*type (\w+) hook (\w+)")
_VERDICT_MAP = re.compile(r"(.*) vmap \{(.*)\}")
_NOT_TRACKED = re.compile(r'\bnotrack\b|target "?CT\b', re.IGNORECASE)
_TO_PROXY = re.compile(r'(?:\b(jump|goto) (\S+)|(?:xt target "|# xt_|\b)(accept|return|tproxy)\b.*)$', re.IGNORECASE)
_NEW_PORT = re.compile(r"(?:\b(?:dnat|redirect) (?:ip6? )?to \S*:|--to-destination \S*:|REDIRECT --to-ports )(\d+)\b")
_UNKNOWN_NEW_PORT = re.compile(r'(?:xt target "|# xt_)(?:DNAT|REDIRECT)|\b(?:dnat|redirect) .*\bmap\b')
_MASKED_MARK = re.compile(r"meta mark & (0x\w+) (?:== |(!= ))(0x\w+)")
_MARKING = re.compile(r"(?:\b(?:meta|ct) mark set|xt target|# xt_|\b(?:CONN)?MARK\b|$).*")
_NEW_MARK = re.compile(r".*(?:mark set|[|^]|\bx?or|--set-x?mark|--or-mark) (0x[0-9a-f]+)")
_UNLISTED_SET = "@"
_OPERATORS = ("&", "|", "^", "==", "<", "<=", ">", ">=")
_DHCP_CLIENT_PORTS = {"68", "546"}
_OPTIONS = {
    "-i": "iifname",
    "-o": "oifname",
    "-s": "ip saddr",
    "-d": "ip daddr",
    "-p": "meta l4proto",
    "--dport": "th dport",
    "--dports": "th dport",
    "--sport": "th sport",
    "--rt-type": "rt type",
    "--ctstate": "ct state",
    "--state": "ct state",
    "--mark": "meta mark",
    "--dst-type": "fib daddr type",
}


@dataclass(frozen=True, kw_only=True)
class Chain:
    rules: tuple[tuple[str, str], ...]
    """Each rule as a pair: its text in nft's syntax, which is evaluated, and its original text, which reports quote."""
    hook: str | None = None
    is_nat: bool = False
    drops_the_rest: bool = False


@dataclass(frozen=True, kw_only=True)
class Table:
    name: str
    versions: tuple[int, ...]
    chains: Mapping[str, Chain]


@dataclass(frozen=True, kw_only=True)
class FirstPacket:
    """An ordinary program's packet: it is not DHCP, and has no routing header. A field that is None may have any
    value."""

    version: int
    arrives_by: str | None
    leaves_by: str | None = None
    source: IPAddress | None = None
    destination: IPAddress | None = None
    is_for_server: bool = False
    is_own: bool = False
    """Whether this machine sends the packet itself."""
    mark: int | None = None
    state: str = "new"
    is_answer: bool = False
    """Whether it is the first packet back on a forwarded connection."""
    protocol: str
    port: int | None


class _Fate(NamedTuple):
    verdict: str
    rule: str


def dropped_by(tables: Iterable[Table], packet: FirstPacket) -> str | None:
    """Return the rule or policy that drops the packet, if it is sure to be dropped."""
    tables = list(tables)
    # The filters see a packet as NAT has left it, such as one for a port that Docker publishes.
    if not packet.is_own and (redirected_by(tables, packet) or _may_come_by_another_port(tables, packet)):
        return None
    return next((drops[-1] for drops in _drops_of_each_chain(tables, packet) if all(drops)), None)


def either_way_dropped_by(tables: Sequence[Table], packet: FirstPacket) -> str | None:
    """Like `dropped_by`, but for a forwarded packet it also follows the answer."""
    if (rule := dropped_by(tables, packet)) or packet.is_for_server or redirected_by(tables, packet):
        return rule
    answer = replace(packet, arrives_by=packet.leaves_by, leaves_by=packet.arrives_by, port=None, is_answer=True)
    answer = replace(answer, source=packet.destination, destination=packet.source, state="established", mark=None)
    return next((f"{x[-1]} (for the answers)" for x in _drops_of_each_chain(tables, answer) if all(x)), None)


def redirected_by(tables: Iterable[Table], packet: FirstPacket) -> str | None:
    """Return a rule that may give an arriving packet another destination, or hand it to a transparent proxy."""
    tables = list(tables)
    bases = _base_chains(tables, packet, ("prerouting",))
    fates = (fate for table, name, _ in bases for fate in _fates(table, name, packet, _TO_PROXY))
    to_proxy = next((fate.rule for fate in fates if fate.verdict == "tproxy"), None)
    return to_proxy or next(readdressed_by(tables, packet), None)


def readdressed_by(tables: Iterable[Table], packet: FirstPacket) -> Iterator[str]:
    """Yield each NAT rule that may give an arriving packet another destination."""
    return _nat_rules(tables, packet, "prerouting", ("dnat", "redirect"), _NEW_DESTINATION)


def _may_come_by_another_port(tables: Iterable[Table], packet: FirstPacket) -> bool:
    """Return whether NAT may bring datagrams to this port from another, which clients can call in its place."""
    if not (packet.is_for_server and packet.protocol == "udp"):
        return False
    rules = (rule for _, rule in _all_rules(tables, packet.version) if "udp" in rule or "tcp" not in rule)
    return any(str(packet.port) in _NEW_PORT.findall(rule) or _UNKNOWN_NEW_PORT.search(rule) for rule in rules)


def may_be_dropped(tables: Iterable[Table], packet: FirstPacket) -> bool:
    return any(map(any, _drops_of_each_chain(tables, packet)))


def _drops_of_each_chain(tables: Iterable[Table], packet: FirstPacket) -> Iterator[list[str | None]]:
    """Yield a list for each filter chain that the packet meets, with one item for each fate that it may have there.

    The item is the rule or policy that drops the packet, or None if the packet passes.
    """
    tables = list(tables)
    packets = list(_as_tracked(tables, packet))
    # Before routing, NAT may not yet have given an answer the client's address.
    forward_hooks = ("forward",) if packet.is_answer else ("prerouting", "forward", "postrouting")
    hooks = ("prerouting", "input") if packet.is_for_server else forward_hooks
    own_hooks = "output", "postrouting", "egress"
    for table, name, chain in _base_chains(tables, packet, own_hooks if packet.is_own else hooks):
        if not chain.is_nat:
            policy = {"return": f"{table.name} {name}: policy drop"} if chain.drops_the_rest else {}
            # A chain of these hooks may come after NAT, which hides the source.
            is_late = chain.hook in ("postrouting", "egress") and translated_by(tables, packet)
            forms = [replace(each, source=None) for each in packets] if is_late else packets
            fates = (fate for each in forms for fate in _fates(table, name, each))
            drops = [x.rule if x.verdict in ("drop", "reject") else policy.get(x.verdict) for x in fates]
            # An egress chain sees only some links, so the packet may never meet it.
            yield [*drops, None] if chain.hook == "egress" else drops


def _as_tracked(tables: Iterable[Table], packet: FirstPacket) -> Iterator[FirstPacket]:
    """Yield the packet in each form that connection tracking may give it."""
    rules = [rule for _, rule in _all_rules(tables, packet.version)]
    yield packet
    if any(map(_NOT_TRACKED.search, rules)):
        yield replace(packet, state="untracked")


def translated_by(tables: Iterable[Table], packet: FirstPacket) -> str | None:
    """Return a rule that may give the packet another source address."""
    return next(_nat_rules(tables, packet, "postrouting", ("masquerade", "snat"), _VERDICT), None)


def is_surely_translated(tables: Iterable[Table], packet: FirstPacket) -> bool:
    bases = (x for x in _base_chains(tables, packet, ("postrouting",)) if x[2].is_nat)
    return any({x.verdict for x in _fates(table, name, packet)} <= {"masquerade", "snat"} for table, name, _ in bases)


def _nat_rules(
    tables: Iterable[Table], packet: FirstPacket, hook: str, wanted: tuple[str, ...], verdicts: re.Pattern[str]
) -> Iterator[str]:
    bases = _base_chains(tables, packet, (hook,))
    fates = (fate for table, name, chain in bases if chain.is_nat for fate in _fates(table, name, packet, verdicts))
    return (fate.rule for fate in fates if fate.verdict in wanted)


def may_be_marked(tables: Sequence[Table], marking: Collection[str], packet: FirstPacket) -> bool:
    """Return whether a packet that comes without a mark may get to one of the `marking` rules, and meet it."""
    # A bridge's table has no IP version, and its rules name the bridge's ports. An unlisted map may jump anywhere.
    is_bridged = any(rule.startswith(f"{x.name} ") for x in tables if not x.versions for rule in marking)
    rules = (rule for each in _ways_to_marks(tables, marking, packet) for rule in each)
    return is_bridged or any(rule in marking or "vmap @" in rule for rule in rules)


def sure_mark(tables: Sequence[Table], marking: Collection[str], packet: FirstPacket) -> int | None:
    """Return the mark that such a packet is sure to be given on its way, if there is one."""
    sure = (rules[0] for rules in _ways_to_marks(tables, marking, packet) if len(rules) == 1 and rules[0] in marking)
    return next((int(found[1], 0) for found in map(_NEW_MARK.match, sure) if found), None)


def _ways_to_marks(tables: Sequence[Table], marking: Collection[str], packet: FirstPacket) -> Iterator[list[str]]:
    """Yield for each base chain the rules at which the packet may be marked, or leave it."""
    marking = set(marking)
    for table in (x for x in tables if any(rule.startswith(f"{x.name} ") for rule in marking)):
        chains = {}
        for name, chain in table.chains.items():  # each such rule becomes a drop, so that it is among the fates
            rules = (
                (_MARKING.sub(" drop", words, count=1) if f"{table.name} {name}: {rule}" in marking else words, rule)
                for words, rule in chain.rules
            )
            chains[name] = replace(chain, rules=tuple(rules))
        for name in (name for name, chain in chains.items() if chain.hook and packet.version in table.versions):
            yield [x.rule for x in _fates(replace(table, chains=chains), name, replace(packet, mark=0))]


def destinations_of(rule: str) -> list[IPNetwork] | None:
    """Return the ranges to which a rule of nft or iptables is limited, or None if it may apply to any address."""
    if found := re.search(r"(?:\bip6? daddr|(?<!! )(?<!\S)-d) (\{[^}]*\}|\S+)", re.sub(r'"[^"]*"', "", rule)):
        with suppress(ValueError):  # a negation, a named set, or a part of a concatenation
            return [ip_network(value.strip(), strict=False) for value in found[1].strip("{}").split(",")]
    return None


def named_ranges(tables: Iterable[Table], version: int, end: str) -> Iterator[IPNetwork]:
    """Yield each range that some rule matches at this end of a packet, which is `saddr` or `daddr`."""
    for words, _ in _all_rules(tables, version):
        for text in (found[3] for found in _MATCH.finditer(words) if found[1].endswith(end)):
            for value in re.split("[,-]", text.strip("{}")):
                with suppress(ValueError):  # a named set, which is never sure to match or to miss
                    yield ip_network(value.strip(), strict=False)


def _all_rules(tables: Iterable[Table], version: int) -> Iterator[tuple[str, str]]:
    return (rule for x in tables if version in x.versions for chain in x.chains.values() for rule in chain.rules)


def _base_chains(
    tables: Iterable[Table], packet: FirstPacket, hooks: tuple[str, ...]
) -> Iterator[tuple[Table, str, Chain]]:
    for table in (each for each in tables if packet.version in each.versions):
        yield from ((table, name, chain) for name, chain in table.chains.items() if chain.hook in hooks)


def _fates(table: Table, first: str, packet: FirstPacket, verdicts: re.Pattern[str] = _VERDICT) -> list[_Fate]:
    """Return all that may become of the packet in a chain. The kernel loads no chains that jump in a circle."""

    @cache
    def walk(name: str) -> list[_Fate]:
        fates = []
        for words, rule in table.chains[name].rules if name in table.chains else ():
            if not (verdict := verdicts.search(words)):
                continue
            if (matches := _matches(words[: verdict.start()], packet)) is False:
                continue
            results = walk(verdict[2]) if verdict[1] else [_Fate(verdict[3].lower(), f"{table.name} {name}: {rule}")]
            ending = [fate for fate in results if fate.verdict != "return" or verdict[1] != "jump"]
            fates += ending
            if matches and ending == results:
                return list(dict.fromkeys(fates))
        return list(dict.fromkeys([*fates, _Fate("return", "")]))

    return walk(first)


def _matches(words: str, packet: FirstPacket) -> bool | None:
    """Return whether the packet meets all of a rule's conditions, or None if that is not known."""
    results = []
    for found in _MATCH.finditer(words):
        key, negated, value = found.groups()
        before, after = words[: found.start()], words[found.end() :]
        is_compound = value in (".", *_OPERATORS) or before.endswith(" . ") or after.startswith(" | ")
        results.append(_holds(key, bool(negated), _UNLISTED_SET if is_compound else value, packet))
    if False in results:
        return False
    return None if None in results or _MATCH.sub("", words).strip() else True


def _holds(key: str, negated: bool, text: str, packet: FirstPacket) -> bool | None:
    protocol = key.split()[0].removesuffix("v6")
    if protocol in ("tcp", "udp", "icmp") and protocol != packet.protocol:
        return False
    if key.split()[0] == ("ip6" if packet.version == 4 else "ip"):  # even a negated match needs its own family
        return False
    values = [value.strip(' "') for value in text.strip("{}").split(",")]
    with suppress(ValueError):  # the value is a range of addresses, or a service's name
        if not text.startswith(_UNLISTED_SET) and (found := _has_value(key, values, packet)) is not None:
            return found != negated
    return None


def _has_value(key: str, values: list[str], packet: FirstPacket) -> bool | None:
    if key[1:3] == "if":
        link = packet.arrives_by if key[0] == "i" else packet.leaves_by
        return None if link is None else any(fnmatchcase(link, value) for value in values)
    if key.endswith("addr"):
        address = packet.source if key.endswith("saddr") else packet.destination
        return None if address is None else any(address in ip_network(value, strict=False) for value in values)
    if key == "ct status" and packet.is_answer:
        return None
    if key == "meta mark":
        masked = (value.partition("/") for value in values)
        mark = packet.mark
        return None if mark is None else any(int(x, 0) == mark & int(mask or "-1", 0) for x, _, mask in masked)
    if key == "rt type" or (key.endswith("sport") and {*values} <= _DHCP_CLIENT_PORTS):
        return False
    if key.endswith("dport"):
        if packet.port is None:
            return None
        return any(int(value.split("-")[0]) <= packet.port <= int(value.split("-")[-1]) for value in values)
    known = {
        "ct state": packet.state,
        "ct status": "none",
        "ct direction": "reply" if packet.is_answer else "original",
        "meta nfproto": f"ipv{packet.version}",
        "fib daddr type": "local" if packet.is_for_server else "unicast",
    } | dict.fromkeys(("meta l4proto", "ip protocol", "ip6 nexthdr"), packet.protocol)
    return known[key] in (_PROTOCOLS.get(value, value.lower()) for value in values) if key in known else None


def nft_chain(body: str) -> Chain:
    """Read the text between a chain's braces."""
    base = _BASE_CHAIN.search(body)
    lines = (line.strip() for line in body.splitlines() if not _BASE_CHAIN.match(line))
    rules = tuple(_rules(lines))
    is_nat = bool(base and base[1] == "nat")
    return Chain(rules=rules, hook=base[2] if base else None, is_nat=is_nat, drops_the_rest="policy drop;" in body)


def _rules(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each rule as an item of `Chain.rules`. A rule in an anonymous chain gets the condition `unknown`, because
    the packet may or may not reach it."""
    depth = 0
    for line in lines:
        words = _MASKED_MARK.sub(r"meta mark \2\3/\1", _IDLE.sub("", line)).strip()
        if words.endswith("{"):
            depth += 1
            words = "return" if words.endswith("goto {") else ""
        elif words.startswith("}"):
            depth -= 1
        yield from ((f"unknown {each}" if depth else each, line) for each in _without_map(words))


def _without_map(words: str) -> list[str]:
    """Return a rule for each element of a verdict map. A map that is not listed may drop or accept anything."""
    if found := _VERDICT_MAP.match(words):
        return [f"{found[1]} {element.strip().replace(' : ', ' ')}" for element in found[2].split(",")]
    return ["unknown drop", "unknown accept"] if re.search(r"\b(vmap|queue)\b", words) else [words]


def iptables_tables(text: str, version: int) -> Iterator[Table]:
    """Read what iptables-save prints."""
    for name, body in re.findall(r"(?ms)^\*(\w+)$(.*?)^COMMIT", text):
        policies = dict(re.findall(r"(?m)^:(\S+) (\S+)", body))
        rules: dict[str, list[tuple[str, str]]] = {chain: [] for chain in policies}
        for chain, rule in re.findall(r"(?m)^-A (\S+) (.*)", body):
            rules.setdefault(chain, []).append((_in_nft_words(rule, policies, version), rule))
        chains = {
            chain: Chain(
                rules=tuple(rules[chain]),
                hook=None if policy == "-" else chain.lower(),
                is_nat=name == "nat",
                drops_the_rest=policy == "DROP",
            )
            for chain, policy in policies.items()
        }
        yield Table(name=f"{'ip6tables' if version == 6 else 'iptables'} {name}", versions=(version,), chains=chains)


def _in_nft_words(rule: str, chains: Mapping[str, str], version: int) -> str:
    words, negation = [], ""
    tokens = iter(shlex.split(rule))
    for token in tokens:
        if token in ("-j", "-g"):
            target = next(tokens)
            jump = "jump" if token == "-j" else "goto"
            words.append(f"{jump} {target}" if target in chains else target.replace("NFQUEUE", "unknown accept"))
            break
        if token in ("-m", "--comment"):
            next(tokens)
        elif token in _OPTIONS:
            value = next(tokens).replace("+", "*")
            key = _OPTIONS[token].replace("ip ", "ip6 ") if version == 6 else _OPTIONS[token]
            words.append(f"{key} {negation}{value.replace(':', '-') if 'port' in token else value}")
        elif token != "!":
            words.append("unknown")
        negation = "!= " if token == "!" else ""
    return " ".join(words)
