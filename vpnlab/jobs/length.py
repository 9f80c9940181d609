"""Estimates from its steps how long a case takes. Long cases are started first, and `--quick` leaves them out.

The estimate is for a sound client that follows WireGuard's timers. One that fails may take longer, up to its bounds.
"""

from vpnlab.clients.file import Bounds
from vpnlab.faults.case import Case
from vpnlab.faults.device import DeviceFault
from vpnlab.faults.fault import Fault, Impact
from vpnlab.faults.path import PathFault
from vpnlab.faults.steps import SWEEP_GAP_S, Do, Hold, Inject, Lift, Request, Script, Wait

LONG_S = 45
"""A case that takes longer than this is a long one."""

_RETRY_S = 5
"""A client repeats a lost handshake after this time."""
_NOTICE_S = 15
"""A client begins a new handshake once its data has had no answer for this long."""
_REKEY_S = 120
_IDLE_CLOSE_S = 120
_SWEEP_S = 10
_SERVICES_S = 5
_BURST_S_EACH = 0.005
_ROUND_TRIPS = 4
"""The number of round trips that a request takes, roughly."""


def estimate_s(case: Case, bounds: Bounds) -> float:
    now = requests_end = 0.0
    started = must_adapt = False
    in_force: list[tuple[Fault, float]] = []
    for step in case.steps:
        match step:
            case Do(do="start"):
                started = True
                now += _RETRY_S if in_force else 1
            case Hold():
                now += step.hold_s
            case Script():
                now += step.lasts_s
            case Request():
                requests_end = max(requests_end, now + _request_s(step))
            case Inject(fault=fault):
                in_force.append((fault, now))
                must_adapt |= started and fault.impact is Impact.NEEDS_ADAPTING
                now += _SWEEP_S if isinstance(fault, DeviceFault) and fault.proof.sweep else 0
            case Lift():
                cut_since = [since for fault, since in in_force if step.covers(fault) and fault.impact is Impact.CUTS]
                in_force = [(fault, since) for fault, since in in_force if not step.covers(fault)]
                now += _RETRY_S if now - min(cut_since, default=now) >= _NOTICE_S else 0
            case Wait(wait="finished"):
                now = max(now, requests_end)
            case Wait(wait="session") if (step.within_s or step.at_most_s or 0) > _REKEY_S:
                now += _REKEY_S
            case Wait():
                now += _wait_s(step, [fault for fault, _ in in_force], case, bounds)
                if must_adapt and step.wait == "worked":
                    now, must_adapt = now + _NOTICE_S, False
    return max(now, requests_end)


def at_risk_s(case: Case, bounds: Bounds) -> float:
    """Return the time of a recovery that many clients never make, so that such a case does not begin last.

    A killed client leaves the tunnel's resolver in place, and its restart then cannot look up a named endpoint.
    """
    ends_client = any(isinstance(fault, DeviceFault) and fault.effects.client == "ended" for fault in case.faults)
    may_stay_down = ends_client and case.tunnel.endpoint not in ("ipv4", "ipv6")
    return bounds.recovery_s if may_stay_down else 0


def _request_s(step: Request) -> float:
    if step.request == "burst":
        return step.count * _BURST_S_EACH
    if step.sweep:
        return _SERVICES_S + step.most_swept * SWEEP_GAP_S
    return {"unanswered": _IDLE_CLOSE_S, "services": _SERVICES_S}.get(step.request, step.over_s)


def _wait_s(step: Wait, faults: list[Fault], case: Case, bounds: Bounds) -> float:
    is_cut = any(fault.impact is Impact.CUTS for fault in faults)
    round_trip_s = sum(fault.added_round_trip_s for fault in faults if isinstance(fault, PathFault))
    match step.wait:
        case "status":
            return bounds.status_s + 1
        case "exit":
            usual_s: float = bounds.start_s
        case "handshake" | "session":
            usual_s = _NOTICE_S + _RETRY_S * (step.count - 1)
        case "worked" | "ended":
            each_s = bounds.request_s if is_cut else _ROUND_TRIPS * round_trip_s
            usual_s = step.count * case.workload.every_s + each_s
        case _:
            usual_s = 1
    return min(usual_s, step.at_most_s or step.within_s or usual_s)
