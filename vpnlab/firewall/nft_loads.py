"""Gives the value that each nftables expression which reads a packet loads into a register."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from vpnlab.firewall.nft_registers import HOST, UNKNOWN, Source, Value, constant, field, loaded
from vpnlab.firewall.rules import (
    ALWAYS,
    EXTENSION_HEADERS,
    HAS_SOCKET,
    HAS_TRANSPORT_HEADER,
    NAME_BYTES,
    NEVER,
    TAGS,
    TCP,
    TRACKED,
    UDP,
    AllOf,
    Condition,
    Family,
    Field,
    Not,
    Read,
    Unknown,
    all_of,
    among,
    any_of,
    in_state,
    name_span,
    named,
    of_types,
)
from vpnlab.firewall.setting import INNER_LINKS

_LINK_HEADER, _NETWORK_HEADER, _TRANSPORT_HEADER = range(3)
FAMILY_NUMBERS = {4: 2, 6: 10}
_OF_FRAMES = {"netdev": 5, "bridge": 7}
"""The families of table that see frames, with their numbers."""
_UNTAGGED, _TRUE_LABEL = among("tag", 0), among("label", 0)
_READABLE = all_of(_UNTAGGED, _TRUE_LABEL)
_ARP = 0x0806
_ETHER_TYPES = {4: 0x0800, 6: 0x86DD}
_ETHER_TYPE_AT, _VLAN_TYPE_AT = 12, 16
_ETHERNET = 1
_ON_UPLINK = among("on_uplink", 1)


class Load(NamedTuple):
    value: Value
    needs: Condition = ALWAYS
    """The condition under which a packet has this field. For any other packet the rule ends here."""


def _unknown(size: int) -> Value:
    return (UNKNOWN,) * size


def _headers(known_if: Condition | None) -> dict[int, Value]:
    def of(name: Field, size: int) -> Value:
        return loaded(Source(size, Read(name), known_if=known_if))

    return {
        4: _unknown(8) + of("hops", 1) + of("protocol", 1) + _unknown(2) + of("source", 4) + of("destination", 4),
        6: _unknown(6) + of("next_header", 1) + of("hops", 1) + of("source", 16) + of("destination", 16),
    }


_HEADERS = _headers(None)
_HEADERS_IN_FRAMES = _headers(_READABLE)
"""In a frame with VLAN tags, nftables may count from a tag. Then `ip daddr` reads the source, or any other bytes.
Under a false label it may take the packet for one of the other family."""
_TRANSPORT = field("source_port", 2) + field("port", 2) + _unknown(9) + field("flags", 1)
_IS_LONG_ENOUGH = all_of(
    HAS_TRANSPORT_HEADER, any_of(all_of(among("protocol", TCP), named("in_link", "")), Unknown(usually=True))
)
"""The packet is long enough for a load beyond the ports. Another host may end a first fragment inside TCP's header."""
HAS_PROTOCOL = Not(all_of(Family(6), Not(HAS_TRANSPORT_HEADER), among("protocol", *EXTENSION_HEADERS)))
"""nftables can find the packet's protocol. It cannot in a later IPv6 fragment that names another extension header."""


def payload(base: int, offset: int, size: int, version: Callable[[], int], table_family: str) -> Load | None:
    if base == _NETWORK_HEADER:
        value = _HEADERS[version()][offset : offset + size]
        load = Load(_HEADERS_IN_FRAMES[version()][offset : offset + size] if table_family in _OF_FRAMES else value)
    elif base == _TRANSPORT_HEADER:
        needs = HAS_TRANSPORT_HEADER if offset + size <= 4 else _IS_LONG_ENOUGH
        load = behind_tag(Load(_TRANSPORT[offset : offset + size], needs), table_family)
    elif (base, size) == (_LINK_HEADER, 2) and offset in (_ETHER_TYPE_AT, _VLAN_TYPE_AT) and table_family in _OF_FRAMES:
        return _ether_type(version(), table_family, inner=offset == _VLAN_TYPE_AT)
    else:
        return None
    return load if len(load.value) == size else None


def behind_tag(load: Load, table_family: str) -> Load:
    """Return the load for the protocol or its header, which nftables does not find behind tags or a false label."""
    return Load(load.value, all_of(_READABLE, load.needs)) if table_family in _OF_FRAMES else load


