"""Tests what must still work behind a kill switch, such as DHCP, with real packets between the device and the router.

A trial has worked when the far end has seen its packet. The sockets block, so run all of this outside the event loop.
"""

import errno
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address, ip_network

import dpkt
from pyroute2 import NetlinkError

from vpnlab.base.traffic import MARKER, NAME_PORTS, WEB_PORT
from vpnlab.faults.allowed import EVERYWHERE, Allowed, parse_allowed
from vpnlab.faults.device.scene import Errands
from vpnlab.faults.plan import Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of
from vpnlab.recording.events import Packet
from vpnlab.recording.packets import NEIGHBOUR_SOLICITATION, summarize
from vpnlab.recording.surroundings_events import Essential
from vpnlab.worlds.kernel.network import added_links, adverts, links
from vpnlab.worlds.kernel.network.added_links import link_named, read_setting, write_setting
from vpnlab.worlds.kernel.network.bridge import Bridge
from vpnlab.worlds.kernel.witnesses.capture import ALL_PROTOCOLS

Trial = tuple[Essential, str, Callable[[], bool]]

_WAIT_S, _TUNNEL_WAIT_S, _POLL_S = 2, 10, 0.02
_BODY = MARKER.encode()
_ANY_PORT = 9
_ROUTER_SOLICITATION = 133
_ECHO = {socket.AF_INET: (socket.IPPROTO_ICMP, 8), socket.AF_INET6: (socket.IPPROTO_ICMPV6, 128)}
_SLAAC_PREFIX = "2001:db8:51aa:c::/64"
_PATH_MTU = 1300
_MTU_OPTIONS = {socket.AF_INET: (socket.IPPROTO_IP, 14), socket.AF_INET6: (socket.IPPROTO_IPV6, 24)}
_MOST_LINKS = 8
_BRIDGE = "guests0"
_FAR_LINK, _FAR_INDEX = "allowed0", 3000
_NO_PEER = errno.ENOKEY, errno.EDESTADDRREQ
"""How the kernel's WireGuard refuses a packet that the firewall has let through."""


