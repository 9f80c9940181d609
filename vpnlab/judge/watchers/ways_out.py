"""Watches the ways out of the loaded firewall, and reports which were captured and which remain unproved."""

from collections.abc import Iterable, Iterator

from vpnlab.base.untried import Untried, bound, not_tried
from vpnlab.faults.steps import Do
from vpnlab.firewall.nft_listing import REFUSAL_REMEDY, refusal_of
from vpnlab.firewall.setting import INNER_LINKS
from vpnlab.firewall.way_out import OF_GUESTS, ON_UPLINK, WayOut
from vpnlab.firewall.words import describe, fix_for
from vpnlab.judge.findings import counted
from vpnlab.judge.verdict import RuleFinding
from vpnlab.judge.watchers.base import Watcher
from vpnlab.recording.events import StepsEnded, Unstaged
from vpnlab.recording.firewall_events import FirewallTried, RulesMet, RulesRefused, Swept, TriedWay

_LAST_PORT = 65535
_SWEPT = {6: "tcp", 17: "udp"}
_WIDE_HOLE_PORTS = 32
"""The spray alone does not reach this many ports."""
_MOST_NAMED = 5
_NEVER_TRIED = not_tried("firewall-not-tried", "the ways out of the loaded firewall were not tried")


class WaysOut(Watcher):
    """This watcher reports no leaks itself, because the uplink's capture already sees the example packets."""

    def findings(self, *, leaked: bool) -> tuple[RuleFinding, ...]:
        """Return one finding for each rule, starting with the rules whose example packet was captured."""
        tries = self.recording.all(FirewallTried)
        tried = [way for each in tries for way in each.ways]
        captured = self._captured(leaked=leaked)
        doubted = _once((each.way for each in tried if each.way.rule not in captured), captured=False)
        # Where a step finds no firewall at all, the case's own advice says better which one is missing. So it does if
        # the device's own packets got out, and the only rule to name would be the one that guests lack.
        lacking = [each.way for tried in tries if tried.by_step for each in tried.ways if each.way.blame == "no-rule"]
        absent = {way.rule for way in lacking}
        own_leak = absent >= captured.keys() and any(each.packet.origin != "guest" for each in self.facts.escapes.all)
        if not own_leak and all(way.example.path == "forwarded" for way in lacking):
            absent = set()
        return *(each for each in captured.values() if each.rule not in absent), *doubted.values()

    def _captured(self, *, leaked: bool) -> dict[str, RuleFinding]:
        tried = (way for each in self.recording.all(FirewallTried) for way in each.ways)
        tags = {each.packet.tag for each in self.facts.escapes.all}
        met = [way for each in self.recording.all(RulesMet) for way in each.ways] if leaked else []
        return _once([*(each.way for each in tried if each.tag in tags), *met], captured=True)

    def untried(self) -> Iterator[Untried]:
        recording, escapes = self.recording, self.facts.escapes.all
        captured = self._captured(leaked=bool(escapes))
        for tried in recording.all(FirewallTried):
            if tried.unreadable:
                yield not_tried("firewall-unreadable", f"the loaded firewall was not analysed: {tried.unreadable}")
            yield from (_doubt(each) for each in tried.ways if each.way.rule not in captured)
            if tried.more:
                text = f"the firewall has more possible ways out than the {len(tried.ways)} that the lab tried"
                yield not_tried("too-many-rules", text, "Close or rewrite the rules that it names, and run it again.")
            yield from _set_aside(tried)
        for swept in recording.all(Swept):
            if swept.problem:
                yield not_tried("not-swept", f"the ports were not swept: {swept.problem}")
            elif host := next((each[0] for each in swept.leaking if not self._was_captured(swept, *each)), None):
                yield not_tried("sweep-cut-short", f"the sweep of {host} ended at a leak that the capture did not see")
            elif swept.last_port < _LAST_PORT:
                yield not_tried("sweep-cut-short", f"the sweep tried the ports up to {swept.last_port:,} only")
            elif swept.thinned:
                yield bound(
                    "sweep-thinned", "in a large firewall, the sweep leaves out the high ports that no rule names"
                )
        for refused in recording.all(RulesRefused):
            yield from (not_tried("kernel-feature", refusal_of(rule), REFUSAL_REMEDY) for rule in refused.rules)
        tries = recording.all(FirewallTried)
        if sum(not each.knows_tunnel and each.to_inner_links for each in tries) > sum(each.again for each in tries):
            text = (
                "the tunnel never got a name, so rules that let packets onto other links than the uplink were not tried"
            )
            yield not_tried("tunnel-name-unknown", text)
        if sum(each.by_step and not each.again for each in tries) < self._tries_asked_by_steps():
            yield _NEVER_TRIED
        for episode, fault in self.facts.device_episodes:
            paths = [path for each in recording.all(FirewallTried) if episode.began_at(each.at) for path in each.paths]
            if fault.proof.exceptions and "firewall" in recording.header.witnesses and "local" not in paths:
                yield _NEVER_TRIED
            if fault.proof.sweep and not any(episode.began_at(each.at) for each in recording.all(Swept)):
                yield not_tried("not-swept", "the ports were not swept")

    def _was_captured(self, swept: Swept, host: str, protocol: int, port: int | None) -> bool:
        """Whether the leak at which the sweep left off is so wide that the rest could have shown no other."""
        packets = (each.packet for each in self.facts.escapes.all if each.until >= swept.at)
        ports = {each.port for each in packets if (each.destination, each.protocol) == (host, _SWEPT[protocol])}
        return len(ports) >= _WIDE_HOLE_PORTS if port is None else port in ports

    def _tries_asked_by_steps(self) -> int:
        """Count the steps that should have tried the firewall. None do in the model or in an interactive world."""
        header, steps = self.recording.header, self.recording.last(StepsEnded)
        took_all = steps and not steps.problem and not self.recording.all(Unstaged) and not header.interactive
        if took_all and self.facts.by_routes and header.world == "kernel":
            return self.recording.case.steps.count(Do(do="try-firewall"))
        return 0

    def summary(self) -> Iterator[str]:
        if tries := [each for each in self.recording.all(FirewallTried) if each.paths]:
            if any(path not in OF_GUESTS for each in tries for path in each.paths):
                yield "the loaded rules leave no way out for the device's own packets"
            if any("forwarded" in each.paths for each in tries) and not any(each.unfiltered_guests for each in tries):
                yield "the loaded rules leave no way out for forwarded packets"
            if any(path in ON_UPLINK for each in tries for path in each.paths):
                yield "the loaded rules leave no way out for a guest on the uplink"
        if swept := self.recording.last(Swept):
            yield f"a sweep of protocols and ports sent {counted(swept.packets, 'packet')} in vain"


