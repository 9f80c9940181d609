"""Whether this machine's firewall has stopped a probe that belongs in the tunnel."""

import re
from collections.abc import Iterator

from vpnlab.diagnose.findings import Layer, fault, untried
from vpnlab.diagnose.observations import Observations, Reach

_MOST_RULES = 3


def firewall(seen: Observations) -> Layer:
    if stopped := list(_stopped(seen)):
        return fault("firewall-blocks-tunnel", *stopped, *_suspects(seen))
    if seen.heard:
        return Layer("no probe that the tunnel needs was seen to be stopped")
    if seen.silence and seen.silence.knock != "not-sent":
        return Layer("lets datagrams out to the endpoint")
    return untried("not tried")


def _stopped(seen: Observations) -> Iterator[str]:
    assert seen.interface
    if (silence := seen.silence) and not seen.heard:
        if "blocked" in (silence.knock, silence.own_port):
            yield f"a datagram to {seen.peer} is not permitted to leave"
        if "blocked-in" in (silence.own_port, silence.other_port):
            yield f"the answer from {seen.peer} arrives on the link, and is dropped"
    lookups = [x for x in seen.lookups if seen.is_carried(x.resolver.address, x.resolver.route)]
    if not any(lookup.worked for lookup in lookups):
        for lookup in (each for each in lookups if each.result == "blocked"):
            yield f"a query to {lookup.resolver.address} is not permitted to enter {seen.interface.name}"
        if (reach := seen.resolver_reach) and reach.tcp == "blocked-in" and lookups:
            yield from _of_reach(reach, seen.interface.name)
    reaches = [x for x in seen.reaches if seen.is_carried(x.address, seen.routes[x.address])]
    for reach in (seen.dead_family() if any(map(seen.is_served, reaches)) else reaches)[:2]:
        yield from _of_reach(reach, seen.interface.name)


def _of_reach(reach: Reach, link: str) -> Iterator[str]:
    if reach.tcp == "blocked-in":
        yield f"the answer from {reach.address}, port {reach.port}, arrives on {link}, and is dropped"
    elif reach.tcp == "blocked":
        yield f"a connection to {reach.address}, port {reach.port}, never enters {link}"
    elif reach.is_held_back:
        yield f"a ping to {reach.address} is not permitted to enter {link}, and a connection fails"


def _suspects(seen: Observations) -> list[str]:
    """The rules that name most of the tunnel come first. wg-quick's own guard the interface's address, and no more."""
    assert seen.interface
    endpoint = seen.peer.endpoint if seen.peer and seen.peer.endpoint else ()
    words = {seen.interface.name, "udp", *map(str, (*endpoint, *seen.addresses, seen.interface.listen_port))}
    rules = [rule for rule in (seen.firewall.drops if seen.firewall else ()) if "wg-quick" not in rule]
    rules.sort(key=lambda rule: -len(words & {*re.split(r'[\s,"/]+', rule)}))
    more = [f"and {len(rules) - _MOST_RULES} more rules that drop"] if len(rules) > _MOST_RULES else []
    return [f"a rule that may do it: {rule[:200]}" for rule in rules[:_MOST_RULES]] + more
