"""Gives a snapshot's other uplinks their egress chains back.

The device lacks those links, so it loads their chains without a hook.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vpnlab.firewall.nft_dump import Chain, Dump
from vpnlab.snapshot.file import Snapshot
from vpnlab.snapshot.rules import NFT_TABLE, given_egress, standing_for

_EGRESS = 1
_BRIDGES = "bridge", "openvswitch"
_SHARING_A_PARENT = "macvlan", "macvtap", "ipvlan", "ipvtap"
_HARDENS_TABLE, _HARDENS_CHAIN = "vpnlab_killswitch", "link_0"
"""The file of `harden` has this chain for the first uplink. Its script replaces it by one for each physical link."""
_EGRESS_CHAIN = re.compile(
    r"(?m)^\tchain (?P<name>\S+) \{\n(?:\t\tcomment .*\n)?\t\ttype filter hook egress devices? (?P<devices>.*) "
    r"priority (?:filter)?(?P<priority>[-+ \d]*); policy (?P<policy>\w+);"
)


class Hooked(NamedTuple):
    """A netdev chain that all frames meet which leave by `link`."""

    link: str
    table: str
    chain: str
    priority: int = 0
    accepts: bool = True
    keeps_hook: bool = False
    """Whether the device has loaded it with a hook, which gives the priority and the policy."""


def with_guests(snapshot: Snapshot, uplink: str) -> tuple[str, ...]:
    """Return the other links by which a guest's frames may leave. A PPP link carries no Ethernet frames.

    A bridged guest's go straight to a port of the bridge, and do not meet the bridge's own egress chain. Nor do they
    meet that of the machine's own macvlan link, if the guest has one on the same parent.
    """
    beneath = {name for link in (uplink, *snapshot.ways_out) for name in snapshot.beneath(link)}
    bridges = {link.name for link in snapshot.links if link.kind in _BRIDGES and link.name in beneath}
    of_bridges = {link.name: link.master for link in snapshot.links if link.master in bridges}
    # A port leads out if filters on all the other ports would not be enough.
    ports = (name for name, bridge in of_bridges.items() if not snapshot.is_behind(bridge, of_bridges.keys() - {name}))
    parents = (x.lower for x in snapshot.links if x.kind in _SHARING_A_PARENT and x.name in beneath and x.lower)
    without = uplink, *(link.name for link in snapshot.links if link.kind == "ppp")
    return tuple(sorted(snapshot.ways_out.union(ports, parents).difference(without)))


def links_to_filter(snapshot: Snapshot, uplink: str) -> list[str]:
    """Return the lowest of the uplink and those links. Each frame that leaves meets just one of them."""
    links = {uplink, *with_guests(snapshot, uplink)}
    return sorted(name for name in links if not snapshot.is_behind(name, links - {name}))


def egress_chains(snapshot: Snapshot, links: Iterable[str], given: str) -> Iterator[Hooked]:
    """Yield the chains of these links: those in the later rules `given`, and those that they cannot have replaced."""
    tables = NFT_TABLE.finditer(snapshot.rules["nft"])
    kept = [x for x in tables if not re.search(rf"flush\s+ruleset|table\s+netdev\s+{re.escape(x['name'])}\b", given)]
    is_without_script = any(x["name"] == _HARDENS_TABLE and f"chain {_HARDENS_CHAIN} " in x[0] for x in kept)
    for link in links:
        beneath = standing_for(link, snapshot)
        if not is_without_script:
            yield Hooked(link, _HARDENS_TABLE, _HARDENS_CHAIN, 300)
        for name, found, devices in given_egress(given, snapshot):
            if snapshot.is_behind(link, devices):
                yield Hooked(link, name, found["chain"], keeps_hook=True)
        for table in kept:
            for found in _EGRESS_CHAIN.finditer(table[0]):
                if not beneath.isdisjoint(re.findall(r'[^\s",{}]+', found["devices"])):
                    priority = int(found["priority"].replace(" ", "") or 0)
                    yield Hooked(link, table["name"], found["name"], priority, found["policy"] == "accept")


def hook_again(dump: Dump, chains: Iterable[Hooked]) -> None:
    """Put each of the chains that is still loaded on its link."""
    tables: dict[str, dict[str, Chain]] = {each.name: each.chains for each in dump.tables if each.family == "netdev"}
    for each in chains:
        if chain := tables.get(each.table, {}).get(each.chain):
            if chain.hook is None and not each.keeps_hook:
                chain.hook, chain.kind, chain.priority, chain.accepts = _EGRESS, "filter", each.priority, each.accepts
            if chain.hook == _EGRESS:
                chain.devices.append(each.link)
