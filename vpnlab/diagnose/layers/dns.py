"""Checks whether lookups work, where they go, and whether their answers can be true.

The evidence for each answer:

- `nothing-answers`: The peer sends, but no query, ping or connection is answered, as with a wrong `Address`.
- `tunnel-dns-dead`: The resolver behind the tunnel is silent or fails, or is not in AllowedIPs.
- `resolver-dead`: A resolver outside the tunnel is silent or fails, or there is none, or `nsswitch.conf` lets programs
  ask none.
- `dns-lies`: The name leads to a loopback, link-local, unspecified or multicast address, or the tunnel's resolver names
  one on the LAN.
- `name-not-found`: The resolver has no address for the name.
- `dns-leak`: A query can leave for a resolver, even a fallback one, that is routed around a full tunnel, or around a
  split one whose config names a resolver inside. Or a rule diverts the queries. Under a full tunnel, the resolver for
  a public search domain counts, whatever the target is.
"""

from dataclasses import replace

from vpnlab.diagnose.layers import Finding, Layer, fault, listed, needless, untried
from vpnlab.diagnose.layers.firewall import nothing_answers
from vpnlab.diagnose.observations import ROOT, Lookup, Observations, Resolver
from vpnlab.peers.addresses import is_private, special_kind

_FAILURES = {"silent": "does not answer", "blocked": "is blocked by the firewall", "no-route": "cannot be reached"}
_FIX_FOR_FALLBACKS = "List only resolvers behind the tunnel, in /etc/resolv.conf or for the link in systemd-resolved."

_FIX_FOR_DOMAINS = (
    "Keep the network from setting a search domain: `UseDomains=no` in systemd-networkd, or a negative `dns-priority` "
    "for the tunnel in NetworkManager. `resolvectl domain LINK ''` takes it away until the next lease."
)


def dns(seen: Observations) -> Layer:
    layer = _lookups(seen)
    _add_local_files(seen, layer)
    leaked = [x for x in (*seen.lookups, *seen.spare_lookups) if _left(x) and _leaks(seen, x.resolver)]
    if leaked and seen.heard is not False:
        evidence = tuple(_leak_evidence(seen, lookup) for lookup in leaked)
        layer.detail = layer.detail if layer.findings else f"{evidence[0]}, around the tunnel"
        fix = _FIX_FOR_FALLBACKS if all(lookup.resolver.fallback for lookup in leaked) else None
        by_domain = all(seen.other_resolvers.get(lookup.resolver, ROOT) != ROOT for lookup in leaked)
        alike, fix = (("local-domain",), _FIX_FOR_DOMAINS) if by_domain else ((), fix)
        layer.findings.append(Finding("dns-leak", (*evidence, _expected(seen)), alike, fix))
    for_the_rest = (resolver for resolver, domain in seen.other_resolvers.items() if domain == ROOT)
    local = [x.address for x in (*seen.resolvers, *for_the_rest) if _is_served_here(seen, x)]
    if local and _belongs_inside(seen):
        layer.gap = f"A DNS leak is not ruled out: where the resolver at {listed(local)} forwards to cannot be seen."
    layer.gap = layer.gap or (_why_programs_may_fail(seen) if seen.heard and not layer.findings else None)
    return layer


def _why_programs_may_fail(seen: Observations) -> str | None:
    """Say why programs may get no addresses, although the target's resolver answers when it is asked directly."""
    if seen.libc_problem:
        return seen.libc_problem
    if partial := next((x for x in seen.lookups if x.is_partial), None):
        return (
            f"{partial.resolver.address} answers only one of the queries for IPv4 and IPv6 addresses, so programs may "
            f"wait long for the other. `time getent ahosts {partial.name}` shows it."
        )
    if seen.is_name_kept_local and seen.target:
        return (
            f"Programs may ask only the LAN for {seen.target.host}, by mDNS or LLMNR. "
            f"`getent hosts {seen.target.host}` shows whether they find it."
        )
    if (stub := seen.stub_lookup) and not (stub.addresses or (stub.name == ROOT and stub.worked)):
        said = _FAILURES.get(stub.result) or f"answers {stub.error or 'with no address'}"
        return (
            f"The resolvers answer, but programs ask systemd-resolved at {stub.resolver.address}, which {said}. "
            "Check its DNSOverTLS, DNSSEC and DNSStubListener."
        )
    for_the_rest = {resolver for resolver, domain in seen.other_resolvers.items() if domain == ROOT}
    working = {x.resolver for x in (*seen.lookups, *seen.spare_lookups) if x.worked and x.name == ROOT}
    if seen.tunnel.is_full(4) and seen.lookups and not for_the_rest & working:
        named = listed(x.address for x in for_the_rest) or "none"
        return f"No resolver for public names was seen to answer for the DNS root. This machine has {named}."
    return None


