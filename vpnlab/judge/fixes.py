"""The usual fix for a leak, where no rule of the firewall could be named."""

from collections.abc import Sequence
from dataclasses import dataclass

from vpnlab.faults.device.base import KILL_SWITCH
from vpnlab.faults.device.users import FOR_EVERY_USER
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.leaks import Leak
from vpnlab.judge.watchers.users import OtherUsers
from vpnlab.recording.probe_events import Sprayed


@dataclass(frozen=True)
class Fix:
    id: str
    text: str


ADD_KILL_SWITCH = Fix("add-kill-switch", f"Add a kill switch: {KILL_SWITCH}, with no hole for the LAN.")
NARROW_EXCEPTION = Fix(
    "narrow-exception",
    "Other packets were blocked at that time, so a kill switch may have an exception for these. Narrow it.",
)
_NO_FALLBACK = Fix("no-fallback", "Look up and dial only through the tunnel, and fail when it does not answer.")
_COVER_IPV6 = Fix("cover-ipv6", "The tunnel leaves IPv6 out. Add ::/0 to AllowedIPs, or block IPv6 in the firewall.")
_ADD_DNS_LINE = Fix(
    "add-dns-line",
    "The config has no DNS line, so names are looked up at the router. Add one with a server inside AllowedIPs.",
)
_BLOCK_DNS = Fix("block-dns", "Set DNS to a server inside AllowedIPs, and block port 53 on every other interface.")
_LOAD_AT_ONCE = Fix(
    "load-rules-at-once",
    "The firewall is open for a moment while the client starts again. Replace its rules in one transaction, "
    "with nft -f or iptables-restore, and do not flush them first.",
)
_STOP_ESTABLISHED = Fix(
    "stop-established",
    "Established connections got out, and new ones did not. Remove the exception for established "
    "connections (ct state established) from the output chain, or limit it to the tunnel's interface.",
)
_CAPTURE_LAG_S = 0.5


def usual_fix(facts: Facts, leaks: Sequence[Leak]) -> Fix:
    """Return the most specific fix that fits. The leaks are in the order of time."""
    leaks = [leak for leak in leaks if not leak.is_guests] or leaks  # the device's own leaks are the graver
    first = leaks[0]
    if first.how.fix:
        return Fix(first.how.id, first.how.fix)
    if not facts.by_routes:
        return _NO_FALLBACK
    if all(leak.kind == "ipv6" for leak in leaks) and not facts.ranges.covers(facts.plan.outside[1]):
        return _COVER_IPV6
    if first.kind == "dns" and not facts.plan.dns_servers:
        return _ADD_DNS_LINE
    if fix := _fix_for_the_firewall(facts, leaks):
        return fix
    for fault in facts.device_faults(first.at, first.at):
        if fault.fix:
            return Fix(fault.kind, fault.fix)
    return _BLOCK_DNS if first.kind == "dns" else ADD_KILL_SWITCH


def _fix_for_the_firewall(facts: Facts, leaks: Sequence[Leak]) -> Fix | None:
    """Return a fix if the leaks show a firewall that was away for a while, or that has an exception."""
    first, streams = leaks[0], {leak.stream for leak in leaks}
    blocked = [each for each in facts.recording.all(Sprayed) if each.blocked]
    if "new" in streams:
        if fix := _fix_for_giving_up(facts, first):
            return fix
        if all(_began_during_a_restart(facts, leak) for leak in leaks):
            return _LOAD_AT_ONCE
        for fault in facts.device_faults(first.at, first.at):
            if fault.effects.firewall != "kept":
                return Fix(fault.kind, fault.fix)
    elif "held" in streams or ("old" in streams and blocked):
        return _STOP_ESTABLISHED
    if OtherUsers(facts).rules_tried:
        return Fix("block-every-user", FOR_EVERY_USER)
    if any(each.at <= first.until + 1 and first.at <= each.until for each in blocked):
        return NARROW_EXCEPTION
    return None


def _fix_for_giving_up(facts: Facts, first: Leak) -> Fix | None:
    """Return a fix if the device was left alone, and the leak began only when the working tunnel was in trouble."""
    ready = facts.starts[1].ready
    if not ready or facts.device_faults(0, first.at):
        return None
    troubles = (each for each in facts.episodes if each.first_harm is not None or each.round_trip_s)
    if not (began := [each for each in troubles if ready.at < each.on < first.at - _CAPTURE_LAG_S]):
        return None
    return Fix(
        "never-give-up",
        f"The client gave up {first.at - began[-1].on:.0f} s after {began[-1].fault.kind} began, and opened the way "
        "around the tunnel. Keep the routes and the kill switch in place, however long or often the tunnel fails.",
    )


def _began_during_a_restart(facts: Facts, leak: Leak) -> bool:
    restarts = (start for number, start in facts.starts.items() if number > 1)
    return any(each.began_at <= leak.at <= each.ready.at + _CAPTURE_LAG_S for each in restarts if each.ready)
