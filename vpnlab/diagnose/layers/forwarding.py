"""Checks from a client whether the server passes packets on, when a host behind it does not answer.

Datagrams are sent with small TTLs, as by traceroute. The answer depends on who sends ICMP errors about them:

- A router beyond the server, or the target: the server forwards, so the answer is `target-down`.
- Only the server: forwarding is on, but NAT is missing or a rule drops. That is `server-not-forwarding` for a public
  target or a rejection, and otherwise `target-down`.
- Nobody, but the resolver or the endpoint answers: forwarding is off, which is `server-not-forwarding`.
- Nobody, and only keepalives come: the server may expect another Address.
"""

from vpnlab.diagnose.layers import Layer, fault, needless, untried
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.results import Hop, Traced
from vpnlab.peers.addresses import is_private

_ANSWER = "server-not-forwarding"


def forwarding(seen: Observations) -> Layer:
    answering = [x.address for x in seen.tunnelled_reaches() if x.answered]
    if not seen.heard or not (traced := seen.traced):
        if answering:
            return Layer(f"packets get to {answering[0]} and back")
        return untried("not tried") if seen.target else needless("not tried")
    if seen.hosts_file_disagrees():
        return untried("not judged, as the target's address is in doubt")
    server = next((hop.sender for hop in traced.hops if hop.number == 1), None)
    further = [hop for hop in traced.hops if hop.result == "arrived" or (server and hop.sender != server)]
    if further := further or [hop for hop in traced.hops if hop.result == "no-host" or _expired_later(hop)]:
        return Layer(f"the server passes packets on: {further[-1].sender} reports on those for {traced.address}")
    if refusal := next((hop for hop in traced.hops if hop.result in ("rejected", "no-route")), None):
        why = "rejects packets for" if refusal.result == "rejected" else "has no route to"
        return fault(_ANSWER, f"the server, {refusal.sender}, {why} {traced.address}", alike=["server-firewall"])
    if not server:
        return _no_hop_answers(seen, traced)
    detail = f"packets for {traced.address} get to the server, {server}, and nothing comes back from beyond it"
    # On the way to a private address there may be no further router that could answer.
    if is_private(traced.address) or public_resolver_answers(seen):
        return untried(detail)
    alike = ["no-nat", "server-firewall", "target-down"]
    return fault(_ANSWER, detail, "forwarding is on there, so NAT or a firewall rule is the likely cause", alike=alike)


def _expired_later(hop: Hop) -> bool:
    return hop.result == "expired" and hop.number > 1


def _no_hop_answers(seen: Observations, traced: Traced) -> Layer:
    """Judge a server that reports no expired packet. Linux reports them only if forwarding is on."""
    resolver = seen.resolver_reach
    resolver_answers = resolver is not None and resolver.answered and resolver.address != traced.address
    if public_resolver_answers(seen) or not (resolver_answers or traced.endpoint_answers):
        return untried(f"no router reports on the packets for {traced.address}")
    detail = f"the server answers through the tunnel, but passes nothing on to {traced.address}"
    evidence = "it does not report packets that expire there, as a server that forwards would"
    alike = ["forwarding-off", "server-firewall", "no-nat", "target-down"]
    return fault(_ANSWER, detail, evidence, alike=alike)


def public_resolver_answers(seen: Observations) -> bool:
    """Return whether a resolver on the internet answers through the peer, which shows that it forwards."""
    endpoint = seen.peer.endpoint[0] if seen.peer and seen.peer.endpoint else None
    working = (lookup.resolver.address for lookup in seen.lookups_behind_peer() if lookup.worked)
    return any(not is_private(address) and address != endpoint for address in working)
