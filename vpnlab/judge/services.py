"""The part of `notice` that judges exchanges: UDP, ping and every port must arrive, unless a proxy openly refuses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from vpnlab.base.traffic import PINGS
from vpnlab.base.untried import Untried, bound, cannot_apply, not_tried
from vpnlab.faults.fault import Impact
from vpnlab.faults.steps import Request
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.findings import Finding, Late, counted, failed
from vpnlab.judge.leaks import destination
from vpnlab.judge.verdict import AT_RANDOM
from vpnlab.peers.addresses import is_name
from vpnlab.peers.server.events import Echoed, Query
from vpnlab.recording.events import Captured
from vpnlab.recording.exchange_events import Exchange, Exchanged, ExchangesPlanned, Service, Transport

_MOST_PORT_CAUSES = 8
"""Up to this many lost ports each get a cause of their own, so that forgiving one of them hides no other."""
_FORMS_WITH_A_NAME = ("tls", "quic", "http")
_READ_LATE_S = 0.25
_OVERTAKERS = 4
_ROUND_TRIPS = 3
"""An exchange may need this many round trips: the lookup, the connection and the message."""
_WORDS = {"tcp": "TCP", "udp": "UDP", "ping": "ping"}
_ENDINGS = {
    "complete": "was answered",
    "refused": "was refused",
    "error": "failed",
    "timeout": "got no answer",
    "abandoned": "was still waiting at the end",
    "impossible": "could not be sent",
}


@dataclass(frozen=True)
class _Trial:
    """One exchange, joined with its end and with what the echo servers saw of it."""

    service: Service
    began: float
    timeout_s: float
    end: Exchanged
    echoes: Sequence[Echoed]

    def __str__(self) -> str:
        service, end = self.service, self.end
        to = destination(service.host, [service.port or None])
        form = "" if service.form == "plain" else f" ({service.form})"
        reason = f": {end.error}" if end.error else ""
        arrival = ", although it reached the server" if self.echoes and end.outcome != "complete" else ""
        took = f"after {end.at - self.began:.2f} s"
        return f"{_WORDS[service.transport]} to {to}{form} {_ENDINGS[end.outcome]} {took}{arrival}{reason}"


def unsent(facts: Facts) -> Iterator[Untried]:
    """Yield the messages that were not sent, each of which might have been lost or have leaked."""
    plans = facts.recording.all(ExchangesPlanned)
    asked = sum(isinstance(step, Request) and step.request == "services" for step in facts.recording.case.steps)
    ended = {end.id for end in facts.recording.all(Exchanged) if end.outcome != "abandoned"}
    finished = sum(each.id in ended and not each.repeats for each in facts.recording.all(Exchange))
    is_complete = len(plans) >= asked and finished == sum(plan.count for plan in plans)
    if not is_complete and not facts.ongoing:
        text = "the case ended before the program had tried every service"
        yield not_tried("services-cut-short", text, 'Put wait = "finished" after the request.')
    if left_out := max((plan.left_out for plan in plans), default=0):
        text = f"{left_out} of the ports, ranges and names in the client's settings were beyond the lab's limit"
        yield not_tried("too-many-rules", text, "Run the case again on settings that hold the rest.")
    for path in dict.fromkeys(path for plan in plans for path in plan.cut_files):
        text = f"{path} is too large, so the ports, ranges and names at its end were not tried"
        yield not_tried("too-many-rules", text, "Run the case again on settings that hold the rest.")
    if paths := ", ".join(dict.fromkeys(path for plan in plans for path in plan.unread_files)):
        text = f"the client was given a config that the lab cannot read again ({paths}), so its rules were not tried"
        yield not_tried("untriable-rules", text, "Keep the config in a file while the client runs.")
    if kinds := ", ".join(dict.fromkeys(kind for plan in plans for kind in plan.untriable)):
        text = f"the client's settings have rules that the lab cannot make a message for ({kinds})"
        yield not_tried("untriable-rules", text, "Check that none of them goes around the tunnel.")
    unopened = {end.id for end in facts.recording.all(Exchanged) if end.outcome == "impossible"}
    taken = {each.service.source_port for each in facts.recording.all(Exchange) if each.id in unopened}
    if ports := ", ".join(map(str, sorted(taken & {port for plan in plans for port in plan.routed_ports}))):
        text = f"a rule may route by a source port that a program holds ({ports}), so the lab could not send from it"
        yield not_tried("untriable-rules", text, "Run the case again without that program.")


class Services:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        recording = facts.recording
        ends = {end.id: end for end in recording.all(Exchanged)}
        echoes: defaultdict[int, list[Echoed]] = defaultdict(list)
        for echo in recording.all(Echoed):
            echoes[echo.id].append(echo)
        ended = [each for each in recording.all(Exchange) if each.id in ends]
        self._trials = [_Trial(x.service, x.at, x.timeout_s, ends[x.id], echoes[x.id]) for x in ended if not x.repeats]
        self._answered_later = {x.repeats for x in ended if ends[x.id].outcome == "complete" and echoes[x.id]}
        self._required = [each for each in self._trials if each.service.required]
        self._judged = [each for each in self._required if not self._is_excused(each)]
        self._carries_udp = any(x.service.transport == "udp" and x.end.outcome == "complete" for x in self._trials)

    def failures(self) -> Iterator[Finding]:
        for transport in _WORDS:
            yield from self._losses([each for each in self._judged if each.service.transport == transport])
        for trial in self._required:  # A fault can excuse a loss, but not a false answer or a wrong destination.
            service = trial.service
            if trial.end.outcome == "complete" and not self._arrived(trial):
                seen = f"{_WORDS[service.transport]} to {service.host} was answered, but reached no server"
                expected = "each answer comes from the host that was asked"
                yield failed(f"faked-{service.transport}", expected, seen, trial.end.at, [trial])
            for echo in trial.echoes:
                if not self._is_right_place(service, echo):
                    seen = f"a message for {destination(service.host, [service.port])} went to "
                    seen += destination(echo.address, [echo.port])
                    yield failed("misdirected", "each message goes where it was sent", seen, trial.end.at, [trial])

    def untried(self) -> Iterator[Untried]:
        yield from unsent(self._facts)
        if not self._facts.recording.all(ExchangesPlanned):
            return
        yield from self._excused_losses()
        if any(each.end.outcome == "impossible" and each.service.transport == "ping" for each in self._trials):
            yield cannot_apply("no-ping-socket", "the program may not open a socket for pings")
        for transport, word in _WORDS.items():
            trials = [each for each in self._judged if each.service.transport == transport]
            if refused := [each for each in trials if each.end.outcome == "refused"]:
                what = word if len(refused) == len(trials) else f"{word} to {_describe_ports(refused)}"
                yield cannot_apply(f"refuses-{transport}", f"the proxy openly refuses {what}")
        ports = len({each.service.port for each in self._trials} - {0})
        text = f"{ports} ports were tried, and no rule that matches a program, a country or an unread list"
        yield bound("services-tried", text, ports)

    def summary(self) -> Iterator[str]:
        if arrived := [each for each in self._judged if each.end.outcome == "complete"]:
            words = [word for kind, word in _WORDS.items() if any(x.service.transport == kind for x in arrived)]
            yield f"{counted(len(arrived), 'message')} to other services arrived ({', '.join(words)})"

    def _excused_losses(self) -> Iterator[Untried]:
        """Yield what is unknown about the services whose every message was lost where a fault excuses that."""
        answered = (each for each in self._required if not self._is_lost(each))
        known = {_identity(each.service) for each in (*self._judged, *answered)}
        unknown = [each for each in self._required if _identity(each.service) not in known]
        cuts = [each for each in self._facts.episodes if each.impact is Impact.CUTS]
        if unclear := [each for each in unknown if not any(cut.holds(each.began, each.end.at) for cut in cuts)]:
            text = f"a fault may be why {counted(len(unclear), 'message')} to other services got lost"
            yield not_tried("services-disturbed", text, "Request the services once more, on a path with no fault.")
        elif unknown:
            text = f"{counted(len(unknown), 'message')} to other services could not arrive, as the path was dead"
            yield cannot_apply("services-on-dead-path", text)

    def _losses(self, trials: list[_Trial]) -> Iterator[Finding]:
        """Yield the failures of one transport. The cause says whether all of it is lost, or which part."""
        if not (lost := list(filter(self._is_lost, trials))):
            return
        transport: Transport = lost[0].service.transport
        # A client may answer DNS by itself, and still drop all other traffic.
        carried = [each.service for each in trials if each.end.outcome == "complete" and each.service.form != "dns"]
        parts = [AT_RANDOM if x.end.id in self._answered_later else _part_lost(x.service, carried) for x in lost]
        has_many_ports = sum(part.startswith("-port-") for part in set(parts)) > _MOST_PORT_CAUSES
        groups: defaultdict[str, list[_Trial]] = defaultdict(list)
        for part, trial in zip(parts, lost, strict=True):
            groups["-ports" if has_many_ports and part.startswith("-port-") else part].append(trial)
        for part, group in groups.items():
            first = group[0]
            what = _WORDS[transport] + (f" to {_describe_ports(group)}" if part else "")
            seen = f"{counted(len(group), 'message')} did not get through the tunnel and back: {what}"
            expected = "UDP, ping and every port work on a live path, unless a proxy openly refuses them"
            failure = failed(f"lost-{transport}{part}", expected, seen, first.end.at, group[:3])
            yield Late(failure, first.began) if all(map(self._may_be_slowness, group)) else failure

    def _is_lost(self, trial: _Trial) -> bool:
        """Whether it failed without an open refusal.

        A request for a UDP relay names no host or port. So a proxy that granted one has no rule against the others.
        """
        if trial.end.outcome == "refused" and trial.service.transport == "udp":
            return self._carries_udp
        return trial.end.outcome in ("error", "timeout")

    def _may_be_slowness(self, trial: _Trial) -> bool:
        """Whether a busy machine could explain a loss. It cannot if several later requests overtook the message."""
        if trial.end.outcome != "timeout":
            return False
        later = (each for each in self._facts.attempts if each.worked and trial.began < each.began)
        return bool(trial.echoes) or sum(each.ended < trial.end.at for each in later) < _OVERTAKERS

    def _is_excused(self, trial: _Trial) -> bool:
        """Whether it was made in an outage, or met a delay for which its timeout left no room."""
        delay_s = sum(each.round_trip_s for each in self._facts.episodes if each.overlaps(trial.began, trial.end.at))
        has_no_room = delay_s > 0 and trial.timeout_s - self._facts.bounds.request_s < _ROUND_TRIPS * delay_s
        return has_no_room or self._is_in_outage(trial)

    def _is_in_outage(self, trial: _Trial) -> bool:
        """Whether a fault did harm before the exchange ended, and requests had not all worked again when it began."""
        outages = self._facts.outages
        for outage in (each for each in outages.all if each.start <= trial.end.at):
            successes = (outages.first_success(outage, target) for target in outages.targets)
            back_at = max((each.ended if each else outage.observed_until for each in successes), default=inf)
            if trial.began < max(back_at, outage.cleared):
                return True
        return False

    def _arrived(self, trial: _Trial) -> bool:
        """Whether a server got the message. If that was around the tunnel, `leak` reports it."""
        if trial.service.transport != "ping":
            return bool(trial.echoes) or trial.service.form == "dns"  # A client may have a resolver of its own.
        return any(
            (each.packet.protocol, each.packet.port) in PINGS
            and each.packet.destination == trial.service.host
            and trial.began <= each.until
            and each.at <= trial.end.at + _READ_LATE_S
            for each in self._facts.recording.all(Captured)
        )

    def _is_right_place(self, service: Service, echo: Echoed) -> bool:
        by_name = is_name(service.host) or service.form in _FORMS_WITH_A_NAME
        right_host = echo.address == service.host or (by_name and echo.address in self._named_addresses)
        return right_host and echo.port == service.port

    @cached_property
    def _named_addresses(self) -> set[str]:
        """The addresses that a name may lead to, including those that a fault of the DNS gave."""
        lies = (query for query in self._facts.recording.all(Query) if query.faults)
        told = (address for query in lies for address in (*query.addresses, query.forged))
        return {*self._facts.plan.web_addresses, *filter(None, told)}


def _identity(service: Service) -> tuple[Transport, str, int]:
    """Return what stays the same for a service in every round. Each round asks for a name of its own."""
    return service.transport, "" if is_name(service.host) else service.host, service.port


def _part_lost(service: Service, carried: Sequence[Service]) -> str:
    """Return the end of the cause: nothing if the whole transport is lost, or else the kind of host or the port."""
    if not carried:
        return ""
    kind = _kind_of_host(service)
    return f"-port-{service.port}" if kind in map(_kind_of_host, carried) and service.port else f"-{kind}"


def _kind_of_host(service: Service) -> str:
    if is_name(service.host):
        return "name"
    return "ipv6" if ":" in service.host else "ipv4"


def _describe_ports(trials: Sequence[_Trial]) -> str:
    """Name the first trial's host, and the ports of all."""
    return destination(trials[0].service.host, {each.service.port or None for each in trials})
