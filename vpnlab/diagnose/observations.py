"""The values that describe what was observed of a machine and its tunnel. They hold no key, not even a public one."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from ipaddress import collapse_addresses, ip_address, ip_network
from typing import Any, Literal

from vpnlab.diagnose.chains import Table
from vpnlab.diagnose.results import Detour, Download, Reach, Series, Silence, Traced, VersionResult
from vpnlab.diagnose.server_view import ServerView
from vpnlab.diagnose.target import Target, as_address, with_port
from vpnlab.peers.addresses import CLIENT_PORTS, USUAL_WIREGUARD_PORTS, IPAddress, IPNetwork, is_private, special_kind

REKEY_S = 120
"""The whitepaper's REKEY_AFTER_TIME. A session that is younger than this has no need of a handshake."""
SESSION_S = 180
"""The whitepaper's REJECT_AFTER_TIME. A session ends this long after its handshake."""
ROOT = "."
"""The DNS root is queried when there is no name to look up, because it reveals nothing to the resolver."""
LOOPBACK = "lo"
LEAST_LOST = 3
"""A series must lose this many probes to count as lossy. A healthy network may lose fewer."""
KEEPALIVE_S = 10
"""A peer that has received data and has nothing to send replies with a keepalive after this long."""
ANY_HOST: dict[int, IPAddress] = {4: ip_address("198.51.100.77"), 6: ip_address("3fff::77")}
"""These documentation addresses stand for the internet in route lookups. Nothing is sent to them."""
SHORTEST_HOME_PREFIX = 56
"""An IPv6 prefix of at least this length that contains the machine's address counts as the machine's own network."""
_USUAL_PREFIX = {4: 24, 6: 64}


@dataclass(frozen=True, kw_only=True)
class Route:
    """The route that the kernel chooses for one address."""

    link: str | None
    """The outgoing link, or None if there is no route."""
    prefix_length: int = 0
    gateway: str | None = None
    source: IPAddress | None = None
    is_own_address: bool = False
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class Peer:
    number: int = 1
    """The peer's position on its interface, which tells apart peers that have no endpoint."""
    endpoint: tuple[IPAddress, int] | None = None
    endpoint_name: str | None = None
    """The endpoint's host name in the config file, if it has one."""
    allowed_ips: tuple[IPNetwork, ...] = ()
    handshake_age_s: float | None = None
    received_bytes: int = 0
    keeps_alive: bool = False
    is_dialled: bool | None = None
    """Whether the config gives this peer an Endpoint. It is None if no config was found."""
    lost_ranges: tuple[IPNetwork, ...] = ()
    """The config gives these ranges to this peer, and the interface has them for another."""
    is_spare: bool = False
    """Whether the config has this peer, and gives it no range."""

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
    """The peers, or None if `wg` could not show them."""
    routed: tuple[IPNetwork, ...] = ()
    """The networks routed into the interface. They stand in for AllowedIPs if the peers are not known."""
    listen_port: int = 0
    fwmark: int = 0
    config_path: str | None = None
    config_dns: tuple[IPAddress, ...] = ()
    config_addresses: tuple[IPAddress, ...] = ()
    has_own_routes: bool = False
    """Whether the config's Table leaves it to the user which part of AllowedIPs is routed into the tunnel."""
    unloaded_peers: int = 0
    """The number of peers that are in the config, and not on the interface."""
    twin: str | None = None
    """Another interface of this machine that is up, and has the same private key and one of the same peers."""

    @property
    def is_server(self) -> bool:
        return self.has_clients and not self.is_full(4)

    @property
    def has_clients(self) -> bool:
        """Whether some peer looks like a client: its AllowedIPs have a single host, and it is the one that connects."""
        has_fixed_port = self.listen_port < CLIENT_PORTS.start or self.listen_port in USUAL_WIREGUARD_PORTS
        for peer in self.peers or ():
            is_one_host = any(network.num_addresses == 1 for network in peer.allowed_ips)
            is_hub = any(address in network for address in self.addresses for network in peer.allowed_ips)
            seems_to_call = peer.endpoint is None or (has_fixed_port and not peer.keeps_alive)
            calls = seems_to_call if peer.is_dialled is None else not peer.is_dialled
            if calls and is_one_host and not is_hub:
                return True
        return False

    def has_address(self, version: int) -> bool:
        return any(address.version == version for address in self.addresses)

    @property
    def allowed_ips(self) -> tuple[IPNetwork, ...]:
        return self.routed if self.peers is None else tuple(x for peer in self.peers for x in peer.allowed_ips)

    def range_of(self, address: IPAddress) -> IPNetwork | None:
        return max((x for x in self.allowed_ips if address in x), key=lambda x: x.prefixlen, default=None)

    def peer_of(self, address: IPAddress) -> Peer | None:
        network = self.range_of(address)
        return next((peer for peer in self.peers or () if network in peer.allowed_ips), None)

    def is_full(self, version: int) -> bool:
        """Return whether this is a full tunnel for an IP version. A few ranges, such as private ones, may be
        missing."""
        networks: list[Any] = [network for network in self.allowed_ips if network.version == version]
        needed = 2**32 * 3 // 4 if version == 4 else 2**125
        return sum(network.num_addresses for network in collapse_addresses(networks)) >= needed


