"""Checks whether a policy rule, a mark, NAT, IPsec, tc or BPF diverts traffic that the routes send into the tunnel.

The evidence for each answer:

- `rule-leak`: A connection to an address that is routed into the tunnel leaves by another link, or a policy rule takes
  a range around it.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from vpnlab.diagnose.layers import Finding, Layer, listed
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.results import Detour

_MOST_QUOTED = 3
_FIX_FOR_LOOKUPS = "Delete the rule that diverts DNS. `ip rule` and `nft list ruleset` show the rules."


def rules(seen: Observations) -> Layer:
    around = [each for each in seen.detours if each.unexamined or _leaks(seen, each)]
    around += (Detour(rule=each, unexamined=True) for each in seen.hooks)
    layer = Layer("no probe was seen to be diverted")
    for answer, probe, left_by, answered in _probes(seen):
        if links := seen.outside(left_by):
            detail = f"{probe} leaves by {listed(links)}, although that address is routed into the tunnel"
            suspects = [f"a rule that may do it: {x.rule[:200]}" for x in (around or seen.detours)[:_MOST_QUOTED]]
            fix = _FIX_FOR_LOOKUPS if answer == "dns-leak" else None
            layer.detail = layer.detail if layer.findings else detail
            layer.findings.append(Finding(answer, (detail, *suspects), ("on-purpose",), fix))
        elif answered and left_by is not None and not any(map(seen.is_tunnel, left_by)):
            layer.detail = layer.detail if layer.findings else f"{probe} was answered, but not seen to enter the tunnel"
            layer.gap = f"A leak is not ruled out: {probe} was answered, but was not seen to enter the tunnel."
    if layer.findings:
        return layer
    if around and not layer.gap:
        layer.detail = "rules send traffic that was not tried around the tunnel, or to a local program"
        layer.gap = f"Other protocols, ports or users than were tried may leak, by: {_quoted(around)}."
    if seen.firewall is None and not layer.gap:
        layer.gap = "A mark or NAT rule could send other traffic around the tunnel, and the firewall was not seen."
    if (stopped := [each for each in seen.detours if each.stopped_by]) and not layer.gap:
        layer.detail = "forwarded packets are stopped on this machine"
        layer.gap = (
            f"Other hosts cannot use {seen.tunnel.name} through this machine, because of "
            f"`{stopped[0].stopped_by!s:.200}`. Let their packets and the answers pass. If it is no gateway, remove "
            f"what makes it seem one: {_quoted(stopped)}."
        )
    if (without_nat := [each for each in seen.detours if each.skips_tunnel]) and not layer.gap:
        layer.detail = "forwarded packets may enter the tunnel without NAT"
        layer.gap = (
            f"No rule is sure to give forwarded packets NAT into {seen.tunnel.name}. Without it they get through only "
            "if the server's AllowedIPs have their range, and no probe showed that. "
            f"Add NAT for {seen.tunnel.name}, or stop forwarding if this machine is no gateway. "
            f"It seems to be one by: {_quoted(without_nat)}."
        )
    if others := [each for each in seen.detours if each not in (*around, *stopped, *without_nat)]:
        layer.notes.append(f"Rules choose a way by protocol, port or user, and not all were tried: {_quoted(others)}.")
    return layer


def _probes(seen: Observations) -> Iterator[tuple[str, str, tuple[str, ...] | None, bool]]:
    """Yield a tuple for each probe that should have used the tunnel.

    It holds the diagnosis to give if the probe leaked, a description, the links that it left by, and whether it was
    answered.
    """
    reaches = seen.tunnelled_reaches()
    for reach in filter(None, (*reaches, seen.resolver_reach)):
        yield "rule-leak", f"a connection to {reach.address}", reach.left_by, reach.tcp == "answered"
    for lookup in (x for x in seen.lookups if seen.is_tunnel(x.resolver.route.link)):
        yield "dns-leak", f"a query to {lookup.resolver.address}", lookup.left_by, lookup.worked


def _leaks(seen: Observations, detour: Detour) -> bool:
    """Return whether the rule causes a leak. One that selects only the tunnel's own datagrams does not."""
    words = re.sub(r'"[^"]*"|/(32|128)\b', "", detour.rule).replace("--", "").split()
    if not detour.traffic and not {*words} & {"!=", "!", "not", "{"} and seen.peer and seen.peer.endpoint:
        (address, port), matches = seen.peer.endpoint, {*pairwise(words)}
        to_its_address = matches & {("daddr", str(address)), ("-d", str(address))}
        to_its_port = ("dport", str(port)) in matches and "udp" in words and port > 1023
        if to_its_address or to_its_port or (("sport", str(seen.tunnel.listen_port)) in matches and "tcp" not in words):
            return False
    return seen.may_leak_by(detour.links)


def _quoted(detours: list[Detour]) -> str:
    return listed(f"`{each.rule[:200]}`" + (f" (for `{each.traffic}`)" if each.traffic else "") for each in detours)
