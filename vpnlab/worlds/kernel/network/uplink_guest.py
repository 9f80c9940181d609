"""Plays a guest with its own address on the LAN, whose frames reach the uplink without being routed by the device."""

import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import product

import anyio

from vpnlab.base.traffic import GUEST_HOPS, GUEST_PORT, MARKER, steady_ports
from vpnlab.faults.plan import Lan, Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of, set_hop_limit
from vpnlab.recording.events import Event
from vpnlab.recording.packets import ARP, IPV4, IPV6
from vpnlab.worlds.kernel.network import added_links, links
from vpnlab.worlds.kernel.network.added_links import link_named, needing, read_setting, write_setting
from vpnlab.worlds.kernel.witnesses import arrivals

_LINK, _INDEX = "guest0", 2001
_GAP_S = 0.1
_BRIDGE_CALLS = "bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"


class UplinkGuest:
    """Joins a guest to the uplink by a new bridge, or else by macvlan. Build and remove it outside the event loop."""

    def __init__(
        self, device: NetworkNamespace, router: NetworkNamespace, uplink: str, lan: Lan, bridge: str | None
    ) -> None:
        self._device, self._router, self._uplink, self._lan, self._bridge = device, router, uplink, lan, bridge
        self._undo = ExitStack()
        self.addresses = f"{lan.prefix}.20", f"{lan.prefix_v6}20"

    def build(self, other_networks: list[int]) -> None:
        with ExitStack() as undo:
            self.network = NetworkNamespace.create()
            undo.callback(self.network.close)
            added_links.prove_fresh(self.network, other_networks)
            links.reset_settings(self.network)
            if self._bridge:
                self._add_bridge(self._bridge, undo)
            else:
                with links.netlink(self._device) as ip, needing("macvlan links", "macvlan"):
                    parent = link_named(ip, self._uplink)["index"]
                    ip.link("add", ifname=_LINK, kind="macvlan", link=parent, net_ns_fd=self.network.fd)
                undo.callback(added_links.remove_link, self.network, _LINK)
            self._set_up_guest()
            self._undo = undo.pop_all()

    def remove(self) -> None:
        self._undo.close()

    def send(self, packets: Iterable[tuple[bytes, bool]]) -> None:
        """Send whole IP packets to the router. It is no error if the device's firewall stops them.

        Each comes with whether to tell Linux that its frame is ARP.
        """
        with links.netlink(self._router) as ip:
            router = bytes.fromhex(link_named(ip, links.ROUTER_LINK).get_attr("IFLA_ADDRESS").replace(":", ""))
        with self.network.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock:
            sock.bind((_LINK, 0))
            for packet, false_label in packets:
                kind = IPV6 if packet[0] >> 4 == 6 else IPV4
                frame = router + sock.getsockname()[4] + kind.to_bytes(2) + packet
                with suppress(OSError):
                    sock.sendto(frame, (_LINK, ARP if false_label else kind))

    def _add_bridge(self, name: str, undo: ExitStack) -> None:
        added_links.join(self._device, GUEST_PORT, self.network, _LINK, _INDEX)
        undo.callback(added_links.remove_link, self._device, GUEST_PORT)
        undo.callback(added_links.remove_link, self._device, name)
        # The addresses stay on the uplink, which as a port no longer hears ARP, so neither end's entry may expire.
        device, router = (self._device, self._uplink), (self._router, links.ROUTER_LINK)
        for ends in (*device, *router, self._lan.router), (*router, *device, self._lan.device):
            added_links.preset_router_mac(*ends, links.NUD_PERMANENT)
            undo.callback(added_links.preset_router_mac, *ends)
        added_links.add_bridge(self._device, name, [self._uplink, GUEST_PORT])
        # Bridged frames meet the IP firewall only where br_netfilter is loaded. The lab's host must not decide that.
        for setting in _BRIDGE_CALLS:
            if (before := read_setting(self._device, setting)) is not None:
                write_setting(self._device, setting, 0)
                undo.callback(write_setting, self._device, setting, before)
        with links.netlink(self._device) as ip:
            for link in (GUEST_PORT, name):
                ip.link("set", index=link_named(ip, link)["index"], state="up")

    def _set_up_guest(self) -> None:
        with links.netlink(self.network) as ip:
            index = link_named(ip, _LINK)["index"]
            ip.link("set", index=index, state="up")
            links.add_addresses(ip, index, self.addresses, on_lan=True)
            for gateway in self._lan.router:
                ip.route("add", family=family_of(gateway), gateway=gateway, oif=index)
        added_links.preset_router_mac(self.network, _LINK, self._router, links.ROUTER_LINK, self._lan.router)


async def keep_sending(guest: UplinkGuest, plan: Plan, emit: Callable[[Event], None]) -> None:
    """Send datagrams and open connections to the hosts that belong behind the tunnel, until cancelled."""
    hosts = plan.tunnelled_hosts
    used = [address for address in guest.addresses if any((":" in host) == (":" in address) for host in hosts)]
    rules = {address: arrivals.from_guest(address, GUEST_HOPS) for address in used}
    witness = arrivals.Arrivals("guest", guest.network.socket, _LINK, rules, emit)
    try:
        while True:
            with guest.network.entered():
                for host, port in product(hosts, steady_ports(plan.ports)):
                    _send(host, port)
            await anyio.sleep(_GAP_S)
            witness.report()
    finally:
        witness.close()


def _send(host: str, port: int) -> None:
    """Send a datagram and a TCP SYN, with the hop limit by which the capture recognises a guest's packets."""
    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        with socket.socket(family_of(host), kind | socket.SOCK_NONBLOCK) as sock, suppress(OSError):
            set_hop_limit(sock, GUEST_HOPS)
            sock.connect((host, port))
            sock.send(MARKER.encode())
