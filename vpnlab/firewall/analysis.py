"""Computes the ways out of a loaded firewall, each with a rule to blame and an example packet."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import structs
from oxidd.util import DDMemoryError

from vpnlab.faults.device.rules import IPV6_ON_LINK, IPV6_ON_NEW_LINKS
from vpnlab.firewall.allowing import allow_for
from vpnlab.firewall.blame import Share, shares
from vpnlab.firewall.escapes import unguarded_rules
from vpnlab.firewall.examples import Examples
from vpnlab.firewall.loaded import Ruleset
from vpnlab.firewall.paths import Followed, Paths
from vpnlab.firewall.rules import ALWAYS, Condition, Read, Rule, Unreadable
from vpnlab.firewall.sets import MAX_NODES, Packets
from vpnlab.firewall.setting import Setting
from vpnlab.firewall.way_out import OF_GUESTS, ON_UPLINK, Path, WayOut

MAX_WAYS = 32
"""The most ways out that are listed for one family and path."""
_QUOTE_LENGTH = 400
_FILTERED_AT = {"forwarded": "forward", "macvlan": "egress", "bridged": "egress"}


@dataclass
class Analysis:
    ways: list[WayOut] = field(default_factory=list)
    more: bool = False
    """Whether there are more ways out than those listed."""
    knows_mark: bool = True
    """Whether the tunnel's mark is known. If it is not, every marked socket was taken for the tunnel's."""
    to_inner_links: bool = False
    """Whether rules also let packets onto inner links (see `INNER_LINKS`), which does not count as a way out."""


def analyse(ruleset: Ruleset, setting: Setting, only: Condition = ALWAYS) -> Analysis:
    """Find the ways out for the packets that meet `only` as they leave. Raise `Unreadable` if a limit is passed."""
    versions = sorted(setting.versions | {6} if _has_ipv6_elsewhere(ruleset, setting) else setting.versions)
    analysis = Analysis(knows_mark=bool(ruleset.marks_of_tunnel(setting.marks)))
    try:
        for version in versions:
            add_ways(analysis, Paths(ruleset, setting, version), setting, only)
    except DDMemoryError:
        raise Unreadable(f"its sets of packets need more than the {MAX_NODES:,} nodes that the lab allows") from None
    return analysis


def _has_ipv6_elsewhere(ruleset: Ruleset, setting: Setting) -> bool:
    links = {each.removeprefix(IPV6_ON_LINK) for each in ruleset.sysctls if each.startswith(IPV6_ON_LINK)}
    return IPV6_ON_NEW_LINKS in ruleset.sysctls or bool(links - {"lo", *setting.tunnels})


def add_ways(analysis: Analysis, paths: Paths, setting: Setting, only: Condition = ALWAYS) -> None:
    """Add the ways out of one family."""
    unguarded = unguarded_rules(paths) if only == ALWAYS else []
    for path in paths.possible():
        followed, examples = paths.follow(path), Examples(paths, setting, path)
        header = followed.walk.header
        if path in ON_UPLINK:  # only this analysis has the egress chains of a snapshot's other uplinks
            unguarded += (each.rule for each in followed.walk.escapes if each.chain.hook == "egress")
        leaks = followed.left & ~paths.harmless(header, path) & header.meeting(only)
        analysis.to_inner_links |= (leaks & paths.to_inner_links).satisfiable()
        leaks &= ~paths.to_inner_links
        found = [shares_of(paths, path, followed, leaks, examples), _escaped(paths, path, followed, unguarded)]
        seen: set[str] = set()
        for share in (share for each in found for share in each):
            if share.rule in seen or not share.packets.satisfiable():
                continue
            if len(seen) == MAX_WAYS:
                analysis.more = True
                break
            seen.add(share.rule)
            analysis.ways.append(_way(followed, share, leaks, examples, len(analysis.ways)))
    named = {way.rule for way in analysis.ways}
    for rule in [each for each in dict.fromkeys(unguarded) if shortened(each.quote) not in named][:MAX_WAYS]:
        examples = Examples(paths, setting, "local")
        example, _ = examples.choose(examples.usual, len(analysis.ways))
        reason = "none of the lab's packets reaches that rule"
        way = WayOut(rule=shortened(rule.quote), blame="not-understood", example=example, sure=False, unmakeable=reason)
        analysis.ways.append(way)


def shares_of(paths: Paths, path: Path, followed: Followed, leaks: Packets, examples: Examples) -> Iterator[Share]:
    if not leaks.satisfiable():
        return
    if path == "answer":
        for answer in paths.answers:
            yield Share(answer.rule.quote, "marks-answers", leaks & answer.packets)
        return
    unchanged = paths.space.all
    if paths.rewrites:
        as_sent = paths.follow(path, writes=False)
        unchanged = paths.space.maybe(as_sent.left & ~paths.harmless(as_sent.walk.header, path))
    yield from shares(followed, leaks, unchanged, examples.usual, _FILTERED_AT.get(path, "output"))


def _escaped(paths: Paths, path: Path, followed: Followed, unguarded: list[Rule]) -> Iterator[Share]:
    """Yield the packets on this path that reach each `unguarded` rule, so that the lab can send one as a test."""
    for escape in followed.walk.escapes:
        if escape.rule in unguarded and path != "answer":
            packets = escape.packets & followed.started & ~paths.to_inner_links
            harmful = packets & ~paths.harmless(paths.sent, path)
            yield Share(escape.rule.quote, "not-understood", harmful if harmful.satisfiable() else packets)


def _way(followed: Followed, share: Share, leaks: Packets, examples: Examples, number: int) -> WayOut:
    space = followed.walk.space
    packets, unmakeable = examples.makeable(space.maybe(share.packets))
    sure = packets & examples.whatever_the_kernel_sees(space.surely(leaks))
    likely = packets & space.likely(share.packets)
    example, one = examples.choose(next(each for each in (sure, likely, packets) if each.satisfiable()), number)
    bits = next(
        bits
        for some, bits in followed.walk.header.read(Read("destination"))
        if (some & one & share.packets).satisfiable()
    )
    arrives_at = examples.address(sum(1 << at for at, bit in enumerate(bits) if not (one & ~bit).satisfiable()))
    if example.state != "new":  # the lab makes an older connection without NAT
        arrives_at = example.destination
    if arrives_at == example.source and example.path not in OF_GUESTS:
        unmakeable = "the device would send it to itself"
    return WayOut(
        rule=shortened(share.rule),
        blame=share.blame,
        example=example if arrives_at == example.destination else structs.replace(example, sent_on_to=arrives_at),
        sure=sure.satisfiable(),
        doubts=() if sure.satisfiable() else tuple(map(shortened, space.doubts(leaks | share.packets, one)[:3])),
        unmakeable=unmakeable,
        allow=allow_for(share.decider, followed.walk.header, share.packets) if share.decider else (),
    )


def shortened(quote: str) -> str:
    """Cut the middle out of a long rule, because its verdict stands at its end."""
    return quote if len(quote) <= _QUOTE_LENGTH else f"{quote[: _QUOTE_LENGTH - 100]} ... {quote[-95:]}"
