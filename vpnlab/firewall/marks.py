"""How a mark that a rule gives to one packet reaches other packets: by their connection, or by the kernel's answers."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from vpnlab.firewall.header import Header
from vpnlab.firewall.rules import (
    ICMP,
    IS_ERROR,
    TCP,
    TRACKED,
    UDP,
    AllOf,
    Among,
    AnyOf,
    BaseChain,
    Choose,
    Condition,
    Field,
    Not,
    Read,
    Rule,
    Step,
    Write,
    all_of,
    among,
    any_of,
    in_state,
)
from vpnlab.firewall.sets import FIELDS, Packets, Space
from vpnlab.firewall.walk import Walk

_ADDRESSES: tuple[Field, Field] = "source", "destination"
_PORTS: tuple[Field, Field] = "source_port", "port"
_CONNECTION: tuple[Field, ...] = ("protocol", *_ADDRESSES, *_PORTS)
_SYN = 0x2


class Answer(NamedTuple):
    rule: Rule
    """The rule that marks the `questions`, which are the inbound packets that get answered."""
    questions: Packets
    packets: Packets
    """The answers, whose `in_link` is the link that the question came by."""


class ConnectionMarks(NamedTuple):
    """For each way that a packet can go, the packets with each mark that their connection can have."""

    sent: Packets
    received: Packets
    forwarded: Packets


def _only(space: Space, packets: Packets, fields: Iterable[Field]) -> Packets:
    """Widen the set so that it depends only on these fields. All others, and all unknowns, may have any value."""
    kept = set(fields)
    return space.maybe(packets).exists(space.cube_of(field for field in FIELDS if field not in kept))


def _swapped(space: Space, packets: Packets) -> Packets:
    ends = [(one, space.bits[other]) for pair in (_ADDRESSES, _PORTS) for one, other in (pair, pair[::-1])]
    return space.replaced(packets, ends)


def _with_next_mark(walk: Walk, field: Field, packets: Packets) -> Packets:
    """Return the packets with `next_mark` as the value that the field has now."""
    return packets & ~walk.header.differing(field, [(walk.space.all, walk.space.bits["next_mark"])])


def marked_connections(walk: Walk) -> Packets:
    """Return the connections whose mark the walk changed, each with the mark that it has afterwards."""
    space = walk.space
    changed = space.union([change.packets for change in walk.changes if change.field == "ct_mark"])
    packets = _only(space, _with_next_mark(walk, "ct_mark", changed), [*_CONNECTION, "next_mark"])
    return space.replaced(packets, [("next_mark", space.bits["ct_mark"])])


def later_packets(sent: Header, same_way: Packets, other_way: Packets, forwarded: Packets) -> Packets:
    """Return the packets that belong to marked connections.

    `same_way` holds the connections that were marked by a packet going in the same direction as the returned ones, and
    `other_way` those marked by a packet going in the opposite one. `forwarded` holds those marked while forwarded.
    """
    space, meeting = sent.space, sent.meeting
    packets = same_way | _swapped(space, other_way)
    # The first bytes of other protocols need not stay the same on a connection.
    packets |= packets.exists(space.cube_of(_PORTS)) & meeting(Not(among("protocol", TCP, UDP)))
    # An ICMP error goes to an end of the connection, from any host on the way.
    ends = _only(space, packets | forwarded | _swapped(space, forwarded), ["destination", "ct_mark"])
    return (packets | ends & meeting(IS_ERROR)) & meeting(TRACKED)


def packets_of_any(sent: Header, connections: Packets, condition: Condition) -> Packets:
    """Return the packets that meet the condition, with the mark of any of the connections."""
    return _only(sent.space, connections, ["ct_mark"]) & sent.meeting(all_of(TRACKED, condition))


def marks_from_elsewhere(sent: Header, chains: Iterable[BaseChain], of_tunnel: Sequence[int]) -> Packets:
    """Return the older connections with a mark that a rule asks for and no rule gives.

    Such a mark comes from a program, or from rules that are gone. Of the marks that a test treats alike, one is used.
    """
    space, tables = sent.space, {id(chain.table): chain.table for chain in chains}
    rules = (rule for table in tables.values() for each in table.values() for rule in each)
    parts = [part for rule in rules for part in _parts(rule.steps)]
    writes = [each for each in parts if isinstance(each, Write) and each.field in ("mark", "ct_mark")]
    copies = {each.field for each in writes if each.value is None or any(x.field != each.field for x in each.reads)}
    bits = 0
    for write in (each for each in writes if each.field == "ct_mark" or "ct_mark" in copies):
        bits |= -1 if write.value is None else reduce(or_, (each.xor for each in write.reads), write.value)
    given, found = sent.meeting(any_of(among(Read("ct_mark", ~bits), 0), among("ct_mark", *of_tunnel))), space.none
    # Where a rule restores the packet's mark from the connection, a test of the one is a test of the other.
    asked = {"ct_mark", "mark"} if "mark" in copies else {"ct_mark"}
    restored = sent.with_values({"mark": space.bits["ct_mark"]} if "mark" in copies else {})
    for test in parts:
        if isinstance(test, Among) and any(key.field in asked for key in test.keys):
            met = _only(space, restored.meeting(test), ["ct_mark"])
            for some in (each for each in (met, ~met) if each.satisfiable() and not (each & given).satisfiable()):
                found |= sent.meeting(among("ct_mark", space.lowest(some)[0]["ct_mark"]))
    return found & sent.meeting(in_state("established", "related"))


def _parts(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps, with all that stands inside their conditions and maps."""
    for step in steps:
        match step:
            case Not(inner):
                yield from _parts([inner])
            case AllOf(conditions) | AnyOf(conditions):
                yield from _parts(conditions)
            case Choose(branches):
                yield from _parts(each for when, then in branches for each in (when, *then))
            case _:
                yield step


def answers_to(walk: Walk, packets: Packets, marks: Packets, *, by_socket: bool, translates: bool) -> Iterator[Answer]:
    """Yield the answers that inherit one of the `marks` from the inbound `packets`, as the walk has marked those.

    With `by_socket`, this models `tcp_fwmark_accept`: a socket that accepts a connection takes the mark of its first
    packet. Otherwise it models `fwmark_reflect`: the kernel's own resets and ICMP messages take the mark of the packet
    that they answer.
    """
    space = walk.space
    meeting = Header(space, walk.header.routing).meeting
    marked = _with_next_mark(walk, "mark", packets) & space.replaced(marks, [("mark", space.bits["next_mark"])])
    for change in reversed(walk.changes):
        if change.field != "mark" or not (questions := space.maybe(marked & change.packets)).satisfiable():
            continue
        marked &= ~change.packets
        ends = _only(
            space,
            questions,
            ["protocol", "in_link", "next_mark"] if translates else [*_CONNECTION, "in_link", "next_mark"],
        )
        ends = _swapped(space, space.replaced(ends, [("next_mark", space.bits["mark"])]))
        answers = ends & meeting(among("protocol", TCP))
        if not by_socket:
            answers &= meeting(among(Read("flags", _SYN), 0))
            to_asker = _only(space, ends, ["destination", "in_link", "mark"])
            answers |= to_asker & meeting(among("protocol", ICMP[space.version]))
            answers &= meeting(all_of(among("socket", 0), among("fragment", 0)))
        if answers.satisfiable():
            yield Answer(change.rule, questions, answers)
