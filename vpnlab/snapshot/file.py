"""The file that `vpnlab snapshot` writes and `--machine` reads."""

import re
from binascii import crc_hqx
from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_interface, ip_network
from pathlib import Path
from typing import Literal, get_args

import tomli_w
from msgspec import Struct

from vpnlab.base.errors import InputError
from vpnlab.base.keys import without_keys
from vpnlab.base.tables import Place, read_struct, read_toml, to_table
from vpnlab.peers.addresses import PRIVATE_NETWORKS, special_kind

FORMAT = 1
MAX_BYTES = 16 * 2**20
MAIN_TABLE = 254

Source = Literal[
    "nft", "iptables", "ip6tables", "iptables-legacy", "ip6tables-legacy", "ipset", "ip-rule", "ip6-rule"
]  # fmt: skip
SOURCES: tuple[Source, ...] = get_args(Source)
TUNNEL_KINDS = "wireguard", "tun"

_MOST_RESOLVERS = 3
"""The C library reads no more from resolv.conf."""
_OF_GUESTS = "veth", "tun", "dummy"
_LINK_NAME = re.compile(r"[\w=+.-]{0,15}", re.ASCII)
_SYSCTL = re.compile(r"ipv[46]/(?:conf/(?!\.\./)[^/\0]+/)?\w+")
_HEAD = "# A snapshot of a machine's network setup, written by `vpnlab snapshot`. Give it to --machine.\n"
_TAKE_AGAIN = "Take it again with `sudo vpnlab snapshot`."


