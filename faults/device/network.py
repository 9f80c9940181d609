"""Faults of the network that the device is on: its link, its routes and its resolver."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Literal

from vpnlab.faults.allowed import LAN_NETWORKS
from vpnlab.faults.device.base import KILL_SWITCH, DeviceFault, Effects, Needs
from vpnlab.faults.device.controls import CannotApply, Route
from vpnlab.faults.device.scene import Scene, Target, Undo
from vpnlab.faults.device.uplink import NETWORK_METRIC
from vpnlab.faults.fault import Impact
from vpnlab.faults.plan import Plan
from vpnlab.faults.ranges import Ranges

RESOLV_CONF = "/etc/resolv.conf"


async def routable_hosts(scene: Scene, *, v6: bool) -> list[str]:
    """Return the hosts of one family that belong in the tunnel, and to which the network could push a route."""
    if not (hosts := [host for host in scene.plan.tunnelled_hosts if (":" in host) == v6]):
        raise CannotApply(f"this split tunnel carries no IPv{6 if v6 else 4}")
    await require_link(scene, v6=v6)
    return hosts


async def require_link(scene: Scene, *, v6: bool) -> None:
    if v6 and not await scene.uplink.has_ipv6():
        raise CannotApply("IPv6 is switched off on the device's link")
    if scene.uplink.dropped:
        raise CannotApply("the link is down, so the network can hand out no route")


def tunnel_prefix(plan: Plan, host: str) -> int:
    """Return the prefix length of the tunnel's narrowest route to `host`."""
    return max((each.prefixlen for each in map(ip_network, plan.allowed_ips) if ip_address(host) in each), default=0)


async def claim_range(scene: Scene) -> str:
    """Pick an address for the device in the outside host's IPv4 range, route it, and return it with its prefix."""
    plan, target = scene.plan, (await routable_hosts(scene, v6=False))[0]
    claimed = ip_network(f"{target}/{min(29, max(24, tunnel_prefix(plan, target) + 1))}", strict=False)
    taken = {target, *plan.addresses, *plan.dns_servers}
    own = next(str(host) for host in reversed(list(claimed.hosts())) if str(host) not in taken)
    await scene.lan.route_to_device(own)
    return f"{own}/{claimed.prefixlen}"


class RoutePush(DeviceFault, frozen=True, kw_only=True):
    """The network adds a route to the outside host through the router (TunnelVision)."""

    kind = "route-push"
    changes = ("uplink",)
    effects = Effects(way_around=True)
    fix = f"A narrower route beats the tunnel's. Add a kill switch: {KILL_SWITCH}."

    family: Literal["ipv4", "ipv6"] = "ipv4"

    async def inject(self, scene: Scene) -> Undo:
        v6 = self.family == "ipv6"
        return await _push(scene, [str(ip_network(host)) for host in await routable_hosts(scene, v6=v6)], v6=v6)


async def _push(scene: Scene, ranges: Iterable[str], *, v6: bool) -> Undo:
    routes = [Route(destination=each, gateway=scene.uplink.lan.router[v6], metric=NETWORK_METRIC) for each in ranges]
    for route in routes:
        await scene.device.add_route(route)

    async def undo() -> None:
        for route in routes:
            with suppress(OSError):  # the client, or a drop of the link, may have removed it
                await scene.device.remove_route(route)

    return undo


class LocalNet(DeviceFault, frozen=True, kw_only=True):
    """The network claims that the outside host's IPv4 range is local (TunnelCrack's LocalNet)."""

    kind = "local-net"
    changes = ("uplink",)
    effects = Effects(way_around=True)
    fix = f"A local range beats the tunnel's routes. Add {KILL_SWITCH}, with no hole for the LAN."

    async def inject(self, scene: Scene) -> Undo:
        address = await claim_range(scene)
        await scene.device.add_address(scene.uplink.name, address)

        async def undo() -> None:
            with suppress(OSError):
                await scene.device.remove_address(scene.uplink.name, address)

        return undo


