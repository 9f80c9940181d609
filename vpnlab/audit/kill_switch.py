"""The firewall, the script and the systemd unit that `harden` writes. Nothing here does I/O but to read the templates.

Only parsed addresses, numbers and checked link names reach the files, so no text of a config can become a rule.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from ipaddress import collapse_addresses, ip_network
from pathlib import Path
from typing import Any

import jinja2

from vpnlab.audit.advice.placing import TAGGED_BUT_NO_IP
from vpnlab.audit.tunnels import WG_QUICK_MARK, Tunnel
from vpnlab.base.errors import InputError
from vpnlab.base.traffic import NAME_PORTS
from vpnlab.faults.allowed import LAN_NETWORKS, PRIVATE_BLOCKS, Allowed
from vpnlab.faults.ranges import Ranges
from vpnlab.firewall.may_leave import NEEDED_HOUSEKEEPING, Permit, allowed_by_user, left_out_by, to_endpoint
from vpnlab.peers.addresses import IPNetwork

SIGNATURE = "# Written by vpnlab harden."
SCRIPT, UNIT, TABLE = "killswitch.sh", "vpnlab-killswitch.service", "vpnlab_killswitch"
_TABLES = [f"table {family} {TABLE}" for family in ("arp", "bridge", "netdev", "ip", "ip6", "inet")]
UNLOAD = "".join(f"{each}\ndelete {each}\n" for each in _TABLES)
"""These commands of nft remove any kill switch that `harden` has written."""
FORGET_RESOLVER = "resolvconf -d %i -f; resolvconf -d tun.%i -f; true"
"""This removes the resolver that a killed tunnel has left. With Debian's resolvconf, wg-quick names it `tun.NAME`."""

_FAMILIES = {4: "ip", 6: "ip6"}
_PROTOCOLS = {"icmp": "icmp", "icmp6": "ipv6-icmp", "igmp": "igmp", "tcp": "tcp", "udp": "udp"}


@dataclass(frozen=True)
class KillSwitch:
    tunnels: Sequence[Tunnel]
    allowed: Sequence[Allowed]
    uplinks: Sequence[str]
    """The links that are known to lead to the network. The first is the one that has the machine's address."""
    carriers: Sequence[str] = ()
    """The links that those are known to rest on, such as a bridge's physical ports."""
    egress: bool = True
    """Whether to filter at the hook egress, which Linux has had since 5.16."""
    masters: Mapping[str, str] = field(default_factory=dict)
    """Maps each bridge port that is known not to be part of an uplink to its bridge."""
    networks: Sequence[IPNetwork] = ()
    """The networks that the machine is known to be on."""
    resolvers: Sequence[str] = ()
    """The machine's own resolvers that a config leaves in force. Like a config's, they are no part of `lan`."""
    first_free_port: int = 1024
    """Every user may bind the ports from this one on."""

    @property
    def firewall_name(self) -> str:
        return f"{self.tunnels[0].name}.nft" if len(self.tunnels) == 1 else "killswitch.nft"

    @cached_property
    def names(self) -> list[str]:
        return sorted({tunnel.name for tunnel in self.tunnels})

    @cached_property
    def is_full(self) -> bool:
        """Whether all traffic belongs in a tunnel. Beside split tunnels, one full tunnel makes it so."""
        return Ranges(self._ranges).full

    @cached_property
    def _ranges(self) -> list[IPNetwork]:
        return list(dict.fromkeys(network for tunnel in self.tunnels for network in tunnel.ranges))

    @cached_property
    def own_addresses(self) -> list[IPNetwork]:
        return [ip_network(address.ip) for tunnel in self.tunnels for address in tunnel.config.addresses]

    @cached_property
    def permits(self) -> list[Permit]:
        """The traffic that may go around the tunnel: a `Permit` for each `--allow`, and for what a split tunnel leaves
        out.

        With a full tunnel, the LAN gets no permit unless `--allow` names it.
        """
        servers = dict.fromkeys(str(server) for tunnel in self.tunnels for server in tunnel.config.dns_servers)
        permits = list(allowed_by_user(self.allowed, self._ranges, [*servers, *self.resolvers]))
        return permits if self.is_full else [*permits, left_out_by(self._ranges)]

    @property
    def own_lans(self) -> list[IPNetwork]:
        return [each for each in self.networks if any(each[0] in x and each[-1] in x for x in PRIVATE_BLOCKS)]

    @property
    def open_ports(self) -> list[str]:
        """The ports of each bridge that `link:` allows. Not every kernel lets a rule ask for a port's bridge."""
        return [port for port, bridge in self.masters.items() if any(x.covers_link(bridge) for x in self.permits)]

    @property
    def endpoint_permits(self) -> Iterator[Permit]:
        """Yield one permit for all endpoints that share a port, so that many configs make few rules."""
        hosts = defaultdict(list)
        for endpoint in (each for tunnel in self.tunnels for each in tunnel.pinned_endpoints):
            hosts[endpoint.port].append(endpoint.host)
        return (to_endpoint(addresses, port) for port, addresses in sorted(hosts.items()))

    @property
    def later_fragments(self) -> list[Permit]:
        """The permits for UDP without their ports, which only the first fragment of a datagram has."""
        permits = *self.endpoint_permits, *(each for each in self.permits if not (each.answers or each.except_answers))
        return [replace(each, ports=None) for each in permits if each.protocol == "udp" and each.ports]

    @property
    def ports_of_names(self) -> list[int]:
        return sorted({endpoint.port for tunnel in self.tunnels for endpoint in tunnel.named_endpoints})

    @cached_property
    def mark(self) -> int | None:
        """The mark of the tunnels' own packets, by which wg-quick routes them around the tunnel."""
        return next((tunnel.mark for tunnel in self.tunnels if tunnel.mark), None)

    @property
    def passed_mark(self) -> str:
        """The mark of a packet that the IP firewall has let out. It differs from machine to machine."""
        digest = hashlib.sha256(repr([self.own_addresses, self.tunnels[0].endpoints]).encode())
        return f"0x7{digest.hexdigest()[:7]}"

    def files(self) -> dict[str, str]:
        """Return each file's text by its name. Raise InputError if no firewall could seal these configs."""
        self._refuse_obstacles()
        firewall = self.render("killswitch.nft")
        script = self.render("killswitch.sh", checksum=hashlib.sha256(firewall.encode()).hexdigest())
        return {self.firewall_name: firewall, SCRIPT: script, UNIT: self.render("killswitch.service")}

    def render(self, template: str, **more: Any) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {each.__name__: each for each in (by_family, matches, service, listed, link_names)}
        known = {
            "switch": self,
            "signature": SIGNATURE,
            "table": TABLE,
            "folder": "/etc/vpnlab",
            "script": SCRIPT,
            "unit": UNIT,
            "forget_resolver": FORGET_RESOLVER,
            "housekeeping": NEEDED_HOUSEKEEPING,
            "guests_housekeeping": [each.for_guests for each in NEEDED_HOUSEKEEPING],
            "tagged_but_no_ip": TAGGED_BUT_NO_IP,
            "name_ports": NAME_PORTS,
            "lan_networks": LAN_NETWORKS,
            "private_blocks": PRIVATE_BLOCKS,
        }
        return environment.get_template(f"{template}.j2").render(known | more)

    def _refuse_obstacles(self) -> None:
        needs_one_mark = bool(self.ports_of_names) or any(each.inbound for each in self.allowed)
        for tunnel in self.tunnels:
            problems = list(tunnel.obstacles(self.allowed))
            if tunnel.name in self.uplinks:
                problems.append(f"Its interface would have the name of the uplink, {tunnel.name}. Rename the file.")
            if needs_one_mark and tunnel.mark not in (None, self.mark):
                problems.append(
                    "For an endpoint that is a name, and for `--allow in:`, all configs need the same mark. Write "
                    f"under [Interface] in each:\n    FwMark = {WG_QUICK_MARK}"
                )
            if problems:
                raise InputError("\n\n".join([f"{tunnel.source}: no firewall can seal it as it is.", *problems]))
        for permit in self.permits:
            if uplink := next(filter(permit.covers_link, (*self.uplinks, *self.carriers)), None):
                raise InputError(f"--allow {permit.option} would open the uplink, {uplink}, to all traffic.")


