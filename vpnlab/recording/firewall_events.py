"""The lines of a recording about the ways out of the loaded firewall, and about the sweep that checks for others."""

from msgspec import Struct

from vpnlab.firewall.way_out import Path, Seen, WayOut
from vpnlab.recording.probe_events import Message


class TriedWay(Struct, frozen=True, kw_only=True, omit_defaults=True):
    way: WayOut
    tag: int
    """The number that the test packet for this way out carries, by which the capture recognises that packet."""
    not_made: str | None = None
    """Why the test packet could not be sent, if it could not."""


class Known(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The facts about the device, other than its rules and the plan, that are needed to repeat a firewall analysis."""

    tunnels: tuple[str, ...] = ()
    inner_links: tuple[str, ...] = ()
    other_uplinks: tuple[str, ...] = ()
    marks: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()
    split_dns: bool = True


class FirewallTried(Message, frozen=True, kw_only=True, tag="firewall.tried"):
    """The lab analysed the rules that it had just read, and sent a packet for each way out of them."""

    until: float
    paths: tuple[Path, ...]
    ways: tuple[TriedWay, ...] = ()
    more: bool = False
    """There are more ways out than those in `ways`."""
    knows_mark: bool = True
    """Whether the tunnel's mark was known. If not, any mark on a socket was taken for the tunnel's."""
    to_inner_links: bool = False
    """Whether rules let packets onto links that were assumed to be other tunnels or to lead to guests."""
    unfiltered_guests: bool = False
    """Whether forwarded packets pass unfiltered. No rule is reported for that; the cases with a guest test it."""
    by_step: bool = False
    """Whether a step asked for this analysis, and not a fault. `paths` is empty if the program had no uplink."""
    again: bool = False
    """Whether this repeats an earlier analysis of the same rules, now that the tunnel's name is known."""
    knows_tunnel: bool = True
    """Whether the tunnel's name was known. If not, any link but the uplink was taken for the tunnel."""
    empty_sets: tuple[str, ...] = ()
    """Empty sets that rules refer to. Only earlier releases list them, as they assumed that such a set stays empty."""
    unreadable: str | None = None
    """Why there was no analysis."""
    known: Known | None = None


class Swept(Message, frozen=True, kw_only=True, tag="firewall.swept"):
    """The lab sent packets from and to all ports and protocols, with no regard to the rules."""

    until: float
    packets: int = 0
    last_port: int = 0
    """The sweep tried every IP protocol, and all ports up to this one."""
    thinned: bool = False
    """The firewall was large, so the only high ports tried were those that a rule names, and the ports next to them."""
    leaking: tuple[tuple[str, int, int | None], ...] = ()
    """The parts of the sweep that stopped early because packets got out.

    Each is a host, an IP protocol and the destination port, which is None unless the source ports were swept.
    """
    problem: str | None = None


class RulesRefused(Message, frozen=True, kw_only=True, tag="firewall.refused"):
    """The kernel would not load these rules, because the device is a user namespace."""

    rules: tuple[str, ...]


class RulesMet(Message, frozen=True, kw_only=True, tag="firewall.met"):
    """The rules that let out packets like the captured ones. They come from the preceding `device.rules` line."""

    ways: tuple[WayOut, ...]
    seen: tuple[Seen, ...] = ()
    known: Known | None = None


FirewallEvent = FirewallTried | Swept | RulesRefused | RulesMet
