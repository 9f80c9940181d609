"""One form for the rules of nftables, iptables and policy routing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from socket import AF_INET, AF_INET6, inet_pton
from typing import Literal, NamedTuple, TypeAlias

Field = Literal[
    "link", "in_link", "state", "reply", "dnat", "snat", "socket", "mark", "ct_mark", "next_ct_mark", "user", "group",
    "protocol", "hops", "flags", "icmp_type", "icmp_code", "port", "source_port", "source", "destination",
]  # fmt: skip
"""Of a packet. `link` is the one that it leaves by, and `socket` says whether a program's socket sent it."""
Span: TypeAlias = tuple[int, int]
"""The first and the last number."""

STATES = {"invalid": 1, "established": 2, "related": 4, "new": 8, "untracked": 64}
NAME_BYTES = 15
TCP, UDP = 6, 17
ICMP = {4: 1, 6: 58}


class Unreadable(Exception):
    """The firewall as a whole cannot be analysed: a listing is damaged, or it is past a limit."""


class NotUnderstood(Exception):
    """One part of a rule, which then becomes `Unknown` or `Anything`."""


MISREAD = (NotUnderstood, ValueError, LookupError, TypeError, AttributeError, OSError)
"""What reading a part of a rule raises when a tool lists it in a shape that is new to us."""


class Read(NamedTuple):
    """The value `field & mask ^ xor`."""

    field: Field
    mask: int = -1
    xor: int = 0
    original: bool = False
    """As it was before any rule rewrote it."""


@dataclass(frozen=True, eq=False)
class Among:
    """The values lie in the spans of one of the rows."""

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
    """The field becomes the exclusive or of `value` and the `reads`. With no value it may become anything."""

    field: Field
    value: int | None
    reads: tuple[Read, ...] = ()


@dataclass(frozen=True)
class Translate:
    """NAT. It ends the chain. Of each span the kernel may choose any value."""

    side: Literal["source", "destination"]
    address: Span | Literal["own"] | None
    port: Span | None = None


@dataclass(frozen=True)
class Choose:
    """A map. The conditions exclude each other, and a packet that meets none goes on to the next rule."""

    branches: tuple[tuple[Condition, tuple["Step", ...]], ...]


@dataclass(frozen=True)
class Anything:
    """A statement that is not understood. It may drop the packet, or send it out whatever the other rules say."""


Step: TypeAlias = Condition | Decide | Jump | Write | Translate | Choose | Anything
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
    """The policy, quoted."""
    applies: Condition = ALWAYS


def among(key: Field | Read, *values: int | Span) -> Among:
    read = key if isinstance(key, Read) else Read(key)
    return Among((read,), tuple(((each, each) if isinstance(each, int) else each,) for each in values))


def all_of(*conditions: Condition) -> AllOf:
    return AllOf(conditions)


def any_of(*conditions: Condition) -> AnyOf:
    return AnyOf(conditions)


def in_state(*names: str) -> Among:
    return among("state", *(STATES[name] for name in names))


def in_networks(field: Field, networks: Iterable[str]) -> Condition:
    """Each is an address or a network, of either family."""
    spans: dict[int, list[Span]] = {4: [], 6: []}
    for network in networks:
        spans[6 if ":" in network else 4].append(address_span(network))
    return AnyOf(tuple(all_of(Family(version), among(field, *found)) for version, found in spans.items()))


def named(field: Field, *names: str) -> Among:
    return among(field, *map(name_span, names))


def address_span(text: str) -> Span:
    """Of `ADDRESS`, `ADDRESS/LENGTH` or `FIRST-LAST`."""
    if "/" in text:
        network = ip_network(text, strict=False)
        return int(network.network_address), int(network.broadcast_address)
    first, _, last = text.partition("-")
    number = int.from_bytes(inet_pton(AF_INET6 if ":" in first else AF_INET, first))
    return number, address_span(last)[0] if last else number


def name_span(name: str) -> Span:
    """A link's name as a number. One that ends in `*` stands for all that begin so."""
    stem = name.removesuffix("*").encode(errors="surrogateescape")[:NAME_BYTES]
    filler = b"\xff" if name.endswith("*") else b"\0"
    return int.from_bytes(stem.ljust(NAME_BYTES, b"\0")), int.from_bytes(stem.ljust(NAME_BYTES, filler))


TRACKED = in_state("new", "established", "related")
HAS_SOCKET = among("socket", 1)
WITH_PORTS = among("protocol", TCP, UDP, 33, 132, 136)
"""Also DCCP, SCTP and UDP-Lite."""