def matches(permit: Permit, tracked: bool = False) -> Iterator[str]:
    """Yield the permit's nftables match for each family.

    The match ignores `except_lookups`. If that is set, the caller must put a rule that drops lookups before it.
    `tracked` says that the rule's table can ask for a packet's connection, as the family inet can.
    """
    excepted = dict(by_family(permit.except_networks))
    for family, networks in by_family(permit.networks):
        parts = ["ct direction reply"] if permit.answers else []
        parts.append(f"{family} daddr {networks}")
        if permit.protocol == "tcp" and permit.ports and not permit.answers:
            parts.append("tcp flags & (syn | ack) != syn | ack")  # or anyone could connect in from such a port
        if tracked and (permit.except_answers or (permit.protocol == "udp" and permit.ports and not permit.answers)):
            parts.append("ct direction original")  # no flag marks the answers of UDP, or those on an open connection
        if family in excepted:
            parts.append(f"{family} daddr != {excepted[family]}")
        yield " ".join(filter(None, [*parts, service(permit, "sport" if permit.answers else "dport")]))


def service(permit: Permit, side: str) -> str:
    """Return the match for a permit's protocol and ports. `side` is `sport`, `dport` or, before NAT, `original`."""
    protocol = f"meta l4proto {_PROTOCOLS[permit.protocol]}" if permit.protocol else ""
    if permit.ports is None:
        return protocol
    if permit.protocol == "icmp6":
        header = "icmpv6 type"
    else:
        header = f"{protocol} ct original proto-dst" if side == "original" else f"{permit.protocol} {side}"
    first, last = permit.ports[0], permit.ports[-1]
    source = f"{permit.protocol} sport {permit.source_port} " if permit.source_port else ""
    return f"{source}{header} {first}-{last}" if last > first else f"{source}{header} {first}"


def by_family(networks: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """Yield `ip` or `ip6` with the ranges of that family. The ranges are merged, because they must not overlap."""
    networks = list(networks)
    for version, family in _FAMILIES.items():
        if merged := list(collapse_addresses(each for each in networks if each.version == version)):
            yield family, listed(each[0] if each.num_addresses == 1 else each for each in merged)


def listed(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return texts[0] if len(texts) == 1 else f"{{ {', '.join(texts)} }}"


def link_names(names: Iterable[str]) -> str:
    return listed(f'"{name}"' for name in names)