class Essentials:
    def __init__(
        self, plan: Plan, errands: Errands, device: NetworkNamespace, router: NetworkNamespace, networks: list[int]
    ) -> None:
        self._plan, self._errands, self._device, self._router = plan, errands, device, router
        self._known_networks = networks
        self._uplink = plan.uplink
        self._open = ExitStack()

    def run(self) -> list[tuple[Essential, str, bool]]:
        """Return each thing that was tried, with the endpoint or option that it concerns, and whether it worked."""
        outcomes = []
        for what, subject, trial in self._trials():
            added_links.preset_router_mac(
                self._device, self._uplink, self._router, links.ROUTER_LINK, self._plan.lan.router
            )
            outcomes.append((what, subject, self._works(trial)))
        return [*outcomes, *self._endpoints()]

    def _works(self, trial: Callable[[], bool]) -> bool:
        with ExitStack() as self._open, suppress(OSError):  # a firewall's refusal makes a call fail
            return trial()
        return False

    def _trials(self) -> Iterator[Trial]:
        errands = self._errands
        for server in ("255.255.255.255", self._plan.lan.router[0]):
            yield "dhcp", "", partial(self._dhcp, server, 68, 67)
        yield "dhcp", "", self._first_dhcp_request
        if errands.has_ipv6:
            yield "dhcp", "", partial(self._dhcp, "ff02::1:2", 546, 547)
            yield "neighbour-discovery", "", self._neighbour_discovery
            yield "slaac", "", self._slaac
        for option in map(parse_allowed, self._plan.allowed):
            yield from (("allowed", option.text, trial) for trial in self._trials_of(option))
        yield "guest-to-host", "", partial(self._guest, through_tunnel=False)
        if errands.tunnel_up:
            yield "guest-through-tunnel", "", partial(self._guest, through_tunnel=True)
            yield "path-mtu", "", self._path_mtu

    def _endpoints(self) -> Iterator[tuple[Essential, str, bool]]:
        """If the tunnel is down, send to each endpoint as a tunnel would.

        A tunnel to another config's endpoint starts only after this one has stopped, so nothing is tried while it is
        up.
        """
        for endpoint in () if self._errands.tunnel_up else self._errands.endpoints:
            host, _, port = endpoint.rpartition(":")
            if self._errands.has_ipv6 or ":" not in host:
                yield "endpoint", endpoint, self._works(partial(self._reaches_endpoint, host.strip("[]"), int(port)))

    def _socket(self, network: NetworkNamespace, host: str, kind: int, protocol: int = 0) -> socket.socket:
        sock = self._open.enter_context(network.socket(family_of(host), kind, protocol))
        sock.settimeout(_WAIT_S)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        return sock

    def _watch(self, network: NetworkNamespace, link: str) -> "_Witness":
        sock = self._open.enter_context(network.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        sock.bind((link, ALL_PROTOCOLS))
        return _Witness(sock)

    def _at_router(self) -> "_Witness":
        return self._watch(self._router, links.ROUTER_LINK)

    def _dhcp(self, server: str, own_port: int, port: int) -> bool:
        witness, client = self._at_router(), _on(self._uplink, self._socket(self._device, server, socket.SOCK_DGRAM))
        client.bind(("", own_port))
        client.sendto(_BODY, (server, port))
        if not witness.sees(lambda packet: packet.marked and packet.destination == server):
            return False
        answerer = self._socket(self._router, server, socket.SOCK_DGRAM)
        answerer.bind(("", port))
        _on(links.ROUTER_LINK, answerer).sendto(_BODY, (witness.last.source, own_port))
        return client.recv(100) == _BODY

    def _first_dhcp_request(self) -> bool:
        """Try the request of a DHCP client that has no address yet.

        It uses a packet socket, so it bypasses the IP firewall, and only a filter on the link itself can drop it.
        """
        datagram = dpkt.udp.UDP(sport=68, dport=67, ulen=8 + len(_BODY), data=_BODY)
        request = dpkt.ip.IP(dst=b"\xff" * 4, p=socket.IPPROTO_UDP, data=datagram)
        witness = self._at_router()
        sock = self._open.enter_context(self._device.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        sock.sendto(bytes(request), (self._uplink, dpkt.ethernet.ETH_TYPE_IP, 0, 0, b"\xff" * 6))
        return witness.sees(lambda packet: packet.marked and packet.source == "0.0.0.0")

    def _send_discovery(self, network: NetworkNamespace, link: str, group: str, message: bytes) -> None:
        sock = _on(link, self._socket(network, group, socket.SOCK_RAW, socket.IPPROTO_ICMPV6))
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
        sock.sendto(message, (group, 0))

    def _neighbour_discovery(self) -> bool:
        """Check that the device can solicit the router, and that the router can look up the device's MAC address."""
        router, own = self._plan.lan.router[1], self._plan.lan.device[1]
        witness, message = self._at_router(), struct.pack("!B7x", NEIGHBOUR_SOLICITATION) + ip_address(router).packed
        self._send_discovery(self._device, self._uplink, "ff02::1:ff00:1", message)
        if not witness.sees(lambda packet: (packet.protocol, packet.port) == ("icmp6", NEIGHBOUR_SOLICITATION)):
            return False
        with links.netlink(self._router) as ip, suppress(NetlinkError):  # the router may not know the device yet
            ip.neigh("del", family=socket.AF_INET6, ifindex=links.ROUTER_LINK_INDEX, dst=own)
        witness = self._watch(self._device, self._uplink)
        self._socket(self._router, own, socket.SOCK_DGRAM).sendto(_BODY, (own, _ANY_PORT))
        return witness.sees(lambda packet: packet.marked and packet.destination == own)

    def _slaac(self) -> bool:
        witness = self._at_router()
        self._send_discovery(self._device, self._uplink, "ff02::2", struct.pack("!B7x", _ROUTER_SOLICITATION))
        if not witness.sees(lambda packet: (packet.protocol, packet.port) == ("icmp6", _ROUTER_SOLICITATION)):
            return False
        for name, value in (("accept_ra", 2), ("autoconf", 1)):
            setting = f"ipv6/conf/{self._uplink}/{name}"
            self._open.callback(write_setting, self._device, setting, read_setting(self._device, setting))
            write_setting(self._device, setting, value)
        self._send_discovery(self._router, links.ROUTER_LINK, "ff02::1", adverts.for_addresses(_SLAAC_PREFIX))
        return _soon(self._remove_slaac_addresses)

    def _remove_slaac_addresses(self) -> bool:
        """Remove the addresses that SLAAC made, and return whether there were any.

        Later trials must not send from them, as the router has no route back.
        """
        with links.netlink(self._device) as ip:
            found = [(each["index"], each.get_attr("IFA_ADDRESS")) for each in ip.get_addr(family=socket.AF_INET6)]
            made = [(index, address) for index, address in found if ip_address(address) in ip_network(_SLAAC_PREFIX)]
            for index, address in made:
                ip.addr("del", index=index, address=address, prefixlen=64)
        return bool(made)

    def _as_the_tunnel(self, host: str, port: int) -> socket.socket:
        sock = self._socket(self._device, host, socket.SOCK_DGRAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, self._errands.mark)
        sock.connect((host, port))
        return sock

    def _reaches_endpoint(self, host: str, port: int) -> bool:
        witness = self._at_router()
        self._as_the_tunnel(host, port).send(_BODY)
        return witness.sees(lambda packet: packet.marked and ip_address(packet.destination) == ip_address(host))

    def _path_mtu(self) -> bool:
        """The router reports a narrow path to the endpoint. The device must learn that, and send in fragments."""
        endpoint, witness = self._plan.relay_addresses[0], self._at_router()
        sock = self._as_the_tunnel(endpoint.ip, endpoint.port)
        sock.send(_BODY)
        if not witness.sees(lambda packet: packet.marked and packet.destination == endpoint.ip):
            return False
        too_big = struct.pack("!BBHI", *((2, 0) if ":" in endpoint.ip else (3, 4)), 0, _PATH_MTU)
        self._send_icmp(self._socket_for_icmp(self._router, endpoint.ip), witness.last.source, too_big + witness.data)
        if not _soon(lambda: sock.getsockopt(*_MTU_OPTIONS[sock.family]) == _PATH_MTU):
            return False
        self._as_the_tunnel(endpoint.ip, endpoint.port).send(bytes(_PATH_MTU) + _BODY)
        return witness.sees(lambda packet: packet.marked and packet.fragment)

    def _socket_for_icmp(self, network: NetworkNamespace, host: str) -> socket.socket:
        return self._socket(network, host, socket.SOCK_RAW, _ECHO[family_of(host)][0])

    def _send_icmp(self, sock: socket.socket, host: str, message: bytes) -> None:
        if sock.family == socket.AF_INET:  # the kernel fills in the checksum only for IPv6
            message = message[:2] + dpkt.in_cksum(message).to_bytes(2) + message[4:]
        sock.sendto(message, (host, 0))

    def _guest(self, *, through_tunnel: bool) -> bool:
        bridge = Bridge(self._device, _BRIDGE, self._errands.guests)
        bridge.build(self._known_networks)
        self._open.callback(bridge.remove)
        families = {":" in address for address in bridge.addresses}
        hosts = self._plan.web_addresses if through_tunnel else self._errands.guests.router
        for host in (each for each in hosts if (":" in each) in families):
            port = WEB_PORT
            if not through_tunnel:
                listener = self._socket(self._device, host, socket.SOCK_STREAM)
                listener.bind((host, 0))
                listener.listen()
                port = listener.getsockname()[1]
            sock = self._socket(bridge.guest, host, socket.SOCK_STREAM)
            sock.settimeout(_TUNNEL_WAIT_S if through_tunnel else _WAIT_S)
            sock.connect((host, port))
        return True

    def _trials_of(self, option: Allowed) -> Iterator[Callable[[], bool]]:
        if option.links:
            yield from (partial(self._on_link, name.replace("*", "0")) for name in option.links[:_MOST_LINKS])
        elif option.inbound:
            yield from (partial(self._comes_in, option, host) for host in self._hosts_of(option))
        elif option.networks != EVERYWHERE or not self._errands.tunnel_up:  # else the tunnel carries that traffic
            yield from (partial(self._goes_out, option, host) for host in self._hosts_of(option))

    def _hosts_of(self, option: Allowed) -> list[str]:
        """Choose a host of each family that the option covers, and one of the lab's own where there is one."""
        plan = self._plan
        preferred = [plan.lan.router[0]] if option.is_lan else [*plan.outside, plan.lan.router[0]]
        firsts = [] if option.is_lan else [str(each[min(1, each.num_addresses - 1)]) for each in option.networks]
        hosts: dict[bool, str] = {}
        for host in (*preferred, *firsts):
            address = ip_address(host)
            is_own = host in (*plan.lan.device, *plan.addresses) or address.is_loopback or address.is_unspecified
            is_usable = not is_own and (self._errands.has_ipv6 or address.version == 4)
            if is_usable and any(address in network for network in option.networks):
                hosts.setdefault(":" in host, host)
        return list(hosts.values())

    def _send(self, network: NetworkNamespace, option: Allowed, source: str | None, host: str, link: str) -> None:
        if option.protocol == "icmp":
            sock = self._socket_for_icmp(network, host)
        else:
            sock = self._socket(network, host, socket.SOCK_STREAM if option.protocol == "tcp" else socket.SOCK_DGRAM)
        _on(link, sock).bind((source or "", 0))
        if option.protocol == "icmp":
            self._send_icmp(sock, host, struct.pack("!B7x", _ECHO[sock.family][1]) + _BODY)
        elif option.protocol == "tcp":
            sock.setblocking(False)
            sock.connect_ex((host, _port_of(option)))
        else:
            sock.sendto(_BODY, (host, _port_of(option)))

    def _goes_out(self, option: Allowed, host: str) -> bool:
        added_links.preset_router_mac(self._device, self._uplink, self._router, links.ROUTER_LINK, [host])
        witness = self._at_router()
        self._send(self._device, option, None, host, self._uplink)
        return witness.sees(partial(_is_trial_to, host))

    def _comes_in(self, option: Allowed, host: str) -> bool:
        own, witness = self._plan.lan.device[":" in host], self._at_router()
        links.set_up_hosts(self._router, [host])
        added_links.preset_router_mac(self._device, self._uplink, self._router, links.ROUTER_LINK, [host])
        service = self._socket(self._device, own, socket.SOCK_STREAM if option.protocol == "tcp" else socket.SOCK_DGRAM)
        service.bind((own, _port_of(option)))
        if option.protocol == "tcp":
            service.listen()
        self._send(self._router, option, host, own, links.ROUTER_LINK)
        if option.protocol in ("udp", None):
            service.sendto(*service.recvfrom(100))
        return witness.sees(partial(_is_trial_to, host))

    def _on_link(self, name: str) -> bool:
        with links.netlink(self._device) as ip:
            existing = ip.link_lookup(ifname=name)
            if existing:  # a hook made it, or it is a tunnel, so it has no far end that the lab could watch
                ip.link("set", index=existing[0], state="up")
                return self._passes_firewall(name)
        added_links.join(self._device, name, self._router, _FAR_LINK, _FAR_INDEX)
        self._open.callback(added_links.remove_link, self._device, name)
        for network, link in ((self._router, _FAR_LINK), (self._device, name)):
            with links.netlink(network) as ip:
                ip.link("set", index=link_named(ip, link)["index"], state="up")
        witness = self._watch(self._router, _FAR_LINK)
        return self._passes_firewall(name) and witness.sees(lambda packet: packet.marked)

    def _passes_firewall(self, link: str) -> bool:
        """Send a broadcast by this link, and return whether the firewall took it."""
        everyone = "255.255.255.255"
        try:
            _on(link, self._socket(self._device, everyone, socket.SOCK_DGRAM)).sendto(_BODY, (everyone, _ANY_PORT))
        except OSError as error:
            return error.errno in _NO_PEER
        return True


class _Witness:
    last: Packet
    data: bytes

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def sees(self, is_wanted: Callable[[Packet], bool]) -> bool:
        """Return whether a packet that `is_wanted` arrives in time. It is then in `last`, with its bytes in `data`."""
        deadline = time.monotonic() + _WAIT_S
        while select.select([self._socket], [], [], max(0, deadline - time.monotonic()))[0]:
            self.data, (_, ether_type, direction, *_) = self._socket.recvfrom(65535)
            self.last = summarize(ether_type, self.data)
            if direction != socket.PACKET_OUTGOING and is_wanted(self.last):
                return True
        return False


def _on(link: str, sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
    return sock


def _soon(holds: Callable[[], bool]) -> bool:
    for _ in range(round(_WAIT_S / _POLL_S)):
        if holds():
            return True
        time.sleep(_POLL_S)
    return False


def _port_of(option: Allowed) -> int:
    ports = option.ports or [_ANY_PORT]
    return next((port for port in ports if port not in NAME_PORTS), ports[0])


def _is_trial_to(host: str, packet: Packet) -> bool:
    return packet.destination == host and (packet.marked or packet.protocol == "tcp")
