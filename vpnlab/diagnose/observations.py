"""All that was seen of a machine and its tunnel. No key is among it, not even a public one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import collapse_addresses, ip_address
from typing import Any, Literal

from vpnlab.diagnose.target import Target, as_address, with_port
from vpnlab.peers.addresses import IPAddress, IPNetwork, is_private, special_kind

SESSION_S = 180
"""The whitepaper's REJECT_AFTER_TIME. After so long with no handshake, there is no session."""
ROOT = "."
"""Asked for when there is no name to look up. It tells the resolver nothing."""
LOOPBACK = "lo"
LEAST_LOST = 3
"""Fewer lost probes of a series are within what a sound network loses."""
KEEPALIVE_S = 10
"""A peer that got data, and has nothing to say, sends a keepalive after so long."""
ANY_HOST: dict[int, IPAddress] = {4: ip_address("198.51.100.77"), 6: ip_address("3fff::77")}
"""Documentation addresses that stand for the internet when the kernel is asked for a route. Nothing is sent to them."""


@dataclass(frozen=True, kw_only=True)
class Route:
    """The kernel's choice for one address."""

    link: str | None
    """None if there is no route."""
    prefix_length: int = 0
    gateway: str | None = None
    own: bool = False
    """The address is this machine's."""
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class Peer:
    number: int = 1
    """Tells apart the peers that have no endpoint."""
    endpoint: tuple[IPAddress, int] | None = None
    endpoint_name: str | None = None
    """As the config file has it."""
    allowed_ips: tuple[IPNetwork, ...] = ()
    handshake_age_s: float | None = None
    received_bytes: int = 0

    @property
    def has_session(self) -> bool:
        return self.handshake_age_s is not None and self.handshake_age_s < SESSION_S

    def __str__(self) -> str:
        return with_port(*self.endpoint) if self.endpoint else f"peer {self.number}"


@dataclass(frozen=True, kw_only=True)
class Interface:
    name: str
    up: bool = True
    mtu: int = 1420
    addresses: tuple[IPAddress, ...] = ()
    peers: tuple[Peer, ...] | None = None
    """None if `wg` could not show them."""
    routed: tuple[IPNetwork, ...] = ()
    """What any table routes into it. This stands in for AllowedIPs where the peers are not known."""
    listen_port: int = 0
    fwmark: int = 0
    config_path: str | None = None
    config_dns: tuple[IPAddress, ...] = ()
    config_addresses: tuple[IPAddress, ...] = ()

    def has_address(self, version: int) -> bool:
        return any(address.version == version for address in self.addresses)

    @property
    def allowed_ips(self) -> tuple[IPNetwork, ...]:
        return self.routed if self.peers is None else tuple(x for peer in self.peers for x in peer.allowed_ips)

    def range_of(self, address: IPAddress) -> IPNetwork | None:
        return _narrowest(self.allowed_ips, address)

    def peer_of(self, address: IPAddress) -> Peer | None:
        network = self.range_of(address)
        return next((peer for peer in self.peers or () if network in peer.allowed_ips), None)

    def is_full(self, version: int) -> bool:
        """Also if a few ranges, such as the private ones, are left out."""
        networks: list[Any] = [network for network in self.allowed_ips if network.version == version]
        needed = 2**32 * 3 // 4 if version == 4 else 2**125
        return sum(network.num_addresses for network in collapse_addresses(networks)) >= needed


def _narrowest(networks: Iterable[IPNetwork], address: IPAddress) -> IPNetwork | None:
    return max((each for each in networks if address in each), key=lambda each: each.prefixlen, default=None)


@dataclass(frozen=True, kw_only=True)
class Resolver:
    address: IPAddress
    port: int = 53
    link: str | None = None
    """The link that its queries are bound to."""
    route: Route = Route(link=None)
    spare: bool = False
    """It is asked only when those before it fail."""


LookupResult = Literal["answered", "no-such-name", "error", "silent", "blocked", "no-route"]


@dataclass(frozen=True, kw_only=True)
class Lookup:
    resolver: Resolver
    name: str
    result: LookupResult
    addresses: tuple[IPAddress, ...] = ()
    error: str = ""
    left_by: tuple[str, ...] | None = None
    """The links on which the queries were seen to leave, or else the kernel's choice for their protocol and port."""

    @property
    def worked(self) -> bool:
        return self.result in ("answered", "no-such-name")


