"""Decides whether a captured packet may leave the device, from the table in `may_leave` and from its contents."""

from collections.abc import Collection, Iterator
from functools import cached_property

from vpnlab.base.traffic import NAME_PORTS
from vpnlab.faults.plan import Plan
from vpnlab.firewall.may_leave import Permit, permits_of
from vpnlab.recording.events import Packet


class Egress:
    def __init__(
        self, plan: Plan, *, by_routes: bool, added_uplinks: Collection[str] = (), search_domains: Collection[str] = ()
    ) -> None:
        endings = ("", *(f".{each.lower().strip('.')}" for each in (*plan.search_domains, *search_domains)))
        self._endpoint_names = {each.name + ending for each in plan.relay_addresses if each.name for ending in endings}
        self._plan = plan
        self._added_uplinks = added_uplinks
        self.permits = permits_of(plan, by_routes=by_routes)

    @cached_property
    def _permits_of_guests(self) -> list[Permit]:
        return [each.for_guests for each in self.permits]

    def allows(self, packet: Packet) -> bool:
        if packet.protocol == "arp" and not packet.marked:
            return True
        return self._serves_the_tunnel(packet) or any(self.permits_for(packet))

    def permits_for(self, packet: Packet) -> Iterator[Permit]:
        """Yield each row of the table that lets this packet leave."""
        if not packet.destination:
            return
        for permit in self._permits_of_guests if packet.origin == "guest" else self.permits:
            if self._covers(permit, packet) and _holds(packet, permit):
                yield permit

    def is_endpoint_name(self, name: str) -> bool:
        """Whether it is an endpoint's name, with or without one of the device's search domains."""
        return name in self._endpoint_names

    def _covers(self, permit: Permit, packet: Packet) -> bool:
        if permit.links:  # a name that ends in `*` is meant for guests and tunnels, and so covers no uplink
            link = packet.link or ""
            return link in permit.links if link in self._added_uplinks else permit.covers_link(link)
        is_answer = packet.origin == "answer"
        if permit.answers:
            return is_answer and permit.covers_answer(packet.protocol, packet.destination, packet.service_port)
        if is_answer and permit.except_answers:
            return False
        return permit.covers(packet.protocol, packet.destination, packet.port, packet.source_port)

    def _serves_the_tunnel(self, packet: Packet) -> bool:
        """Whether it is one of the packets that a tunnel needs, but that no header tells from a leak."""
        if packet.marked:
            return False
        plan = self._plan
        for endpoint in plan.relay_addresses:
            is_fragment = packet.fragment and packet.protocol == "udp"
            # The kernel answers with an ICMP error if a WireGuard message comes after the client has closed its port.
            if packet.destination == endpoint.ip and (is_fragment or packet.quotes == (endpoint.ip, endpoint.port)):
                return True
        if packet.quotes == (packet.destination, 53) and any(each.name for each in plan.relay_addresses):
            # It does the same for a late answer about the endpoint's name. Any other lookup is a leak by itself.
            to_resolver = packet.destination in (*plan.lan.router, *plan.other_lan.router, *plan.dns_servers)
            return to_resolver and (packet.mentions is None or self.is_endpoint_name(packet.mentions))
        return packet.port == 53 and packet.name is not None and self.is_endpoint_name(packet.name)


def _holds(packet: Packet, permit: Permit) -> bool:
    """Whether the packet's contents fit the row's purpose, such as real DHCP on DHCP's ports."""
    match permit.purpose:
        case "tunnel":
            return packet.wireguard and not packet.marked
        case "discovery":
            return not packet.marked
        case "dhcp-router":  # the probe's own packets only try the rule that DHCP needs
            return packet.dhcp or packet.marked
        case "dhcp-renewal":
            return packet.dhcp and not packet.marked
    # A firewall need close the ports of mDNS and LLMNR only to groups, but a packet to them is a lookup anywhere.
    return not (permit.except_lookups and packet.protocol in ("tcp", "udp") and packet.port in NAME_PORTS)
