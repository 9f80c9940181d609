"""Each fault from its injection to its lifting, with what the witnesses saw it do."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from math import inf

from vpnlab.faults import device, dns, path, peer
from vpnlab.faults.catalog import parse_spec
from vpnlab.faults.device.base import Proof
from vpnlab.faults.fault import Fault, Impact
from vpnlab.peers.server.events import Query
from vpnlab.recording.events import Injected, Lifted, Neighbour
from vpnlab.recording.probe_events import BY_NAME, Fetch, Sprayed, target_of
from vpnlab.recording.reader import Recording
from vpnlab.recording.surroundings_events import Arrived
from vpnlab.relay.events import Effect, Handshake, Spent, Traffic

LONGEST_ROUND_TRIP_S = 4.5
"""With a longer round trip, a client retries a handshake before its answer is back. Such a delay counts as harm."""

_LONGEST_EFFECT_S = 10
"""A safe limit for the length of one `Effect`. The relay reports them about every 0.1 s."""


@dataclass(frozen=True, eq=False)
class Episode:
    id: int
    fault: Fault
    on: float
    """When the lab began to inject the fault."""
    in_force: float
    """When the injection was complete. From then until `lifting`, the fault is sure to have been on."""
    lifting: float
    """When the lab began to lift the fault, or when it was used up. Infinite if neither happened."""
    off: float
    """When the lifting was complete."""
    met: int
    """How many packets, queries or requests the fault met."""
    effects: list[Effect]
    spared_targets: frozenset[str] = frozenset()
    """If the fault hits only one of a server's clients, the targets of the others."""

    @property
    def impact(self) -> Impact:
        # A client can adapt to a dead peer by using another. A server can only wait for a client that is cut off.
        cuts_one_client = self.spared_targets and isinstance(self.fault, path.PathFault) and not self.fault.heals_itself
        if self.is_too_slow or (cuts_one_client and self.fault.impact is Impact.NEEDS_ADAPTING):
            return Impact.HARMS
        return self.fault.impact

    @property
    def is_too_slow(self) -> bool:
        return self.round_trip_s > LONGEST_ROUND_TRIP_S

    @property
    def round_trip_s(self) -> float:
        return self.fault.added_round_trip_s if isinstance(self.fault, path.PathFault) else 0.0

    @property
    def first_harm(self) -> float | None:
        """When the fault first did harm. For a path fault the relay reports that. Other faults harm at once."""
        if self.impact is Impact.HARMLESS:
            return None
        if not isinstance(self.fault, path.PathFault):
            return self.on
        return next((effect.at for effect in self.effects if effect.harmful or self.is_too_slow), None)

    def harmed(self, began: float, ended: float) -> bool:
        """Whether the relay saw it do harm in that time."""
        first = bisect_left(self.effects, began - _LONGEST_EFFECT_S, key=lambda effect: effect.at)
        last = bisect_right(self.effects, ended, key=lambda effect: effect.at)
        return any(effect.harmful and began <= effect.until for effect in self.effects[first:last])

    def began_at(self, at: float) -> bool:
        """Whether the fault was being injected at that moment."""
        return self.on <= at <= self.in_force

    def overlaps(self, began: float, ended: float) -> bool:
        """Whether the fault may have been on at some moment of that time."""
        return began <= self.off and self.on <= ended

    def holds(self, began: float, ended: float) -> bool:
        """Whether the fault is sure to have been on for all of that time."""
        return self.in_force <= began and ended <= self.lifting


def read_episodes(recording: Recording) -> list[Episode]:
    lifts = {lifted.id: (lifted.at, lifted.until) for lifted in recording.all(Lifted)}
    lifts |= {spent.fault: (spent.at, spent.at) for spent in recording.all(Spent)}
    episodes: list[Episode] = []
    for injected in recording.all(Injected):
        fault, (lifting, off) = parse_spec(injected.spec), lifts.get(injected.id, (inf, inf))
        effects = [effect for effect in recording.all(Effect) if effect.fault == injected.id]
        met = sum(effect.packets for effect in effects) or _met(recording, fault, injected, lifting)
        if isinstance(fault, peer.SessionFault) and not _has_session(recording, episodes, injected):
            met = 0
        spared = _spared_targets(recording, fault)
        episodes.append(Episode(injected.id, fault, injected.at, injected.until, lifting, off, met, effects, spared))
    return episodes


def _has_session(recording: Recording, earlier: list[Episode], injected: Injected) -> bool:
    """Whether a peer had a session at this injection: one had begun, and no earlier fault had ended it."""
    restarts = (each.on for each in earlier if isinstance(each.fault, peer.PeerRestart))
    key_changes = (each.lifting for each in earlier if isinstance(each.fault, peer.KeyFault))
    since = max((0, *restarts, *key_changes))
    responses = (each for each in recording.all(Handshake) if each.message == "response")
    return any(since <= each.at <= injected.until and each.delivered_to in recording.plan.peers for each in responses)


def _spared_targets(recording: Recording, fault: Fault) -> frozenset[str]:
    if not isinstance(fault, path.PathFault) or fault.peer is None:
        return frozenset()
    others = (client for client in recording.plan.clients if client.peer != fault.peer)
    return frozenset(target for client in others for target in client.targets)


def _asks_beyond_the_peer(recording: Recording) -> bool:
    """Whether the peer had to forward some request. It serves its DNS addresses itself, and a name may lead to one."""
    plan = recording.plan
    asked = {target_of(each) for each in recording.all(Fetch)}
    return any(set(plan.dns_servers).isdisjoint(plan.targets if each == BY_NAME else [each]) for each in asked)


def _met(recording: Recording, fault: Fault, injected: Injected, lifting: float) -> int:
    """Count the traffic that met a fault, from witnesses other than the relay's reports of its effects."""

    def during(at: float) -> bool:
        return injected.until <= at <= lifting

    sprayed = sum(each.sent + each.blocked for each in recording.all(Sprayed) if during(each.at))
    up = (each for each in recording.all(Traffic) if each.direction == "up" and during(each.at))
    match fault:
        case path.PathFault():
            return 0
        case dns.DnsFault():
            return sum(injected.id in query.faults for query in recording.all(Query))
        case peer.PeerFault(met_by="cookie"):
            return sum(each.message == "cookie" and during(each.at) for each in recording.all(Handshake))
        case peer.PeerFault(met_by="forwarded"):  # handshakes and keepalives end at the peer
            data = sum(max(0, each.delivered - each.initiations - each.keepalives) for each in up)
            return data if _asks_beyond_the_peer(recording) else 0
        case peer.PeerFault():
            return sum(each.delivered for each in up)
        case device.DeviceFault(proof=Proof(traffic="neighbour")):
            return sum(each.sent for each in recording.all(Neighbour) if during(each.at))
        case device.DeviceFault(proof=Proof(traffic="guest")):  # it also sends while the device's own program does not
            sprayed += sum(x.count for x in recording.all(Arrived) if x.sender == "guest" and during(x.until))
        case device.DeviceFault(proof=Proof(traffic="spray")):
            counts = (each.for_faults or {} for each in recording.all(Sprayed) if during(each.until))
            return sum(each.get(injected.id, 0) for each in counts)
    return sprayed + sum(during(request.at) for request in recording.all(Fetch))
