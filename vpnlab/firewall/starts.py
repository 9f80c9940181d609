"""The packets that there can be, whatever path they take."""

from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Chains
from vpnlab.firewall.rules import (
    EXTENSION_HEADERS,
    NO_EXTENSION,
    Condition,
    Family,
    Field,
    Not,
    all_of,
    among,
    any_of,
    in_state,
)
from vpnlab.firewall.sets import Packets

_LIKE_DISCOVERY = all_of(among("protocol", 58), among("icmp_type", (130, 143), (151, 153)))


def well_formed(sent: Header) -> Packets:
    extensions = EXTENSION_HEADERS if sent.space.version == 6 else ()
    states = sent.meeting(in_state("new", "established", "related", "invalid", "untracked"))
    return states & sent.space.within("next_header", [(each, each) for each in (NO_EXTENSION, *extensions)])


def of_any_connection(sent: Header, chains: Chains) -> Packets:
    older = in_state("established", "related")
    parts: list[Condition] = [any_of(older, among("reply", 0))]
    flags: dict[Field, str] = {"dnat": "destination", "snat": "source"}
    for flag, side in flags.items():
        later = any_of(older, all_of(in_state("new"), among("repeat", 1)))
        parts.append(any_of(among(flag, 0), later) if chains.may_translate(side) else among(flag, 0))
    # Only copies, neighbour discovery and its like are untracked. The latter never gets a connection.
    parts.append(any_of(Not(in_state("untracked")), all_of() if chains.copy else _LIKE_DISCOVERY))
    discovery = all_of(among("protocol", 58), among("fragment", 0), among("icmp_type", (130, 136), 143))
    parts.append(Not(all_of(Family(6), discovery, older)))
    return well_formed(sent) & sent.meeting(all_of(*parts))
