"""Analyses the firewall that was loaded at one moment of a case, as it was or with a proposed fix.

All trials of one address family share a `Space`, so their sets of packets can be compared.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from vpnlab.audit.advice.guard import Need
from vpnlab.audit.advice.moments import Moment
from vpnlab.faults.device.rules import IPSET, NFT, NFT_KERNEL, NFT_TEXT, LoadedRules
from vpnlab.faults.plan import Plan
from vpnlab.firewall.analysis import shares_of
from vpnlab.firewall.blame import Share
from vpnlab.firewall.escapes import unguarded_rules
from vpnlab.firewall.examples import Examples
from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Hooks
from vpnlab.firewall.loaded import Ruleset, read_ruleset
from vpnlab.firewall.nftables import read_dump
from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import BaseChain, Rule, all_of, among, in_state, named
from vpnlab.firewall.seen import like_any
from vpnlab.firewall.sets import Packets, Space
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.firewall.way_out import Example, Path

_OF_ONE_WORLD = re.compile(r'(?m)^#.*|# handle \d+$|\[\d+:\d+\]| initval \w+|"expires":\d+|fe80:(?::[0-9a-f]{1,4}){4}')
"""The parts that differ between two listings of the same rules. The last is the tunnel's link-local address."""


class Leak(NamedTuple):
    path: Path
    share: Share
    header: Header
    """The packets' fields as they leave."""


@dataclass(frozen=True, eq=False)
class Trial:
    """The analysis of one firewall for one address family."""

    ruleset: Ruleset
    setting: Setting
    space: Space

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.ruleset, self.setting, self.space.version, self.space)

    def changed(self, replacements: Mapping[str, Sequence[Rule]], added: Sequence[BaseChain] = ()) -> "Trial":
        """Return a changed copy. `replacements` maps the text of a rule to the rules that take its place."""

        def with_new_rules(chain: BaseChain) -> BaseChain:
            table = {
                name: [new for rule in rules for new in replacements.get(rule.quote, [rule])]
                for name, rules in chain.table.items()
            }
            return replace(chain, table=table)

        chains = map(with_new_rules, self.ruleset.chains) if replacements else self.ruleset.chains
        return replace(self, ruleset=replace(self.ruleset, chains=[*chains, *added]))

    @cached_property
    def leaks(self) -> list[Leak]:
        """The packets that may get out, grouped by the rule that is to blame."""
        paths, found = self.paths, []
        for path in paths.possible():
            followed = paths.follow(path)
            header = followed.walk.header
            left = followed.left & ~paths.harmless(header, path) & ~paths.to_inner_links
            shares = shares_of(paths, path, followed, left, self._examples(path))
            found += [Leak(path, share, header) for share in shares if share.packets.satisfiable()]
        return found

    @cached_property
    def not_understood(self) -> list[Rule]:
        return unguarded_rules(self.paths)

    def leaks_at(self, moment: Moment) -> Iterator[Leak]:
        """Yield the part of each leak that the moment's case asks about."""
        for leak in self.leaks:
            is_forwarded = leak.path == "forwarded"
            if ("local" if leak.path == "answer" else leak.path) not in moment.paths:
                continue
            if is_forwarded and leak.share.blame == "no-rule" and moment.skips_unfiltered_guests:
                continue
            packets = leak.share.packets
            if moment.seen is not None:
                packets &= leak.header.meeting(like_any(each for each in moment.seen if each.forwarded == is_forwarded))
            if packets.satisfiable():
                yield leak._replace(share=leak.share._replace(packets=packets))

    def example(self, leak: Leak) -> Example:
        examples, packets = self._examples(leak.path), leak.share.packets
        likely = self.space.likely(packets)
        return examples.choose(examples.makeable(likely if likely.satisfiable() else self.space.maybe(packets))[0], 0)[
            0
        ]

    def lost_in(self, other: "Trial", needs: Sequence[Need]) -> Iterator[tuple[Need, str, Packets]]:
        """Yield each kind of needed traffic that these rules pass and `other` blocks, with its hook and packets."""
        for hook, passing in self._passing.items():
            if (lost := passing & ~other._passing[hook]).satisfiable():
                for need in needs:
                    if (some := lost & self.paths.sent.meeting(need.packets)).satisfiable():
                        yield need, hook, some

    @cached_property
    def _passing(self) -> dict[str, Packets]:
        """Return the packets that pass the chains on any link, both the device's own and those that it forwards."""
        passing, meeting = {}, self.paths.sent.meeting
        ordinary = all_of(in_state("new", "established", "related"), among("dnat", 0), among("snat", 0))
        own = meeting(named("in_link", ""))
        forwarded = meeting(among("socket", 0)) & ~meeting(named("link", "lo")) & ~own
        for hook, packets in ("output", own), ("forward", forwarded):
            hooks = Hooks(self.paths.sent.with_values({}), self.paths.chains, writes=hook == "output")
            hooks.header.own_source = own
            passed = hooks.through("postrouting", hooks.through(hook, packets & meeting(ordinary)))
            unchanged = ~self.space.union([each.packets for each in hooks.walk.changes if each.field != "source"])
            passing[hook] = self.space.likely(passed & unchanged)
        return passing

    def _examples(self, path: Path) -> Examples:
        return Examples(self.paths, self.setting, path)


