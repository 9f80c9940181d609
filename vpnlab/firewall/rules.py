"""The one form into which the rules of nftables, iptables and policy routing are read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from socket import AF_INET, AF_INET6, inet_pton
from typing import Literal, NamedTuple, TypeAlias

Field = Literal[
    "fragment", "link", "in_link", "state", "reply", "repeat", "dnat", "snat", "helper", "socket", "foreign", "expired",
    "past", "on_uplink", "tag", "label", "unnoted", "mark", "ct_mark", "next_mark", "user", "group", "next_header",
    "protocol", "tos", "hops", "flags", "port", "source_port", "source", "destination",
]  # fmt: skip
"""What can be known about a packet. The order is that of the variables in the decision diagrams.

fragment     It has no transport header, like the later fragments of a large packet.
link         The link that it leaves by. `in_link` is the one that it arrived by.
reply        The other end began its connection.
repeat       It is not the first packet of its connection.
dnat, snat   NAT has changed that side of its connection.
helper, tos  Only the fact that a rule has set a connection helper, or the type of service, is followed.
socket       A program's socket sent it, and not the kernel.
foreign      The device sent it from an address that is not its own.
expired      It is sent after the elements of sets that have a timeout have expired.
past         It is an earlier packet, from when the device had other links or addresses. Only its connection remains.
on_uplink    It is an Ethernet frame that a guest sends straight onto the uplink.
tag          A VLAN tag hides its headers from the chains of links and bridges.
label        Its sender has told Linux a `meta protocol` that is not its frame's type, which hides its headers too.
unnoted      It is such a guest's, and the sets that `lo` fills hold only flows that may leave anyway.
next_mark    A spare field, in which the analysis holds the mark that a later packet will have.
next_header  The first IPv6 extension header, or `NO_EXTENSION`, in which case rules read the protocol here.
flags        TCP's flags.
source_port  The first two bytes of the transport header, which for ICMP are the type and the code.
"""
Span: TypeAlias = tuple[int, int]
"""The first and the last number of a range."""

STATES = {"invalid": 1, "established": 2, "related": 4, "new": 8, "untracked": 64}
NAME_BYTES = 16
TCP, UDP = 6, 17
ICMP = {4: 1, 6: 58}
NO_EXTENSION, FRAGMENT_HEADER, AUTHENTICATION_HEADER = 255, 44, 51
EXTENSION_HEADERS = 0, 43, 44, 51, 60
TAGS = 0x8100, 0x88A8


class Unreadable(Exception):
    """The firewall as a whole cannot be analysed, because a listing is damaged or the rules are past a limit."""


class NotUnderstood(Exception):
    """One part of a rule is not understood. It then becomes `Unknown` or `Anything`."""


MISREAD = (NotUnderstood, ValueError, LookupError, TypeError, AttributeError, OSError)
"""The errors that reading a part of a rule raises when that part has a shape that is new to us."""


class Read(NamedTuple):
    """The value `field & mask ^ xor`."""

    field: Field
    mask: int = -1
    xor: int = 0
    original: bool = False
    """The field is read as it was before any rule rewrote it."""


@dataclass(frozen=True, eq=False)
class Among:
    """A condition that holds if, in at least one of the rows, each key's value lies in that key's span."""

    keys: tuple[Read, ...]
    rows: tuple[tuple[Span, ...], ...]


@dataclass(frozen=True)
class Family:
    version: int


@dataclass(frozen=True)
class AddressType:
    field: Field
    types: tuple[str, ...]


@dataclass(frozen=True)
class Not:
    condition: "Condition"


@dataclass(frozen=True)
class AllOf:
    conditions: tuple["Condition", ...]


@dataclass(frozen=True)
class AnyOf:
    conditions: tuple["Condition", ...]


@dataclass(frozen=True)
class Unknown:
    """A match that may be true or false."""

    usually: bool | None = None
    """The match's likely result for the lab's packet. That guides the choice of examples, and proves nothing."""
    about: str = ""
    """What is not known, for the reports. If this is empty, they quote the rule."""
    is_shared: bool = False
    """Whether all tests with the same `about` have the same result for one packet."""


Condition: TypeAlias = Among | Family | AddressType | Not | AllOf | AnyOf | Unknown


@dataclass(frozen=True)
class Decide:
    verdict: Literal["accept", "drop", "return"]


@dataclass(frozen=True)
class Jump:
    chain: str
    comes_back: bool = True


@dataclass(frozen=True)
class Write:
    """A step that sets the field to the XOR of `value` and the `reads`. If `value` is None, it may become anything."""

    field: Field
    value: int | None
    reads: tuple[Read, ...] = ()


@dataclass(frozen=True)
class Translate:
    """NAT, which ends the chain. The kernel may choose any value of each span."""

    side: Literal["source", "destination"]
    address: Span | Literal["own"] | None
    port: Span | Literal["any"] | None = None
    """With `any` the rule names no port. The kernel then gives no privileged one to a packet that had none."""


@dataclass(frozen=True)
class Choose:
    """A map. A packet takes any one branch whose condition it meets. If it meets none, it goes on to the next rule."""

    branches: tuple[tuple[Condition, tuple["Step", ...]], ...]


@dataclass(frozen=True)
class Anything:
    """A statement that is not understood. It may change all of the packet, copy it, end the rule or give a verdict."""

    skips_routing: bool = False
    """It may also hand a packet straight to a link, so that not even the chains of postrouting see it."""


@dataclass(frozen=True)
class Copy:
    """The packet goes on, and a copy of it may get to `lo`. At the egress of `lo`, a set notes the packet."""


Step: TypeAlias = Condition | Decide | Jump | Write | Translate | Choose | Anything | Copy
ACCEPT, DROP, RETURN = Decide("accept"), Decide("drop"), Decide("return")
ALWAYS, NEVER = AllOf(()), AnyOf(())


@dataclass(frozen=True, eq=False)
class Rule:
    quote: str
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseChain:
    name: str
    table: Mapping[str, list[Rule]]
    """The rules of each chain in its table."""
    versions: tuple[int, ...]
    hook: str
    priority: int
    kind: str
    """`filter`, `route` or `nat`."""
    accepts: bool
    policy: str
    """The policy, as reports quote it."""
    applies: Condition = ALWAYS
    looks_behind_ah: bool = False
    """Whether the chain finds the protocol behind an authentication header, as those of ip6tables-legacy do.

    To nftables, that header is the protocol.
    """
    on_bridge: "BaseChain | None" = None
    """For a chain of the family `bridge`, the chain as it acts on a frame that is known to cross a bridge."""


def steps_under(chain: BaseChain) -> Iterator[tuple[Rule, Step]]:
    """Yield each step that is no condition, with its rule, for the chain and all chains that it can jump to."""
    seen, names = {chain.name}, [chain.name]
    while names:
        for rule in chain.table.get(names.pop(), ()):
            for step in actions(rule.steps):
                yield rule, step
                if isinstance(step, Jump) and step.chain not in seen:
                    seen.add(step.chain)
                    names.append(step.chain)


def actions(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps that are no conditions, also from the branches of a map."""
    for step in steps:
        if isinstance(step, Choose):
            yield from actions(each for _, then in step.branches for each in then)
        elif not isinstance(step, Condition):
            yield step


