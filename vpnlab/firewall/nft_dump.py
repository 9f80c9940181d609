"""The rules of nftables as the kernel holds and runs them, and how they are taken from its netlink messages.

nft's own listings are a translation back from this form, and lose things on the way: nft hides the tests that it added
itself, and lists two comparisons where it loaded one. This form is also the same for every version of nft.
"""

import struct
from collections.abc import Iterator

from msgspec import Struct, field

DORMANT = 0x1
CONSTANT, INTERVAL, TIMEOUT, FILLED_BY_RULES = 0x2, 0x4, 0x10, 0x20
INTERVAL_END, CATCH_ALL = 0x1, 0x2
FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}

_BINDING = 0x4
_ALL_PORTS = struct.pack("HH", 0, 65535)
_HEAD = struct.Struct("HH")
_WITHOUT_DATA = ("counter", "log")
"""The expressions whose data are left out, because those are counts and the user's own text."""
_OF_IPTABLES = ("match", "target")


class Element(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One element of a set or map. All its bytes are in hex."""

    key: str
    last: str = ""
    """The end of a range of concatenated keys."""
    flags: int = 0
    data: str = ""
    """What a map gives for the key, as netlink attributes."""
    expires: bool = False
    conditional: bool = False
    """Whether the element has a limit or a quota of its own."""
    timeout_ms: int = 0
    """How long it was to stay when it was added. This may be 0 if it has the timeout of its set."""


class Set(Struct, omit_defaults=True):
    flags: int
    key_bytes: int
    field_bytes: list[int] = []
    """The length of each part of a concatenated key."""
    object_type: int = 0
    timeout_ms: int = 0
    elements: list[Element] = []


class Chain(Struct, omit_defaults=True):
    is_anonymous: bool = False
    hook: int | None = None
    priority: int = 0
    kind: str = ""
    accepts: bool = True
    devices: list[str] = []
    device_prefixes: list[str] = []
    rules: list[tuple[int, list[int]]] = []
    """The handle of each rule, and the positions of its expressions in `Dump.expressions`."""


class Table(Struct):
    family: str
    name: str
    flags: int
    chains: dict[str, Chain] = {}
    sets: dict[str, Set] = {}


class Dump(Struct):
    links: dict[int, str]
    """The name of each link by its index."""
    highest_index: int = 0
    """The highest index that the lab has seen a link have, which may be gone by now."""
    tables: list[Table] = []
    expressions: list[tuple[str, str]] = field(default_factory=list)
    """The name of each distinct expression, and its attributes in hex. An iptables extension has only its name."""


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        size, number = _HEAD.unpack_from(data, at)
        if size < _HEAD.size:
            raise ValueError("a netlink attribute is too short")
        yield number & 0x3FFF, data[at + _HEAD.size : at + size]
        at += size + 3 & ~3


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def as_text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def negates_all_ports(match: str, options: bytes) -> bool:
    """Whether the options of an iptables match say `! --sport 0:65535` or the like, which iptables-save omits."""
    if match not in ("tcp", "udp", "udplite"):
        return False
    source, destination, negations = options[:4], options[4:8], options[11 if match == "tcp" else 8]
    return bool(negations & 0x1 and source == _ALL_PORTS) or bool(negations & 0x2 and destination == _ALL_PORTS)


def _hex(data: bytes) -> str:
    """Return the bytes in hex, with spaces so that 32 bytes are not taken for a private key and hidden."""
    return data.hex(" ", -16)


class DumpBuilder:
    """Each `add_` method takes the attributes of one message. The numbers are from linux/netfilter/nf_tables.h."""

    def __init__(self, links: dict[int, str]) -> None:
        self.dump = Dump(links)
        self._tables: dict[tuple[int, bytes], Table] = {}
        self._positions: dict[bytes | tuple[str, str], int] = {}

    def add_table(self, family: int, found: dict[int, bytes]) -> None:
        table = Table(FAMILIES.get(family, str(family)), as_text(found[1]), int.from_bytes(found[2]))
        self._tables[family, found[1]] = table
        self.dump.tables.append(table)

    def add_chain(self, family: int, found: dict[int, bytes]) -> None:
        chain = self._tables[family, found[1]].chains[as_text(found[3])] = Chain(
            bool(int.from_bytes(found.get(10, b"")) & _BINDING)
        )
        if 4 not in found:
            return
        hook = attributes(found[4])
        chain.hook, chain.priority = int.from_bytes(hook[1]), int.from_bytes(hook[2], signed=True)
        chain.kind, chain.accepts = as_text(found[7]), int.from_bytes(found[5]) != 0
        devices = list(each_attribute(hook[4])) if 4 in hook else [(1, hook[3])] if 3 in hook else []
        chain.devices = [as_text(name) for kind, name in devices if kind == 1]
        chain.device_prefixes = [as_text(name) for kind, name in devices if kind == 2]

    def add_rule(self, family: int, found: dict[int, bytes]) -> None:
        positions = [self._position(each) for _, each in each_attribute(found.get(4, b""))]
        self._tables[family, found[1]].chains[as_text(found[2])].rules.append((int.from_bytes(found[3]), positions))

    def _position(self, raw: bytes) -> int:
        if raw not in self._positions:
            found = attributes(raw)
            name, data = as_text(found[1]), found.get(2, b"")
            if name in _OF_IPTABLES:
                extension, options = as_text(attributes(data)[1]), attributes(data).get(3, b"")
                never_holds = name == "match" and negates_all_ports(extension, options)
                name, data = f"{name} {extension} that never holds" if never_holds else f"{name} {extension}", b""
            elif name in _WITHOUT_DATA:
                data = b"".join(_HEAD.pack(_HEAD.size, number) for number in attributes(data))
            expression = name, _hex(data)
            if expression not in self._positions:
                self._positions[expression] = len(self.dump.expressions)
                self.dump.expressions.append(expression)
            self._positions[raw] = self._positions[expression]
        return self._positions[raw]

    def add_set(self, family: int, found: dict[int, bytes]) -> None:
        parts = attributes(found.get(9, b"")).get(2, b"")
        self._tables[family, found[1]].sets[as_text(found[2])] = Set(
            flags=int.from_bytes(found.get(3, b"")),
            key_bytes=int.from_bytes(found[5]),
            field_bytes=[int.from_bytes(attributes(part)[1]) for _, part in each_attribute(parts)],
            object_type=int.from_bytes(found.get(15, b"")),
            timeout_ms=int.from_bytes(found.get(11, b"")),
        )

    def add_elements(self, family: int, found: dict[int, bytes]) -> None:
        owner = self._tables[family, found[1]].sets[as_text(found[2])]
        key_alone = 2 * _HEAD.size + (owner.key_bytes + 3 & ~3)
        for _, raw in each_attribute(found.get(3, b"")):
            if len(raw) == key_alone and _HEAD.unpack_from(raw) == (key_alone, 1):  # large sets hold only these
                owner.elements.append(Element(_hex(raw[8 : 8 + owner.key_bytes])))
            else:
                owner.elements.append(_element(attributes(raw)))


def _element(found: dict[int, bytes]) -> Element:
    expressions = [found[7]] if 7 in found else [each for _, each in each_attribute(found.get(11, b""))]
    return Element(
        key=_hex(attributes(found.get(1, b"")).get(1, b"")),
        last=_hex(attributes(found.get(10, b"")).get(1, b"")),
        flags=int.from_bytes(found.get(3, b"")),
        data=_hex(found.get(2, b"")),
        expires=5 in found,
        conditional=max(found) > 11 or any(as_text(attributes(each)[1]) != "counter" for each in expressions),
        timeout_ms=int.from_bytes(found.get(4, b"")),
    )