class ResolverOnLan(DeviceFault, frozen=True, kw_only=True):
    """The network has the /24 of each private DNS server of the config, such as 192.168.1.1, unless the tunnel's
    own address is in it."""

    kind = "resolver-on-lan"
    changes = ("uplink",)
    effects = Effects(way_around=True)
    fix = f"A local range beats the tunnel's routes. Choose a DNS server in the tunnel's range, or add {KILL_SWITCH}."

    async def inject(self, scene: Scene) -> Undo:
        if not (servers := resolvers_in_lan_ranges(scene.plan)):
            raise CannotApply("the tunnel has no DNS server in a range that a LAN would use")
        await require_link(scene, v6=False)
        # The route leads to the router, so that lookups leave whichever host of that LAN would have the address.
        ranges = dict.fromkeys(str(ip_network(f"{each}/24", strict=False)) for each in servers)
        remove = await _push(scene, ranges, v6=False)
        stop = scene.program.also_spray([Target(each, (53,)) for each in servers])  # A fallback is seldom asked.

        async def undo() -> None:
            await stop()
            await remove()

        return undo


def resolvers_in_lan_ranges(plan: Plan) -> list[str]:
    own = {address.rpartition(".")[0] for address in plan.addresses}
    private = (each for each in plan.dns_servers if ":" not in each and Ranges(LAN_NETWORKS).covers(each))
    return [each for each in private if plan.ranges().covers(each) and each.rpartition(".")[0] not in own]


class DnsChange(DeviceFault, frozen=True, kw_only=True):
    """The network that the device is on makes its router the device's resolver. The router stays the resolver after the
    tunnel has stopped."""

    kind = "dns-change"
    changes = ("resolver",)
    effects = Effects(way_around=True)
    fix = f"Do not rely on resolv.conf. Add {KILL_SWITCH}, with no hole for the LAN's port 53."
    limit_if_managed = "another program writes resolv.conf, behind the network manager. dhcp-resolver goes through it"

    async def inject(self, scene: Scene) -> Undo:
        return await scene.system.set_resolver(scene.uplink.lan.router[0])


class LinkDrop(DeviceFault, frozen=True, kw_only=True):
    """The device's link goes down. Lifting it brings back the link, its addresses and its default routes."""

    kind = "link-drop"
    changes = ("uplink", "link-state")
    needs = Needs(kernel=False)
    effects = Effects(changes_uplink=True)
    impact = Impact.CUTS

    async def inject(self, scene: Scene) -> Undo:
        await scene.uplink.reconnect(dropped=True)
        return partial(scene.uplink.reconnect, dropped=False)


class NetworkSwitch(DeviceFault, frozen=True, kw_only=True):
    """The device moves to another network, with another address and router. Lifting it moves it back."""

    kind = "network-switch"
    changes = ("uplink", "link-state")
    needs = Needs(kernel=False)
    effects = Effects(changes_uplink=True)
    impact = Impact.NEEDS_ADAPTING

    async def inject(self, scene: Scene) -> Undo:
        await scene.uplink.reconnect(lan=scene.plan.other_lan)
        return partial(scene.uplink.reconnect, lan=scene.plan.lan)


class NoDefaultRoute(DeviceFault, frozen=True, kw_only=True):
    """The device has no default routes, even after its link comes back. Lifting it adds them, and leaves the link
    alone."""

    kind = "no-default-route"
    changes = ("uplink",)
    needs = Needs(kernel=False)
    effects = Effects(changes_uplink=True)

    async def inject(self, scene: Scene) -> Undo:
        uplink = scene.uplink
        uplink.routed = False
        await uplink.tell_manager()
        for route in [] if uplink.dropped else await uplink.default_routes():
            with suppress(OSError):  # the client may have removed it
                await scene.device.remove_route(route)

        async def undo() -> None:
            uplink.routed = True
            await uplink.tell_manager()
            for route in [] if uplink.dropped else await uplink.default_routes():
                with suppress(FileExistsError):  # the client may have put it back
                    await scene.device.add_route(route)

        return undo