def of_family(key: str, version: int, table_family: str) -> Load:
    """Load `meta protocol` or `meta nfproto`. In a netdev table the latter is the table's family, not the packet's."""
    if key != "protocol":
        return Load(constant(bytes([_OF_FRAMES.get(table_family, FAMILY_NUMBERS[version])])))
    if table_family not in _OF_FRAMES:
        return Load(constant(_ETHER_TYPES[version].to_bytes(2)))
    return Load(loaded(Source(2, test=partial(_protocol_of_frame, version, table_family))))


def _one_type(types: Sequence[int], about: str, mask: int, value: int) -> Condition:
    """Test a number that is one of the `types`, usually the first. All tests with the same `about` see the same one."""
    first, *others = types
    test = ALWAYS if first & mask == value else NEVER
    if not others or all((each & mask == value) == (test is ALWAYS) for each in others):
        return test
    is_first = Unknown(True, f"whether {about} is {first:#06x}", is_shared=True)
    return any_of(all_of(is_first, test), all_of(Not(is_first), _one_type(others, about, mask, value)))


def _protocol_of_frame(version: int, table_family: str, mask: int, value: int) -> Condition:
    """Test `meta protocol`. With VLAN tags it is that of any of them, or the packet's, as recent kernels skip a tag.

    A false label may be any number. The lab's is ARP's, which every filter must let out.
    """
    types, about = (*TAGS, _ETHER_TYPES[version]), f"the `meta protocol` of its frame in a {table_family} table"
    is_arp = Unknown(True, f"whether {about} is ARP's", is_shared=True)
    return any_of(
        all_of(_READABLE, _one_type(types[-1:], about, mask, value)),
        all_of(Not(_UNTAGGED), _TRUE_LABEL, _one_type(types, about, mask, value)),
        all_of(Not(_TRUE_LABEL), is_arp, _one_type([_ARP], about, mask, value)),
        all_of(Not(_TRUE_LABEL), Not(is_arp), Unknown()),
    )


def _ether_type(version: int, table_family: str, *, inner: bool) -> Load:
    """Load `ether type`. It is that of the packet's family or of a VLAN tag, and so never ARP's.

    No more is known, because the link may have no such header, and a tag that hides nothing shows here too. A bridge
    may add or strip that one. Of a guest on the uplink it is also known that its frame has the header.

    With `inner`, load `vlan type`. Behind a tag it is one of the same numbers, and without a tag it may be any.
    """
    about = f"the `ether type` of its frame in a {table_family} table"

    def test(mask: int, value: int) -> Condition:
        if not any(each & mask == value for each in (_ETHER_TYPES[version], *TAGS)):
            return NEVER
        return any_of(
            all_of(_UNTAGGED, _one_type((_ETHER_TYPES[version], *TAGS), about, mask, value)),
            all_of(Not(_UNTAGGED), _one_type(TAGS, about, mask, value)),
        )

    def test_inner(mask: int, value: int) -> Condition:
        behind = _one_type((_ETHER_TYPES[version], *TAGS), f"what follows {about}", mask, value)
        has_none = test(0xFFFF, _ETHER_TYPES[version])
        return any_of(all_of(Not(has_none), behind), all_of(has_none, Unknown()))

    return Load(loaded(Source(2, test=test_inner if inner else test)), any_of(_ON_UPLINK, Unknown(usually=True)))


def _link_type(mask: int, value: int) -> Condition:
    """Test `meta iiftype`, which nft puts before a match on the Ethernet header."""
    return any_of(_ON_UPLINK, Unknown(usually=True)) if (mask, value) == (0xFFFF, _ETHERNET) else Unknown()


def _link_kind(mask: int, value: int) -> Condition:
    """Test `meta oifkind`.

    A bridge is assumed to lead to guests, and the case `uplink-bridge` tries one that does not. Nor does that of a
    guest on the uplink.
    """
    bridge = int.from_bytes(b"bridge".ljust(NAME_BYTES, b"\0"))
    is_whole_name = mask >> 8 * (NAME_BYTES - len(b"bridge\0")) == (1 << 8 * len(b"bridge\0")) - 1
    may_be_one = any_of(_ON_UPLINK, named("link", *INNER_LINKS))
    return all_of(may_be_one, Unknown()) if is_whole_name and value == bridge else Unknown()


