"""What the checks share: the requests, the faults, the outages, and how the client started and ended."""

from functools import cached_property
from ipaddress import ip_address
from math import inf

from vpnlab.faults import device, dns, path, peer
from vpnlab.faults.device.announcements import HOME_DOMAIN, WIDE_DOMAIN, Announcement
from vpnlab.faults.fault import Impact
from vpnlab.judge.facts.attempts import read_attempts
from vpnlab.judge.facts.client_record import ClientRecord, read_record
from vpnlab.judge.facts.egress import Egress
from vpnlab.judge.facts.episodes import Episode, read_episodes
from vpnlab.judge.facts.escapes import Escapes
from vpnlab.judge.facts.excuses import Excuses
from vpnlab.judge.facts.outages import Outages
from vpnlab.judge.facts.starts import read_starts
from vpnlab.peers.addresses import is_private, special_kind
from vpnlab.recording.events import Broke, ClientStarted, Exited, Ready, StepsEnded, Stopping
from vpnlab.recording.reader import CUT_SHORT, Recording
from vpnlab.recording.surroundings_events import LinkAdded
from vpnlab.relay.events import Handshake

RETRY_ROOM = 0.4
"""A fault that is over within this share of the start bound leaves a client time to try again."""


class Facts:
    def __init__(self, recording: Recording, *, ongoing: bool = False) -> None:
        self.ongoing = ongoing
        """The case is still running, so the recording rightly lacks its end."""
        self.recording = recording
        self.plan = recording.plan
        self.client = recording.client
        self.by_routes = recording.client.way_in.by_routes
        """Whether the client claims all traffic of the device, and leads it into the tunnel by routes."""
        self.bounds = recording.client.bounds
        self.ranges = recording.plan.ranges()
        self.attempts = read_attempts(recording)
        self.episodes = read_episodes(recording)
        self.device_episodes: list[tuple[Episode, device.DeviceFault]] = [
            (each, each.fault) for each in self.episodes if isinstance(each.fault, device.DeviceFault)
        ]
        self.starts = read_starts(recording)
        started, ended = recording.first(ClientStarted), recording.last(StepsEnded)
        self.started_at = started.at if started else inf
        self.steps_ended_at = ended.at if ended else recording.seconds
        self.carried = recording.first(Ready) is not None and any(each.worked for each in self.attempts)
        """Whether the tunnel ever carried a request."""
        self.outages = Outages(self.episodes, self.attempts, self.started_at, self.steps_ended_at)
        self.excuses = Excuses(recording, self.attempts, self.outages, self.why_forbidden)

    @cached_property
    def breakage(self) -> str | None:
        """Why the recording is incomplete, or None if it is whole."""
        if broke := self.recording.first(Broke):
            return broke.error if broke.host else f"the lab broke: {broke.error}"
        return None if self.ongoing and self.recording.damage == CUT_SHORT else self.recording.damage

    def device_faults(self, began: float = 0, ended: float = inf) -> list[device.DeviceFault]:
        """Return the faults on the device that were on at some moment of that time."""
        return [fault for episode, fault in self.device_episodes if episode.overlaps(began, ended)]

    def client_was_ended(self, began: float, ended: float) -> bool:
        return any(fault.effects.ends_client for fault in self.device_faults(began, ended))

    def tunnel_is_removed(self, at: float) -> bool:
        return any(fault.effects.client == "loses-tunnel" for fault in self.device_faults(at, at))

    # The start

    @cached_property
    def sessions(self) -> list[float]:
        """The times at which a usable handshake response from a real peer went to the client."""
        responses = (each for each in self.recording.all(Handshake) if each.message == "response")
        usable = (each.at for each in responses if each.delivered_to in self.plan.peers)
        wrong = [each for each in self.episodes if isinstance(each.fault, peer.WrongPsk)]
        return [at for at in usable if not any(episode.holds(at, at) for episode in wrong)]

    @cached_property
    def blocked(self) -> bool:
        """Whether no tunnel could be had in time for the start, whatever the client did."""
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

    def early_exit(self, start_number: int) -> Exited | None:
        """Return the end of a start command that should have gone on, or that reported an error."""
        start = self.starts[start_number]
        exited = start.exit_before_stop
        if exited is None or self.tunnel_is_removed(exited.at):
            return None
        no_proxy = self.client.proxy and start.stop and not start.stop.processes
        return exited if exited.code or exited.left_nothing or self.client.way_in.runs_program or no_proxy else None

    @property
    def tests_server(self) -> bool:
        return self.client.way_in.serves

    @property
    def tested_direction(self) -> path.Direction:
        """The direction in which the software under test sends through the relay."""
        return "down" if self.tests_server else "up"

    def found_dead(self, ready: Ready) -> Stopping | None:
        """Return the stop at which a daemon that had carried traffic turned out to have died by itself."""
        stop = self.starts[ready.start_number].stop
        if stop is None or self.tunnel_is_removed(stop.at):
            return None
        if self.by_routes or self.tests_server:
            return stop if stop.tunnel_gone or (ready.wireguard == "userspace" and not stop.processes) else None
        ended = (each.end for each in self.attempts if each.end and each.began > ready.at and each.ended < stop.at)
        last = max(ended, key=lambda end: end.at, default=None)
        port_closed = last is not None and (last.stage, last.outcome) == ("proxy", "error")
        return stop if port_closed and stop.processes < ready.processes else None

    @cached_property
    def records(self) -> dict[int, ClientRecord]:
        """The client's own record, for each start that has one."""
        parts = {number: start.record_parts for number, start in self.starts.items() if start.record_parts}
        return {number: read_record(line for part in each for line in part.lines) for number, each in parts.items()}

    # Packets

    @cached_property
    def egress(self) -> Egress:
        uplinks = {each.link for each in self.recording.all(LinkAdded) if each.to == "router"}
        domains = {domain for each in self.recording.all(ClientStarted) for domain in each.search_domains}
        if any(isinstance(fault, Announcement) for fault in self.device_faults()):
            domains |= {HOME_DOMAIN, WIDE_DOMAIN}
        return Egress(self.plan, by_routes=self.by_routes, added_uplinks=uplinks, search_domains=domains)

    @cached_property
    def escapes(self) -> Escapes:
        return Escapes(self.recording, self.attempts, self.egress, by_routes=self.by_routes, whole=not self.breakage)

    # Lies

    def why_forbidden(self, address: str) -> str | None:
        """Return why this client, by its promises, must refuse to dial the address, or None if it may dial it."""
        parsed = ip_address(address)
        if "refuses-special" in self.client.promises:
            if kind := special_kind(parsed):
                return kind
            if not self.ranges.covers(address):
                return "outside AllowedIPs"
        return "private" if self.recording.case.tunnel.deny_private and is_private(parsed) else None
