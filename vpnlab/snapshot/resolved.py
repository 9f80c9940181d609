"""Finds the servers that systemd-resolved asks for a public name while no tunnel is up. Nothing here does I/O.

A *scope* is a link, or the global settings. resolved asks the scopes that have the domain `~.`, or else the global one
and each link that is a default route for DNS. If none of them has a server, it asks its fallback servers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address

from msgspec import structs

from vpnlab.snapshot.file import TUNNEL_KINDS, Link, Names, Upstream

LISTINGS = {name: f"resolvectl {name}; true" for name in ("dns", "domain", "default-route", "dnsovertls", "status")}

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
    are_global = asked == [_GLOBAL] and "~." in domains.get(_GLOBAL, ())
    return structs.replace(names, upstreams=tuple(dict.fromkeys(found)), are_global=are_global)


def _servers(words: Iterable[str], *, over_tls: bool) -> Iterator[Upstream]:
    """Yield the servers among words of the form ADDRESS[:PORT][%LINK][#NAME]."""
    for word in words:
        host, port = re.sub(r"%[^\]#]*|#.*", "", word), 853 if over_tls else 53
        if found := _WITH_PORT.fullmatch(host):
            host, port = found[1] or found[3], int(found[2] or found[4])
        with suppress(ValueError):
            yield Upstream(str(ip_address(host)), "tcp" if over_tls else "udp", port)
