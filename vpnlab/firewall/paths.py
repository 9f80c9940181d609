"""Computes, for each path out of the device, which packets can start on it and which of them get out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from vpnlab.faults.device.rules import IPV6_ON_LINK, IPV6_ON_NEW_LINKS
from vpnlab.firewall.excused import Excused
from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Chains, Hooks
from vpnlab.firewall.loaded import Ruleset
from vpnlab.firewall.lookup import refused_in_ipv6, refused_to_forward
from vpnlab.firewall.marks import (
    Answer,
    ConnectionMarks,
    answers_to,
    later_packets,
    marked_connections,
    marks_from_elsewhere,
    packets_of_any,
)
from vpnlab.firewall.on_links import MARKS_ON_MACVLAN, arrive, egress, straight_onto_uplink
from vpnlab.firewall.rules import (
    AddressType,
    Anything,
    Condition,
    Family,
    Not,
    Read,
    Rule,
    Unknown,
    all_of,
    among,
    any_of,
    in_networks,
    in_state,
    name_span,
    named,
    of_types,
)
from vpnlab.firewall.sets import Bits, Packets, Space
from vpnlab.firewall.setting import INNER_LINKS, Setting
from vpnlab.firewall.starts import of_any_connection, well_formed
from vpnlab.firewall.walk import Walk
from vpnlab.firewall.way_out import OF_GUESTS, ON_UPLINK, Path
from vpnlab.peers.addresses import PRIVATE_NETWORKS

_NO_DESTINATION = in_networks("destination", ["0.0.0.0", "::"])
_NO_SOURCE = in_networks("source", ["224.0.0.0/4", "255.255.255.255", "ff00::/8"])
_LOOPBACK_SOURCE = in_networks("source", ["127.0.0.0/8"])
_MARK_ROUNDS = 4
_KEEPS_ADDRESS = "whether the uplink keeps its address"
_REDIRECT = all_of(Family(6), among("socket", 0), among("protocol", 58), among("icmp_type", 137))
"""The kernel's redirect message, which quotes a packet. Postrouting sees its link as the incoming one too."""


@dataclass
class Followed:
    walk: Walk
    started: Packets
    left: Packets
    """The packets that leave by a link other than the tunnel and `lo`. The set may still depend on unknowns."""


def _changing_source(walk: Walk, packets: Packets) -> list[Rule]:
    return [each.rule for each in walk.changes if each.field == "source" and (each.packets & packets).satisfiable()]


