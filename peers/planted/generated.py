"""List a sample of the generated defects: those that the default cases must catch, and those that no case can."""

from collections.abc import Iterator
from itertools import cycle

from vpnlab.peers.planted.defects import (
    BYTES_BEFORE,
    DATAGRAM_TARGETS,
    HARMS,
    ROUTES,
    WRAPPER,
    Defect,
    parse_defect,
    targets_of,
)

_EVENTS = ("error", "damage", "reconnect")
_PERIODS = (2, 3, 4, 5, 6, 4, 20)
_LENGTHS = ("", "-once", "", "-for-5s", "")
_REQUEST_BOUND_S = 3
_LATE = (
    "hang.dial.any.after-outage-5",
    "leak.dial.any.after-outage-6",
    "truncate.mid-body.ipv6.after-outage-8-for-5s",
    "reset.lookup.any.after-outage-10",
    "leak.dial.any.after-60s-outage",
    "hang.lookup.any.after-60s-outage",
    "reset.dial.ipv4.after-150s-outage",
)

_CAUGHT_ELSEWHERE = {
    "wrapper.reset.lookup.any.after-reconnect-once": "rotate-download",  # a handshake with no outage before it
    "routes.reset.lookup.any.after-reconnect-once": "services-peer-returns",  # traffic is back before the next lookup
    "wrapper.reset.lookup.any.after-error-for-2s": "dead-source-port",  # an error that comes after traffic is back
    "wrapper.duplicate.dial.any.every-1": "very-slow-path",  # one round trip too many
}
"""The defects that the usual case for their kind misses, each with the case that catches it."""


def why_like_sound(defect: Defect) -> str | None:
    """Return why no case can tell this defect from a sound client, or None if a case can."""
    if defect.name in _CAUGHT_ELSEWHERE:
        return None
    if reason := _why_harmless(defect):
        return reason
    brief = defect.once or defect.for_s is not None
    only_fails = defect.harm in ("hang", "reset", "truncate", "delay")
    if defect.once and only_fails and defect.after == "reconnect":
        return "One more request fails before traffic is back, which is well within the bound for recovery."
    before_server = defect.stage == "lookup" or (defect.stage, defect.target) == ("dial", "name")
    if brief and before_server and (defect.harm, defect.after) == ("reset", "error"):
        return "Names fail at once for a little longer than the DNS did, as with a resolver that remembers a failure."
    return None


def _why_harmless(defect: Defect) -> str | None:
    if defect.harm == "delay" and defect.delay_s < _REQUEST_BOUND_S:
        return "The answer is whole, and comes within the bound for a request."
    if defect.harm == "duplicate" and defect.entry == ROUTES:
        return "IP may deliver a packet twice. TCP and the resolver drop the copy, so the program never sees it."
    if defect.harm == "duplicate" and defect.stage not in BYTES_BEFORE:
        return "Only work is wasted. A sound client also repeats a query, or dials twice and keeps one connection."
    return None


def is_late(defect: Defect) -> bool:
    """Return whether the defect shows only after many outages or a long one, so that no quick case can catch it."""
    return "outage" in (defect.after or "")


def likeliest_case(defect: Defect) -> str:
    if defect.name in _CAUGHT_ELSEWHERE:
        return _CAUGHT_ELSEWHERE[defect.name]
    if defect.outage_s:
        return "outage-100s" if defect.outage_s <= 80 else "outage-200s"
    if is_late(defect):
        return "many-reconnects"
    if defect.target in DATAGRAM_TARGETS or defect.target.startswith("port-"):
        return "services" if defect.every else "services-peer-returns"
    if defect.after == "reconnect":
        return "after-reconnect"
    if defect.every is None or defect.stage == "long-body":
        return "after-errors"
    made_in_steady = 6 if defect.target == "any" and defect.stage != "lookup" else 2
    return "steady" if defect.every <= made_in_steady else "hundred-requests"


def _names() -> Iterator[str]:
    """Yield a name for each harm at each stage, with several triggers. Targets, periods and lengths take turns."""
    periods, lengths, turns = cycle(_PERIODS), cycle(_LENGTHS), cycle(range(12))
    for entry in (WRAPPER, ROUTES):
        yield f"{entry}.delay-1s.dial.any.every-2"
        yield f"{entry}.reset.lookup.any.after-reconnect-once"
        yield f"{entry}.reset.lookup.any.after-error-for-2s"
        yield from (f"{entry}.{late}" for late in _LATE)
    for entry, harm, stage in _harms():
        head, targets = f"{entry}.{harm}.{stage}", targets_of(entry, stage)
        if _why_harmless(parse_defect(f"{head}.any.every-1")):
            yield f"{head}.any.every-1"
        elif stage == "long-body":  # a case makes one transfer, to an IPv4 address
            yield from (f"{head}.any.{when}" for when in ("every-1", *(f"after-{event}" for event in _EVENTS)))
        else:
            yield f"{head}.any.every-{next(periods)}"
            yield from (f"{head}.{target}.every-2" for target in targets[1:] or targets)
            for event in _EVENTS:
                length = next(lengths)
                if (event, length) == ("reconnect", "-once"):  # This would often look like a slower recovery.
                    length = "-for-2s"
                yield f"{head}.{targets[next(turns) % len(targets)]}.after-{event}{length}"
            next(turns)
            next(turns)


def _service_names() -> Iterator[str]:
    """Yield the defects that show only for UDP, for ping or for one port."""
    ports = cycle((443, 22, 853, 123, 25, 6881, 993, 8443, 587))
    for harm in ("hang", "reset", "delay-5s", "misdirect", "leak"):
        yield f"{ROUTES}.{harm}.dial.udp.every-1"
        yield from (f"{entry}.{harm}.dial.port-{next(ports)}.every-1" for entry in (WRAPPER, ROUTES))
    for entry in (WRAPPER, ROUTES):
        yield f"{entry}.truncate.first-byte.port-{next(ports)}.every-1"
        yield f"{entry}.leak.dial.port-{next(ports)}.after-reconnect"
    for harm in ("hang", "leak"):
        yield f"{ROUTES}.{harm}.dial.ping.every-1"
        yield f"{ROUTES}.{harm}.dial.udp.after-reconnect"
    yield f"{ROUTES}.hang.dial.port-3478.every-1"  # Only UDP goes to this port.


def _harms() -> Iterator[tuple[str, str, str]]:
    for entry in (WRAPPER, ROUTES):
        for harm, stages in HARMS.items():
            for stage in stages[entry]:
                # A transfer may pause for longer than a page may take.
                yield entry, {"delay": "delay-20s" if stage == "long-body" else "delay-5s"}.get(harm, harm), stage


_REASONS = {name: why_like_sound(parse_defect(name)) for name in (*_names(), *_service_names())}
GENERATED = [name for name, reason in _REASONS.items() if reason is None]
LIKE_SOUND = {name: reason for name, reason in _REASONS.items() if reason}
