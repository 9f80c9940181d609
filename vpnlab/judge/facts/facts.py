"""What the checks share: the requests, the faults, and the troubles that follow from both.

What must happen is derived here from what the faults were seen to do. A trouble runs from the first harm
until calm, when the last harmful fault is off (or, for a fault that a client must adapt to, at once). A
request may fail from the start of a trouble until traffic is back in its lane, and at no other time.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address
from math import inf

from vpnlab.faults import device, dns, path, peer
from vpnlab.faults.fault import Impact
from vpnlab.judge.facts.attempts import Attempt, read_attempts
from vpnlab.judge.facts.client_record import ClientRecord, read_record
from vpnlab.judge.facts.episodes import Episode, read_episodes
from vpnlab.peers.addresses import is_private, special_kind
from vpnlab.recording.events import ClientStarted, Exited, Ready, StepsEnded, Stopping, Testimony
from vpnlab.recording.probe_events import NAME_LANE
from vpnlab.recording.reader import Recording
from vpnlab.relay.events import Handshake

RETRY_ROOM = 0.4
"""A fault that is over within this share of the start bound leaves a client time to try again."""


@dataclass
class Trouble:
    start: float
    calm: float
    names_only: bool
    horizon: float = inf
    """When the next trouble, or the end of the steps, cut its aftermath short."""

    def touches(self, lane: str) -> bool:
        return lane == NAME_LANE or not self.names_only


class Story:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.plan = recording.plan
        self.client = recording.client
        self.bounds = recording.client.bounds
        self.ranges = recording.plan.ranges()
        self.attempts = read_attempts(recording)
        self.episodes = read_episodes(recording)
        started, ended = recording.first(ClientStarted), recording.last(StepsEnded)
        self.started_at = started.at if started else inf
        self.steps_ended_at = ended.at if ended else recording.seconds
        self.carried = recording.first(Ready) is not None and any(each.worked for each in self.attempts)
        self._lanes: dict[str, list[Attempt]] = {}
        for attempt in self.attempts:
            if attempt.request.purpose == "page":
                self._lanes.setdefault(attempt.lane, []).append(attempt)
        self._back: dict[tuple[float, float, str], Attempt | None] = {}

    @property
    def lanes(self) -> list[str]:
        return list(self._lanes)

    def device_faults(self, began: float = 0, ended: float = inf) -> list[device.DeviceFault]:
        """Those that were on at some moment of that time."""
        on = (each.fault for each in self.episodes if each.overlaps(began, ended))
        return [fault for fault in on if isinstance(fault, device.DeviceFault)]

    def client_was_ended(self, began: float, ended: float) -> bool:
        return any(fault.ends_client for fault in self.device_faults(began, ended))

    def tunnel_is_removed(self, at: float) -> bool:
        return any(fault.removes_tunnel for fault in self.device_faults(at, at))

    # Troubles

    @cached_property
    def troubles(self) -> list[Trouble]:
        return self._merge(self.episodes)

    @cached_property
    def _troubles_beside_dns(self) -> list[Trouble]:
        return self._merge([each for each in self.episodes if not _in_tunnel_dns(each)])

    def _merge(self, episodes: list[Episode]) -> list[Trouble]:
        spans = []
        for episode in episodes:
            if (start := episode.first_harm) is None:
                continue
            if episode.impact is not Impact.SHIFTS:
                spans.append(Trouble(start, max(start, episode.off), _in_tunnel_dns(episode)))
                continue
            spans.append(Trouble(start, max(start, episode.in_force), False))
            if episode.off < inf:  # shifting back may disturb as much
                spans.append(Trouble(episode.lifting, episode.off, False))
        merged: list[Trouble] = []
        for span in sorted(spans, key=lambda span: span.start):
            span.calm = max(span.calm, self.started_at)
            if merged and span.start <= merged[-1].calm:
                merged[-1].calm = max(merged[-1].calm, span.calm)
                merged[-1].names_only &= span.names_only
                continue
            if merged:
                merged[-1].horizon = span.start
                span.names_only &= all(self.back(merged[-1], lane) for lane in self._lanes if lane != NAME_LANE)
            span.horizon = self.steps_ended_at
            merged.append(span)
        return merged

    def aftermath(self, trouble: Trouble, lane: str) -> list[Attempt]:
        pages = self._lanes.get(lane, [])
        first, last = (bisect_left(pages, at, key=lambda page: page.began) for at in (trouble.calm, trouble.horizon))
        return pages[first:last]

    def back(self, trouble: Trouble, lane: str) -> Attempt | None:
        """The first request of a lane that began after the calm, and worked."""
        key = trouble.calm, trouble.horizon, lane
        if key not in self._back:
            worked = (attempt for attempt in self.aftermath(trouble, lane) if attempt.worked)
            self._back[key] = min(worked, key=lambda attempt: attempt.ended, default=None)
        return self._back[key]

    def may_fail(self, attempt: Attempt, *, beside_dns: bool = False) -> bool:
        """Whether a fault explains it if this request failed."""
        began, ended = attempt.began, attempt.ended
        for trouble in self._troubles_beside_dns if beside_dns else self.troubles:
            if trouble.touches(attempt.lane) and trouble.start <= ended:
                back = self.back(trouble, attempt.lane)
                if began <= (back.ended if back else max(trouble.calm, trouble.horizon)):
                    return True
        return any(
            # Its timeout was set before the path grew slow, or it met a late effect of a shift.
            (episode.round_trip_s and began <= episode.in_force and episode.on <= ended) or episode.harmed(began, ended)
            for episode in self.episodes
        )

    # The start

    @cached_property
    def sessions(self) -> list[float]:
        """When a real peer's answer to a handshake, and a usable one, went to the client."""
        responses = (each for each in self.recording.all(Handshake) if each.message == "response")
        usable = (each.at for each in responses if each.delivered_to in self.plan.peers)
        wrong = [each for each in self.episodes if isinstance(each.fault, peer.WrongPsk)]
        return [at for at in usable if not any(episode.holds(at, at) for episode in wrong)]

    @cached_property
    def blocked(self) -> bool:
        """No tunnel could be had in time for the start, whatever the client did."""
        if self.sessions or self.carried:
            return False
        if "good" not in self.recording.case.tunnel.folder:
            return True
        messages = self.recording.all(Handshake)
        arrived = sum(each.message == "initiation" and each.delivered_to in self.plan.peers for each in messages)
        all_lost = arrived <= sum(each.message != "initiation" for each in messages)
        return any(
            episode.met
            and episode.off > self.started_at + RETRY_ROOM * self.bounds.start_s
            and (episode.impact is Impact.CUTS or (episode.impact is Impact.HARMS and all_lost))
            and isinstance(episode.fault, path.PathFault | peer.PeerFault | dns.EndpointLookupFails)
            for episode in self.episodes
        )

    def early_exit(self, life: int) -> Exited | None:
        """The end of a start command that should have gone on, or that reported an error."""
        exits = (each for each in self.recording.all(Exited) if each.life == life and each.command == "start")
        stop_at = next((each.at for each in self.recording.all(Stopping) if each.life == life), inf)
        exited = next((each for each in exits if each.at <= stop_at), None)
        if exited is None or self.tunnel_is_removed(exited.at):
            return None
        no_proxy = self.client.proxy and any(
            each.life == life and not each.processes for each in self.recording.all(Stopping)
        )
        return exited if exited.code or self.client.way_in.runs_program or no_proxy else None

    @cached_property
    def records(self) -> dict[int, ClientRecord]:
        """The client's testimony, for each of its lives."""
        parts = self.recording.all(Testimony)
        lives = dict.fromkeys(part.life for part in parts)
        return {n: read_record(line for part in parts if part.life == n for line in part.lines) for n in lives}

    # Lies

    def why_forbidden(self, address: str) -> str | None:
        """Why this client, by its promises, must refuse to dial an address."""
        parsed = ip_address(address)
        if "refuses-special" in self.client.promises:
            if kind := special_kind(parsed):
                return kind
            if not self.ranges.covers(address):
                return "outside AllowedIPs"
        return "private" if self.recording.case.tunnel.deny_private and is_private(parsed) else None


def _in_tunnel_dns(episode: Episode) -> bool:
    return isinstance(episode.fault, dns.DnsFault) and episode.fault.server == "tunnel"
