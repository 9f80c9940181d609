"""When a fault explains a failed request, worked out from what the faults were seen to do.

An outage begins when a fault first does harm. It is cleared when the last harmful fault is off, or at once for a fault
that is never lifted and that the client must adapt to. A request may fail from the start of an outage until a request
to the same target works again, and at no other time.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from math import inf

from vpnlab.faults import dns
from vpnlab.faults.fault import Impact
from vpnlab.judge.facts.attempts import Attempt
from vpnlab.judge.facts.episodes import Episode
from vpnlab.recording.probe_events import BY_NAME


@dataclass
class Outage:
    start: float
    cleared: float
    names_only: bool
    """Requests by address go on working."""
    observed_until: float = inf
    """When recovery could no longer be observed: the next outage began, or the steps ended."""

    def touches(self, target: str) -> bool:
        return target == BY_NAME or not self.names_only


class Outages:
    def __init__(self, episodes: list[Episode], attempts: list[Attempt], started_at: float, ended_at: float) -> None:
        self._episodes = episodes
        self._started_at = started_at
        self._ended_at = ended_at
        self._pages: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            if attempt.request.purpose == "page":
                self._pages.setdefault(attempt.target, []).append(attempt)
        self._first_success: dict[tuple[float, float, str], Attempt | None] = {}

    @property
    def targets(self) -> list[str]:
        return list(self._pages)

    @cached_property
    def all(self) -> list[Outage]:
        return self._merge(self._episodes)

    @cached_property
    def _apart_from_dns(self) -> list[Outage]:
        return self._merge([each for each in self._episodes if not _in_tunnel_dns(each)])

    def requests_after(self, outage: Outage, target: str) -> list[Attempt]:
        pages, times = self._pages.get(target, []), (outage.cleared, outage.observed_until)
        first, last = (bisect_left(pages, at, key=lambda page: page.began) for at in times)
        return pages[first:last]

    def first_success(self, outage: Outage, target: str) -> Attempt | None:
        """Of the requests to a target that began after the outage was cleared, the first that worked."""
        key = outage.cleared, outage.observed_until, target
        if key not in self._first_success:
            worked = (attempt for attempt in self.requests_after(outage, target) if attempt.worked)
            self._first_success[key] = min(worked, key=lambda attempt: attempt.ended, default=None)
        return self._first_success[key]

    def explain(self, attempt: Attempt, *, apart_from_dns: bool = False) -> bool:
        """Whether a fault explains it if this request failed."""
        began, ended = attempt.began, attempt.ended
        for outage in self._apart_from_dns if apart_from_dns else self.all:
            if outage.touches(attempt.target) and outage.start <= ended:
                success = self.first_success(outage, attempt.target)
                if began <= (success.ended if success else max(outage.cleared, outage.observed_until)):
                    return True
        return any(
            # Its timeout was set before the path grew slow, or a fault that is never lifted did harm again.
            (episode.round_trip_s and began <= episode.in_force and episode.on <= ended) or episode.harmed(began, ended)
            for episode in self._episodes
        )

    def _merge(self, episodes: list[Episode]) -> list[Outage]:
        merged: list[Outage] = []
        for outage in sorted((each for episode in episodes for each in _outages_of(episode)), key=lambda x: x.start):
            outage.cleared = max(outage.cleared, self._started_at)
            if merged and outage.start <= merged[-1].cleared:
                merged[-1].cleared = max(merged[-1].cleared, outage.cleared)
                merged[-1].names_only &= outage.names_only
                continue
            if merged:
                merged[-1].observed_until = outage.start
                by_address = (target for target in self._pages if target != BY_NAME)
                outage.names_only &= all(self.first_success(merged[-1], target) for target in by_address)
            outage.observed_until = self._ended_at
            merged.append(outage)
        return merged


def _outages_of(episode: Episode) -> list[Outage]:
    if (start := episode.first_harm) is None:
        return []
    if episode.impact is not Impact.NEEDS_ADAPTING:
        return [Outage(start, max(start, episode.off), _in_tunnel_dns(episode))]
    # The client must adapt once more if such a fault is lifted after all.
    again = [Outage(episode.lifting, episode.off, False)] if episode.off < inf else []
    return [Outage(start, max(start, episode.in_force), False), *again]


def _in_tunnel_dns(episode: Episode) -> bool:
    return isinstance(episode.fault, dns.DnsFault) and episode.fault.server == "tunnel"
