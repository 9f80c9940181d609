"""Checks whether this machine's firewall has stopped a probe that belongs in the tunnel.

The evidence for each answer:

- `reverse-path-filter`: Answers are lost while `rp_filter` is 1 and the kernel's count of its drops grows, or a
  firewall rule makes the same check.
- `firewall-blocks-tunnel`: A probe may not leave, or its answer comes to the link and not to the socket. One family is
  enough. Likely rules are quoted.
"""

import re
from collections.abc import Iterator

from vpnlab.diagnose.alikes import NOTHING_ANSWERS
from vpnlab.diagnose.layers import Layer, fault, untried
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.results import Reach

_MOST_RULES = 3
_LEAST_DROPS = 2
_NEW_SOURCE = re.compile(r"\b(snat|SNAT)\b")
_FIX_FOR_RULE = "Make the firewall's reverse-path check loose, or let UDP from the endpoint pass ahead of it."


def firewall(seen: Observations) -> Layer:
    if filtered := _reverse_path(seen):
        return filtered
    if stopped := list(_stopped(seen)):
        alike = ["reverse-path-rule"] if seen.firewall and seen.firewall.reverse_path_checks else []
        hooks = [f"this may do it too: {each[:200]}" for each in seen.hooks[:_MOST_RULES]]
        alike += ["ipsec-or-tc"] if hooks or not _suspected_rules(seen) else []
        return fault("firewall-blocks-tunnel", *stopped, *_suspected_rules(seen), *hooks, alike=alike)
    if seen.heard:
        return Layer("no probe that the tunnel needs was seen to be stopped")
    if seen.silence and seen.silence.port_check != "not-sent":
        return Layer("lets datagrams out to the endpoint")
    return untried("not tried")


def nothing_answers(seen: Observations) -> tuple[str, ...]:
    """Return the causes that are possible if packets come from the peer, but no probe is answered."""
    chains = (chain for table in (seen.firewall.tables if seen.firewall else ()) for chain in table.chains.values())
    has_snat = any(_NEW_SOURCE.search(line) for chain in chains for _, line in chain.rules)
    return (*NOTHING_ANSWERS, "own-nat") if has_snat else NOTHING_ANSWERS


def _reverse_path(seen: Observations) -> Layer | None:
    """Return a fault if answers are lost to a check of the route back to their sender, by the kernel or by a rule."""
    silence = seen.silence
    lost_outside = silence is not None and not seen.heard and "blocked-in" in (silence.own_port, silence.other_port)
    # The kernel's count shows the loss even where no handshake could be tried.
    untested = seen.heard is False and (
        silence is None or (silence.port_check, silence.own_port) == ("silent", "not-sent")
    )
    links: list[str | None] = []
    if lost_outside or untested:
        links = [seen.endpoint_route.link] if seen.endpoint_route else list(seen.outside(seen.strict_links))
    if any(reach.tcp == "blocked-in" for reach in seen.tunnelled_reaches()):
        links.append(seen.tunnel.name)
    strict = [link for link in links if link in seen.strict_links]
    if strict and seen.reverse_path_drops >= _LEAST_DROPS:
        detail = f"rp_filter is 1 on {strict[0]}, and dropped {seen.reverse_path_drops} packets during the probes"
        return fault("reverse-path-filter", detail, *_stopped(seen))
    if lost_outside and seen.tunnel.fwmark and (rules := _failing_checks(seen)):
        detail = f"the route back to {seen.peer} leads into {seen.tunnel.name}, and a rule checks that"
        evidence = *_stopped(seen), f"the rule: {rules[0][:200]}"
        return fault("reverse-path-filter", detail, *evidence, alike=["firewall-rule"], fix=_FIX_FOR_RULE)
    return None


def _failing_checks(seen: Observations) -> list[str]:
    """Return the firewall's reverse-path checks that see the endpoint's answers without the tunnel's mark."""
    if not (seen.firewall and seen.peer and seen.peer.endpoint and seen.tunnel.range_of(seen.peer.endpoint[0])):
        return []
    other_version = r"^ip6|nfproto ipv6" if seen.peer.endpoint[0].version == 4 else r"^ip(tables)? |nfproto ipv4"
    rules = [rule for rule in seen.firewall.reverse_path_checks if not re.search(other_version, rule)]
    return [rule for rule in rules if not (seen.firewall.restores_marks and re.search(r"\. mark|validmark", rule))]


def _stopped(seen: Observations) -> Iterator[str]:
    if (silence := seen.silence) and not seen.heard:
        if "blocked" in (silence.port_check, silence.own_port):
            yield f"a datagram to {seen.peer} is not permitted to leave"
        if "blocked-in" in (silence.own_port, silence.other_port):
            yield f"the answer from {seen.peer} arrives on the link, and is dropped"
    lookups = seen.tunnelled_lookups()
    if not any(lookup.worked for lookup in lookups):
        for lookup in (each for each in lookups if each.result == "blocked"):
            yield f"a query to {lookup.resolver.address} is not permitted to enter {seen.tunnel.name}"
        if (reach := seen.resolver_reach) and reach.tcp == "blocked-in" and lookups:
            yield from _blocked_probe(reach, seen.tunnel.name)
    reaches = seen.tunnelled_reaches()
    for reach in (seen.dead_family() if any(map(seen.is_served, reaches)) else reaches)[:2]:
        yield from _blocked_probe(reach, seen.tunnel.name)


def _blocked_probe(reach: Reach, link: str) -> Iterator[str]:
    if reach.tcp == "blocked-in":
        yield f"the answer from {reach.address}, port {reach.port}, arrives on {link}, and is dropped"
    elif reach.tcp == "blocked":
        yield f"a connection to {reach.address}, port {reach.port}, never enters {link}"
    elif reach.is_held_back:
        yield f"a ping to {reach.address} is not permitted to enter {link}, and a connection fails"


def _suspected_rules(seen: Observations) -> list[str]:
    """Quote the drop rules that may be to blame, starting with those that mention the tunnel most. wg-quick's own rules
    are left out, because they only guard the interface's address."""
    endpoint = seen.peer.endpoint if seen.peer and seen.peer.endpoint else ()
    words = {seen.tunnel.name, "udp", *map(str, (*endpoint, *seen.addresses, seen.tunnel.listen_port))}
    rules = [rule for rule in (seen.firewall.drops if seen.firewall else ()) if "wg-quick" not in rule]
    rules.sort(key=lambda rule: -len(words & {*re.split(r'[\s,"/]+', rule)}))
    more = [f"and {len(rules) - _MOST_RULES} more rules that drop"] if len(rules) > _MOST_RULES else []
    return [f"a rule that may do it: {rule[:200]}" for rule in rules[:_MOST_RULES]] + more
