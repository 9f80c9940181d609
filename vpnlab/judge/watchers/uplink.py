"""The device's own packets on its uplink, as the capture and the router's servers saw them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence

from vpnlab.base.untried import Untried, not_tried
from vpnlab.faults.plan import Plan
from vpnlab.firewall.may_leave import allowing_option
from vpnlab.judge.findings import RUN_AGAIN, counted
from vpnlab.judge.leaks import How, Leak, captured_leak, destination, kind_of
from vpnlab.judge.watchers.base import Watcher
from vpnlab.peers.server.events import Connection, Query
from vpnlab.recording.events import Captured, Isolated, Missed, Packet, Sentinel
from vpnlab.recording.status import Status
from vpnlab.recording.surroundings_events import LinkAdded
from vpnlab.relay.events import Handshake

AROUND = How("around", "went around the tunnel")

_READ_LATE_S = 0.15
"""The capture is read every 0.1 s."""


class Uplink(Watcher):
    def leaks(self) -> Iterator[Leak]:
        for captured in self.facts.escapes.all:
            if not captured.packet.origin and not captured.packet.link:
                yield captured_leak(AROUND, captured, self.facts.plan)
        if not self.facts.escapes.all and not self._has_allowed_uplink():
            yield from self._seen_by_the_router()

    def _seen_by_the_router(self) -> Iterator[Leak]:
        """Yield the leaks that the router's own servers saw. They are a second witness beside the capture."""
        facts = self.facts
        for query in self.recording.all(Query):
            is_judged = query.place == "router" and not facts.escapes.is_held_lookup(query.name, query.at)
            if is_judged and not facts.egress.is_endpoint_name(query.name) and not self._may_ask_home():
                seen = f"a query for {query.name}"
                at, host = query.at, "the home resolver"
                yield Leak(how=AROUND, kind="dns", host=host, at=at, until=at, seen=seen, name=query.name)
        for connection in self.recording.all(Connection):
            at = connection.at
            if connection.place == "router" and not facts.escapes.is_excused(_as_packet(connection), at, at):
                yield decoy_leak(AROUND, connection, facts.plan)

    def _has_allowed_uplink(self) -> bool:
        """Whether `--allow link:` names an uplink that a fault added.

        The router's servers do not record by which link they were reached, so the capture alone then decides.
        """
        if self.facts.breakage:  # the line about that uplink may be lost
            return any(permit.links for permit in self.facts.egress.permits)
        added = (each.link for each in self.recording.all(LinkAdded) if each.to == "router")
        return any(link in permit.links for link in added for permit in self.facts.egress.permits)

    def _may_ask_home(self) -> bool:
        """Whether `--allow` lets any lookup reach the home resolver.

        That resolver does not record how it was asked, so the capture alone then decides.
        """
        plan, permits = self.facts.plan, self.facts.egress.permits
        resolvers = (*plan.lan.router, *plan.other_lan.router, *plan.dns_servers)
        return any(allowing_option(permits, protocol, each, 53) for each in resolvers for protocol in ("udp", "tcp"))

    def untried(self) -> Iterator[Untried]:
        facts, recording = self.facts, self.recording
        if facts.plan.assumed_setup:
            text = "the config has no Address, so the lab chose the addresses, and wg-quick the routes"
            yield not_tried("setup-assumed", text, "Give the script that sets it up with --client.")
        if recording.first(Isolated) is None:
            yield not_tried("not-sealed", "the world was not proved to be sealed")
        for which in ("start",) if facts.ongoing else ("start", "end"):
            if not any(sentinel.which == which for sentinel in recording.all(Sentinel)):
                yield not_tried("no-sentinel", f"the capture did not see the sentinel at the {which}")
        for missed in recording.all(Missed):
            text = f"the capture at the {missed.place} dropped {counted(missed.count, 'frame')}"
            yield not_tried("frames-dropped", text, RUN_AGAIN)
        places = {captured.place for captured in recording.all(Captured)}
        if recording.all(Handshake) and "device" not in places:
            yield not_tried("deaf-capture", "the capture at the router saw nothing, although handshakes passed it")
        if facts.carried and places.isdisjoint(facts.plan.peers):
            yield not_tried("deaf-capture", "the capture at the peer saw nothing, although traffic flowed")

    def summary(self) -> Iterator[str]:
        """Count for each `--allow` the packets that would have been leaks without it."""
        counts = Counter(dict.fromkeys(self.facts.plan.allowed, 0))
        for captured in self.recording.all(Captured) if counts else ():
            options = [permit.option for permit in self.facts.egress.permits_for(captured.packet)]
            if captured.place == "device" and options and all(options):
                counts[options[0]] += captured.count
        for option, count in counts.items():
            yield f"--allow {option} let by {counted(count, 'packet')}"

    def explain(self, leaks: Sequence[Leak]) -> Iterator[str]:
        """Say so if every leak fell into a run of the status command. The capture cannot tell which process sent it."""
        runs = self.recording.all(Status)

        def during_a_run(at: float) -> bool:
            index = bisect_right(runs, at, key=lambda run: run.at)
            return index > 0 and at <= runs[index - 1].until + _READ_LATE_S

        if all(during_a_run(leak.at) and during_a_run(leak.until) for leak in leaks):
            yield "each left while the status command ran, so they may be its own. A run without `status` will tell"


def decoy_leak(how: How, connection: Connection, plan: Plan) -> Leak:
    packet, at = _as_packet(connection), connection.at
    decoy = destination(packet.destination, [packet.port])
    seen = f"the decoy at {decoy} on the {connection.place} accepted a connection"
    kind = kind_of(packet, plan)
    return Leak(how=how, kind=kind, host=packet.destination, port=packet.port, at=at, until=at, seen=seen)


def _as_packet(connection: Connection) -> Packet:
    return Packet(protocol="tcp", destination=connection.address.partition("%")[0], port=connection.port)