def among(key: Field | Literal["icmp_type", "icmp_code"] | Read, *values: int | Span) -> Among:
    spans = [(each, each) if isinstance(each, int) else each for each in values]
    if key == "icmp_type":
        return among("source_port", *((first << 8, last << 8 | 0xFF) for first, last in spans))
    if key == "icmp_code":
        return among(Read("source_port", 0xFF), *spans)
    return Among((key if isinstance(key, Read) else Read(key),), tuple(zip(spans)))


def all_of(*conditions: Condition) -> AllOf:
    return AllOf(conditions)


def any_of(*conditions: Condition) -> AnyOf:
    return AnyOf(conditions)


def exact_if(premise: Condition, condition: Condition) -> Condition:
    """Return the condition for the packets that meet the premise, and an unknown one for the others."""
    return any_of(all_of(premise, condition), all_of(Not(premise), Unknown()))


def in_state(*names: str) -> Among:
    return among("state", *(STATES[name] for name in names))


def in_networks(field: Field | Read, networks: Iterable[str]) -> Condition:
    """Return the condition that the field is in one of the networks: addresses, prefixes or ranges of either family."""
    spans: dict[int, list[Span]] = {4: [], 6: []}
    for network in networks:
        spans[6 if ":" in network else 4].append(address_span(network))
    return AnyOf(tuple(all_of(Family(version), among(field, *found)) for version, found in spans.items()))


