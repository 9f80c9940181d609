"""Reads how the machine resolves names: by /etc/hosts, the servers of resolv.conf, or systemd-resolved."""

import os
import platform
import re
import socket
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import glob

from vpnlab.diagnose.observations import ROOT, Resolver
from vpnlab.diagnose.read.routes import route_to
from vpnlab.diagnose.read.system import Unreadable, ip, lines_in, lines_of, output_of, text_of
from vpnlab.diagnose.target import as_address
from vpnlab.peers.addresses import IPAddress

_STUBS = ("127.0.0.53", "127.0.0.54")
_DEFAULT_SERVER = "127.0.0.1"
_RESOLVED_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"
_KEPT_FOR_LINKS = (
    "/run/resolvconf/interface/*",  # Debian's resolvconf
    "/run/resolvconf/interfaces/*",  # openresolv
    "/run/NetworkManager/no-stub-resolv.conf",
)
_MOST_SERVERS = 3
"""The C library uses only this many servers of resolv.conf."""
_MOST_SERVERS_OF_A_LINK = 16
_MOST_NAMES = 4
_LOCAL_DOMAIN = re.compile(
    r"(.*\.)?(home\.arpa|internal|local|localdomain|lan|home|corp|intranet|private|domain|gateway|router|station"
    r"|fritz\.box|speedport\.ip|attlocal\.net)|.+\.(in-addr|ip6)\.arpa"
)
"""Matches the domains that have no public names: reserved ones, those that home routers give, and reverse zones."""


@dataclass(frozen=True)
class Scope:
    """A list of servers that are asked in turn until one answers. systemd-resolved has a scope for each link."""

    servers: tuple[Resolver, ...]
    domains: tuple[str, ...] = ()
    is_default: bool = True
    is_vpn: bool = False
    """Whether the scope's link is a TUN interface, such as that of Tailscale or OpenVPN."""


@dataclass(frozen=True)
class DnsSettings:
    scopes: tuple[Scope, ...]
    search: tuple[str, ...] = ()
    direct: tuple[Resolver, ...] = ()
    """The servers of resolv.conf that some programs ask directly, while other programs ask systemd-resolved."""
    stub: Resolver | None = None
    """The address of systemd-resolved, if resolv.conf sends programs there."""
    has_mdns: bool = False
    """Whether nsswitch.conf ends a lookup when mDNS does not find the name."""
    uses_tcp: bool = False
    """Whether resolv.conf has the option `use-vc`."""
    is_for_root_only: bool = False
    """Whether other users may not read resolv.conf."""
    problem: str | None = None
    """Says why the C library does not use the servers that resolv.conf seems to name."""

    @property
    def servers(self) -> list[Resolver]:
        return [server for scope in self.scopes for server in scope.servers] + list(self.direct)

    def asked_for(self, name: str) -> tuple[Resolver, ...]:
        """Return the servers of every scope with the longest matching domain, or else of every default scope."""

        def fit(scope: Scope) -> int:
            fitting = (len(x) for x in scope.domains if not x or f".{name.rstrip('.')}".endswith(f".{x}"))
            return max(fitting, default=-1 if scope.is_default else -2)

        scopes = [scope for scope in self.scopes if scope.servers]
        best = max([-1, *map(fit, scopes)])
        asked = [server for scope in scopes if fit(scope) == best for server in scope.servers]
        return tuple(dict.fromkeys([*asked, *self.direct]))

    def for_public_names(self) -> dict[Resolver, str]:
        """Map each server that is asked for public names to a domain that it serves, or to `ROOT` if it is a default
        server.

        Search domains count, because any network can give its link one such as `com`. Those of another VPN do not,
        because they are the user's choice.
        """
        domains = (x for scope in self.scopes if not scope.is_vpn for x in scope.domains if x)
        public = (domain for domain in domains if not _LOCAL_DOMAIN.fullmatch(domain))
        return {server: domain for domain in (*public, ROOT) for server in self.asked_for(domain)}

    def keeps_local(self, name: str) -> bool:
        """Return whether programs may ask for a name only by multicast.

        nss-mdns does so for HOST.local. systemd-resolved does so for a name without a dot, and for any name under
        `local` that matches no link's domain.
        """
        labels = name.rstrip(".").split(".")
        if labels[-1] != "local":
            return bool(self.stub and name != ROOT and len(labels) == 1)
        is_routed = any(x and f".{'.'.join(labels)}".endswith(f".{x}") for each in self.scopes for x in each.domains)
        return (self.has_mdns and len(labels) == 2) or bool(self.stub and not is_routed)

    def full_names(self, name: str) -> list[str]:
        """Return the name with its search domains applied, in the order in which a lookup tries them."""
        if name.endswith("."):
            return [name]
        searched = [f"{name}.{domain}" for domain in self.search[: _MOST_NAMES - 1]]
        return [name, *searched] if "." in name else searched or [name]