ProbeResult = Literal["answered", "refused", "silent", "blocked", "blocked-in", "no-route", "not-sent"]
"""`blocked`: the probe did not leave the machine. `blocked-in`: its answer came to the link, and not to the socket."""


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What one host made of a ping and of a TCP connection."""

    address: IPAddress
    ping: ProbeResult = "not-sent"
    tcp: ProbeResult = "not-sent"
    port: int = 0
    watched: bool = True
    """The link was watched, so it is known whether the connection left the machine."""
    left_by: tuple[str, ...] | None = None
    """As for a `Lookup`, of the connections."""

    @property
    def answered(self) -> bool:
        return self.ping == "answered" or self.tcp in ("answered", "refused")

    @property
    def is_proof(self) -> bool:
        """That the host was reached. A refusal that was not seen to arrive may be this machine's own firewall's."""
        return "answered" in (self.ping, self.tcp) or (self.tcp == "refused" and self.watched)

    @property
    def is_held_back(self) -> bool:
        """By this machine's firewall."""
        return self.ping != "answered" and (
            self.tcp == "blocked" or (self.ping == "blocked" and self.tcp != "answered" and not self.watched)
        )


@dataclass(frozen=True, kw_only=True)
class Series:
    """Like probes to one host that is known to answer them."""

    address: IPAddress
    kind: Literal["ping", "DNS", "TCP"]
    sent: int
    answered: int
    size_bytes: int = 0
    """Of large probes, with their headers."""

    @property
    def lost(self) -> int:
        return self.sent - self.answered


KnockResult = Literal["silent", "refused", "unreachable", "blocked", "not-sent"]
HandshakeResult = Literal["accepted", "wrong-preshared-key", "cookie", "silent", "blocked", "blocked-in", "not-sent"]


@dataclass(frozen=True, kw_only=True)
class Silence:
    """What was tried once nothing came back from the peer."""

    waited_s: float
    knock: KnockResult = "not-sent"
    """What became of a datagram to the endpoint."""
    name_leads_to: tuple[IPAddress, ...] | None = None
    """What the endpoint's name stands for now. None if there is no name, or no resolver answered."""
    own_port: HandshakeResult = "not-sent"
    other_port: HandshakeResult = "not-sent"


@dataclass(frozen=True, kw_only=True)
class Firewall:
    drops: tuple[str, ...] = ()
    """The rules and policies that drop or reject the machine's own packets."""
    filters_ipv6_output: bool = False
    steers: tuple[str, ...] = ()
    """The rules that give the machine's own packets a mark or another destination."""


@dataclass(frozen=True, kw_only=True)
class Detour:
    """A rule that treats some of the machine's traffic apart."""

    rule: str
    links: tuple[str, ...] = ()
    """By which the kernel would send that traffic, as far as it could be asked."""
    unexamined: bool = False


@dataclass(frozen=True, kw_only=True)
class Download:
    """An answer over TCP that should fill a packet."""

    address: IPAddress
    size_bytes: int
    """Of the largest packet that came."""
    full: bool
    """That is as large as the connection allows."""