class Link(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    kind: str = ""
    """The kind of link, such as `bridge`. A physical link has none."""
    master: str = ""
    lower: str = ""
    """The link that a VLAN or a macvlan link rests on."""
    addresses: tuple[str, ...] = ()
    hooks: tuple[int, ...] | None = None
    """For a tunnel whose config is in /etc/wireguard, the `checksum` of each of its PreUp and PostUp hooks."""


def checksum(hook: str) -> int:
    """Return a 16-bit checksum of a hook. That is enough to tell hooks apart, and too short to reveal a secret in
    one."""
    return crc_hqx(without_keys(hook.strip()).encode("ascii", errors="ignore"), 0)


class Route(Struct, frozen=True, kw_only=True, omit_defaults=True):
    destination: str
    type: Literal["unicast", "blackhole", "unreachable", "prohibit", "throw"] = "unicast"
    link: str = ""
    gateway: str = ""
    table: int = MAIN_TABLE
    metric: int = 0

    @property
    def is_default(self) -> bool:
        return self.destination.endswith("/0") and (self.type, self.table) == ("unicast", MAIN_TABLE)


class Upstream(Struct, frozen=True, omit_defaults=True):
    """A DNS server, and how it is asked."""

    address: str
    protocol: Literal["udp", "tcp"] = "udp"
    port: int = 53


class Names(Struct, frozen=True, kw_only=True):
    """How the machine resolves names."""

    resolv_conf: tuple[str, ...]
    nsswitch_hosts: str
    systemd_resolved: bool
    """Whether programs ask systemd-resolved, through resolv.conf or through nsswitch.conf, or `lan_first` holds."""
    lan_first: bool = False
    """Whether resolv.conf begins with a server on the LAN, which stays there because resolvconf only tells resolved."""
    misses_tunnel: bool = False
    """Whether, beyond that, programs never learn of a tunnel's server."""
    upstreams: tuple[Upstream, ...] = ()
    """The servers that systemd-resolved asks for a public name while no tunnel is up."""
    are_global: bool = False
    """Whether those are the global servers. Unlike a link's, they are asked by the routes."""
    take_all: bool = False
    """Whether they have the domain `~.`, and so are asked for all names even while a tunnel has it too."""


class Doubt(Struct, frozen=True, omit_defaults=True):
    """A rule or setting in which the machine may differ after its next boot."""

    tool: str
    place: str
    """The table and chain that it is in."""
    text: str
    service: str = ""
    """The service for which it is saved or, in `Snapshot.contested`, which may undo it."""


class End(Struct, frozen=True, kw_only=True):
    """This table is the file's last, so a file that is cut short lacks it."""

    complete: bool


class Snapshot(Struct, frozen=True, kw_only=True):
    format: int
    links: tuple[Link, ...]
    routes: tuple[Route, ...]
    names: Names
    sysctls: dict[str, int]
    """The keys are paths below /proc/sys/net."""
    rules: dict[str, str]
    """For each of `SOURCES`, the text that its tool prints."""
    doubts: tuple[Doubt, ...] = ()
    """The rules against whose loading at boot there is a sign."""
    unsaved: tuple[Doubt, ...] = ()
    """The rules and settings that may hold packets back, and that nothing is known to load at boot."""
    unloaded: tuple[Doubt, ...] = ()
    """What enabled services have saved, and is not loaded in that form or order."""
    contested: tuple[Doubt, ...] = ()
    """The rules and settings that may hold packets back, and that another enabled service may undo at boot."""
    flushed: tuple[Doubt, ...] = ()
    """The guards of iptables that a reload of nftables.service removes."""
    bypasses: tuple[str, ...] = ()
    """What may send packets past the rules and routes, such as a tc filter. The lab's device does not get it."""
    end: End

    @property
    def uplinks(self) -> list[str]:
        """The links that have a default route and are not tunnels, the preferred one first."""
        tunnels = {link.name for link in self.links if link.kind in TUNNEL_KINDS}
        defaults = sorted(
            (route for route in self.routes if route.is_default and route.link and route.link not in tunnels),
            key=lambda route: (":" in route.destination, route.metric),
        )
        return list(dict.fromkeys(route.link for route in defaults))

    @property
    def ways_out(self) -> set[str]:
        """The uplinks, with the links that have a default route only in another table."""
        tunnels = {link.name for link in self.links if link.kind in TUNNEL_KINDS}
        return {route.link for route in self.routes if route.link and route.destination.endswith("/0")} - tunnels

    @property
    def wired(self) -> set[str]:
        """The physical and PPP links, with those that rest on one."""
        lowest = {link.name for link in self.links if link.kind in ("", "ppp") and link.name != "lo"}
        upper = {*(link.master for link in self.links if link.master), *(x.name for x in self.links if x.lower)}
        return lowest | {name for name in upper if not lowest.isdisjoint(self.carriers(name))}

    def routes_out(self, watched: Collection[IPv4Network | IPv6Network]) -> Iterator[Route]:
        """Yield the routes that lead off the machine outside a tunnel, to public addresses or to `watched` ones.

        A route leads off it by a router, or by a wire such as a modem's. The machine's own networks do not count.
        """
        tunnels, wired, own = {x.name for x in self.links if x.kind in TUNNEL_KINDS}, self.wired, set(self.networks)
        for route in (each for each in self.routes if each.link not in tunnels):
            network = ip_network(route.destination)
            is_private = any(network[0] in each and network[-1] in each for each in PRIVATE_NETWORKS)
            is_near = network in own or network.is_multicast or network.is_link_local
            leaves = route.gateway or (route.link in wired and not is_near)
            if leaves and (not is_private or any(map(network.overlaps, watched))):
                yield route

    @property
    def networks(self) -> list[IPv4Network | IPv6Network]:
        """The networks that the machine has an address in, on links that are no tunnels."""
        return [ip_interface(x).network for link in self.links if link.kind not in TUNNEL_KINDS for x in link.addresses]

    def remote_resolvers(self, own: Iterable[object], *, any_protocol: bool = False) -> list[str]:
        """Return the servers of resolv.conf, or systemd-resolved's global ones, if programs ask no others and all lie
        behind a router. Without `any_protocol`, all must be asked by UDP at port 53.

        A tunnel that has none of the addresses `own` may have put them there, so then there are none. Nor are there
        any with PPP, whose other end is a neighbour that a snapshot does not know.
        """
        tunnels = (self.addresses_on([link.name]) for link in self.links if link.kind in TUNNEL_KINDS)
        known, lines = set(map(str, own)), map(str.split, self.names.resolv_conf)
        given = [words[1] for words in lines if words[1:] and words[0] == "nameserver"]
        if self.names.systemd_resolved and not self.names.lan_first:
            counts = any_protocol or all(each == Upstream(each.address) for each in self.names.upstreams)
            given = [each.address for each in self.names.upstreams if counts and self.names.are_global]
        if any(link.kind == "ppp" for link in self.links):
            return []
        if any(addresses and known.isdisjoint(addresses) for addresses in tunnels):
            return []
        try:
            servers = list(map(ip_address, given))
        except ValueError:
            return []
        servers = servers[:_MOST_RESOLVERS]
        if any(special_kind(x) or str(x) in known or any(x in each for each in self.networks) for x in servers):
            return []
        return list(dict.fromkeys(map(str, servers)))

    def is_on_lan(self, address: str) -> bool:
        found = ip_address(address)
        return not found.is_loopback and any(found in each for each in self.networks)

    @property
    def always_asks_outside(self) -> bool:
        """Whether systemd-resolved sends each lookup around a tunnel too, whatever domains that tunnel has."""
        names = self.names
        return names.take_all and (not names.are_global or any(self.is_on_lan(x.address) for x in names.upstreams))

    def addresses_on(self, names: Iterable[str]) -> list[str]:
        """Return the addresses of these links, except link-local and loopback ones."""
        wanted = set(names)
        found = (ip_interface(each).ip for link in self.links if link.name in wanted for each in link.addresses)
        return list(dict.fromkeys(str(each) for each in found if not each.is_link_local and not each.is_loopback))

    def inner_ports(self, uplinks: Iterable[str]) -> dict[str, str]:
        """Map each port of a bridge or bond to its master.

        Ports that lie beneath `uplinks` or `ways_out` are left out, and so are those whose names cannot be put in a
        rule.
        """
        outer = {name for uplink in {*uplinks, *self.ways_out} for name in self.beneath(uplink)}
        ports = (link for link in self.links if link.master and link.name not in outer)
        return {link.name: link.master for link in ports if link.name and _LINK_NAME.fullmatch(link.name)}

    def beneath(self, name: str) -> set[str]:
        """Return a link's name, with those of its ports and of the links that it rests on."""
        names = {name}
        for _ in self.links:
            found = {link.name for link in self.links if link.master in names}
            found |= {link.lower for link in self.links if link.name in names and link.lower}
            if found <= names:
                break
            names |= found
        return names

    def is_behind(self, name: str, filtered: Collection[str], depth: int = 8) -> bool:
        """Whether all that goes out by this link meets one of the links `filtered`."""
        below = self._next_outwards(name)
        return name in filtered or bool(depth and below and all(self.is_behind(x, filtered, depth - 1) for x in below))

    def carriers(self, name: str, depth: int = 8) -> list[str]:
        """Return the links beneath this one by which its frames may get to the network."""
        return [x for each in self._next_outwards(name) if depth for x in (each, *self.carriers(each, depth - 1))]

    def _next_outwards(self, name: str) -> list[str]:
        """A bridge or bond may send by any of its physical ports. If it has none, any port may be the way out."""
        ports = [link for link in self.links if link.master == name]
        below = [link.name for link in ports if link.kind not in _OF_GUESTS] or [link.name for link in ports]
        return below + [link.lower for link in self.links if link.name == name and link.lower]

    def text(self) -> str:
        table = to_table(self)
        end = {"end": table.pop("end")}  # tomli_w would put it before the long lists
        return "\n".join([_HEAD, tomli_w.dumps(table, multiline_strings=True), tomli_w.dumps(end)])


def read_snapshot(path: str) -> Snapshot:
    if not path:
        raise InputError("--machine names no file.")
    place, table = Place(path), read_toml(Path(path), most_bytes=MAX_BYTES)
    if isinstance(number := table.get("format"), int) and number > FORMAT:
        raise place.error(f"its format is {number}, and this vpnlab reads {FORMAT}. Upgrade it.")
    if "end" not in table:
        raise place.error(f"this is no snapshot, or it is cut short: it has no [end]. {_TAKE_AGAIN}")
    try:
        snapshot = read_struct(Snapshot, table, place)
        if not snapshot.end.complete:
            raise place.at("end").at("complete").error("is false.")
        for source in sorted(set(SOURCES) ^ set(snapshot.rules)):
            raise place.at("rules").at(source).error("is missing." if source in SOURCES else "is not a known key.")
        for index, route in enumerate(snapshot.routes):
            try:
                ip_network(route.destination)
            except ValueError:
                where = place.at("routes").at(index).at("destination")
                raise where.wrong(route.destination, "that is no range of addresses.") from None
            if route.is_default and not _LINK_NAME.fullmatch(route.link):
                raise place.at("routes").at(index).at("link").wrong(route.link, "that is no name that the lab can use.")
        for index, link in enumerate(snapshot.links):
            for address in link.addresses:
                try:
                    ip_interface(address)
                except ValueError:
                    raise place.at("links").at(index).at("addresses").wrong(address, "that is no address.") from None
        for index, server in enumerate(snapshot.names.upstreams):
            try:
                ip_address(server.address)
            except ValueError:
                raise place.at("names").at("upstreams").at(index).wrong(server.address, "that is no address.") from None
        for name in snapshot.sysctls:
            if not _SYSCTL.fullmatch(name):
                raise place.at("sysctls").at(name).error("is no sysctl of the network.")
    except InputError as error:
        raise InputError(f"{error} The snapshot is damaged. {_TAKE_AGAIN}") from None
    return snapshot