class Paths:
    """The paths of one family."""

    def __init__(self, ruleset: Ruleset, setting: Setting, version: int, space: Space | None = None) -> None:
        """Paths that are given the same `space` yield sets that can be compared."""
        self.space = space or Space(version)
        self.sent = Header(self.space, ruleset.routing[version])
        self.chains = Chains(chain for chain in ruleset.chains if version in chain.versions)
        self._setting, self._marks = setting, ruleset.marks_of_tunnel(setting.marks)
        self._well_formed, self._any_connection = well_formed(self.sent), of_any_connection(self.sent, self.chains)
        self._links_with = partial(ruleset.links_with, version)
        self._sysctls, self._stacks, self._links = ruleset.sysctls, ruleset.stacks, ruleset.links
        harmless = setting.harmless.with_free_ports(ruleset.first_free_port)
        self._excused, self._excused_guests = (Excused(self.sent, self.chains, each) for each in harmless)

    @property
    def rewrites(self) -> bool:
        return bool(self.chains.changes())

    def possible(self) -> Iterator[Path]:
        for path in self._setting.paths:
            if path != "rerouted" or self._may_reroute:
                yield path
            if path == "local" and self.answers:
                yield "answer"

    @cached_property
    def _may_reroute(self) -> bool:
        """Whether a rule may make the kernel route a packet again.

        A statement that is not understood counts too, because it may turn the tunnel's packets to another link.
        """
        steps = (step for chain, found in self.chains.steps.items() if chain.hook != "input" for _, step in found)
        changes = self.chains.changes("output") or self.chains.translating("input") or self._translating_on_lo
        return bool(changes) or any(isinstance(step, Anything) for step in steps)

    @cached_property
    def _translating_on_lo(self) -> list[Rule]:
        """The NAT rules that change the source of a packet on `lo`. Its answer is rerouted to the original source.

        That answer can leak if the source is not the device's address by then. In IPv6 any program may use any source.
        In IPv4 that takes root, but the device loses the tunnel's address when the tunnel goes away.
        """
        if not self.chains.translating("postrouting"):
            return []
        looped: list[Condition] = [named("link", "lo"), in_state("new"), among("reply", 0), among("snat", 0)]
        if self.space.version == 4:
            own = self.sent.routing.tables.get("local", ())
            looped.append(among("source", *(route.span for route in own if route.link in self._setting.tunnels)))
        hooks = Hooks(self.sent.with_values({}), self.chains)
        hooks.header.own_source = self.sent.meeting(among("foreign", 0))
        hooks.through("postrouting", self.sent.meeting(all_of(*looped)))
        return _changing_source(hooks.walk, self.space.all) or self._translating_to_guests

    @cached_property
    def _translating_to_guests(self) -> list[Rule]:
        """The rules that change an outside source of a packet to a guest. ICMP errors for it start on `lo`.

        A guest can send from such a source, and in IPv6 any program can.
        """
        at_home = in_networks("source", map(str, PRIVATE_NETWORKS)), AddressType("source", ("local",))
        first = in_state("new"), among("repeat", 0), among("reply", 0), among("dnat", 0), among("snat", 0)
        packets = self.sent.meeting(all_of(*first, Not(any_of(*at_home)))) & self.to_inner_links & self._elsewhere
        hooks = Hooks(self.sent.with_values({}), self.chains)
        own = hooks.through("output", packets & self.sent.meeting(all_of(Family(6), named("in_link", ""))))
        own = hooks.through("postrouting", own & self._from_programs & ~self.harmless(self.sent))
        if rules := _changing_source(hooks.walk, own):
            return rules
        arriving = self.sent.meeting(all_of(among("socket", 0), Not(named("in_link", *self._setting.tunnels))))
        hooks = Hooks(self.sent.with_values({}), self.chains)
        packets = self._forward(hooks, packets & self._arriving & arriving)
        return _changing_source(hooks.walk, hooks.through("postrouting", packets))

    def follow(self, path: Path, *, writes: bool = True) -> Followed:
        if path in ON_UPLINK:
            marks = among("mark", 0) if path == "bridged" else MARKS_ON_MACVLAN
            ends = named("link", *self._setting.uplinks), Not(_NO_SOURCE), Not(_NO_DESTINATION), among("past", 0)
            started = self._any_connection & self.space.names("in_link") & self.sent.meeting(all_of(marks, *ends))
            fresh = self.sent.meeting(all_of(among("ct_mark", 0), among("dnat", 0), among("snat", 0)))
            started &= self._connection_marks.forwarded if path == "bridged" else fresh  # br_netfilter tracks those
            taken = "", "lo", *self._setting.uplinks, *self._setting.tunnels, *INNER_LINKS, *self._setting.inner_links
            bridge = Not(named("link", *taken)) if path == "bridged" else None
            sent = self.sent.with_values({"unnoted": [self.space.none if self._leaks_copied else self.space.all]})
            walk, left = straight_onto_uplink(sent, self.chains, started, bridge=bridge, writes=writes)
            return Followed(walk, started, left)
        copies = path == "rerouted" and any(self._leaks_copied)
        followed = self._with_copies.get(path) if writes and not copies else None
        followed = followed or self._follow(path, self._connection_marks, self.answers, writes=writes, copies=copies)
        elsewhere = self._elsewhere
        if path == "forwarded":
            elsewhere &= ~self.sent.meeting(named("in_link", *self._setting.tunnels))
        return Followed(followed.walk, followed.started & elsewhere, followed.left & elsewhere)

    @cached_property
    def _with_copies(self) -> dict[Path, Followed]:
        paths: tuple[Path, ...] = ("local", "rerouted", "forwarded") if self.chains.copy else ()
        return {path: self._follow(path, self._connection_marks, []) for path in paths}

    @cached_property
    def _leaks_copied(self) -> list[bool]:
        """For each `Copy` that meets packets which must not leave, whether some have the tunnel's mark there."""
        found, unmarked = [], self.sent.meeting(among("mark", 0))
        for path, followed in self._with_copies.items():
            for header, packets in followed.walk.copies:
                if (leaks := packets & unmarked & ~self.harmless(header, path)).satisfiable():
                    found.append((leaks & ~header.as_it_is(self._from_programs, ["mark"])).satisfiable())
        return found

    def follow_any(self, *, after: int | None, skips_routing: bool) -> Followed:
        """Follow every possible packet through postrouting and egress.

        With `after`, begin behind that priority of postrouting. With `skips_routing`, begin at egress.
        A packet for the device itself counts too, because a copy of it can be sent to any link.
        """
        hooks = Hooks(self.sent.with_values({}), self.chains)
        hooks.header.own_source = self.space.unknown("")
        started = self._well_formed & self._elsewhere
        packets = started if skips_routing else hooks.through("postrouting", started, after=after)
        return Followed(hooks.walk, started, egress(hooks, packets))

    def harmless(self, header: Header, path: Path = "local") -> Packets:
        """Return the packets on this path that may leave as they are now."""
        return (self._excused_guests if path in OF_GUESTS else self._excused).packets(header)

    @cached_property
    def to_inner_links(self) -> Packets:
        inner = named("link", *INNER_LINKS, *self._setting.inner_links)
        return self.sent.meeting(all_of(inner, Not(named("link", *self._stacks.leading_out(self._setting)))))

    @cached_property
    def _elsewhere(self) -> Packets:
        names = self.space.names("link") & self.space.names("in_link")
        setting = self._setting
        may_get_ipv6 = not self._sysctls.isdisjoint((IPV6_ON_NEW_LINKS, IPV6_ON_LINK + setting.uplink))
        closed = [] if self.space.version in setting.versions or may_get_ipv6 else [setting.uplink]
        others = Not(named("link", "", "lo", *self._stacks.true_tunnels(setting), *closed))
        return names & self.sent.meeting(all_of(others, among("past", 0)))

    def _follow(
        self, path: Path, marks: ConnectionMarks, answers: list[Answer], *, writes: bool = True, copies: bool = False
    ) -> Followed:
        """With `copies`, add the copies for `lo` that have the tunnel's mark."""
        hooks = Hooks(self.sent.with_values({}), self.chains, writes=writes)
        header, started = hooks.header, self._any_connection & ~self.sent.meeting(_NO_SOURCE)
        if path == "forwarded":
            started &= marks.forwarded & self._arriving & self.sent.meeting(among("socket", 0))
            packets = self._forward(hooks, started)
        else:
            senders = self.space.union([each.packets for each in answers]) if path == "answer" else self._from_programs
            if copies:
                senders |= self.sent.meeting(all_of(in_state("untracked"), named("in_link", "lo")))
            started &= marks.sent & senders
            packets = self._output(hooks, path, started)
            header.write("in_link", header.read(Read("link")), header.meeting(_REDIRECT))
        packets, stays_in = egress(hooks, hooks.through("postrouting", packets)), self._stays_in(header)
        if path == "local":  # a bound socket keeps its link, even if NAT sends its packet to the device itself
            stays_in &= self._stays_in(self.sent) | self.sent.meeting(among("reply", 1))
        elif path == "forwarded":
            stays_in &= self._stays_in(self.sent) | self.sent.meeting(among("reply", 1)) | self._is_delivered(header)
        packets &= ~stays_in
        if path == "rerouted":
            packets &= hooks.rerouted
        return Followed(hooks.walk, started, packets & ~self._unroutable)

    def _stays_in(self, header: Header) -> Packets:
        return header.meeting(any_of(among("destination", *header.routing.own_addresses), _NO_DESTINATION))

    def _is_delivered(self, header: Header) -> Packets:
        """Return the arriving packets that get to the device itself if NAT sends them to one of its addresses."""
        keeps = any_of(Not(in_networks("destination", self._setting.sources)), Unknown(True, _KEEPS_ADDRESS))
        return header.meeting(keeps) if header.routing.local_comes_first else self.space.none

    @cached_property
    def _unroutable(self) -> Packets:
        """The IPv4 packets from a loopback address, which no link takes without `route_localnet`.

        IPv6 has no such limit.
        """
        links = self._links_with("route_localnet")
        barred = all_of(_LOOPBACK_SOURCE, Not(named("link", *links)), Not(named("in_link", *links)))
        return self.sent.meeting(barred)

    @cached_property
    def _from_programs(self) -> Packets:
        """The packets without the tunnel's mark. If that mark is not known, any mark on a socket is taken for it."""
        marks = self._marks
        return self.sent.meeting(any_of(among("mark", 0), Not(among("mark", *marks))) if marks else among("mark", 0))

    @cached_property
    def _arriving(self) -> Packets:
        marks = any_of(among("mark", 0), named("in_link", *self._stacks.looping()))
        return self.sent.meeting(all_of(marks, Not(named("in_link", "", "lo"))))

    def _link(self, name: str) -> Bits:
        return self.space.constant("link", name_span(name)[0])

    def _output(self, hooks: Hooks, path: Path, packets: Packets) -> Packets:
        """Take packets through output, whose chains see the link that routing chose first. A rerouted one may take any.

        On the path `rerouted` the variables of `in_link` stand for the first link. On the path `answer` they stand for
        the link on which the answered packet arrived.
        """
        space, header, meeting = self.space, hooks.header, self.sent.meeting
        header.own_source = meeting(among("foreign", 0))
        hooks.undone["output"] += self._translating_on_lo
        # The kernel's errors and resets have their connection from the start.
        hooks.untrack(~(meeting(all_of(among("socket", 0), in_state("related"))) & space.unknown("")))
        moves = space.none
        if path == "rerouted":
            usable = *header.routing.links, *(self._links if space.version == 4 else ())  # IPv4 needs no route
            gone = [name for name in self._setting.tunnels if name not in usable]
            unmoved = all_of(named("in_link", self._setting.uplink), named("link", self._setting.uplink))
            packets &= ~meeting(any_of(named("in_link", "", *gone), unmoved))
            header.set("link", space.bits["in_link"])
        elif path == "answer" and self._may_reroute:
            moves = space.unknown("the first route of an answer", usually=False)
            header.write("link", [(space.all, space.unknown_bits("link", "the first route of an answer"))], moves)
        elif space.version == 6:
            packets &= ~refused_in_ipv6(header, self._setting.tunnels)
        header.set("in_link", self._link(""))
        packets = hooks.through("output", packets)
        header.write("link", [(space.all, space.bits["link"])], hooks.rerouted)
        return packets & (~moves | hooks.rerouted)

    def _forward(self, hooks: Hooks, packets: Packets) -> Packets:
        header = hooks.header
        packets = arrive(hooks, packets)
        if header.routing.local_comes_first:
            packets &= ~hooks.walk.redirected
        groups = {"multicast": "mc_forwarding", "broadcast": "bc_forwarding"}
        kept = tuple(kind for kind, sysctl in groups.items() if not self._links_with(sysctl))
        packets &= ~header.meeting(any_of(of_types("destination", *kept), in_networks("destination", ["fe80::/10"])))
        packets &= ~refused_to_forward(header)
        del header.values["link"]
        hops = self.space.unknown_bits("hops", "the hop limit of a forwarded packet")
        is_highest = ~self.space.union([~bit for bit in hops])  # which it is not, since forwarding has lowered it
        header.set("hops", [hops[0] & ~is_highest, *hops[1:]])
        return hooks.through("forward", packets)

    def _receive(self, marks: ConnectionMarks, looped: Packets) -> Iterator[tuple[Walk, Packets | None]]:
        """Yield the walk of inbound packets at each place where they may be answered. The last has those that pass."""
        looped &= self.sent.meeting(named("in_link", "lo"))
        untracked = self._well_formed & self.sent.meeting(in_state("untracked"))  # a `notrack` in output does that
        packets = self._any_connection & (self._arriving | looped) | untracked & looped
        early = self.chains.before_reassembly()  # a fragment that waits in vain is answered with the mark it has then
        for chains in (early, self.chains) if early.writes("mark") else (self.chains,):
            hooks = Hooks(self.sent.with_values({}), chains)
            passed = arrive(hooks, packets & marks.received)
            yield hooks.walk, None
        yield hooks.walk, hooks.through("input", passed)

    @cached_property
    def answers(self) -> list[Answer]:
        """The answers that inherit the tunnel's mark from an inbound packet to which a rule gave that mark."""
        return self._answers(self._connection_marks)

    def _answers(self, marks: ConnectionMarks) -> list[Answer]:
        reflects = f"ipv{self.space.version}/fwmark_reflect" in self._sysctls
        accepts = "ipv4/tcp_fwmark_accept" in self._sysctls
        if not (reflects or accepts) or not self.chains.writes("mark"):
            return []
        answers: list[Answer] = []
        translates, tunnels = bool(self.chains.translating()), ~self._from_programs

        def add(walk: Walk, delivered: Packets | None, seen: Packets) -> None:
            if accepts and delivered is not None:
                answers.extend(answers_to(walk, delivered, tunnels, by_socket=True, translates=translates))
            if reflects:
                answers.extend(answers_to(walk, seen, tunnels, by_socket=False, translates=translates))

        # The device also answers what it sends to itself, or rejects, and a program may give that any source.
        foreign = self.sent.meeting(among("foreign", 1))
        for walk, delivered in self._receive(marks, self._from_programs):
            add(walk, delivered, self.space.all)
        add(self._follow("forwarded", marks, []).walk, None, self.space.all)
        add(self._follow("local", marks, []).walk, foreign, foreign)
        return answers

    @cached_property
    def marked_elsewhere(self) -> Packets:
        return marks_from_elsewhere(self.sent, self.chains.steps, self._marks)

    @cached_property
    def _connection_marks(self) -> ConnectionMarks:
        """Return the marks that connections can have: none, or one that an earlier packet got in either direction."""
        first = self.sent.meeting(among("ct_mark", 0)) | self.marked_elsewhere
        known = ConnectionMarks(first, first, first)
        if not self.chains.writes("ct_mark"):
            return known
        for _ in range(_MARK_ROUNDS):
            if (more := self._one_packet_later(known)) == known:
                return known
            known = more
        return ConnectionMarks(self.space.all, self.space.all, self.space.all)

    @cached_property
    def _loosely_connected(self) -> Condition:
        """The packets whose connection may have got its mark from a packet with other addresses and ports.

        With NAT, the two directions have different addresses. A connection that a helper expects inherits its master's
        mark.
        """
        translated = any_of(among("dnat", 1), among("snat", 1))
        return any_of(translated, in_state("related", "established")) if self.chains.writes("helper") else translated

    def _one_packet_later(self, known: ConnectionMarks) -> ConnectionMarks:
        answers = self._answers(known)
        paths: list[Path] = ["local", "rerouted"] if self._may_reroute else ["local"]
        if answers:
            paths.append("answer")
        sent = self.space.union([marked_connections(self._follow(path, known, answers).walk) for path in paths])
        # What the device sends to itself it also receives, and it answers to whatever source that had.
        to_itself = self.sent.meeting(AddressType("destination", ("local",)))
        received = marked_connections(list(self._receive(known, to_itself))[-1][0])
        received |= self.space.maybe(sent & to_itself)
        forwarded = marked_connections(self._follow("forwarded", known, []).walk)
        # The device's own connection is forwarded once it loses that address. It can also take over a guest's address.
        passing = forwarded | sent | received

        def later(same_way: Packets, other_way: Packets) -> Packets:
            packets = later_packets(self.sent, same_way, other_way, forwarded)
            return packets | packets_of_any(self.sent, sent | received | forwarded, self._loosely_connected)

        return ConnectionMarks(
            known.sent | later(sent | forwarded, received | forwarded),
            known.received | later(received | forwarded, sent | forwarded),
            known.forwarded | later(passing, passing),
        )
