"""Takes a set of packets through all that the kernel runs at one hook: chains, connection tracking and NAT."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, permutations
from typing import Literal, NamedTuple

from vpnlab.firewall.header import Header, Value
from vpnlab.firewall.rules import (
    AUTHENTICATION_HEADER,
    FRAGMENT_HEADER,
    ICMP,
    NO_EXTENSION,
    STATES,
    TRACKED,
    BaseChain,
    Copy,
    Field,
    Not,
    Read,
    Rule,
    Step,
    Translate,
    Unreadable,
    Write,
    all_of,
    among,
    any_of,
    in_state,
    steps_under,
)
from vpnlab.firewall.sets import Packets, without
from vpnlab.firewall.walk import ANY_ADDRESS, OF_THE_CONNECTION, Walk

MAX_TIED = 4
_REASSEMBLY_PRIORITY, _TRACKING_PRIORITY = -400, -200
NAT_PRIORITIES = {"prerouting": -100, "output": -100, "input": 100, "postrouting": 100}
"""Whatever their own priorities, the kernel runs the NAT chains of a hook together at this one."""
_UNDONE_AT = {
    "output": ("input",),
    "prerouting": ("postrouting",),
    "input": ("output",),
    "postrouting": ("prerouting", "output"),
}
"""For each hook, the hooks whose NAT is undone there for the packets that go the other way."""
_ROUTED_BY: dict[int, tuple[Field, ...]] = {4: ("mark", "tos"), 6: ("mark", "tos", "hops")}
_OF_ONE_PACKET: tuple[Field, ...] = (
    "link", "in_link", "mark", "ct_mark", "socket", "user", "group", "hops", "flags", "next_header", "fragment",
    "expired", "past", "dnat", "snat",
)  # fmt: skip
"""The fields in which a later packet may differ from the first of its connection."""
_OF_THE_TRANSPORT: tuple[Field, ...] = "protocol", "source_port", "port"
_BEHIND_AH: tuple[Field, ...] = "source_port", "port", "flags"


class Chains:
    """The base chains of one family, with the steps that each can run."""

    def __init__(self, chains: Iterable[BaseChain]) -> None:
        self.steps = {chain: list(steps_under(chain)) for chain in chains}
        self._changing = {
            chain: [(rule, step) for rule, step in steps if isinstance(step, Write | Translate)]
            for chain, steps in self.steps.items()
        }
        self.copy = any(step == Copy() for steps in self.steps.values() for _, step in steps)
        self.look_behind_ah = any(chain.looks_behind_ah and steps for chain, steps in self.steps.items())

    def at(self, hook: str) -> list[BaseChain]:
        return [chain for chain, steps in self.steps.items() if chain.hook == hook and (steps or not chain.accepts)]

    def before_reassembly(self) -> "Chains":
        early = (chain for chain in self.at("prerouting") if chain.priority <= _REASSEMBLY_PRIORITY)
        return Chains([*self.at("ingress"), *early])

    def rewrites(self, chain: BaseChain) -> bool:
        return bool(self._changing[chain])

    def changes(self, *hooks: str) -> list[tuple[Rule, Step]]:
        """Return the steps that change a packet at these hooks, or at any if none is given."""
        return [each for chain, found in self._changing.items() if chain.hook in hooks or not hooks for each in found]

    def writes(self, field: Field, *hooks: str) -> bool:
        return any(isinstance(step, Write) and step.field == field for _, step in self.changes(*hooks))

    @property
    def sets_zone(self) -> bool:
        """Whether a rule attaches a conntrack template, which may put a packet into another conntrack zone."""
        return any(step == Write("state", STATES["new"]) for _, step in self.changes())

    def may_translate(self, side: str) -> bool:
        """Whether NAT may change the given side of a connection, which can happen without a rule for that side.

        NAT changes the source port if two connections would clash, and both sides of a connection that a conntrack
        helper expects.
        """
        sides = {step.side for _, step in self.translating()}
        return side in sides or (bool(sides) and (side == "source" or self.writes("helper")))

    def translating(self, *hooks: str) -> list[tuple[Rule, Translate]]:
        return [(rule, step) for rule, step in self.changes(*hooks) if isinstance(step, Translate)]


class _Stage(NamedTuple):
    priority: int
    run: Callable[[Packets], Packets]
    rewrites: bool


class Hooks:
    def __init__(self, header: Header, chains: Chains, *, writes: bool = True) -> None:
        self.header, self.space, self.chains = header, header.space, chains
        self.walk = Walk(header, writes=writes)
        self.rerouted = self.space.none
        """The packets that the kernel routes again in output, because a rule changed them."""
        self.undone = {hook: [rule for rule, _ in chains.translating(*at)] for hook, at in _UNDONE_AT.items()}
        """For each hook, the rules whose NAT is undone there."""
        if chains.writes("helper"):
            self.undone["postrouting"] = [rule for rule, _ in chains.translating()]
        self.nested: dict[str, tuple[int, Callable[[Packets], Packets]]] = {}
        """For each hook, something else that the kernel runs between its chains, with its priority."""
        self._reassembled: Value | None = None

    def arrive_in_pieces(self) -> None:
        """Let the chains before reassembly see an IPv6 fragment header that the later ones do not see."""
        if self.space.version == 6 and self.chains.before_reassembly().steps:
            self._reassembled = self.header.read(Read("next_header"))
            value = [(self.space.all, self.space.constant("next_header", FRAGMENT_HEADER))]
            self.header.write("next_header", value, self.space.unknown("whether it arrives in pieces", usually=False))

    def _reassemble(self, whole: Value, packets: Packets) -> Packets:
        self.header.write("next_header", whole, packets)
        return packets

    def untrack(self, packets: Packets) -> None:
        """Let these packets begin with no connection. Until it is looked up, rules see them as invalid."""
        self.header.write("state", [(self.space.all, self.space.constant("state", STATES["invalid"]))], packets)

    def through(self, hook: str, packets: Packets, *, after: int | None = None) -> Packets:
        """Return the packets that get through the hook. With `after`, skip all stages up to and at that priority."""
        chains = self.chains.at(hook)
        stages = [self._stage(chain) for chain in chains if chain.kind != "nat"]
        if hook in ("prerouting", "output"):
            stages.append(_Stage(_TRACKING_PRIORITY, self._track, True))
        if hook in self.nested:
            stages.append(_Stage(*self.nested[hook], True))
        if hook == "prerouting" and self._reassembled:
            stages.append(_Stage(_REASSEMBLY_PRIORITY, partial(self._reassemble, self._reassembled), True))
        if nat := [self._stage(chain) for chain in chains if chain.kind == "nat"]:
            stages.append(_Stage(NAT_PRIORITIES[hook], partial(self._nat, hook, nat), True))
        elif self.undone.get(hook):
            stages.append(_Stage(NAT_PRIORITIES[hook], partial(self._nat, hook, []), True))
        return self._in_order([stage for stage in stages if after is None or stage.priority > after], packets)

    def _stage(self, chain: BaseChain) -> _Stage:
        return _Stage(chain.priority, partial(self._base_chain, chain), self.chains.rewrites(chain))

    def _in_order(self, stages: list[_Stage], packets: Packets) -> Packets:
        """Run the stages by priority, and return the packets that pass.

        No listing tells the order of stages with one priority, so every order is tried if one of them rewrites packets.
        """
        for priority, group in groupby(sorted(stages, key=lambda stage: stage.priority), lambda stage: stage.priority):
            tied = list(group)
            matters = any(stage.rewrites for stage in tied)
            if matters and len(tied) > MAX_TIED:
                raise Unreadable(f"more than {MAX_TIED} chains of one hook have priority {priority}, and one rewrites")
            orders = list(permutations(tied)) if matters else [tuple(tied)]
            passed = []
            for order in orders:
                some = packets
                if order is not orders[-1]:
                    some &= self.space.unknown(f"the order of the chains with priority {priority}")
                packets = without(packets, some)
                for stage in order:
                    some = stage.run(some)
                passed.append(some)
            packets = self.space.union(passed)
        return packets

    def _base_chain(self, chain: BaseChain, packets: Packets) -> Packets:
        before = len(self.walk.changes)
        with self._as_seen_by(chain):
            passed = self.walk.base_chain(chain, packets)
        if (chain.hook, chain.kind) == ("output", "route"):
            self._reroute(before, _ROUTED_BY[self.space.version])
        return passed

    @contextmanager
    def _as_seen_by(self, chain: BaseChain) -> Iterator[None]:
        """Let an nftables chain see an authentication header as the protocol, if ip6tables-legacy has rules too."""
        if chain.looks_behind_ah or not self.chains.look_behind_ah:
            yield
            return
        header, space = self.header, self.space
        hidden = ~space.within("next_header", [(NO_EXTENSION, NO_EXTENSION)])
        hidden &= space.unknown("whether it has an authentication header", usually=False)
        before = {field: header.forgotten[field] for field in _BEHIND_AH if field in header.forgotten}
        header.write("protocol", [(space.all, space.constant("protocol", AUTHENTICATION_HEADER))], hidden)
        header.forgotten |= {field: before.get(field, space.none) | hidden for field in _BEHIND_AH}
        yield
        del header.values["protocol"]
        header.forgotten = {field: some for field, some in header.forgotten.items() if field not in _BEHIND_AH} | before

    def _reroute(self, since: int, fields: tuple[Field, ...]) -> None:
        self.rerouted |= self.space.union([each.packets for each in self.walk.changes[since:] if each.field in fields])

    def _track(self, packets: Packets) -> Packets:
        looked_up = packets & ~self.header.meeting(in_state("untracked"))
        self.header.write("state", [(self.space.all, self.space.bits["state"])], looked_up)
        for field in self.header.forgotten.keys() & OF_THE_CONNECTION:
            self.header.forgotten[field] &= ~looked_up
        return packets

    def _nat(self, hook: str, stages: list[_Stage], packets: Packets) -> Packets:
        """Apply the hook's NAT.

        Its chains see only a connection's first packet, and what they decide holds for all later ones.
        """
        space, header, walk, before = self.space, self.header, self.walk, len(self.walk.changes)
        side: Literal["source", "destination"] = "destination" if NAT_PRIORITIES[hook] < 0 else "source"
        this_flag, other_flag = ("dnat", "snat") if side == "destination" else ("snat", "dnat")
        is_expected = all_of(in_state("related"), Not(among("protocol", ICMP[space.version])))
        first = header.meeting(all_of(any_of(in_state("new"), is_expected), among("reply", 0), among("repeat", 0)))
        later = header.meeting(all_of(TRACKED, among("reply", 0), among(_as_sent(this_flag), 1))) & ~first
        answers = packets & header.meeting(all_of(TRACKED, among("reply", 1), among(_as_sent(other_flag), 1)))

        walk.translated = space.none
        stopped = without(packets & first, self._in_order(stages, packets & first))
        if self.chains.translating(hook):
            self._replay(stages, packets & later)
        if hook == "postrouting":
            self._avoid_clash(packets & (first | later))
        undone_from = len(walk.changes)
        for rule in self.undone[hook][:1]:
            if answers.satisfiable():  # they get back the address and port that the first packet had, which may be any
                walk.translate(rule, Translate(side, ANY_ADDRESS, (0, 65535)), answers, undoing=True)
        if hook == "output":
            self._reroute(before, ("destination",))
        else:  # elsewhere, undoing NAT opens no way out, so its rule is not to be blamed for one
            del walk.changes[undone_from:]
        if stopped.satisfiable():  # without a rule that needs connection tracking, the kernel does not run these chains
            stopped &= space.unknown("a rule that drops in a NAT chain", usually=True)
        return without(packets, stopped)

    def _avoid_clash(self, packets: Packets) -> None:
        """Let NAT change the source port, as it does when a connection would otherwise clash with an existing one."""
        for rule, _ in (self.chains.translating("postrouting") or self.chains.translating())[:1]:
            clashing = packets & self.space.unknown("whether NAT finds its source port taken", usually=False)
            self.walk.translate(rule, Translate("source", None, "any"), clashing)

    def _replay(self, stages: list[_Stage], later: Packets) -> None:
        """Give the later packets of connections the NAT that their first packets got.

        Each goes through the NAT chains in place of its first packet, with the fields that may differ treated as
        unknown.
        """
        space, header, walk = self.space, self.header, self.walk
        state, related = header.read(Read("state")), header.meeting(in_state("related"))
        header.set("state", space.constant("state", STATES["new"]))
        forgotten = header.forgotten
        header.forgotten = dict.fromkeys(_OF_ONE_PACKET, space.all) | dict.fromkeys(_OF_THE_TRANSPORT, related)
        walk.replayed = later
        self._in_order(stages, later)
        header.values["state"], header.forgotten, walk.replayed = state, forgotten, space.none


def _as_sent(flag: str) -> Read:
    return Read("dnat" if flag == "dnat" else "snat", original=True)
