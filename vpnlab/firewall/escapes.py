"""Finds the statements that are not understood and that no later rule keeps from causing a leak.

Such a statement may turn any packet that reaches it into any other, at any hook and on any link. So it is harmless only
if the chains after it stop every possible leak.
"""

from functools import cache

from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import Anything, Rule, all_of, among, any_of, named
from vpnlab.firewall.walk import Escape, Walk

_LIKE_OWN = any_of(named("in_link", ""), all_of(among("hops", 255), among("protocol", 58)))
"""What a guard can tell the device's own packets by. A guest's is not taken to be made like that."""


def unguarded_rules(paths: Paths) -> list[Rule]:
    @cache
    def leaks(after: int | None, skips_routing: bool, meets_guests: bool = False) -> bool:
        followed = paths.follow_any(after=after, skips_routing=skips_routing)
        harmless = paths.harmless(followed.walk.header)
        if meets_guests:
            harmless &= paths.sent.meeting(_LIKE_OWN) | paths.harmless(followed.walk.header, "forwarded")
        return (followed.left & ~harmless & ~paths.to_inner_links).satisfiable()

    def is_unguarded(escape: Escape) -> bool:
        chain = escape.chain
        if chain.hook == "egress" or chain.kind == "nat":  # NAT can make a packet look like one that may leave
            return True
        if chain.hook == "ingress" or escape.step.skips_routing:
            return leaks(None, True)
        return leaks(chain.priority if chain.hook == "postrouting" else None, False, chain.hook != "output")

    return list(dict.fromkeys(escape.rule for escape in _reachable(paths) if is_unguarded(escape)))


def _reachable(paths: Paths) -> list[Escape]:
    """Return the statements that are not understood and that some packet can reach.

    Each chain is given every possible packet, whatever the chains before it do.
    """
    escapes = []
    for chain, steps in paths.chains.steps.items():
        if any(isinstance(step, Anything) for _, step in steps):
            walk = Walk(paths.sent.with_values({}))
            walk.header.own_source = paths.space.unknown("")
            walk.header.forgotten["tag"] = paths.space.all
            walk.base_chain(chain, paths.space.all)
            escapes += walk.escapes
    return escapes