def of_types(field: Field, *types: str) -> Condition:
    """Return the condition that an address has one of these types, such as `local` or `broadcast`.

    It is unknown where the type may differ from today's: another network has other broadcast addresses, and the device
    may have had other addresses in the past.
    """
    now: Condition = AddressType(field, types)
    if ("local" in types) != ("unicast" in types):
        was_own = all_of(among("past", 1), Unknown(False, "which addresses the device has had"))
        now = any_of(now, was_own) if "local" in types else all_of(now, Not(was_own))
    if field != "destination" or ("broadcast" in types) == ("unicast" in types):
        return now
    differs_elsewhere = all_of(
        in_networks(field, ["1.0.0.0-126.255.255.255", "128.0.0.0-223.255.255.255"]),
        # The smallest network that has broadcasts is a /30.
        any_of(among(Read(field, 0b11), 0b11), AddressType(field, ("broadcast",))),
        Unknown(False, "the broadcast address of another network"),
    )
    return any_of(all_of(now, Not(differs_elsewhere)), all_of(Not(now), differs_elsewhere))


def named(field: Field, *names: str) -> Among:
    return among(field, *map(name_span, names))


def address_span(text: str) -> Span:
    """Read `ADDRESS`, `ADDRESS/LENGTH` or `FIRST-LAST`."""
    if "/" in text:
        network = ip_network(text, strict=False)
        return int(network.network_address), int(network.broadcast_address)
    first, _, last = text.partition("-")
    number = int.from_bytes(inet_pton(AF_INET6 if ":" in first else AF_INET, first))
    return number, address_span(last)[0] if last else number


def name_span(name: str, wildcard: str | None = "*") -> Span:
    """Return a link's name as a number. A name that ends in the wildcard stands for all names that begin so."""
    stem, filler = (name[:-1], b"\xff") if wildcard and name.endswith(wildcard) else (name, b"\0")
    start = stem.encode(errors="surrogateescape")[:NAME_BYTES]
    return int.from_bytes(start.ljust(NAME_BYTES, b"\0")), int.from_bytes(start.ljust(NAME_BYTES, filler))


def changing_set(name: str, now: Condition, lasting: Condition) -> Condition:
    """Return the membership test for a set whose contents can change, and so may be anything.

    `now` tests for its current elements, and `lasting` for those of them that have no timeout.
    """
    listed = any_of(all_of(among("expired", 0), now), lasting) if lasting is not now else now
    return any_of(all_of(listed, Unknown(True, about := f"what the set {name} will hold")), Unknown(False, about))


TRACKED = in_state("new", "established", "related")
IS_ERROR = all_of(
    in_state("related"),
    any_of(
        *(all_of(Family(version), among("protocol", number)) for version, number in ICMP.items()),
        all_of(among("protocol", TCP), among(Read("flags", 0x4), 0x4)),
    ),
)
"""An ICMP error or a reset about a connection. Any other related packet begins a connection that a helper expects."""
HAS_SOCKET = among("socket", 1)
HAS_TRANSPORT_HEADER = among("fragment", 0)
WITH_PORTS = among("protocol", TCP, UDP, 33, 132, 136)
"""The protocols that have ports: TCP, UDP, DCCP, SCTP and UDP-Lite."""
PORTS_FOR_NAT = any_of(
    among("protocol", TCP, UDP), all_of(WITH_PORTS, Unknown(True, "whether NAT knows this protocol", is_shared=True))
)
