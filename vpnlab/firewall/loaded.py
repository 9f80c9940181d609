"""All that the tools listed, read into one ruleset."""

from collections.abc import Mapping
from dataclasses import dataclass

from vpnlab.faults.device.rules import IPSET, IPTABLES, NFT, NFT_TEXT, POLICY, ROUTES, LoadedRules
from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.iptables import SavedTable, read_saved, sets_that_grow
from vpnlab.firewall.nftables import read_nftables
from vpnlab.firewall.routing import Routing, read_routing
from vpnlab.firewall.rules import BaseChain, Unreadable

MAX_RULES = 20_000

_SHARED, _LEGACY = IPTABLES[:2], IPTABLES[2:]
"""iptables-nft shares its tables with nftables."""


@dataclass(frozen=True)
class Ruleset:
    chains: list[BaseChain]
    routing: Mapping[int, Routing]
    """By IP version."""
    empty_sets: tuple[str, ...] = ()
    """The named ones that rules look up."""

    @property
    def tunnel_marks(self) -> tuple[int, ...]:
        return tuple(mark for each in self.routing.values() for mark in each.tunnel_marks)


def read_ruleset(loaded: LoadedRules) -> Ruleset:
    """Raises `Unreadable`."""
    if loaded.unread:
        raise Unreadable(next(iter(loaded.unread.values())))
    texts = {source: loaded.texts.get(source, "") for source in (NFT, NFT_TEXT, IPSET, *IPTABLES, *POLICY, *ROUTES)}
    _refuse_too_many(texts)
    sets = IpSets(texts[IPSET], sets_that_grow("\n".join(texts[source] for source in IPTABLES)))

    def saved(sources: tuple[str, ...]) -> list[SavedTable]:
        pairs = zip((4, 6), sources, strict=True)
        return [table for v, name in pairs for table in read_saved(texts[name], name.removesuffix("-nft"), v, sets)]

    shared, own = saved(_SHARED), saved(_LEGACY)
    if texts[NFT].strip():
        by_key = {("ip" if table.version == 4 else "ip6", table.name): table for table in shared}
        chains, empty = read_nftables(texts[NFT], texts[NFT_TEXT], by_key)
    elif texts[NFT_TEXT].strip() or any("is incompatible" in texts[source] for source in _SHARED):
        raise Unreadable("nftables has rules, but nft did not list them")
    else:
        chains, empty, own = [], [], shared + own
    chains += (chain for table in own for chain in table.base_chains())
    routing = {v: read_routing(v, texts[POLICY[at]], texts[ROUTES[at]]) for at, v in enumerate((4, 6))}
    return Ruleset(chains, routing, tuple(dict.fromkeys([*empty, *sets.empty])))


def _refuse_too_many(texts: Mapping[str, str]) -> None:
    shared, legacy = (sum(texts[source].count("\n-A ") for source in sources) for sources in (_SHARED, _LEGACY))
    if (count := (texts[NFT].count('{"rule":') or shared) + legacy) > MAX_RULES:
        raise Unreadable(f"it has {count:,} rules, and the lab reads up to {MAX_RULES:,}")