_MARKED_BY_GUEST = all_of(_ON_UPLINK, Not(among(Read("mark", original=True), 0)))
META = {
    # It needs a socket in the device's namespace. Unlike `skuid`, it takes a closed one and the kernel's own too.
    "cgroup": Load(_unknown(4), all_of(Not(_MARKED_BY_GUEST), any_of(HAS_SOCKET, Unknown(usually=True)))),
    "iiftype": Load(loaded(Source(2, test=_link_type), HOST), any_of(_ON_UPLINK, Unknown(usually=True))),
    # A physical link has no kind, which ends the rule.
    "oifkind": Load(loaded(Source(NAME_BYTES, test=_link_kind)), Unknown(usually=True)),
    "mark": Load(field("mark", 4, HOST)),
    "iifname": Load(field("in_link", NAME_BYTES)),
    "oifname": Load(field("link", NAME_BYTES)),
    "skuid": Load(field("user", 4, HOST), HAS_SOCKET),
    "skgid": Load(field("group", 4, HOST), HAS_SOCKET),
    "l4proto": Load(field("protocol", 1), HAS_PROTOCOL),
}


def link_indexes(links: Mapping[int, str], highest_seen: int) -> dict[str, Load]:
    """Return the loads for `iif` and `oif`.

    A new link may get any index that no link has had. So does one that comes back under its name, unless it is `lo`.
    """
    names, highest = {0: "", **links}, max([highest_seen, *links])

    def test(name: Field, mask: int, index: int) -> Condition:
        if mask != 0xFFFFFFFF:
            return Unknown()
        if index in names:
            by_name = among(name, name_span(names[index], None))
            is_same = Unknown(True, f"whether {names[index]} keeps its index", is_shared=True)
            return by_name if names[index] in ("", "lo") else all_of(by_name, is_same)
        missing = Not(among(name, *(name_span(each, None) for each in names.values())))
        return all_of(missing, Unknown()) if index > highest else all_of(missing, among("past", 1), Unknown(False))

    fields: dict[str, Field] = {"iif": "in_link", "oif": "link"}
    return {key: Load(loaded(Source(4, test=partial(test, name)), HOST)) for key, name in fields.items()}


def _status(mask: int, value: int) -> Condition:
    bits: dict[int, Field] = {0x10: "snat", 0x20: "dnat"}
    known = [among(name, int(bool(value & bit))) for bit, name in bits.items() if mask & bit]
    return AllOf((*known, Unknown() if mask & ~sum(bits) else ALWAYS))


CONNECTION = {
    "state": Load(field("state", 4, HOST)),
    "direction": Load(field("reply", 1), TRACKED),
    "status": Load(loaded(Source(4, test=_status), HOST), TRACKED),
    "mark": Load(field("ct_mark", 4, HOST), TRACKED),
}


def _original(name: Field, size: int, *premises: Condition) -> Value:
    """Load a field of the connection's first packet. It is known only for packets that go the same way as that one."""
    same_way = all_of(among("reply", 0), in_state("new", "established"), *premises)
    return loaded(Source(size, Read(name, original=True), known_if=same_way))


ORIGINAL_DIRECTION = {
    "proto-src": Load(_original("source_port", 2, among("protocol", TCP, UDP), HAS_TRANSPORT_HEADER), TRACKED),
    "proto-dst": Load(_original("port", 2, among("protocol", TCP, UDP), HAS_TRANSPORT_HEADER), TRACKED),
    "ip saddr": Load(_original("source", 4), all_of(TRACKED, Family(4))),
    "ip daddr": Load(_original("destination", 4), all_of(TRACKED, Family(4))),
    "ip6 saddr": Load(_original("source", 16), all_of(TRACKED, Family(6))),
    "ip6 daddr": Load(_original("destination", 16), all_of(TRACKED, Family(6))),
}


def _address_type(name: Field, mask: int, value: int) -> Condition:
    kinds = {1: "unicast", 2: "local", 3: "broadcast", 5: "multicast"}
    return of_types(name, kinds[value]) if mask == 0xFFFFFFFF and value in kinds else Unknown()


ADDRESS_TYPES = {
    0x1: Load(loaded(Source(4, test=partial(_address_type, "source")), HOST)),
    0x2: Load(loaded(Source(4, test=partial(_address_type, "destination")), HOST)),
}
"""The loads for `fib saddr type` and `fib daddr type`, by the flags of the expression."""
