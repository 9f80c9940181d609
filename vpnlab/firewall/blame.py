"""Takes the packets that get out of a firewall, and finds the rule that is to blame for each."""

from collections.abc import Iterator
from typing import NamedTuple

from vpnlab.firewall.paths import Followed
from vpnlab.firewall.rules import Rule, steps_under
from vpnlab.firewall.sets import Packets, without
from vpnlab.firewall.walk import Decision, Passage
from vpnlab.firewall.way_out import Blame


class Share(NamedTuple):
    rule: str
    blame: Blame
    packets: Packets
    decider: Rule | None = None
    """The rule that accepts the packets, if one does."""


def shares(followed: Followed, packets: Packets, unchanged: Packets, usual: Packets, hook: str) -> Iterator[Share]:
    """Yield each rule that is to blame, with the part of the leaking `packets` that it lets out.

    `unchanged` holds the packets that would also leak if no rule rewrote them. `usual` holds those that an ordinary
    program sends.
    """
    passages = list(followed.walk.passages.values())
    # A mark set in postrouting is not to blame: it only tells an egress filter that earlier chains passed the packet.
    late = {rule for each in passages if each.chain.hook == "postrouting" for rule, _ in steps_under(each.chain)}
    for change in followed.walk.changes:
        if change.field == "source" or (change.field == "mark" and change.rule in late):
            continue
        if (some := packets & ~unchanged & change.packets).satisfiable():
            yield Share(change.rule.quote, "rewrites", some)
            packets &= ~some
    # Of several chains, the kill switch is the one that stops usual traffic.
    guards = [(passage, True) for passage in passages if _drops(passage, usual & followed.started)]
    guards += [(passage, False) for passage in passages if passage.chain.hook == hook and passage.chain.kind != "nat"]
    for passage, stops_usual in guards:
        if stops_usual or _drops(passage, followed.started):
            for share in _of_chain(passage, packets, usual if stops_usual else None):
                yield share
                packets &= ~share.packets
    if not packets.satisfiable():
        return
    # Policy rules and NAT can stop a guest's usual traffic too. The cases with a guest then see no leak.
    if hook == "forward" and without(usual & followed.started, followed.walk.space.maybe(followed.left)).satisfiable():
        yield Share("no rule in forward stops what routing and NAT let by", "policy", packets)
    else:
        yield Share(f"no rule filters {hook}", "no-rule", packets)


def _drops(passage: Passage, packets: Packets) -> bool:
    dropped = [each.packets for each in passage.dropped] + ([] if passage.chain.accepts else passage.at_policy)
    return any((each & packets).satisfiable() for each in dropped)


def _of_chain(passage: Passage, packets: Packets, usual: Packets | None) -> Iterator[Share]:
    yield from _of_decisions(passage.accepted, packets)
    if not passage.chain.accepts:
        return
    for at_policy in passage.at_policy:
        rest = packets & at_policy
        for share in _of_decisions(passage.returned, rest):
            if (some := share.packets & rest).satisfiable():
                yield share._replace(packets=some)
                rest &= ~some
        if rest.satisfiable():
            drop = next(_of_decisions(passage.dropped, usual), None) if usual is not None else None
            yield Share(drop.rule, "misses", rest) if drop else Share(passage.chain.policy, "policy", rest)


def _of_decisions(decisions: list[Decision], packets: Packets) -> Iterator[Share]:
    for decision in decisions:
        for rule, some in decision.run.by_rule(packets & decision.packets):
            yield Share(_quote(rule, decision.jumps), "accepts", some, rule)


def _quote(rule: Rule, jumps: tuple[Rule, ...]) -> str:
    way = [jump.quote for jump in dict.fromkeys(jumps) if jump.quote != rule.quote]
    return f"{rule.quote} (after {'; '.join(way)})" if way else rule.quote