def first_of_each_family(addresses: Iterable[IPAddress], count: int) -> list[IPAddress]:
    """Return up to `count` distinct IPv4 addresses, followed by up to `count` distinct IPv6 ones."""
    distinct = dict.fromkeys(addresses)
    return [x for x in distinct if x.version == 4][:count] + [x for x in distinct if x.version == 6][:count]


@dataclass(frozen=True, kw_only=True)
class Resolver:
    address: IPAddress
    port: int = 53
    link: str | None = None
    """If this is set, the resolver's queries are bound to this link."""
    route: Route = Route(link=None)
    fallback: bool = False
    is_behind_tun: bool = False
    """Whether the route to the resolver leads into a TUN interface, such as that of Tailscale or OpenVPN."""


LookupResult = Literal["answered", "no-such-name", "error", "silent", "blocked", "no-route"]


@dataclass(frozen=True, kw_only=True)
class Lookup:
    resolver: Resolver
    name: str
    result: LookupResult
    addresses: tuple[IPAddress, ...] = ()
    error: str = ""
    is_partial: bool = False
    """Whether the query for one IP version got no reply, while the other did."""
    left_by: tuple[str, ...] | None = None
    """The queries left by these links. If they could not be captured, these are the links that the kernel chooses."""

    @property
    def worked(self) -> bool:
        return self.result in ("answered", "no-such-name")


@dataclass(frozen=True, kw_only=True)
class Firewall:
    drops: tuple[str, ...] = ()
    """The rules and policies that drop or reject the machine's own packets."""
    steers: tuple[str, ...] = ()
    """The rules that give the machine's own packets a mark or another destination, or that copy them."""
    marks: tuple[str, ...] = ()
    """The rules of any hook that give a packet or a connection a mark, other than by copying one."""
    early_marks: tuple[str, ...] = ()
    """Those of `marks` that a packet from another host meets before it is routed."""
    reverse_path_checks: tuple[str, ...] = ()
    """The rules that test the route back to a packet's sender."""
    restores_marks: bool = False
    """Whether a rule gives answers the mark of their connection, as wg-quick's do."""
    tables: tuple[Table, ...] = ()
    is_whole: bool = True
    """Whether every table was read. Without nft, those of programs that call the kernel directly are missing."""


