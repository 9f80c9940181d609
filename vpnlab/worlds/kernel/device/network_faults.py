"""What the faults of the device's network do to its links and routes. These calls block."""

import socket
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any

from pyroute2 import NetlinkError

from vpnlab.faults import device
from vpnlab.faults.plan import Plan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.runner.world import Unstageable
from vpnlab.worlds.kernel.network import links
from vpnlab.worlds.kernel.network.links import DEVICE_LINK, NETWORK_METRIC, ROUTER_LINK_INDEX, netlink

_NUD_PERMANENT = 0x80


class DeviceNetwork:
    def __init__(self, plan: Plan, network: NetworkNamespace, router: NetworkNamespace) -> None:
        self._plan = plan
        self._network = network
        self._router = router
        self._link_down = False
        self.lan = plan.lan

    def change(self, fault: device.DeviceFault, on: bool) -> None:
        with netlink(self._network) as ip:
            match fault:
                case device.RoutePush():
                    self._push_routes(ip, fault.family == "ipv6", on)
                case device.LocalNet():
                    self._claim_range(ip, on)
                case device.LinkDrop():
                    self._link_down = on
                    self._reconnect(ip)
                case device.NetworkSwitch():
                    self.lan = self._plan.other_lan if on else self._plan.lan
                    self._reconnect(ip)
                case device.TunnelDeleted() if on:
                    if not (tunnels := links.tunnel_links(ip, self._plan.addresses)):
                        raise Unstageable("the client has no interface on the device to remove")
                    for index in tunnels:
                        if ip.link_lookup(index=index):  # a client may remove its second link when it loses the first
                            ip.link("del", index=index)

    def raise_link(self) -> None:
        with netlink(self._network) as ip:
            ip.link("set", index=socket.if_nametoindex(DEVICE_LINK), state="up")

    def has_kernel_wireguard(self) -> bool:
        with netlink(self._network) as ip:
            return "wireguard" in links.tunnel_links(ip, self._plan.addresses).values()

    def route_to_device(self, address: str) -> None:
        """Let the router hand packets for `address` to the device, without asking who has it."""
        with netlink(self._router) as ip:
            ip.route("replace", dst=str(ip_network(address)), oif=ROUTER_LINK_INDEX)
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            neighbour = {"dst": address, "lladdr": links.DEVICE_MAC, "state": _NUD_PERMANENT}
            ip.neigh("replace", family=family, ifindex=ROUTER_LINK_INDEX, **neighbour)

    def _reconnect(self, ip: Any) -> None:
        links.leave_lan(ip)
        if not self._link_down:
            links.join_lan(ip, self.lan)

    def _targets(self, v6: bool) -> list[str]:
        """Those of one family that belong in the tunnel."""
        outside = self._plan.outside if self._plan.ranges().full else ()
        targets = [each for each in dict.fromkeys([*self._plan.targets, *outside]) if (":" in each) == v6]
        if not targets:
            raise Unstageable(f"this split tunnel carries no IPv{6 if v6 else 4}")
        if v6 and not links.has_ipv6():
            raise Unstageable("IPv6 is switched off on the device's link")
        if self._link_down:
            raise Unstageable("the link is down, so the network can hand out no route")
        return targets

    def _push_routes(self, ip: Any, v6: bool, on: bool) -> None:
        for target in self._targets(v6) if on or not self._link_down else ():
            route = {"dst": str(ip_network(target)), "priority": NETWORK_METRIC}
            if on:
                ip.route("replace", gateway=self.lan.router[v6], **route)
            else:
                with suppress(NetlinkError):  # the client, or a drop of the link, may have removed it
                    ip.route("del", **route)

    def _claim_range(self, ip: Any, on: bool) -> None:
        if self._link_down and not on:
            return
        target = ip_address(self._targets(v6=False)[0])
        covering = (n.prefixlen for n in map(ip_network, self._plan.allowed_ips) if target in n)
        claimed = ip_network(f"{target}/{min(29, max(24, max(covering, default=0) + 1))}", strict=False)
        taken = {str(target), *self._plan.addresses, *self._plan.dns_servers}
        own = next(str(host) for host in reversed(list(claimed.hosts())) if str(host) not in taken)
        address = {
            "index": socket.if_nametoindex(DEVICE_LINK),
            "address": own,
            "prefixlen": claimed.prefixlen,
        }
        if on:
            self.route_to_device(own)
            ip.addr("replace", **address)
        else:
            with suppress(NetlinkError):
                ip.addr("del", **address)