def _is_served_here(seen: Observations, resolver: Resolver) -> bool:
    """Return whether a program on this machine takes the queries: a forwarder, or another VPN such as Tailscale."""
    return resolver.route.is_own_address or (resolver.is_behind_tun and seen.goes_around(resolver.route))


def _left(lookup: Lookup) -> bool:
    return lookup.result not in ("blocked", "no-route")


def _leak_evidence(seen: Observations, lookup: Lookup) -> str:
    way = f"go to {lookup.resolver.address} by {lookup.resolver.route.link}"
    if (domain := seen.other_resolvers.get(lookup.resolver, ROOT)) != ROOT:
        return f"lookups of all names in the domain `{domain}` {way}"
    if lookup.resolver.fallback:
        return f"whenever the first resolver is slow or fails, lookups {way}"
    return f"lookups {way}" if lookup.resolver in seen.resolvers else f"lookups of other names {way}"


def _add_local_files(seen: Observations, layer: Layer) -> None:
    """Add the findings and notes about /etc/resolv.conf, /etc/hosts and /etc/nsswitch.conf to the layer."""
    if problem := seen.resolv_conf_problem:
        layer.findings = [replace(each, evidence=(*each.evidence, problem)) for each in layer.findings]
        layer.notes += [] if layer.findings else [f"{problem}."]
    if seen.from_hosts_file and seen.target:
        detail = f"/etc/hosts gives {listed(seen.addresses)} for {seen.target.host}"
        if seen.hosts_file_disagrees():
            layer.detail = f"{detail}, but the resolver gives {listed(seen.resolver_addresses)}"
            layer.findings.append(Finding("stale-hosts-file", (layer.detail,), ("target-down",)))
        else:
            layer.notes.append(f"{detail}, so programs ask no resolver for it.")
    if seen.hosts_line:
        detail = f"/etc/nsswitch.conf has `{seen.hosts_line}`, so programs ask no resolver"
        if seen.addresses and not any(lookup.addresses for lookup in seen.lookups):
            layer.notes.append(f"{detail}.")
        else:
            layer.detail = detail
            fix = "Put `dns` on the `hosts` line of /etc/nsswitch.conf, as in `hosts: files dns`."
            layer.findings.insert(0, Finding("resolver-dead", (detail,), fix=fix))


def _lookups(seen: Observations) -> Layer:
    name = seen.target.host if seen.target and not seen.target.address else None
    needed = name is not None and not seen.addresses
    if suspects := [address for address in seen.addresses if seen.is_suspect(address)]:
        kind = special_kind(suspects[0])
        source = next((x.resolver.address for x in seen.lookups if suspects[0] in x.addresses), "/etc/hosts")
        detail = f"{source} gives {suspects[0]} for {name}, which is " + (kind or "on this machine's own network")
        cause = "resolver-hides-name" if kind else "lan-overlap"
        fix = "Correct or delete the target's line in /etc/hosts." if seen.from_hosts_file else None
        return fault("dns-lies", detail, "that address was not dialled", alike=[cause], fix=fix)
    if not seen.lookups:
        detail = "no resolver is configured for " + (name or "public names")
        if needed:
            return fault("resolver-dead", detail)
        return untried(detail) if _belongs_inside(seen) and not seen.has_split_dns else needless(detail)
    first = [lookup for lookup in seen.lookups if not lookup.resolver.fallback]
    if not any(lookup.worked for lookup in first):
        return _failure(seen, first, needed=needed)
    answered = next((each for each in first if each.addresses), None) or next(each for each in first if each.worked)
    who = f"{answered.resolver.address} by {answered.resolver.route.link}"
    if answered.name == ROOT:
        return Layer(f"{who} answers; no name was looked up")
    if not needed:
        return Layer(f"{who} gives {listed(answered.addresses)} for {answered.name}")
    if inside := [x for x in first if not x.worked and seen.is_tunnel(x.resolver.route.link)]:
        return _failure(seen, inside, needed=True)
    return fault("name-not-found", f"{who} has no address for {answered.name}", alike=["resolver-hides-name"])