def read_dns_settings() -> tuple[DnsSettings, list[str]]:
    """Return the DNS settings, and a line for each thing about them that could not be read."""
    settings, unseen = as_libc_reads(text_of("/etc/resolv.conf")), []
    listed = settings.scopes[0].servers
    tuns = {link["ifname"] for link in ip("link", "show", "type", "tun") if link["link_type"] == "none"}
    uses_stub = any(str(server.address) in _STUBS for server in listed[:1])
    nsswitch = lines_of("/etc/nsswitch.conf")
    has_mdns = any(re.match(r"(?i)hosts\s*:.*\bmdns\w*\s*\[NOTFOUND=return\].*\b(dns|resolve)\b", x) for x in nsswitch)
    settings = replace(settings, stub=listed[0] if uses_stub else None, has_mdns=has_mdns)
    with suppress(OSError):
        settings = replace(settings, is_for_root_only=not os.stat("/etc/resolv.conf").st_mode & stat.S_IROTH)
    if uses_stub or asks_resolved(nsswitch):
        try:
            texts = [output_of("resolvectl", what) for what in ("dns", "domain", "default-route")]
            scopes = (replace(x, is_vpn=any(y.link in tuns for y in x.servers)) for x in parse_resolvectl(*texts))
            direct = (server for server in listed if str(server.address) not in _STUBS)
            settings = replace(settings, scopes=tuple(scopes), direct=tuple(direct))
        except Unreadable as why:
            # Where resolved does not run, programs go on to resolv.conf.
            if uses_stub or os.path.exists(_RESOLVED_SOCKET):
                unseen.append(f"The servers behind systemd-resolved: {why}.")
    if not settings.servers and not uses_stub:
        problem = settings.problem or "/etc/resolv.conf names no server"
        problem += f", so programs ask {_DEFAULT_SERVER}"
        settings = replace(settings, scopes=(Scope(_servers([_DEFAULT_SERVER], None)),), problem=problem)

    def routed(servers: Iterable[Resolver]) -> tuple[Resolver, ...]:
        return tuple(replace(each, is_behind_tun=each.route.link in tuns) for each in map(_with_route, servers))

    scopes = (replace(scope, servers=routed(scope.servers)) for scope in settings.scopes)
    return replace(settings, scopes=tuple(scopes), direct=routed(settings.direct)), unseen


def resolvers_set_aside() -> list[Resolver]:
    """Return the resolvers of the machine's other links, which a tunnel may have replaced in resolv.conf."""
    paths = sorted(path for pattern in _KEPT_FOR_LINKS for path in glob(pattern))
    servers = (server.address for path in paths for server in parse_resolv_conf(lines_of(path)).servers)
    return [_with_route(Resolver(address=address)) for address in list(dict.fromkeys(servers))[: 2 * _MOST_SERVERS]]


def in_hosts_file(name: str) -> tuple[IPAddress, ...]:
    rows = (line.lower().split() for line in lines_of("/etc/hosts"))
    return tuple(filter(None, (as_address(row[0]) for row in rows if name.rstrip(".") in row[1:])))


