"""Asks the kernel where it would send each part of the address space. Nothing is sent.

The kernel's choice can change only where a route or a policy rule begins or ends. So the space is cut at those points,
and one address stands for each part.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from itertools import pairwise
from typing import Any

from vpnlab.diagnose.observations import LOOPBACK, SHORTEST_HOME_PREFIX, Observations, Route, first_of_each_family
from vpnlab.diagnose.read.routes import listed_routes, policy_rules, route_to, rule_range, rule_text, selectors_of
from vpnlab.diagnose.read.system import Refused, ip, ip_batches
from vpnlab.peers.addresses import PRIVATE_NETWORKS, IPAddress, IPNetwork, is_private, special_kind

Routes = list[tuple[IPNetwork, dict[str, Any]]]

MOST_PARTS = 4096
_MOST_QUOTED_OF_A_FAMILY = 4
_SHORTEST_LAN_PREFIX = 64
_SHORTEST_IPV4_LAN_PREFIX = 16
DEAD_ENDS = ("blackhole", "unreachable", "prohibit")
_INTERNET = tuple(map(ip_network, ("0.0.0.0/1", "128.0.0.0/2", "192.0.0.0/3", "2000::/3", "64:ff9b::/96")))
_EDGES = tuple(map(ip_network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "2001::/32", "2002::/16")))
"""These ranges hold special addresses, which must not stand for the ordinary ones beside them."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    kept: tuple[IPAddress, ...]
    """One address of each part that the routes keep from leaking: they lead it into the tunnel, to this machine
    or nowhere."""
    bypasses: dict[IPAddress, Route]
    public_lans: tuple[IPNetwork, ...]
    range_rules: dict[IPNetwork, str]
    is_whole: bool


def survey(seen: Observations) -> Survey:
    """Find the ranges that belong in the tunnel, and are routed around it or nowhere."""
    tunnel, routes = seen.tunnel, listed_routes("table", "all")
    rules = [(version, rule) for version in (4, 6) for rule in policy_rules(version)]
    ranges = [(network, rule, version) for version, rule in rules if (network := rule_range(rule, version))]
    peers = [peer for interface in seen.interfaces or () for peer in interface.peers or ()]
    meant = [ip_network(str(peer.endpoint[0]).partition("%")[0]) for peer in peers if peer.endpoint]
    meant += _ipv6_lans(routes)
    edges = [*(network for network, _ in routes), *(network for network, _, _ in ranges), *tunnel.allowed_ips, *meant]
    takes_ipv6 = tunnel.is_full(4) and not tunnel.is_full(6)
    parts = one_of_each_part(edges)
    asked = [x for x in parts[:MOST_PARTS] if tunnel.range_of(x) or (takes_ipv6 and x.version == 6)]
    links = links_to(asked)
    meant += _private_lans(seen, routes)
    wanted = [x for x in asked if _belongs_inside(seen, x) and not any(x in network for network in meant)]
    blocked = [network for network, route in routes if network.prefixlen and route.get("type") in DEAD_ENDS]
    blocked += [network for network, rule, _ in ranges if rule.get("action") in DEAD_ENDS]
    lost = [x for x in wanted if x not in links and tunnel.range_of(x) and tunnel.has_address(x.version)]
    around = [x for x in wanted if x in links and seen.outside([links[x]])]
    lans = [*_ipv4_lans(routes), *_routers(seen, routes)]
    public_lans = [lan for lan in lans if any(x in lan and is_public(x) for x in around)]
    around = [x for x in around if not any(x in lan for lan in public_lans)]
    around += [x for x in lost if not any(x in network for network in blocked)]
    bypasses = {x: route_to(x) for x in first_of_each_family(around, _MOST_QUOTED_OF_A_FAMILY)}
    inside = [x for x, link in links.items() if link == tunnel.name and tunnel.range_of(x)]
    # A range that is routed to this machine, and is none of its addresses, goes to a program such as a proxy.
    own = [x for x, route in routes if route.get("type") in ("local", "anycast") and route.get("protocol") == "kernel"]
    local = [x for x in wanted if links.get(x) == LOOPBACK and not any(x in network for network in own)]
    return Survey(
        kept=tuple(dict.fromkeys([*inside, *local, *(x for x in wanted if links.get(x) in (None, tunnel.name))])),
        bypasses=bypasses | _partly_around(seen, wanted, routes),
        public_lans=tuple(public_lans),
        range_rules={
            network: rule_text(rule, version)
            for network, rule, version in ranges
            if not selectors_of(rule) and not rule.keys() & {"fwmark", "not"}
        },
        is_whole=len(parts) <= MOST_PARTS,
    )


def is_left_free(seen: Observations, network: IPNetwork) -> bool:
    """Return whether a range is private, holds no tunnel address, and overlaps no private range of AllowedIPs."""
    named = (x for x in seen.tunnel.allowed_ips if _is_private_range(x))
    overlaps = any(x[0] in network or network[0] in x for x in named)
    return _is_private_range(network) and not overlaps and not any(x in network for x in seen.tunnel.addresses)