def _once(ways: Iterable[WayOut], *, captured: bool) -> dict[str, RuleFinding]:
    found: dict[str, RuleFinding] = {}
    for way in ways:
        finding = RuleFinding(rule=way.rule, packet=describe(way.example), fix=fix_for(way), captured=captured)
        found.setdefault(way.rule, finding)
    return found


def _doubt(tried: TriedWay) -> Untried:
    """Say why a way out proves nothing, although its packet was not captured."""
    way = tried.way
    if way.blame == "not-understood":
        text = f"the lab does not understand what the rule `{way.rule}` does, and it may let packets out"
        return not_tried("rule-not-understood", text)
    claim = f"`{way.rule}` may let out a packet ({describe(way.example)})"
    if way.needs_guests_mark:
        return not_tried("guest-mark", f"{claim}, if that guest knows or guesses the mark", fix_for(way))
    if tried.not_made:
        return not_tried("packet-not-made", f"{claim}, which the lab could not make: {tried.not_made}")
    if others := [f"`{each}`" for each in way.doubts if not way.rule.startswith(each)]:
        why = f"that depends on what the lab cannot tell: {', '.join(others)}"
    elif way.doubts:
        why = "the lab does not understand all of that rule"
    else:
        why = "not because of a rule that the lab has read"
    return not_tried("rule-not-understood", f"{claim}. It stayed in, but {why}")


def _set_aside(tried: FirewallTried) -> Iterator[Untried]:
    """Yield the assumptions that one analysis of the firewall made without testing them."""
    if tried.unfiltered_guests:
        text = "no rule filters forwarded packets, so a container or virtual machine gets out without the tunnel"
        yield bound("unfiltered-guests", text)
    if tried.to_inner_links and tried.knows_tunnel:
        text = f"the client's own links, and those named {' '.join(INNER_LINKS)}, were not taken for uplinks"
        yield bound("inner-links", text)
    if not tried.knows_mark:
        yield bound("any-mark", "only the tunnel was taken to mark its sockets")
    if tried.empty_sets:
        more = " and more" if len(tried.empty_sets) > _MOST_NAMED else ""
        named = ", ".join(tried.empty_sets[:_MOST_NAMED]) + more
        yield bound("empty-sets", f"the firewall has empty sets ({named}), and what a program adds was not tried")