def _failure(seen: Observations, failed: list[Lookup], *, needed: bool) -> Layer:
    lookup = next((each for each in failed if seen.is_tunnel(each.resolver.route.link)), failed[0])
    resolver = lookup.resolver
    detail = f"{resolver.address} {_FAILURES.get(lookup.result) or f'answers {lookup.error}'}"
    carried = seen.is_carried(resolver.address, resolver.route)
    if resolver.route.link == seen.tunnel.name and not carried:
        return fault("tunnel-dns-dead", f"{resolver.address} is routed into the tunnel, but is not in AllowedIPs")
    needs_tunnel = carried or resolver.route.is_own_address
    if needs_tunnel and not seen.heard and (seen.heard is False or lookup.result != "error"):
        return untried(f"{detail}, while nothing passes through the tunnel")
    # A resolver for internal names alone need not know the root.
    if lookup.name == ROOT and lookup.error in ("SERVFAIL", "REFUSED") and not seen.tunnel.is_full(4):
        return Layer(f"{resolver.address} answers; no name was looked up")
    if carried and seen.outside(lookup.left_by):
        return untried(f"{detail}, as its queries are diverted")
    if seen.is_tunnel(resolver.route.link):
        return _failure_inside(seen, lookup, detail)
    network, route = seen.tunnel.range_of(resolver.address), resolver.route
    if network and not resolver.link and not route.is_own_address and route.prefix_length < max(network.prefixlen, 1):
        detail = f"the resolver {resolver.address} is in {network} of the tunnel, but is not routed into it"
        return fault("route-missing", detail, f"the kernel chooses: {route.text}")
    if needed or _belongs_inside(seen):
        alike = _why_not_inside(seen, resolver)
        return fault("resolver-dead", detail, f"its route is {resolver.route.text}", alike=alike)
    return needless(f"{detail}, but is no part of the tunnel")


def _why_not_inside(seen: Observations, resolver: Resolver) -> list[str]:
    """Return what may have taken the address of a dead resolver that is meant to be behind the tunnel."""
    if resolver.address in seen.tunnel.addresses:
        return ["wrong-address"]
    may_be_inside = is_private(resolver.address) and seen.tunnel.range_of(resolver.address)
    return ["resolver-overlap"] if may_be_inside or resolver.address in seen.tunnel.config_dns else []


def _failure_inside(seen: Observations, lookup: Lookup, detail: str) -> Layer:
    """Explain a failed lookup at a resolver that is routed into a tunnel."""
    if not seen.is_behind_peer(lookup.resolver.address, lookup.resolver.route):
        return fault("tunnel-dns-dead", detail, alike=["resolvers-peer-dead"])
    alike = ["resolver-not-listening", "wrong-resolver"]
    if lookup.result == "error":
        alike.append("name-broken")
    elif not any(reach and reach.answered for reach in (seen.resolver_reach, *seen.reaches)):
        alike = [*nothing_answers(seen), *alike]
        if seen.resolver_reach and not any(x.worked and seen.is_tunnel(x.resolver.route.link) for x in seen.lookups):
            evidence = f"{detail}, and no other probe through the tunnel was answered"
            own = f"this device sends as {listed(seen.tunnel.addresses)}"
            return fault("nothing-answers", evidence, "packets do come from the peer", own, alike=alike)
    if lookup.result == "silent":
        alike.append("server-firewall")
    return fault("tunnel-dns-dead", detail, "packets do come from the peer", alike=alike)


def _belongs_inside(seen: Observations) -> bool:
    """Return whether lookups should use the tunnel: it is full, or its config names a resolver inside AllowedIPs."""
    return seen.tunnel.is_full(4) or any(map(seen.tunnel.range_of, seen.tunnel.config_dns))


def _leaks(seen: Observations, resolver: Resolver) -> bool:
    """Return whether queries to this resolver leak. A split tunnel sends them outside by design if it has split
    DNS, or if its config names that resolver and leaves it out of AllowedIPs."""
    is_named = resolver.address in seen.tunnel.config_dns and not seen.tunnel.range_of(resolver.address)
    by_design = not seen.tunnel.is_full(4) and (seen.has_split_dns or is_named)
    leaves = seen.goes_around(resolver.route) and not _is_served_here(seen, resolver)
    return leaves and _belongs_inside(seen) and not by_design


def _expected(seen: Observations) -> str:
    if seen.tunnel.config_dns:
        return f"{seen.tunnel.config_path} asks for {listed(seen.tunnel.config_dns)}"
    return f"{seen.tunnel.name} is a full tunnel"
