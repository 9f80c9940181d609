"""Finds the servers that systemd-resolved asks for a public name while no tunnel is up. Nothing here does I/O.

A *scope* is a link, or the global settings. resolved asks the scopes that have the domain `~.`, or else the global one
and each link that is a default route for DNS. If none of them has a server, it asks its fallback servers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address

from msgspec import structs

from vpnlab.snapshot.file import TUNNEL_KINDS, Link, Names, Snapshot, Upstream

LISTINGS = {name: f"resolvectl {name}; true" for name in ("dns", "domain", "default-route", "dnsovertls", "status")}
LISTINGS["resolvconf"] = "resolvconf --version; true"

_GLOBAL = ""
_SCOPE = re.compile(r"(?m)^(?:Global|Link \d+ \((\S+)\)):(.*(?:\n .*)*)")
_FALLBACK = re.compile(r"Fallback DNS Servers:?(.*(?:\n {20,}.*)*)")
_WITH_PORT = re.compile(r"\[(.*)\]:(\d+)|([\d.]+):(\d+)")


def with_upstreams(names: Names, listings: Mapping[str, str], links: Iterable[Link]) -> Names:
    """Add those servers to `names`, given what each of `LISTINGS` printed."""
    servers, domains, routes, tls = (
        {scope: words.split() for scope, words in _SCOPE.findall(listings[name])}
        for name in ("dns", "domain", "default-route", "dnsovertls")
    )
    tunnels = {link.name for link in links if link.kind in TUNNEL_KINDS}
    scopes = [scope for scope in servers if servers[scope] and scope not in tunnels]
    asked = [x for x in scopes if "~." in domains.get(x, ())] or [x for x in scopes if routes.get(x) != ["no"]]
    if not asked:
        asked, servers = [_GLOBAL], {_GLOBAL: " ".join(_FALLBACK.findall(listings["status"])).split()}
    found = (each for scope in asked for each in _servers(servers[scope], over_tls=tls.get(scope) == ["yes"]))
    upstreams, take_all = tuple(dict.fromkeys(found)), any("~." in domains.get(x, ()) for x in asked if x in scopes)
    return structs.replace(names, upstreams=upstreams, are_global=asked == [_GLOBAL], take_all=take_all)


def with_lan_first(snapshot: Snapshot, listings: Mapping[str, str]) -> Names:
    """Note it if resolv.conf leads past resolved to the LAN, while wg-quick's resolvconf tells only resolved.

    In the mode `uplink`, resolved lists each link's servers there, in an order that differs from boot to boot.
    """
    names, tunnels = snapshot.names, {link.name for link in snapshot.links if link.kind in TUNNEL_KINDS}
    words = (word for scope, words in _SCOPE.findall(listings["dns"]) if scope in tunnels for word in words.split())
    is_listed = "resolv.conf mode: uplink" in listings["status"]
    skipped = set(_servers(words, over_tls=False)) if is_listed else set()
    given = _servers(re.findall(r"(?m)^nameserver\s+(\S+)", "\n".join(names.resolv_conf)), over_tls=False)
    first = next((each for each in given if each not in skipped), None)
    if not (listings["resolvconf"].startswith("systemd ") and first and snapshot.is_on_lan(first.address)):
        return names
    misses_tunnel = not (is_listed or names.systemd_resolved)
    return structs.replace(names, systemd_resolved=True, lan_first=True, misses_tunnel=misses_tunnel)


def _servers(words: Iterable[str], *, over_tls: bool) -> Iterator[Upstream]:
    """Yield the servers among words of the form ADDRESS[:PORT][%LINK][#NAME]."""
    for word in words:
        host, port = re.sub(r"%[^\]#]*|#.*", "", word), 853 if over_tls else 53
        if found := _WITH_PORT.fullmatch(host):
            host, port = found[1] or found[3], int(found[2] or found[4])
        with suppress(ValueError):
            yield Upstream(str(ip_address(host)), "tcp" if over_tls else "udp", port)
