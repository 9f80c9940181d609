"""Takes a set of packets through one base chain, as the kernel takes one packet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from vpnlab.firewall.header import Header, Value, xor
from vpnlab.firewall.rules import (
    ACCEPT,
    ALWAYS,
    DROP,
    PORTS_FOR_NAT,
    STATES,
    TRACKED,
    Anything,
    BaseChain,
    Choose,
    Condition,
    Copy,
    Decide,
    Family,
    Field,
    Jump,
    Rule,
    Span,
    Step,
    Translate,
    Unreadable,
    Write,
    address_span,
    among,
    in_state,
)
from vpnlab.firewall.sets import Bits, Packets, Space, without

MAX_VISITS = 100_000
"""The most rules that one walk may visit. A chain counts each time that a rule jumps to it."""
ANY_ADDRESS = 0, (1 << 128) - 1
OF_THE_CONNECTION: tuple[Field, ...] = "ct_mark", "reply", "dnat", "snat"
"""The fields that only a real connection has.

A rule that sets a zone or a helper attaches a template, which looks like a new connection but has none of them.
"""
_MAX_DEPTH = 64
_LOOPBACK = {4: "127.0.0.1", 6: "::1"}


class Run(NamedTuple):
    """Consecutive rules that only accept or drop. They are joined in halves, since one by one takes quadratic time."""

    decided: Packets
    accepted: Packets
    parts: "tuple[Run, Run] | Rule"

    def by_rule(self, packets: Packets) -> Iterator[tuple[Rule, Packets]]:
        """Yield each rule that is the first to decide some of the packets, with those packets."""
        if (packets := packets & self.decided).satisfiable():
            if isinstance(self.parts, Rule):
                yield self.parts, packets
            else:
                yield from self.parts[0].by_rule(packets)
                yield from self.parts[1].by_rule(without(packets, self.parts[0].decided))


class Decision(NamedTuple):
    packets: Packets
    run: Run
    jumps: tuple[Rule, ...]
    """The conditional jumps that led to these rules."""


@dataclass
class Passage:
    """What one base chain did with the packets."""

    chain: BaseChain
    accepted: list[Decision] = field(default_factory=list)
    dropped: list[Decision] = field(default_factory=list)
    returned: list[Decision] = field(default_factory=list)
    at_policy: list[Packets] = field(default_factory=list)


class Change(NamedTuple):
    rule: Rule
    field: Field
    packets: Packets


class Escape(NamedTuple):
    """Packets that met a statement which is not understood."""

    chain: BaseChain
    rule: Rule
    step: Anything
    packets: Packets


class Walk:
    def __init__(self, header: Header, *, writes: bool = True) -> None:
        """Without `writes`, rules change no packet."""
        self.header = header
        self.space: Space = header.space
        self.passages: dict[BaseChain, Passage] = {}
        self.changes: list[Change] = []
        self.escapes: list[Escape] = []
        """The packets that met a statement which is not understood.

        The walk goes on with them unchanged, and `escapes.py` considers what else may become of them.
        """
        self.copies: list[tuple[Header, Packets]] = []
        """The packets that met a `Copy`, with the header that they had there."""
        self.translated = self.space.none
        """The packets for which a NAT chain of the current hook has decided."""
        self.redirected = self.space.none
        self.replayed = self.space.none
        """The later packets that go through NAT chains in place of their connection's first packet.

        NAT surely applies to them. Any other change that those chains make may apply or not.
        """
        self._writes = writes
        self._visits = self._unknown_marks = 0
        self._passage: Passage
        self._accepted: list[Packets] = []

    def base_chain(self, chain: BaseChain, packets: Packets) -> Packets:
        """Return the packets that get through."""
        entering = packets & self.header.meeting(chain.applies, chain.policy)
        if chain.kind == "nat":
            entering &= ~self.translated
        self._passage, self._accepted = self.passages.setdefault(chain, Passage(chain)), []
        undecided = self._chain(chain.name, entering, (), 0)
        self._passage.at_policy.append(undecided)
        by_policy = undecided if chain.accepts else self.space.none
        return self.space.union([without(packets, entering), *self._accepted, by_policy])

    def _chain(self, name: str, packets: Packets, jumps: tuple[Rule, ...], depth: int) -> Packets:
        """Return the packets that come back from the chain."""
        if depth > _MAX_DEPTH:
            raise Unreadable(f"its jumps go more than {_MAX_DEPTH} chains deep")
        back: list[Packets] = []
        rules = [x for x in self._passage.chain.table.get(name, ()) if _acts(x, self.space.version)]
        for plain, group in groupby(rules, _only_decides):
            for some in [list(group)] if plain else ([rule] for rule in group):
                if packets == self.space.none:
                    break
                self._visits += len(some)
                if self._visits > MAX_VISITS:
                    raise Unreadable(f"its jumps lead through more than {MAX_VISITS:,} rules")
                if plain:
                    packets = self._decide(self._run(some), packets, jumps)
                else:
                    packets = without(packets, self._steps(some[0], some[0].steps, packets, back, jumps, depth)[1])
        return self.space.union([packets, *back])

    def _run(self, rules: Sequence[Rule]) -> Run:
        if len(rules) > 1:
            first, second = self._run(rules[: len(rules) // 2]), self._run(rules[len(rules) // 2 :])
            return Run(
                first.decided | second.decided, first.decided.ite(first.accepted, second.accepted), (first, second)
            )
        rule, met = rules[0], self.space.all
        for step in rule.steps[:-1]:
            if isinstance(step, Condition) and met != self.space.none:
                met &= self.header.meeting(step, rule.quote)
        return Run(met, met if rule.steps[-1] == ACCEPT else self.space.none, rule)

    def _decide(self, run: Run, packets: Packets, jumps: tuple[Rule, ...]) -> Packets:
        """Record which packets the run accepts and drops, and return those that it leaves undecided."""
        accepted = packets & run.accepted
        self._accepted.append(accepted)
        self._passage.accepted.append(Decision(accepted, run, jumps))
        self._passage.dropped.append(Decision(without(packets & run.decided, run.accepted), run, jumps))
        return without(packets, run.decided)

    def _steps(
        self,
        rule: Rule,
        steps: Sequence[Step],
        packets: Packets,
        back: list[Packets],
        jumps: tuple[Rule, ...],
        depth: int,
    ) -> tuple[Packets, Packets]:
        """Return the packets that go on in this rule, and those that are done with this chain."""
        space, gone = self.space, self.space.none
        for step in steps:
            if packets == space.none:
                break
            match step:
                case Decide("return"):
                    self._passage.returned.append(Decision(packets, Run(packets, packets, rule), jumps))
                    back.append(packets)
                    return space.none, gone | packets
                case Decide() | Translate():
                    if isinstance(step, Translate):
                        self.translate(rule, self._with_address(step, packets), packets)
                    self._decide(Run(packets, space.none if step == DROP else packets, rule), packets, jumps)
                    return space.none, gone | packets
                case Jump(chain, comes_back):
                    chooses = any(each != ALWAYS for each in rule.steps if each is not step)
                    returned = self._chain(chain, packets, (*jumps, rule) if chooses else jumps, depth + 1)
                    if comes_back:
                        return space.none, gone | without(packets, returned)
                    self._passage.returned.append(Decision(returned, Run(returned, returned, rule), jumps))
                    back.append(returned)
                    return space.none, gone | packets
                case Choose(branches):
                    chosen = self._choose(rule, step, packets)
                    via = (*jumps, rule) if any(isinstance(s, Jump) for _, then in branches for s in then) else jumps
                    ends = [self._steps(rule, then, some, back, via, depth) for some, then in chosen]
                    packets, gone = space.union([on for on, _ in ends]), gone | space.union([off for _, off in ends])
                case Write():
                    self.write(rule, step, packets)
                case Copy():
                    self.copies.append((self.header.with_values({}), packets))
                case Anything():
                    self.escapes.append(Escape(self._passage.chain, rule, step, packets))
                    # No guard is proved for a guest on the uplink, so there the statement may also accept.
                    if (some := packets & self.header.meeting(among("on_uplink", 1))).satisfiable():
                        some &= space.unknown(rule.quote, usually=False)
                        packets, gone = self._decide(Run(some, some, rule), packets, jumps), gone | some
                    packets &= space.unknown(rule.quote, usually=True)
                case _:
                    packets &= self.header.meeting(step, rule.quote)
        return packets, gone

    def _choose(self, rule: Rule, step: Choose, packets: Packets) -> list[tuple[Packets, tuple[Step, ...]]]:
        """Give each packet one branch. Concatenated ranges may overlap, and no listing tells which of them wins."""
        chosen: list[tuple[Packets, tuple[Step, ...]]] = []
        taken = self.space.none
        for when, then in step.branches:
            some = packets & self.header.meeting(when, rule.quote)
            if (both := some & taken).satisfiable():
                some = without(some, both & self.space.unknown(rule.quote))
                chosen = [(without(earlier, some), steps) for earlier, steps in chosen]
            chosen.append((some, then))
            taken |= some
        return chosen

    def write(self, rule: Rule, step: Write, packets: Packets) -> None:
        space, header = self.space, self.header
        if (packets & self.replayed).satisfiable():
            packets &= ~self.replayed | space.unknown(rule.quote)
        if step.field == "state":  # it changes only a packet that has no connection
            without_one = header.meeting(in_state("invalid"))
            if step.value != STATES["untracked"]:
                without_one |= header.meeting(in_state("untracked")) & space.unknown(rule.quote)
            packets &= without_one
            for name in OF_THE_CONNECTION if step.value != STATES["untracked"] else ():
                header.forgotten[name] = header.forgotten.get(name, space.none) | packets
        elif step.field == "ct_mark":
            packets &= header.meeting(TRACKED)
            if "ct_mark" in header.forgotten:
                packets &= ~header.forgotten["ct_mark"] | space.unknown(rule.quote)
        if step.value is None:
            value = [(space.all, self._unknown(rule, step.field))]
        else:
            value = [(space.all, space.constant(step.field, step.value))]
        for key in step.reads:
            value = xor(value, header.read(key))
            if key.field in header.forgotten:
                forgotten, unknown = header.forgotten[key.field], self._unknown(rule, key.field)
                value = [*((some & ~forgotten, bits) for some, bits in value), (forgotten, unknown)]
        self._change(rule, step.field, value, packets, known=step.value is not None)

    def _unknown(self, rule: Rule, name: Field) -> Bits:
        if name not in ("mark", "ct_mark"):
            return [self.space.unknown(rule.quote) for _ in self.space.bits[name]]
        self._unknown_marks += 1
        return self.space.unknown_mark(self._unknown_marks - 1, rule.quote)

    def _with_address(self, step: Translate, packets: Packets) -> Translate:
        """Resolve the NAT address `own`. That is the loopback address in output, and elsewhere an address of a link."""
        if step.address != "own":
            return step
        if step.side == "destination" and self._passage.chain.hook == "output":
            return Translate(step.side, address_span(_LOOPBACK[self.space.version]), step.port)
        if step.side == "destination" and self._writes:
            self.redirected |= packets
        return Translate(step.side, ANY_ADDRESS, step.port)

    def translate(self, rule: Rule, step: Translate, packets: Packets, *, undoing: bool = False) -> None:
        self.translated |= packets
        before, header = len(self.changes), self.header
        if isinstance(step.address, tuple):
            self._change_within(rule, step.side, step.address, packets)
            if step.side == "source" and self._writes:
                header.own_source = packets.ite(self.space.unknown(rule.quote), header.own_source)
        if step.port is not None:
            port: Field = "source_port" if step.side == "source" else "port"
            with_ports = packets & header.with_values({}).meeting(PORTS_FOR_NAT)
            self._change_within(rule, port, (1, 65535) if step.port == "any" else step.port, with_ports)
            if step.side == "source" and step.port != "any" and not undoing:
                header.given_source_port |= with_ports
        if not undoing:
            changed = self.space.union([each.packets for each in self.changes[before:]])
            header.write("snat" if step.side == "source" else "dnat", [(self.space.all, [self.space.all])], changed)

    def _change_within(self, rule: Rule, name: Field, span: Span, packets: Packets) -> None:
        """Set the field to some value in the span.

        The bits in which the span's ends differ become unknown, which may allow a little more than the span.
        """
        free, known = (span[0] ^ span[1]).bit_length(), self.space.constant(name, span[0])
        bits = self.space.unknown_bits(name, "what NAT chooses")[:free] + known[free:] if free else known
        self._change(rule, name, [(self.space.all, bits)], packets, known=not free)

    def _change(self, rule: Rule, name: Field, value: Value, packets: Packets, *, known: bool) -> None:
        if self._writes:
            # Comparing a field with unknown bits would take a node for each of its values.
            differing = self.header.differing(name, value) if known else self.space.unknown(rule.quote, usually=True)
            self.changes.append(Change(rule, name, packets & differing))
            self.header.write(name, value, packets)


def _acts(rule: Rule, version: int) -> bool:
    if not rule.steps or (isinstance(rule.steps[0], Family) and rule.steps[0].version != version):
        return False
    return not isinstance(rule.steps[-1], Condition) or not all(isinstance(step, Condition) for step in rule.steps)


def _only_decides(rule: Rule) -> bool:
    return rule.steps[-1] in (ACCEPT, DROP) and all(isinstance(step, Condition) for step in rule.steps[:-1])
