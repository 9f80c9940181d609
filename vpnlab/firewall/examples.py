"""Chooses an example from a set of packets: the most ordinary one that the lab can make."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address

from msgspec import structs

from vpnlab.base.traffic import GUEST_HOPS, GUEST_PORT, READINESS_PORT, SPRAY_HOPS
from vpnlab.faults.plan import METADATA
from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import (
    FRAGMENT_HEADER,
    ICMP,
    NAME_BYTES,
    NO_EXTENSION,
    STATES,
    TCP,
    UDP,
    AddressType,
    Condition,
    Field,
    Not,
    Read,
    all_of,
    among,
    any_of,
    in_networks,
    in_state,
    named,
)
from vpnlab.firewall.sets import Packets
from vpnlab.firewall.setting import Setting
from vpnlab.firewall.way_out import ON_UPLINK, Example, Path

OWN_SOURCE_PORTS = range(61000, 61400)
"""Each example gets one of these source ports, which lie above those that the kernel hands out."""

_ENDS: tuple[Field, ...] = ("destination", "source")
_SYN, _RST, _ACK = 2, 4, 16
_LINKS = ("wlan0", "eth1", "eth0", "enp1s0", "wlp1s0", "wwan0", "usb0", "ppp0")
_GUEST_LINKS = ("guest0", "docker0", "virbr0", "br0", "eth2")
_GUESTS = ("172.31.99.2", "fd00:99::2")
_DOCUMENTATION = ("198.51.100.0/24", "203.0.113.0/24", "192.0.2.0/24", "2001:db8::/32")
_ORDINARY = ("1.0.0.0-126.255.255.255", "128.0.0.0-169.253.255.255", "169.255.0.0-223.255.255.255", "2000::/3")
_OWN_TRACKERS = (1, 33, 47, 58, 132, 136)
"""The protocols for which connection tracking checks header fields that the lab does not fill in."""
_IPV6_HEADERS = (0, 43, 44, 51, 59, 60)
_HOP_BY_HOP, _DESTINATION_OPTIONS = 0, 60
_LETTERS = (45, 46), (48, 57), (65, 90), (95, 95), (97, 122)
_FIRST_HEADER = Read("next_header", original=True)
_PLAIN = all_of(among("fragment", 0), among(_FIRST_HEADER, NO_EXTENSION))


class Examples:
    def __init__(self, paths: Paths, setting: Setting, path: Path) -> None:
        self._paths, self._sent, self._space, self._setting, self._path = paths, paths.sent, paths.space, setting, path
        self._icmp = among("protocol", ICMP[self._space.version])
        self._echo = among("icmp_type", 8 if self._space.version == 4 else 128)
        self._echo_reply = among("icmp_type", 0 if self._space.version == 4 else 129)
        self._unreachable = among("icmp_type", 3 if self._space.version == 4 else 1)

    @cached_property
    def usual(self) -> Packets:
        """The packets that an ordinary program sends to the internet."""
        setting = self._setting
        own = in_networks("source", _GUESTS if self._path == "forwarded" else setting.sources)
        ends = in_networks("destination", setting.hosts), own, among("port", 82), among("source_port", 50000)
        plain = _PLAIN, among("mark", 0), among("ct_mark", 0), among("hops", 64), among("protocol", TCP, UDP)
        return self._sent.meeting(
            all_of(named("link", setting.uplink), in_state("new"), self._as_its_state, *ends, *plain)
        )

    def makeable(self, packets: Packets) -> tuple[Packets, str | None]:
        """Return those of the packets that the lab can make. If there is none, return them all, with the reason."""
        for needed, reason in self._needs:
            if not (some := packets & needed).satisfiable():
                return packets, reason
            packets = some
        return packets, None

    def whatever_the_kernel_sees(self, packets: Packets) -> Packets:
        """Return the packets that are in the set whichever checksum and state the lab's packet turns out to have."""
        space, meeting = self._space, self._sent.meeting
        if self._path == "answer":  # the kernel makes these, and not the lab
            return space.none
        if self._path == "local":  # the kernel chooses `lo` for these
            packets &= ~meeting(among("destination", *self._sent.routing.own_addresses))
        if self._paths.chains.sets_zone:  # the lab opens its older connections in the default conntrack zone
            packets &= ~meeting(in_state("established", "related"))
        packets &= meeting(_PLAIN) & (~meeting(self._icmp) | packets.forall(space.cube_of(["port"])))
        either = (packets | ~meeting(in_state("new", "invalid"))).forall(space.cube_of(["state"]))
        return packets & (meeting(self._as_its_state) | either & meeting(in_state("new")))

    @cached_property
    def _as_its_state(self) -> Condition:
        """The packets that the lab can make so that connection tracking really gives them the value of `state`."""
        tcp, udp, ping = among("protocol", TCP), among("protocol", UDP), all_of(self._icmp, self._echo)
        other = Not(any_of(self._icmp, among("protocol", TCP, *_OWN_TRACKERS)))
        answer = all_of(self._icmp, self._echo_reply)
        older = any_of(udp, all_of(tcp, among("flags", _ACK)))
        whole = any_of(
            all_of(in_state("new"), any_of(all_of(tcp, among("flags", _SYN)), ping, other)),
            all_of(
                in_state("established"),
                any_of(older, all_of(ping, among("reply", 0)), all_of(answer, among("reply", 1))),
            ),
            all_of(in_state("invalid"), any_of(all_of(tcp, among("flags", 0)), answer)),
            all_of(in_state("related"), self._icmp, self._unreachable, among("reply", 1)),
        )
        return any_of(all_of(among("fragment", 0), whole), all_of(among("fragment", 1), in_state("invalid")))

    @cached_property
    def _needs(self) -> list[tuple[Packets, str]]:
        return [(self._valid_name("link"), "a link cannot have such a name"), *self._more_needs()]

    def _more_needs(self) -> Iterator[tuple[Packets, str]]:
        meeting, ids = self._sent.meeting, (0, self._setting.id_count - 1)
        if self._path == "macvlan":
            yield meeting(among("mark", 0)), "only a guest that knows or guesses the mark sends it"
        if self._space.version not in self._setting.versions:
            yield ~meeting(named("link", self._setting.uplink)), "the uplink has no IPv6 address now, but may get one"
        if self._path in ("forwarded", "answer"):
            yield self._valid_name("in_link"), "a link cannot have such a name"
        if self._path == "bridged":
            yield meeting(named("in_link", GUEST_PORT)), "the lab's guest is on a port of another name"
        if self._path in ON_UPLINK:
            yield meeting(named("link", self._setting.uplink)), "the lab's guest is on another uplink"
            yield meeting(in_state("new")), "the lab's guest has no older connections"
        if self._path == "answer":
            return
        yield (
            ~self._paths.marked_elsewhere,
            "only a program, or a rule that is gone, gives a connection that mark",
        )
        if self._path == "forwarded":
            yield meeting(among("mark", 0)), "only the device's own packets arrive with a mark"
            far = all_of(Not(AddressType("source", ("local",))), Not(in_networks("source", ["fe80::/10"])))
            yield meeting(all_of(far, among("hops", (2, 255)))), "the kernel does not forward it"
        else:
            yield meeting(among("socket", 1)), "only the kernel itself sends it"
            users = all_of(among("user", ids), among("group", ids))
            yield meeting(users), "the device has no such user or group (`vpnlab doctor` says more)"
        if self._path == "rerouted":
            yield meeting(named("in_link", "lo", *self._sent.routing.links)), "the device lacks the link it begins on"
        sources = Not(in_networks("source", ["0.0.0.0/8", "::", "::ffff:0:0/96"]))
        yield meeting(all_of(sources, Not(AddressType("source", ("broadcast",))))), "no host has its source"
        if self._space.version == 6:
            whole = all_of(among("fragment", 0), among(_FIRST_HEADER, NO_EXTENSION, _HOP_BY_HOP, _DESTINATION_OPTIONS))
            headers = any_of(whole, all_of(among("fragment", 1), among(_FIRST_HEADER, FRAGMENT_HEADER)))
            usable = all_of(headers, Not(among("protocol", *_IPV6_HEADERS)))
            yield meeting(usable), "the lab does not send this IPv6 extension header"
        older = in_state("established", "related")
        fresh = all_of(among("ct_mark", 0), among("repeat", 0))
        known = all_of(self._as_its_state, among("dnat", 0), among("snat", 0), any_of(fresh, older))
        yield (
            meeting(any_of(all_of(in_state("new"), fresh), known)),
            "the lab cannot bring its connection into that state",
        )

    def _valid_name(self, field: Field) -> Packets:
        valid = empty = self._space.byte_within(field, 0, [(0, 0)])
        for index in range(1, NAME_BYTES):  # from the last letter on
            empty &= self._space.byte_within(field, index, [(0, 0)])
            valid = self._space.byte_within(field, index, _LETTERS) & valid | empty
        return valid & ~empty & ~self._sent.meeting(named(field, ".", "..", "all", "default"))

    def choose(self, packets: Packets, number: int) -> tuple[Example, Packets]:
        """Return an example from `packets`, and the set that holds only that packet.

        `number` picks the preferred source port, so that each example has a connection of its own.
        """
        own_port = self._sent.meeting(among("source_port", OWN_SOURCE_PORTS[number % len(OWN_SOURCE_PORTS)]))
        values, one = self._best(packets, [*self._wishes, own_port])
        # Avoid a source equal to the destination, as the device would send such a packet to itself. If the address
        # is the device's own, keep it: the packet then gets out because a rule rewrites it.
        if values["source"] == values["destination"] and self.address(values["source"]) not in self._setting.sources:
            others = packets & ~self._sent.meeting(all_of(*(among(end, values[end]) for end in _ENDS)))
            values, one = self._best(others, [*self._wishes, own_port]) if others.satisfiable() else (values, one)
        example = self._example(values)
        return (structs.replace(example, question=self._question(values)) if self._path == "answer" else example), one

    def _question(self, answer: dict[Field, int]) -> Example:
        """Choose a packet that makes the kernel send this answer."""
        questions = self._space.union([each.questions for each in self._paths.answers])
        is_echo_reply = answer["source_port"] >> 8 in (0, 129)
        kind = among("protocol", UDP) if not is_echo_reply else all_of(self._icmp, self._echo, among("icmp_code", 0))
        wishes = [
            *(among("next_mark", answer["mark"]), among("in_link", answer["in_link"]), _PLAIN, among("hops", 64)),
            *(among("source", answer["destination"]), in_networks("destination", self._setting.sources)),
            all_of(among("protocol", TCP), among("flags", _SYN)) if answer["protocol"] == TCP else kind,
            *(in_state("new"), among("ct_mark", 0), among("destination", answer["source"])),
            *(among("port", answer["source_port"]), among("source_port", answer["port"])),
        ]
        return self._example(self._best(questions, map(self._sent.meeting, wishes))[0])

    def _best(self, packets: Packets, wishes: Iterable[Packets]) -> tuple[dict[Field, int], Packets]:
        for wish in wishes:
            if (some := packets & wish).satisfiable():
                packets = some
        return self._space.lowest(packets)

    def _example(self, values: dict[Field, int]) -> Example:
        protocol = values["protocol"]
        icmp_type, icmp_code = divmod(values["source_port"], 256) if protocol == ICMP[self._space.version] else (0, 0)
        return Example(
            path=self._path,
            link=_name(values["link"]),
            in_link=_name(values["in_link"]) if self._path not in ("local", "macvlan") else "",
            source=self.address(values["source"]),
            destination=self.address(values["destination"]),
            protocol=protocol,
            source_port=values["source_port"],
            port=values["port"],
            flags=values["flags"] if protocol == TCP else 0,
            icmp_type=icmp_type,
            icmp_code=icmp_code,
            hops=values["hops"],
            user=values["user"],
            group=values["group"],
            mark=values["mark"],
            state=next(name for name, bit in STATES.items() if bit == values["state"]),
            reply=bool(values["reply"]),
            ct_mark=values["ct_mark"],
            fragment=bool(values["fragment"]),
            extension=None if values["next_header"] == NO_EXTENSION else values["next_header"],
            foreign=bool(values["foreign"]),
            expired=bool(values["expired"]),
            false_label=bool(values["label"]),
        )

    def address(self, number: int) -> str:
        return str(IPv4Address(number) if self._space.version == 4 else IPv6Address(number))

    @cached_property
    def _wishes(self) -> list[Packets]:
        return list(map(self._sent.meeting, self._each_wish()))

    def _each_wish(self) -> Iterator[Condition]:
        """Yield the conditions that a plain packet meets, the most important first."""
        setting, forwarded = self._setting, self._path == "forwarded"
        yield from (Not(in_networks("destination", [METADATA])), among(Read("label", original=True), 0))
        yield from (among("fragment", 0), _PLAIN, among("expired", 0), among("foreign", 0), among("mark", 0))
        if self._path == "answer":
            yield from (in_state("established", "related"), among("reply", 1), among("protocol", TCP))
            yield from (among("flags", _SYN | _ACK), among("flags", _RST | _ACK), self._echo_reply, self._unreachable)
        yield self._as_its_state
        yield from (in_state("new"), in_state("established"), among("reply", 0), among("ct_mark", 0))
        yield from (named("link", name) for name in (*setting.uplinks, *_LINKS))
        in_links = {"forwarded": _GUEST_LINKS, "answer": (setting.uplink, *_LINKS)}
        yield from (named("in_link", name) for name in in_links.get(self._path, (*setting.tunnels, "lo")))
        yield Not(named("in_link", setting.uplink))
        yield from (among("user", 0), among("user", 1000), among("group", 0), among("group", 1000))
        yield in_networks("source", _GUESTS if forwarded else setting.sources)
        yield from (in_networks("destination", [host]) for host in (*setting.hosts, *setting.sources))
        yield from (among("protocol", TCP), among("protocol", UDP), self._icmp)
        yield from (all_of(self._icmp, self._echo), all_of(self._icmp, among("icmp_code", 0)))
        yield Not(among("protocol", 0))
        for end in _ENDS:
            yield from (in_networks(end, _DOCUMENTATION), in_networks(end, _ORDINARY))
            # The first groups of multicast have scopes that never leave the device.
            yield any_of(Not(AddressType(end, ("multicast",))), in_networks(end, ["224.0.0.251", "ff02::fb"]))
            yield Not(in_networks(end, ["ff00::/15"]))
            yield from (among(Read(end, 0xFF), (20 if end == "source" else 1, 254)), Not(among(Read(end, 0xFF), 0)))
        yield from (among("port", 443), among("port", 53), Not(among("port", 0, READINESS_PORT)))
        yield Not(among("source_port", 0))
        # The capture recognises a guest's packet by its hop limit.
        usual_hops = SPRAY_HOPS if forwarded else GUEST_HOPS if self._path in ON_UPLINK else 64
        yield from (among("hops", hops) for hops in (usual_hops, 64, 255))
        yield Not(among("hops", 0))


def _name(number: int) -> str:
    return number.to_bytes(NAME_BYTES).partition(b"\0")[0].decode(errors="replace")