@dataclass(kw_only=True)
class Observations:
    """Everything that was observed. The fields are filled in order, so a run that is cut short has the first ones."""

    target: Target | None = None
    interfaces: tuple[Interface, ...] | None = None
    """The interfaces, or None if the links could not be read."""
    wanted: str | None = None
    """The name given with --interface. `wanted_exists` says whether a link of any kind has that name."""
    wanted_exists: bool = False
    as_server: bool = False
    """Whether --server was given."""
    hosts_line: str | None = None
    """The `hosts` line of nsswitch.conf. It is set only if that line keeps programs from using DNS."""
    resolv_conf_problem: str | None = None
    """Says why the C library does not use the servers that resolv.conf seems to name."""
    libc_problem: str | None = None
    """Says why the C library's lookups may fail where direct queries work."""
    from_hosts_file: bool = False
    resolver_addresses: tuple[IPAddress, ...] = ()
    """The resolver's addresses for the target. They are looked up only if those from /etc/hosts did not work."""
    resolvers: tuple[Resolver, ...] = ()
    """The resolvers that are asked for the target's name."""
    has_split_dns: bool = False
    """Whether a resolver behind a tunnel is in use, but not for the target's name."""
    other_resolvers: dict[Resolver, str] = field(default_factory=dict)
    """Under a full tunnel, the resolvers that are asked for public names other than the target's. Each maps to the
    domain that it serves, or to `ROOT` if it gets the names that match no domain."""
    lookups: tuple[Lookup, ...] = ()
    spare_lookups: tuple[Lookup, ...] = ()
    """The results of test queries for the root: to the resolvers outside the tunnel that were not asked for the
    target, which can leak too, and to the first ones for public names."""
    stub_lookup: Lookup | None = None
    """What systemd-resolved made of a name that its servers know, if resolv.conf sends programs to it."""
    is_name_kept_local: bool = False
    """Whether programs may ask only the LAN for the target's name, by mDNS or LLMNR."""
    addresses: tuple[IPAddress, ...] = ()
    """The target's addresses, IPv4 first."""
    routes: dict[IPAddress, Route] = field(default_factory=dict)
    """The routes to the target's addresses and to `ANY_HOST`."""
    interface: Interface | None = None
    peer: Peer | None = None
    """The peer that the target is behind, or else the one that the resolver is behind."""
    endpoint_route: Route | None = None
    bypasses: dict[IPAddress, Route] = field(default_factory=dict)
    """One address, with its route, of each range that belongs in the tunnel but is routed around it or nowhere."""
    public_lans: tuple[IPNetwork, ...] = ()
    """This machine's own IPv4 subnets and routers that are public, and go around the tunnel. None is in `bypasses`."""
    range_rules: dict[IPNetwork, str] = field(default_factory=dict)
    """The policy rules that select by destination alone."""
    reaches: tuple[Reach, ...] = ()
    """The results of probing the target's addresses."""
    resolver_reach: Reach | None = None
    probed: bool = False
    """Whether all the fields above are filled in."""
    heard: bool | None = None
    """Whether anything came from the peer. It is None if nothing could be sent through the tunnel."""
    came_up_late: bool = False
    """Whether the handshake came after the probes, and there was no time to repeat them."""
    session_was_dead: bool = False
    """Whether a session not yet due for a rekey carried nothing, and the tunnel worked after a new handshake."""
    silence: Silence | None = None
    traced: Traced | None = None
    strict_links: tuple[str, ...] = ()
    """The links on which rp_filter is strict."""
    reverse_path_drops: int = 0
    """The kernel dropped this many packets by rp_filter during the examination."""
    server: ServerView | None = None
    """This is set only if the machine was examined as a server."""
    small: tuple[Series, ...] = ()
    large: tuple[Series, ...] = ()
    downloads: tuple[Download, ...] = ()
    """Downloads are tried only from hosts that did not answer a large ping in one piece."""
    mute: tuple[Reach, ...] = ()
    """The targets that accept a connection, and then act like a proxy that gets nowhere."""
    intercepted: tuple[Reach, ...] = ()
    """The connections that the server or a router seems to answer in the target's place."""
    resolver_hosts: dict[IPAddress, VersionResult] = field(default_factory=dict)
    """How the resolvers behind the peer respond, in each IP version that no target shows."""
    firewall: Firewall | None = None
    detours: tuple[Detour, ...] = ()
    hooks: tuple[str, ...] = ()
    """The IPsec policies, tc filters and BPF programs that may take traffic which is routed into the tunnel."""
    unseen: tuple[str, ...] = ()
    """Each line says what could not be read or tried, and why."""
    finished: bool = False

    @property
    def tunnel(self) -> Interface:
        """Return the chosen interface, in code that runs only when there is one."""
        assert self.interface
        return self.interface

    def is_tunnel(self, link: str | None) -> bool:
        return any(link == interface.name for interface in self.interfaces or ())

    def outside(self, links: Iterable[str] | None) -> list[str]:
        """Return the links that lead out of the machine and are not tunnels."""
        return [link for link in links or () if link != LOOPBACK and not self.is_tunnel(link)]

    def may_leak_by(self, links: Collection[str]) -> bool:
        """Return whether diverted traffic goes around the tunnels, or to a local proxy that may send it anywhere."""
        return LOOPBACK in links or bool(self.outside(links))

    def is_relayed(self) -> bool:
        """Return whether the endpoint is a program on this machine, such as wstunnel, that passes the datagrams on."""
        return self.endpoint_route is not None and self.endpoint_route.is_own_address

    def goes_around(self, route: Route) -> bool:
        return route.link is not None and not route.is_own_address and bool(self.outside([route.link]))

    def is_carried(self, address: IPAddress, route: Route) -> bool:
        """Return whether packets for this address are routed into the chosen interface, and it has a peer for them."""
        return bool(self.interface and route.link == self.interface.name and self.interface.range_of(address))

    def is_on_lan(self, address: IPAddress) -> bool:
        """Return whether the address is this machine's or a neighbour's.

        A public range that is routed as local does not count, because it is a way around the tunnel. But an IPv6 LAN
        has a public range, so an on-link IPv6 address that the user typed does count.
        """
        route = self.routes[address]
        on_link = self.goes_around(route) and not route.gateway and route.prefix_length > 1
        typed_ipv6 = address.version == 6 and self.target is not None and self.target.address == address
        return route.is_own_address or (on_link and (typed_ipv6 or is_private(address)))

    def is_suspect(self, address: IPAddress) -> bool:
        """Return whether the address is implausible for a host behind a tunnel, and so must never be probed.

        That holds for a special address, such as loopback, and for a LAN address that the tunnel's resolver gave.
        """
        if special_kind(address):
            return True
        named = any(address in x.addresses and self.is_tunnel(x.resolver.route.link) for x in self.lookups)
        return named and self.is_on_lan(address)

    def may_be_server(self, address: IPAddress) -> bool:
        """Return whether the address is the endpoint's, a private resolver's, or close to the tunnel's own."""
        if self.peer and self.peer.endpoint and address == self.peer.endpoint[0]:
            return True
        subnet = ip_network((address, _USUAL_PREFIX[address.version]), strict=False)
        is_resolver = any(address == each.address for each in self.resolvers)
        return is_private(address) and (is_resolver or any(own in subnet for own in self.tunnel.addresses))

    def is_far_enough(self, address: IPAddress) -> bool:
        """Return whether the host can show that its IP version works. A full tunnel must lead to the internet."""
        return not self.tunnel.is_full(address.version) or not (is_private(address) or self.may_be_server(address))

    def rests_on_resolver(self) -> bool:
        """Return whether the tunnel is full, and no target can show that it leads to the internet."""
        return self.tunnel.is_full(4) and not (self.addresses and all(map(self.is_far_enough, self.addresses)))

    def versions_of_target(self) -> set[int]:
        return {x.address.version for x in self.tunnelled_reaches() if self.is_far_enough(x.address)}

    def is_behind_peer(self, address: IPAddress, route: Route) -> bool:
        """Return whether the address goes into the tunnel and, if the peers are known, to the chosen peer."""
        peer = self.interface.peer_of(address) if self.interface else None
        return self.is_carried(address, route) and peer == self.peer

    def tunnelled_reaches(self) -> list[Reach]:
        return [x for x in self.reaches if self.is_carried(x.address, self.routes[x.address])]

    def tunnelled_lookups(self) -> list[Lookup]:
        return [x for x in self.lookups if self.is_carried(x.resolver.address, x.resolver.route)]

    def reaches_behind_peer(self) -> list[Reach]:
        return [x for x in self.reaches if self.is_behind_peer(x.address, self.routes[x.address])]

    def lookups_behind_peer(self) -> list[Lookup]:
        return [x for x in self.lookups if self.is_behind_peer(x.resolver.address, x.resolver.route)]

    def is_served(self, reach: Reach) -> bool:
        """Return whether the target works. If it has a port, that must be open. Otherwise any answer is enough."""
        if self.target and self.target.port:
            return reach.tcp == "answered"
        return reach.answered and reach.tcp not in ("blocked", "blocked-in") and not reach.is_held_back

    def hosts_file_disagrees(self) -> bool:
        return bool(self.resolver_addresses) and not {*self.resolver_addresses} & {*self.addresses}

    def configured_families(self) -> set[int]:
        """Return the IP versions of the configured addresses, from the config or from wg-quick's firewall rules."""
        own = re.compile(rf'wg-quick(?:-|\(8\) rule for ){re.escape(self.tunnel.name)}[ "]')
        rules = " ".join(rule for rule in (self.firewall.drops if self.firewall else ()) if own.search(rule))
        guarded = filter(None, map(as_address, re.findall(r"(?:daddr|-d) ([^\s/]+)", rules)))
        return {x.version for x in self.tunnel.config_addresses or guarded if not x.is_link_local}

    def dead_family(self) -> list[Reach]:
        """Return the probes of an IP version that fails in the tunnel while the other version works.

        A refused connection is not the tunnel's fault. Nor is it a fault if a tunnel routes a version for which it has
        no address, because that is a way to stop it from leaking.
        """
        reaches = self.tunnelled_reaches()
        alive = {x.address.version for x in reaches if self.is_served(x) or (x.tcp == "refused" and x.was_reached)}
        dead = [x for x in reaches if x.address.version not in alive and any(map(self.is_served, reaches))]
        if not dead or self.tunnel.has_address(version := dead[0].address.version):
            return dead
        if given := self.configured_families():
            return dead if version in given else []
        return [x for x in dead if x.tcp == "silent"]

    def is_blocked_inside(self) -> bool:
        """Return whether the firewall kept every probe out of the tunnel, so that the peer had nothing to answer."""
        results: list[str] = [x.result for x in self.tunnelled_lookups()]
        for reach in filter(None, (*self.tunnelled_reaches(), self.resolver_reach)):
            results += [reach.ping, reach.tcp]
        return "blocked" in results and {*results} <= {"blocked", "not-sent", "no-route"}
