"""Reads all that the kernel and its tools listed into one ruleset."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from vpnlab.faults.device.rules import (
    FIRST_FREE_PORT,
    IPSET,
    IPTABLES,
    MISLISTED,
    NFT,
    NFT_KERNEL,
    NFT_TEXT,
    OVERLAYS,
    POLICY,
    ROUTES,
    SELECTORS,
    SOURCE_ROUTING,
    STACKS,
    SYSCTLS,
    TC,
    LoadedRules,
)
from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.iptables import read_saved
from vpnlab.firewall.links import Stacks
from vpnlab.firewall.nftables import read_dump, read_nftables
from vpnlab.firewall.other_uplinks import Hooked, hook_again
from vpnlab.firewall.routing import Routing, read_routing
from vpnlab.firewall.rules import ALWAYS, Anything, BaseChain, Condition, Rule, Unreadable, among, name_span

MAX_RULES = 20_000

_WRITTEN_SET = re.compile(r"--(?:add|del)-set (\S+)")
_NOT_NEEDED = NFT, NFT_TEXT
"""nft's own listings, which the analysis can do without. Reports then name a rule by its handle."""


@dataclass(frozen=True)
class Ruleset:
    chains: list[BaseChain]
    routing: Mapping[int, Routing]
    """The policy rules and routes of each IP version."""
    sysctls: frozenset[str] = frozenset()
    """The sysctls that let packets out in more ways and are switched on, as paths below /proc/sys/net."""
    stacks: Stacks = field(default_factory=Stacks)
    links: tuple[str, ...] = ()
    """The names of the links that exist."""

    @property
    def first_free_port(self) -> int | None:
        """The lowest port that any user may bind, if a sysctl has lowered it."""
        return next((int(x.partition("=")[2]) for x in self.sysctls if x.startswith(FIRST_FREE_PORT)), None)

    def links_with(self, version: int, sysctl: str) -> list[str]:
        start, end = f"ipv{version}/conf/", f"/{sysctl}"
        found = (each[len(start) : -len(end)] for each in self.sysctls if each.startswith(start) and each.endswith(end))
        return ["*" if name in ("all", "default") else name for name in found]

    def marks_of_tunnel(self, configured: tuple[int, ...]) -> tuple[int, ...]:
        """Return the marks that policy rules keep out of the tunnel. If one is configured, it alone counts."""
        kept_out = tuple(mark for each in self.routing.values() for mark in each.tunnel_marks)
        return tuple(mark for mark in configured if mark in kept_out) or kept_out or configured


def read_ruleset(loaded: LoadedRules, hooked: Iterable[Hooked] = ()) -> Ruleset:
    """Build the ruleset from the listings. Raise `Unreadable` if one is missing, damaged or too large."""
    for source, reason in loaded.unread.items():
        if source not in _NOT_NEEDED:
            raise Unreadable(reason)
    for table in loaded.texts.get(MISLISTED, "").splitlines():
        raise Unreadable(f"`{table}` lists a rule wrongly: it negates all links or all ports, or has a space in a name")
    texts = {
        source: loaded.texts.get(source, "") for source in (NFT_TEXT, IPSET, SYSCTLS, TC, *IPTABLES, *POLICY, *ROUTES)
    }
    sets = IpSets(texts[IPSET], (name for source in IPTABLES for name in _WRITTEN_SET.findall(texts[source])))
    saved, dump = read_saved(texts), read_dump(loaded.texts[NFT_KERNEL]) if NFT_KERNEL in loaded.texts else None
    if not dump and (texts[NFT_TEXT].strip() or any("is incompatible" in texts[source] for source in IPTABLES)):
        raise Unreadable("nftables has rules, but the kernel was not asked for them")
    if dump:
        hook_again(dump, hooked)
    apart = [table for table in saved if not (dump and table.in_nftables)]
    count = sum(len(lines) for table in apart for lines in table.lines.values())
    count += sum(len(chain.rules) for table in dump.tables for chain in table.chains.values()) if dump else 0
    if count > MAX_RULES:
        raise Unreadable(f"it has {count:,} rules, and the lab reads up to {MAX_RULES:,}")
    shared = {table.in_nftables: table for table in saved if table.in_nftables}
    chains = read_nftables(dump, texts[NFT_TEXT], shared, sets) if dump else []
    chains += (chain for table in apart for chain in table.base_chains(sets))
    for link, hook in map(str.split, texts[TC].splitlines()):
        on_link = among("link" if hook == "egress" else "in_link", name_span(link, None))
        chains.append(_not_read(f"tc filter on {link}, {hook}", hook, on_link))
    for link in loaded.texts.get(OVERLAYS, "").split():  # its outer packets take over the mark of the inner ones
        chains.append(_not_read(f"the overlay link {link}", "output", ALWAYS, skips_routing=False))
    sysctls, unlisted = frozenset(texts[SYSCTLS].split()), loaded.texts.get(SELECTORS, "").splitlines()
    for path, version in SOURCE_ROUTING.items():
        if path in sysctls:  # a packet for the device itself then names the host that it goes on to
            quote = f"sysctl net.{path.replace('/', '.')}=1"
            chains.append(_not_read(quote, "input", ALWAYS, version, skips_routing=False))
    routing = {v: read_routing(v, texts[POLICY[at]], texts[ROUTES[at]], unlisted) for at, v in enumerate((4, 6))}
    for version, found in routing.items():
        if found.encapsulated:
            chains.append(
                _not_read("a route with `encap`", "output", among("destination", *found.encapsulated), version)
            )
    links = tuple(dump.links.values()) if dump else ()
    return Ruleset(chains, routing, sysctls, Stacks.read(loaded.texts.get(STACKS, "")), links)


def _not_read(
    quote: str, hook: str, applies: Condition, version: int | None = None, *, skips_routing: bool = True
) -> BaseChain:
    """Return a chain that stands for something, such as a tc filter, that can change a packet or send it anywhere."""
    return BaseChain(
        name=quote,
        table={quote: [Rule(quote, (Anything(skips_routing),))]},
        versions=(version,) if version else (4, 6),
        hook=hook,
        priority=0,
        kind="filter",
        accepts=True,
        policy="",
        applies=applies,
    )