def hosts_line_without_dns(lines: Iterable[str]) -> str | None:
    """Return the `hosts` line of nsswitch.conf if it keeps names from ever reaching a resolver."""
    found = [line for line in lines if re.match(r"hosts\s*:", line)]
    if not found:
        return None
    asked = re.split(r"(?i)\bfiles\s*\[[^]]*(?<!!)\bNOTFOUND\s*=\s*return", found[-1])[0]
    return None if re.search(r"[\s:\]](dns|resolve)\b", asked) else " ".join(found[-1].split())


def asks_resolved(lines: Iterable[str]) -> bool:
    """Return whether nsswitch.conf lets programs ask systemd-resolved, whatever resolv.conf says."""
    return any(re.match(r"hosts\s*:.*\bresolve\b", line) for line in lines)


def as_libc_reads(text: str) -> DnsSettings:
    """Parse resolv.conf without the servers that the C library skips. Only glibc minds a carriage return."""
    end = r"([ \t].*)?" if platform.libc_ver()[0] == "glibc" else r"(\s.*)?"
    lines = text.split("\n")
    skipped = [
        x
        for x in lines
        if re.match(r"[\s\ufeff]*nameserver\s", x) and not re.fullmatch(rf"nameserver[ \t]+\S+{end}", x)
    ]
    settings = parse_resolv_conf(lines_in("\n".join(line for line in lines if line not in skipped)))
    if not skipped:
        return settings
    cause = "has a space or a byte order mark before it, or a Windows line end"
    return replace(settings, problem=f"the line {skipped[0]!a:.80} of /etc/resolv.conf does not count, as it {cause}")


def parse_resolv_conf(lines: Iterable[str]) -> DnsSettings:
    servers: list[str] = []
    search: list[str] = []
    options: list[str] = []
    for key, *values in filter(None, (line.partition(";")[0].split() for line in lines)):
        if key == "nameserver":
            servers += values[:1]
        elif key in ("search", "domain"):
            search = [domain for value in values if (domain := value.strip(".").lower())]
        elif key == "options":
            options += values
    rotate = "rotate" in options
    in_turn = tuple(replace(each, fallback=each.fallback and not rotate) for each in _servers(servers, None))[
        :_MOST_SERVERS
    ]
    return DnsSettings((Scope(in_turn),), tuple(search), uses_tcp="use-vc" in options)


def parse_resolvectl(dns: str, domain: str, default_route: str) -> tuple[Scope, ...]:
    domains, defaults = _by_link(domain), _by_link(default_route)
    return tuple(
        Scope(
            _servers(servers, link),
            tuple(each.lstrip("~").strip(".").lower() for each in domains.get(link, ())),
            defaults.get(link) != ["no"],
        )
        for link, servers in _by_link(dns).items()
    )


def _by_link(text: str) -> dict[str | None, list[str]]:
    """Parse resolvectl's lines, such as `Link 2 (eth0): VALUE VALUE`. A long line continues on the next."""
    found = re.findall(r"(?m)^(?:Global|Link \d+ \((.+?)\)):(.*(?:\n[ \t].*)*)", text)
    return {link or None: values.split() for link, values in found}


def _servers(words: Iterable[str], link: str | None) -> tuple[Resolver, ...]:
    """Parse resolvers that are written as ADDRESS[:PORT][%LINK][#NAME]."""
    found: list[Resolver] = []
    for word in words:
        text, _, zone = word.partition("#")[0].partition("%")
        host, _, port = (text, "", "53") if as_address(text) else text.rpartition(":")
        if (address := as_address(host.strip("[]"))) and re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536:
            found.append(Resolver(address=address, port=int(port), link=link or zone or None, fallback=bool(found)))
    return tuple(found[:_MOST_SERVERS_OF_A_LINK])


def _with_route(server: Resolver) -> Resolver:
    if server.link and server.link.isdigit():  # systemd-resolved writes a zone into resolv.conf as the link's number
        with suppress(OSError, OverflowError):
            server = replace(server, link=socket.if_indextoname(int(server.link)))
    return replace(server, route=route_to(server.address, link=server.link))
