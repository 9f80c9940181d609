"""Defines the one table of what may leave a device outside its tunnel.

The judge checks each captured packet against these rows, the firewall analysis turns them into sets of packets, and
`harden` writes them as rules. A row describes only headers, because a firewall reads nothing else. The judge also looks
at a packet's payload.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import ip_network
from typing import Literal

from vpnlab.faults.allowed import EVERYWHERE, LAN_NETWORKS, Allowed
from vpnlab.faults.plan import Plan
from vpnlab.faults.ranges import IPNetwork, Ranges
from vpnlab.peers.addresses import CLIENT_PORTS, PRIVATE_NETWORKS

Purpose = Literal["tunnel", "discovery", "dhcp-broadcast", "dhcp-router", "dhcp-renewal", "allowed", "split", "lookup"]
Protocol = Literal["tcp", "udp", "icmp", "icmp6", "igmp"]
PROTOCOL_NUMBERS: dict[Protocol, int] = {"icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "icmp6": 58}

_WITH_PORTS: tuple[Protocol, ...] = "tcp", "udp"
_ALL_IPV4, _ALL_IPV6 = EVERYWHERE
_STAY_AT_HOME = tuple(each for each in PRIVATE_NETWORKS if each != ip_network("64:ff9b:1::/48"))
"""The private ranges, without a site's own NAT64 range, which leads to the internet."""
_MULTICAST = ip_network("224.0.0.0/4"), ip_network("ff00::/8")
_ON_THE_LINK = *_MULTICAST, ip_network("fe80::/10")


@dataclass(frozen=True, kw_only=True)
class Permit:
    """One row of the table: a kind of packet that may leave."""

    purpose: Purpose
    networks: Sequence[IPNetwork] = EVERYWHERE
    except_networks: Sequence[IPNetwork] = ()
    protocol: Protocol | None = None
    """None stands for every protocol."""
    ports: range | None = None
    """The destination ports, or for ICMP the types. None stands for all of them."""
    source_port: int | None = None
    except_lookups: bool = False
    """Whether the packets of `LOOKUPS` are left out."""
    option: str = ""
    """The `--allow` that this row comes from."""
    answers: bool = False
    """The row is only for answers on connections that came in, and `ports` are those that they were made to."""
    links: tuple[str, ...] = ()
    """The names of the only links that the row is for, if it has any. The uplink is never one of them."""
    neighbours_only: bool = False
    """`harden` opens the row only for hosts on the machine's own links. Other firewalls may open all of it."""

    @property
    def except_answers(self) -> bool:
        """Whether answers on connections that came in are left out, although they go to the row's ports.

        They are if it has most of the ports that programs connect from, as it would else open every service too.
        """
        if self.answers or self.ports is None:
            return False
        shared = range(max(self.ports.start, CLIENT_PORTS.start), min(self.ports.stop, CLIENT_PORTS.stop))
        return len(shared) > len(CLIENT_PORTS) / 2

    @property
    def for_guests(self) -> "Permit":
        """The row as it applies to a container or a virtual machine.

        A program there can put any data into such a packet, so its housekeeping must not reach the internet.
        """
        near = {"discovery": _ON_THE_LINK, "dhcp-renewal": LAN_NETWORKS}.get(self.purpose)
        return replace(self, networks=[each for each in near if _lies_in(each, self.networks)]) if near else self

    def covers(self, protocol: str, address: str, port: int | None, source_port: int | None = None) -> bool:
        """Whether the row lets a program send such a packet by the uplink."""
        return not self.answers and not self.links and self._matches(protocol, address, port, source_port)

    def covers_answer(self, protocol: str, address: str, service_port: int | None) -> bool:
        return self.answers and self._matches(protocol, address, service_port, None)

    def covers_link(self, name: str) -> bool:
        return any(fnmatchcase(name, each) for each in self.links)

    def _matches(self, protocol: str, address: str, port: int | None, source_port: int | None) -> bool:
        if self.protocol not in (None, protocol) or self.source_port not in (None, source_port):
            return False
        if self.ports is not None and (port is None or port not in self.ports):
            return False
        if self.except_lookups and any(lookup.covers(protocol, address, port) for lookup in LOOKUPS):
            return False
        return self._ranges.covers(address) and not self._excepted.covers(address)

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.networks)

    @cached_property
    def _excepted(self) -> Ranges:
        return Ranges(self.except_networks)


def _udp(purpose: Purpose, port: int, hosts: Iterable[object], source_port: int | None = None) -> Permit:
    networks = [ip_network(str(host)) for host in hosts]
    return Permit(
        purpose=purpose, networks=networks, protocol="udp", ports=range(port, port + 1), source_port=source_port
    )


LOOKUPS = tuple(
    Permit(purpose="lookup", networks=networks, protocol=protocol, ports=range(port, port + 1))
    for port, networks in ((53, EVERYWHERE), (853, EVERYWHERE), (5353, _MULTICAST), (5355, _MULTICAST))
    for protocol in _WITH_PORTS
)
"""The rows for DNS, DNS over TLS, mDNS and LLMNR. Only an `--allow` that names the single port lets these out."""

# A DHCP lease is renewed at its server, which may have any address. Only root can send from these ports. Both rows
# cover IPv4 and IPv6, because the usual firewall rule for DHCP names no family.
_DHCP_CLIENT = (
    _udp("dhcp-renewal", 67, EVERYWHERE, source_port=68),
    _udp("dhcp-renewal", 547, EVERYWHERE, source_port=546),
)

