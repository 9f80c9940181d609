"""Tells the lab's changes to the device from the client's.

The lab takes a snapshot on either side of each of its faults. A client may react between the two, so a difference is
the lab's only if it is of the sort that this fault makes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import ip_interface, ip_network

from vpnlab.faults.device.announcements import HOME_DOMAIN, WIDE_DOMAIN
from vpnlab.faults.device.base import DeviceFault
from vpnlab.faults.device.network import DnsChange, NetworkSwitch
from vpnlab.faults.device.uplink import NETWORK_METRIC
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.settings import FIREWALL, Item, State

_NEW_LINK = re.compile(r"(\S+) (?:up|down), (?:veth|bridge|macvlan),")
_MAIN_ROUTE = re.compile(r"(?P<to>\S+)(?P<via> via \S+)? dev \S+(?: src \S+)?(?: metric (?P<metric>\d+))?")
_EVERYWHERE = ("0.0.0.0/0", "::/0")
_STOCK_RULE = re.compile(r"IPv[46] priority \d+ src all table (?:local|main|default)")
"""Matches the kernel's default policy rules. `ip rule restore` adds a copy of each."""
_LABS_RULE = re.compile(r"\bvpnlab-|\binet outbound\b|-N DOCKER-USER$|-A FORWARD -j DOCKER-USER$")
_DOCKERS_RULE = re.compile(r"-A FORWARD -[io] (\S+) .*-j ACCEPT$")


@dataclass
class Changes:
    added: Counter[Item] = field(default_factory=Counter)
    removed: Counter[Item] = field(default_factory=Counter)

    @classmethod
    def between(cls, before: State, after: State) -> "Changes":
        old, new = Counter(before.items), Counter(after.items)
        return cls(new - old, old - new)

    def then(self, later: "Changes") -> "Changes":
        added, removed = self.added + later.added, self.removed + later.removed
        return Changes(added - removed, removed - added)


def by_faults(facts: Facts, first: State, states: Sequence[State]) -> Changes:
    """Return what the lab's faults changed, and did not change back. `first` is from before the client's start."""
    around: defaultdict[int | None, list[State]] = defaultdict(list)
    for state in states:
        around[state.taken.fault].append(state)
    labs = Changes()
    for episode, fault in facts.device_episodes:
        shots, changes = around[episode.id], Changes()
        for before, after in zip(shots[::2], shots[1::2], strict=False):
            changes = changes.then(Changes.between(before, after))
        reach = _Reach(facts, fault, first, shots)
        labs.added += Counter(filter(reach.may_add, changes.added.elements()))
        labs.removed += Counter(filter(reach.may_remove, changes.removed.elements()))
    return labs


def moved_items(facts: Facts, first: State, labs: Changes, at: float) -> dict[Item, Item]:
    """Map each address, route or resolver of the first LAN to the one that replaced it at a change of network."""
    old, new = facts.plan.lan, facts.plan.other_lan
    prefixes = {f"{old.prefix}.": f"{new.prefix}.", old.prefix_v6: new.prefix_v6}
    pattern = re.compile(rf"(?<![\w.:])(?:{'|'.join(map(re.escape, prefixes))})")
    moved = {}
    for item in first.items:
        text = pattern.sub(lambda match: prefixes[match[0]], item.key)
        counterpart = replace(item, key=text, text=text)
        if text != item.key and (counterpart in labs.added or _was_handed_out(facts, first, item, at)):
            moved[item] = counterpart
    return moved


def _was_handed_out(facts: Facts, first: State, item: Item, at: float) -> bool:
    """Whether a change of network replaced this item. A quick client may overwrite the new one before a snapshot."""
    faults = facts.device_faults(at, at)
    if not (switch := next((each for each in faults if isinstance(each, NetworkSwitch)), None)):
        return False
    if item.kind == "resolver":
        return any(isinstance(each, DnsChange) for each in faults[faults.index(switch) :])
    is_alone = sum("uplink" in each.changes for each in faults) == 1
    return is_alone and _Reach(facts, switch, first, [first]).may_add(item)