def _is_private_range(network: IPNetwork) -> bool:
    return any(network[0] in x and network[-1] in x for x in PRIVATE_NETWORKS)


def _belongs_inside(seen: Observations, address: IPAddress) -> bool:
    """Return whether the address is public, or in a private range that AllowedIPs names. 0.0.0.0/0 names none."""
    network = seen.tunnel.range_of(address)
    return (network is not None and _is_private_range(network)) or is_public(address)


def _private_lans(seen: Observations, routes: Routes) -> list[IPNetwork]:
    """Return the private ranges on this machine's own links, which a wider range of AllowedIPs may well include.

    A route to a link does not make a range its own. The range must come with an address of the machine, or be a router.
    """
    own = [x[0] for x, route in routes if route.get("type") == "local" and x.num_addresses == 1]
    routers = _routers(seen, routes)
    on_link = (
        network
        for network, route in routes
        if "dev" in route and not route.keys() & {"gateway", "via"} and seen.outside([route["dev"]])
        if route.get("protocol") in ("kernel", "ra") or network in routers or any(x in network for x in own)
    )
    return [x for x in on_link if is_private(x[0]) and is_private(x[-1]) and x not in seen.tunnel.allowed_ips]


def _routers(seen: Observations, routes: Routes) -> list[IPNetwork]:
    """Return the routers that have a route to their one address, as where a provider gives a machine no subnet."""
    gateways = {route.get("gateway") for _, route in routes}
    return [
        network
        for network, route in routes
        if route["dst"] in gateways and "gateway" not in route and seen.outside([route.get("dev", LOOPBACK)])
    ]


def _ipv4_lans(routes: Routes) -> list[IPNetwork]:
    """Return the IPv4 subnets in which this machine has an address."""
    return [
        network
        for network, route in routes
        if network.version == 4
        and network.prefixlen >= _SHORTEST_IPV4_LAN_PREFIX
        and not route.keys() & {"gateway", "via", "type"}
        and "prefsrc" in route
        and ip_address(route["prefsrc"]) in network
    ]


def _partly_around(seen: Observations, addresses: list[IPAddress], routes: Routes) -> dict[IPAddress, Route]:
    """Find a multipath route with a next hop outside the tunnel. A plain `ip route get` shows only one of the hops."""

    def hops_outside(route: dict[str, Any]) -> list[str]:
        return seen.outside(hop["dev"] for hop in route.get("nexthops", ()) if "dev" in hop)

    shared = [network for network, route in routes if hops_outside(route)]
    if not (asked := [x for x in addresses if any(x in network for network in shared)]):
        return {}
    for address, matched in zip(asked, ip_batches([[f"route get fibmatch {x}"] for x in asked]), strict=True):
        if matched and (links := hops_outside(matched[0])):
            text = f"{matched[0]['dst']}, with a next hop by {links[0]}"
            return {address: replace(route_to(address), link=links[0], text=text)}
    return {}


def one_of_each_part(networks: Iterable[IPNetwork]) -> list[IPAddress]:
    """Cut the address space where these networks begin and end, and return an ordinary address of each part."""
    every = {*networks, *PRIVATE_NETWORKS, *_INTERNET, *_EDGES}
    found: list[IPAddress] = []
    for version, address_type in ((4, IPv4Address), (6, IPv6Address)):
        cuts = {cut for x in every if x.version == version for cut in (int(x[0]), int(x[-1]) + 1)}
        for first, end in pairwise(sorted(cuts)):
            # The middle of a prefix that embeds IPv4 addresses, such as NAT64's, embeds a loopback address.
            tried = (address_type(first + (end - 1 - first) // share) for share in (2, 3))
            found += [address for address in tried if not special_kind(address)][:1]
    return found


def is_public(address: IPAddress) -> bool:
    return any(address in network for network in _INTERNET) and not is_private(address)


def links_to(addresses: Sequence[IPAddress]) -> dict[IPAddress, str]:
    """Return the outgoing link for each address that has a route."""
    (answers,) = ip_batches([[f"route get {address}" for address in addresses]])
    return {ip_address(x["dst"]): x["dev"] for x in answers if "dst" in x and "dev" in x}


def own_ipv6_addresses() -> list[tuple[str, IPAddress]]:
    """Return each IPv6 address of this machine, with its link."""
    own: list[tuple[str, IPAddress]] = []
    with suppress(Refused):  # the kernel may have no IPv6
        for link in ip("-6", "address", "show"):
            own += [(link["ifname"], ip_address(x["local"])) for x in link.get("addr_info", ()) if "local" in x]
    return own


def _ipv6_lans(routes: Routes) -> list[IPNetwork]:
    """Return the prefixes of the local IPv6 networks. Unlike those of IPv4, they are public on any ordinary LAN.

    A home router also advertises a route to the whole prefix that it got from the provider.
    """
    own = own_ipv6_addresses()
    return [
        network
        for network, route in routes
        if network.prefixlen >= (SHORTEST_HOME_PREFIX if "gateway" in route else _SHORTEST_LAN_PREFIX)
        and any(address in network and link == route.get("dev") for link, address in own)
    ]