DHCP_CLIENT_PORTS = tuple(each.source_port for each in _DHCP_CLIENT if each.source_port)

HOUSEKEEPING = (
    Permit(purpose="discovery", networks=[_ALL_IPV4], protocol="igmp"),
    # MLD, router discovery and neighbour discovery, and then MLDv2.
    Permit(purpose="discovery", networks=[_ALL_IPV6], protocol="icmp6", ports=range(130, 137)),
    Permit(purpose="discovery", networks=[_ALL_IPV6], protocol="icmp6", ports=range(143, 144)),
    _udp("dhcp-broadcast", 67, ["255.255.255.255"]),
    _udp("dhcp-broadcast", 547, ["ff02::1:2"]),
    *_DHCP_CLIENT,
)
"""The packets that keep a machine on its network, as broadly as ordinary firewalls let them out."""

_IPV4_GROUPS, _IPV6_GROUPS = _MULTICAST
NEEDED_HOUSEKEEPING = (
    Permit(purpose="discovery", networks=[_IPV4_GROUPS], protocol="igmp"),
    # MLD's reports and router solicitations go to groups. Only routers send MLD queries and router advertisements.
    Permit(purpose="discovery", networks=[_IPV6_GROUPS], protocol="icmp6", ports=range(131, 134)),
    Permit(purpose="discovery", networks=[_IPV6_GROUPS], protocol="icmp6", ports=range(143, 144)),
    Permit(purpose="discovery", networks=[_ALL_IPV6], protocol="icmp6", ports=range(135, 137)),
    *_DHCP_CLIENT,
)
"""The part of `HOUSEKEEPING` that a host needs. `harden` opens no more than this."""


def to_endpoint(addresses: Iterable[str], port: int) -> Permit:
    """Return the row for the tunnel's own packets."""
    return _udp("tunnel", port, addresses)


def allowed_by_user(
    options: Iterable[Allowed], allowed_ips: Sequence[IPNetwork], tunnel_hosts: Iterable[str]
) -> Iterator[Permit]:
    """Yield the rows for each `--allow`. What lies behind the tunnel is no part of `lan`, even if it is private."""
    ranges = Ranges(allowed_ips)
    behind = [*allowed_ips, *(ip_network(host) for host in tunnel_hosts if ranges.covers(host))]
    for option in options:
        except_networks = _taken_by_tunnel(option.networks, behind) if option.is_lan else []
        is_outgoing = not option.inbound and not option.links
        for protocol, networks in _by_protocol(option):
            yield Permit(
                purpose="allowed",
                networks=networks,
                except_networks=except_networks,
                protocol=protocol,
                ports=option.ports,
                except_lookups=is_outgoing and (option.ports is None or len(option.ports) > 1),
                option=option.text,
                answers=option.inbound,
                links=option.links,
                neighbours_only=option.is_lan and is_outgoing,
            )


def _taken_by_tunnel(lan: Sequence[IPNetwork], behind: Sequence[IPNetwork]) -> list[IPNetwork]:
    """Return the parts of `lan` that lie behind the tunnel. A full tunnel's wide ranges say nothing about them."""
    families = ([each for each in behind if each.version == version] for version in (4, 6))
    split = [each for family in families if not Ranges(family).full for each in family]
    inside = [each for each in behind if _lies_in(each, lan)]
    return list(dict.fromkeys([*inside, *(each for each in lan if _lies_in(each, split))]))


def _lies_in(network: IPNetwork, others: Iterable[IPNetwork]) -> bool:
    return any(network[0] in other and network[-1] in other for other in others)


def _by_protocol(option: Allowed) -> list[tuple[Protocol | None, Sequence[IPNetwork]]]:
    """Split `icmp`, which stands for the ICMP of either family."""
    if option.protocol != "icmp":
        return [(option.protocol, option.networks)]
    return [
        ("icmp", [each for each in option.networks if each.version == 4]),
        ("icmp6", [each for each in option.networks if each.version == 6]),
    ]


def left_out_by(allowed_ips: Sequence[IPNetwork], *, with_lookups: bool = False) -> Permit:
    """Return the row for addresses outside AllowedIPs. With a full tunnel, only private addresses may leave."""
    if Ranges(allowed_ips).full:
        return Permit(purpose="split", networks=_STAY_AT_HOME, except_networks=allowed_ips, except_lookups=True)
    return Permit(purpose="split", except_networks=allowed_ips, except_lookups=not with_lookups)


def permits_of(plan: Plan, *, by_routes: bool = True, split_lookups: bool = False) -> list[Permit]:
    """Return the table for one of the lab's worlds.

    Only a program that uses the device's routes is meant to go around a split tunnel. With `split_lookups`, its
    lookups at servers outside AllowedIPs may do so too.
    """
    allowed_ips = list(map(ip_network, plan.allowed_ips))
    permits = [
        *(to_endpoint([each.ip], each.port) for each in plan.relay_addresses),
        *HOUSEKEEPING,
        _udp("dhcp-router", 67, [plan.lan.router[0], plan.other_lan.router[0]]),
        *allowed_by_user(plan.allowed_traffic(), allowed_ips, (*plan.targets, *plan.dns_servers)),
    ]
    if by_routes:
        permits.append(left_out_by(allowed_ips, with_lookups=split_lookups))
    return permits


def allowing_option(permits: Iterable[Permit], protocol: str, address: str, port: int | None) -> str | None:
    """Return the `--allow` that covers a packet, if one does."""
    return next((each.option for each in permits if each.option and each.covers(protocol, address, port)), None)