class _Reach:
    """What one fault can have changed, given the snapshots around it."""

    def __init__(self, facts: Facts, fault: DeviceFault, first: State, shots: Sequence[State]) -> None:
        self._plan, self._changes, self._first = facts.plan, fault.changes, first
        self._is_managed = bool(facts.client.manager and fault.changes)
        """Whether the lab makes this fault's changes through the client's network manager, which may add its own."""
        items = {item for shot in shots for item in shot.items}
        new = (_NEW_LINK.match(item.text) for item in items.difference(first.items) if item.kind == "link")
        self._links = {each[1] for each in new if each and "new-links" in fault.changes} - {facts.plan.uplink}
        if "uplink" in fault.changes:
            self._links.add(facts.plan.uplink)
        self._ranges = {
            f"{ip_interface(item.text.partition(' ')[0]).network} {link_of(item)}"
            for item in items
            if item.kind == "address"
        }
        self._link_shapes = {_without_state(item) for shot in shots[:1] for item in shot.items if item.kind == "link"}

    def may_add(self, item: Item) -> bool:
        if item.kind == FIREWALL:
            return "firewall" in self._changes and (item in self._first.items or _is_labs_rule(item, self._links))
        if self._is_managed:
            return True
        if item.kind == "policy rule":
            return "policy-rules" in self._changes and _STOCK_RULE.fullmatch(item.text) is not None
        if item.kind == "resolver":
            return "resolver" in self._changes and self._is_networks_resolver(item)
        if link_of(item) not in self._links:
            return False
        if item.kind == "link" and link_of(item) == self._plan.uplink:
            return "link-state" in self._changes and _without_state(item) in self._link_shapes
        return item.kind != "route" or self._is_networks_route(item)

    def may_remove(self, item: Item) -> bool:
        if item.kind in (FIREWALL, "resolver"):
            return item.kind in self._changes or (self._is_managed and item.kind == "resolver")
        goes_with_link = "link-state" in self._changes and item.kind != "link" and link_of(item) in self._links
        return goes_with_link or self.may_add(item) or (item.kind == "policy rule" and "policy-rules" in self._changes)

    def _is_networks_resolver(self, item: Item) -> bool:
        routers = *self._plan.lan.router, *self._plan.other_lan.router
        lines = *(f"nameserver {each}" for each in routers), f"search {HOME_DOMAIN}", f"search {WIDE_DOMAIN}"
        return item.text in lines or item.text.endswith(f" for {self._plan.uplink}")

    def _is_networks_route(self, item: Item) -> bool:
        """Whether it comes with an address, is a default route of the lab, or leads a tunnel's host to the router."""
        if not (route := _MAIN_ROUTE.fullmatch(item.text)):
            return False
        if not route["via"]:
            return f"{route['to']} {link_of(item)}" in self._ranges
        if link_of(item) != self._plan.uplink:
            return route["to"] in _EVERYWHERE
        pushed = (str(ip_network(host)) for host in self._plan.tunnelled_hosts)
        return route["metric"] == str(NETWORK_METRIC) and route["to"] in (*_EVERYWHERE, *pushed)


def _is_labs_rule(item: Item, links: Collection[str]) -> bool:
    for_guest = _DOCKERS_RULE.search(item.text)
    return bool(_LABS_RULE.search(item.text) or (for_guest and for_guest[1] in links))


def link_of(item: Item) -> str:
    """Return the name of a link, or of the link that an address or a route is on."""
    if item.kind not in ("link", "address", "route"):
        return ""
    return (item.text if item.kind == "link" else item.text.partition(" dev ")[2]).partition(" ")[0]


def _without_state(link: Item) -> str:
    return re.sub(" (up|down),", ",", link.text, count=1)