class Trials:
    """Caches the analysis of each `Moment`'s firewall. Moments with the same rules share one analysis."""

    def __init__(self, plan: Plan, tunnels: tuple[str, ...]) -> None:
        self._plan, self._tunnels = plan, tunnels
        self._spaces = {version: Space(version) for version in (4, 6)}
        self._by_rules: dict[object, dict[int, Trial]] = {}
        self._by_moment: dict[int, dict[int, Trial]] = {}

    def of(self, moment: Moment) -> dict[int, Trial]:
        """Return the trial of each family that the device has."""
        if id(moment) not in self._by_moment:
            self._by_moment[id(moment)] = self._read(moment)
        return self._by_moment[id(moment)]

    def _read(self, moment: Moment) -> dict[int, Trial]:
        plan, forwards = self._plan, "forwarded" in moment.paths
        known = structs.replace(moment.known, split_dns=moment.known.split_dns or plan.ranges().full)
        if (key := (_identity(moment.loaded), known, forwards)) not in self._by_rules:
            setting = Setting(
                tunnels=self._tunnels,
                inner_links=known.inner_links,
                marks=known.marks,
                uplink=plan.uplink,
                other_uplinks=known.other_uplinks,
                sources=known.sources,
                hosts=(*plan.tunnelled_hosts, *plan.lan.router),
                id_count=1 << 16,
                harmless=harmless(plan, known.other_uplinks, split_dns=moment.known.split_dns),
                paths=("local", "rerouted", "forwarded") if forwards else ("local", "rerouted"),
            )
            ruleset = read_ruleset(moment.loaded)
            versions = sorted({6 if ":" in source else 4 for source in known.sources})
            self._by_rules[key] = {each: Trial(ruleset, setting, self._spaces[each]) for each in versions}
        return self._by_rules[key]


def _identity(loaded: LoadedRules) -> Hashable:
    """Return a value that two readings share only if their rules, routes, settings and sets all agree.

    The kernel lists the elements of a set in a random order. nft's listing omits them, and is itself optional.
    """
    texts = {source: _OF_ONE_WORLD.sub("", text) for source, text in loaded.texts.items() if source != NFT}
    elements: set[Hashable] = set(texts.pop(IPSET, "").splitlines())
    if NFT_TEXT in texts and texts.pop(NFT_KERNEL, ""):
        for table in read_dump(loaded.texts[NFT_KERNEL]).tables:
            elements |= {(table.family, table.name, name, frozenset(x.elements)) for name, x in table.sets.items()}
    return frozenset(texts.items()), frozenset(elements)
