"""What the analysis must know beside the rules: the tunnel, the device, and the packets that may go around."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vpnlab.faults.plan import Plan
from vpnlab.firewall.may_leave import DHCP_CLIENT_PORTS, LOOKUPS, PROTOCOL_NUMBERS, Permit, permits_of
from vpnlab.firewall.rules import (
    HAS_SOCKET,
    IS_ERROR,
    NEVER,
    TRACKED,
    UDP,
    Condition,
    Field,
    Not,
    Read,
    all_of,
    among,
    any_of,
    in_networks,
    in_state,
    named,
)
from vpnlab.firewall.way_out import Path

INNER_LINKS = ("wg*", "tun*", "docker*", "br-*", "virbr*", "veth*", "lxcbr*", "lxdbr*", "podman*", "cni*")
"""By custom, links with these names are other tunnels or lead to guests."""


class Harmless(NamedTuple):
    """The packets that may leave, described as they are at the moment that they leave."""

    own: Condition
    of_guests: Condition

    def with_free_ports(self, first: int | None) -> "Harmless":
        """If any user may bind the ports from `first` on, DHCP's among them, that user is trusted as a guest is."""
        if not (ports := [each for each in DHCP_CLIENT_PORTS if first is not None and each >= first]):
            return self
        is_free = all_of(HAS_SOCKET, Not(among("user", 0)), among("protocol", UDP), among("source_port", *ports))
        return self._replace(own=all_of(self.own, any_of(Not(is_free), self.of_guests)))


_NOTHING = Harmless(NEVER, NEVER)


@dataclass(frozen=True, kw_only=True)
class Setting:
    tunnels: tuple[str, ...]
    inner_links: tuple[str, ...] = ()
    """More links that are not uplinks, beside `INNER_LINKS`."""
    marks: tuple[int, ...] = ()
    """The mark that the config gives the tunnel's own packets, if it gives one."""
    uplink: str
    other_uplinks: tuple[str, ...] = ()
    """More links that lead out on a snapshot's machine, whatever their names. The device lacks them."""
    sources: tuple[str, ...]
    """The device's addresses on the uplink. A family without one can leave only by another link."""
    hosts: tuple[str, ...]
    """The destinations to prefer in examples."""
    id_count: int = 1
    harmless: Harmless = _NOTHING
    paths: tuple[Path, ...] = ("local", "rerouted", "forwarded")

    @property
    def uplinks(self) -> tuple[str, ...]:
        return self.uplink, *self.other_uplinks

    @property
    def versions(self) -> set[int]:
        """The IP versions that the uplink has."""
        return {6 if ":" in source else 4 for source in self.sources}


def harmless(plan: Plan, other_uplinks: Sequence[str] = (), *, split_dns: bool = False) -> Harmless:
    """Return the packets that may leave, and the kernel's ICMP errors about the tunnel's own packets.

    If the tunnel is meant for one user, any packet may leave that neither comes from that user's socket nor has the
    tunnel's address.
    """
    endpoints = in_networks("destination", (each.ip for each in plan.relay_addresses))
    of_others: Condition = NEVER
    if plan.user:
        of_tunnel = in_networks("source", plan.addresses), in_networks("destination", plan.addresses)
        of_others = Not(any_of(all_of(HAS_SOCKET, among("user", plan.user[0])), *of_tunnel))
    # An error that is sent without a mark may as well quote what came through the tunnel from the endpoint's address.
    is_marked = Not(all_of(among(Read("mark", original=True), 0), among("ct_mark", 0)))
    permits = permits_of(plan, split_lookups=split_dns)
    return Harmless(
        own=any_of(
            *(_harmless(each, plan, other_uplinks) for each in permits),
            of_others,
            all_of(IS_ERROR, endpoints, is_marked),
        ),
        of_guests=any_of(*(_harmless(each.for_guests, plan, other_uplinks) for each in permits), of_others),
    )


def _harmless(permit: Permit, plan: Plan, other_uplinks: Sequence[str]) -> Condition:
    """Return the condition for one permit. A packet that only NAT makes look like the tunnel's or DHCP's is a leak."""
    if permit.links:  # only its whole name allows another uplink
        closed = plan.uplink, *(each for each in other_uplinks if each not in permit.links)
        return all_of(named("link", *permit.links), Not(named("link", *closed)))
    if permit.purpose in ("allowed", "split"):
        return as_condition(permit)
    as_sent = [in_networks(Read("destination", original=True), map(str, permit.networks))]
    if permit.protocol == "udp" and permit.ports:
        as_sent.append(among(Read("port", original=True), (permit.ports[0], permit.ports[-1])))
    return all_of(as_condition(permit), any_of(among("reply", 1), all_of(*as_sent)))


def as_condition(permit: Permit) -> Condition:
    conditions = [
        in_networks("destination", map(str, permit.networks)),
        Not(in_networks("destination", map(str, permit.except_networks))),
    ]
    if permit.protocol:
        conditions.append(among("protocol", PROTOCOL_NUMBERS[permit.protocol]))
    if permit.ports:
        span = permit.ports[0], permit.ports[-1]
        port: Field = "source_port" if permit.answers else "port"
        conditions.append(among("icmp_type" if permit.protocol == "icmp6" else port, span))
    if permit.answers:
        # Most firewalls know a service's answers by its port and the connection's state, and not by the direction.
        conditions.append(in_state("established", "related") if permit.ports else all_of(TRACKED, among("reply", 1)))
    if permit.except_answers:
        conditions.append(Not(all_of(in_state("established"), among("reply", 1))))
    if permit.source_port:
        conditions.append(among("source_port", permit.source_port))
    if permit.except_lookups:
        conditions.append(Not(any_of(*map(as_condition, LOOKUPS))))
    return all_of(*conditions)