@dataclass(kw_only=True)
class Observations:
    """Filled in from the top down, so that a run that is cut short still has its first part."""

    target: Target | None = None
    interfaces: tuple[Interface, ...] | None = None
    """None if the links could not be read."""
    wanted: str | None = None
    """The name given with --interface."""
    wanted_exists: bool = False
    """A link of any kind has that name."""
    hosts_line: str | None = None
    """That of nsswitch.conf, if it keeps programs from asking a resolver."""
    from_hosts_file: bool = False
    """The target's addresses are those of /etc/hosts."""
    resolver_has: tuple[IPAddress, ...] = ()
    """For the target's name, if those of /etc/hosts did not work."""
    resolvers: tuple[Resolver, ...] = ()
    """Those that are asked for the target's name."""
    has_split_dns: bool = False
    """A resolver behind a tunnel is in force, but not for this name."""
    lookups: tuple[Lookup, ...] = ()
    addresses: tuple[IPAddress, ...] = ()
    """Of the target, IPv4 first."""
    routes: dict[IPAddress, Route] = field(default_factory=dict)
    """To the target's addresses, and to `ANY_HOST`."""
    interface: Interface | None = None
    peer: Peer | None = None
    """The one that the target is behind, or else the resolver."""
    endpoint_route: Route | None = None
    bypasses: tuple[Route, ...] = ()
    """Routes that take public ranges of AllowedIPs around the tunnel."""
    reaches: tuple[Reach, ...] = ()
    """Of the target's addresses."""
    resolver_reach: Reach | None = None
    probed: bool = False
    """All of the above is filled in."""
    heard: bool | None = None
    """Whether anything came from the peer. None if nothing could be sent through the tunnel."""
    came_up_late: bool = False
    """The tunnel made its handshake after the probes, and they could not be repeated."""
    silence: Silence | None = None
    small: tuple[Series, ...] = ()
    large: tuple[Series, ...] = ()
    downloads: tuple[Download, ...] = ()
    """Tried where no large ping came back."""
    firewall: Firewall | None = None
    detours: tuple[Detour, ...] = ()
    unseen: tuple[str, ...] = ()
    """What could not be read or tried, and why."""
    finished: bool = False

    def is_tunnel(self, route: Route) -> bool:
        return self.is_tunnel_link(route.link)

    def is_tunnel_link(self, link: str | None) -> bool:
        return any(link == interface.name for interface in self.interfaces or ())

    def outside(self, links: Iterable[str] | None) -> list[str]:
        """Those that lead out of the machine, and are no tunnel."""
        return [link for link in links or () if link != LOOPBACK and not self.is_tunnel_link(link)]

    def goes_around(self, route: Route) -> bool:
        return route.link is not None and not route.own and not self.is_tunnel(route)

    def is_carried(self, address: IPAddress, route: Route) -> bool:
        """Whether the chosen interface gets packets for this address, and has a peer for them."""
        return (
            self.interface is not None and route.link == self.interface.name and bool(self.interface.range_of(address))
        )

    def is_on_lan(self, address: IPAddress) -> bool:
        """A public range that is said to be local is a way around the tunnel. But an IPv6 LAN has one, so an IPv6
        address that the user has typed is taken for a neighbour's."""
        route = self.routes[address]
        on_link = self.goes_around(route) and not route.gateway and route.prefix_length > 1
        typed_ipv6 = address.version == 6 and self.target is not None and self.target.address == address
        return route.own or (on_link and (typed_ipv6 or is_private(address)))

    def is_suspect(self, address: IPAddress) -> bool:
        """A resolver has named an address at which no host behind a tunnel can be. It is never dialled."""
        if special_kind(address):
            return True
        named = any(address in x.addresses and self.is_tunnel(x.resolver.route) for x in self.lookups)
        return named and self.is_on_lan(address)

    def is_behind_peer(self, address: IPAddress, route: Route) -> bool:
        """Behind the chosen one, if the peers are known."""
        peer = self.interface.peer_of(address) if self.interface else None
        return self.is_carried(address, route) and peer == self.peer

    def is_served(self, reach: Reach) -> bool:
        """If the target has a port, that must be open. Otherwise any sign of the host will do."""
        if self.target and self.target.port:
            return reach.tcp == "answered"
        return reach.answered and reach.tcp not in ("blocked", "blocked-in") and not reach.is_held_back

    def families_given(self) -> set[int]:
        """Those in which the interface was given an address, if that is known. wg-quick writes a rule for each one."""
        assert self.interface
        own = re.compile(rf'wg-quick(?:-|\(8\) rule for ){re.escape(self.interface.name)}[ "]')
        rules = " ".join(rule for rule in (self.firewall.drops if self.firewall else ()) if own.search(rule))
        guarded = filter(None, map(as_address, re.findall(r"(?:daddr|-d) ([^\s/]+)", rules)))
        return {x.version for x in self.interface.config_addresses or guarded if not x.is_link_local}

    def dead_family(self) -> list[Reach]:
        """The target's addresses of a family that goes into the tunnel and fails there, while the other one works.
        A refusal is the target's own matter. A tunnel may take a family that it lacks, to stop its leak."""
        assert self.interface
        reaches = [x for x in self.reaches if self.is_carried(x.address, self.routes[x.address])]
        alive = {x.address.version for x in reaches if self.is_served(x) or (x.tcp == "refused" and x.is_proof)}
        dead = [x for x in reaches if x.address.version not in alive and any(map(self.is_served, reaches))]
        if not dead or self.interface.has_address(version := dead[0].address.version):
            return dead
        if given := self.families_given():
            return dead if version in given else []
        return [x for x in dead if x.tcp == "silent"]

    def is_blocked_inside(self) -> bool:
        """The firewall kept every probe out of the tunnel, so that the peer had nothing to answer."""
        reaches = [x for x in self.reaches if self.is_carried(x.address, self.routes[x.address])]
        results: list[str] = [x.result for x in self.lookups if self.is_carried(x.resolver.address, x.resolver.route)]
        results += [result for x in (*reaches, self.resolver_reach) if x for result in (x.ping, x.tcp)]
        return "blocked" in results and {*results} <= {"blocked", "not-sent", "no-route"}
