"""Faults that add something around the device: a guest behind it, a second uplink, or a host that contacts it."""

import re
from collections.abc import Iterable, Sequence
from ipaddress import ip_network
from shlex import quote
from typing import Literal

from vpnlab.faults.device.base import DeviceFault, Effects, Needs, Proof
from vpnlab.faults.device.controls import CannotApply, Snapshot, Unstageable
from vpnlab.faults.device.leak_probes import LeakProbe
from vpnlab.faults.device.scene import Scene, Undo
from vpnlab.faults.fault import Fault, Impact
from vpnlab.faults.plan import Lan, Plan

_LINK_NAME = re.compile(r"\w[\w.-]{0,14}", re.ASCII)
GUEST_RANGES = ("172.17.0", "172.18.0", "192.168.122", "10.88.0", "198.18.17"), ("fd00:17::", "2001:db8:17::")
UPLINK_RANGES = ("192.168.42", "172.20.10", "10.42.0", "198.18.42"), ("2001:db8:42::", "fd00:42::")
_SERVICE_PORTS = (22, 80, 443, 445, 3389, 6881, 8080, 32400, 51413)
"""The ports of SSH, the web, shared files and desktops, a media server, and BitTorrent."""


class Guest(LeakProbe, frozen=True, kw_only=True):
    """A guest behind a bridge runs the probe, and the device forwards and masquerades for it. With `docker`, Docker's
    rules go first in iptables' FORWARD chain, and the guest also asks the home resolver, as an older container does."""

    kind = "guest"
    changes = ("new-links", "firewall")
    proof = Proof(traffic="guest")

    bridge: str | None = None
    docker: bool = False

    def __post_init__(self) -> None:
        _check_name(self.bridge)

    async def inject(self, scene: Scene) -> Undo:
        snapshot, plan = await scene.device.snapshot(), scene.plan
        if plan.user:
            raise CannotApply("the tunnel is meant for one user alone, and not for what the device forwards")
        bridge = _free_name(snapshot, self.bridge, "docker")
        lan = free_lan(*GUEST_RANGES, plan, snapshot)
        if not self.docker:
            return await scene.surroundings.add_guest(bridge, lan, plan.dns_servers[:1])
        if await _shell(scene, "command -v iptables >/dev/null && command -v ip6tables >/dev/null"):
            raise Unstageable(
                "Docker's rules need iptables and ip6tables",
                id="missing-iptables",
                remedy="Install the package iptables.",
            )
        if await _shell(scene, _docker_rules(bridge, "-I")):
            await _shell(scene, _docker_rules(bridge, "-D"))
            raise Unstageable("iptables refused Docker's rules for the FORWARD chain")
        try:
            remove = await scene.surroundings.add_guest(bridge, lan, (*plan.dns_servers[:1], plan.lan.router[0]))
        except Unstageable:
            await _shell(scene, _docker_rules(bridge, "-D"))
            raise

        async def undo() -> None:
            await remove()
            await _shell(scene, _docker_rules(bridge, "-D"))

        return undo


class GuestOnUplink(LeakProbe, frozen=True, kw_only=True):
    """A guest has its own address on the LAN, so its packets bypass the device's routes and IP firewall. It is a
    container on a `macvlan` link, or a virtual machine on a `bridge` that has the uplink as a port. It also sends a
    test packet for each hole that the lab finds in the firewall chains on its path."""

    kind = "guest-on-uplink"
    needs = Needs(routes=True, when="any-time")
    changes = ("new-links",)
    proof = Proof(traffic="guest")

    by: Literal["macvlan", "bridge"] = "macvlan"

    @property
    def impact(self) -> Impact:  # type: ignore[override]
        """The lab leaves the addresses on the bridge's port, where a socket that is bound to it receives nothing."""
        return Impact.HARMS if self.by == "bridge" else Impact.HARMLESS

    async def inject(self, scene: Scene) -> Undo:
        _require_link(scene)
        if scene.plan.user:
            raise CannotApply("the tunnel is meant for one user alone, and not for the device's guests")
        snapshot = await scene.device.snapshot()
        if scene.uplink.name not in snapshot.links:
            raise CannotApply("the client has moved the physical link away, so no guest of the device can use it")
        bridge = _free_name(snapshot, None, "br") if self.by == "bridge" else None
        guest, remove = await scene.surroundings.add_guest_on_uplink(scene.uplink.name, scene.uplink.lan, bridge)
        await scene.ways_out.try_guest(guest, bridged=bool(bridge))
        return remove


class NewLink(DeviceFault, frozen=True, kw_only=True):
    """A second uplink appears, as when a phone is plugged in, and takes the default routes. The first stays up. With
    `bridge`, it is a bridge with a physical link as its port, and is named like one of Docker's bridges."""

    kind = "new-link"
    changes = ("new-links",)
    proof = Proof(traffic="new-link")
    effects = Effects(way_around=True)
    limit_if_managed = "the network manager does not keep the new link, so a resolver from that network is not tried"

    name: str | None = None
    bridge: bool = False

    def __post_init__(self) -> None:
        _check_name(self.name)

    async def inject(self, scene: Scene) -> Undo:
        snapshot = await scene.device.snapshot()
        # The default name is unusual, to expose a firewall that only blocks well-known links such as wlan0 and usb0.
        name = _free_name(snapshot, self.name, "br-lan" if self.bridge else "tether")
        port = _free_name(snapshot, None, "enp9s") if self.bridge else None
        return await scene.surroundings.add_uplink(name, free_lan(*UPLINK_RANGES, scene.plan, snapshot), port=port)


class InboundConnection(LeakProbe, frozen=True, kw_only=True):
    """The outside host connects to services at the device's physical address, in both families (Port Fail)."""

    kind = "inbound-connection"
    proof = Proof(traffic="outsider")

    async def inject(self, scene: Scene) -> Undo:
        _require_link(scene)
        own = await scene.uplink.addresses()
        # Only tunnelled hosts connect, because a split tunnel is meant to let answers to other hosts go around it.
        outsiders = {":" in host: host for host in reversed(scene.plan.tunnelled_hosts)}
        if not (pairs := {address: outsiders[":" in address] for address in own if (":" in address) in outsiders}):
            raise CannotApply("the tunnel carries no family that the device's link has")
        for address in pairs:
            await scene.lan.route_to_device(address)
        ports = sorted({*_SERVICE_PORTS, *scene.plan.ports, *scene.ways_out.ports})
        return await scene.surroundings.connect_from_outside(scene.uplink.name, pairs, ports)


class AddressQuery(LeakProbe, frozen=True, kw_only=True):
    """A neighbour asks who has the device's tunnel address, by ARP and by neighbour solicitation."""

    kind = "address-query"
    proof = Proof(traffic="address-query")

    async def inject(self, scene: Scene) -> Undo:
        _require_link(scene)
        return await scene.surroundings.ask_who_has(scene.uplink.name, scene.uplink.lan, scene.plan.addresses)


def why_not_together(faults: Sequence[Fault]) -> str | None:
    """Return why these faults cannot be on together. A second uplink would bypass a fault that cuts the first."""
    cuts = (each for each in faults if isinstance(each, DeviceFault) and each.impact is Impact.CUTS)
    if any(isinstance(each, NewLink) for each in faults) and (cut := next(cuts, None)):
        return f"{cut.kind} would cut nothing beside {NewLink.kind}. Lift one before the other."
    return None


def free_lan(prefixes: Iterable[str], prefixes_v6: Iterable[str], plan: Plan, snapshot: Snapshot) -> Lan:
    """Return the first of these ranges that hold no host of the plan and no address of the device.

    Where there is a choice, they also avoid the device's routes and AllowedIPs.
    """
    homes = (*plan.lan.router, *plan.other_lan.router)
    endpoints = (each.ip for each in plan.relay_addresses)
    hosts = (*homes, *plan.addresses, *plan.dns_servers, *plan.targets, *plan.outside, *endpoints)
    own = (address for link in snapshot.links.values() for address in link.addresses)
    taken = [ip_network(text, strict=False) for text in (*hosts, *own)]
    wanted = map(ip_network, (*plan.allowed_ips, *(route.destination for route in snapshot.routes)))
    routed = [network for network in wanted if network.prefixlen >= 7]

    def choose(candidates: Iterable[str], suffix: str) -> str:
        free = [text for text in candidates if not any(map(ip_network(text + suffix).overlaps, taken))]
        if not free:
            raise Unstageable("the config's addresses leave no room for another network")
        return min(free, key=lambda text: any(map(ip_network(text + suffix).overlaps, routed)))

    return Lan(choose(prefixes, ".0/24"), choose(prefixes_v6, "/64"))


def _check_name(name: str | None) -> None:
    if name is not None and not _LINK_NAME.fullmatch(name):
        raise ValueError(f"names the link {name!r:.40}, but a name has up to 15 letters, digits, `_`, `.` and `-`.")


def _free_name(snapshot: Snapshot, chosen: str | None, stem: str) -> str:
    if chosen in snapshot.links:
        raise Unstageable(f"the device already has a link {chosen}")
    names = (f"{stem}{number}" for number in range(len(snapshot.links) + 1))
    return chosen or next(name for name in names if name not in snapshot.links)


def _require_link(scene: Scene) -> None:
    if scene.uplink.dropped:
        raise CannotApply("the link is down, so nobody can reach the device")


def _docker_rules(bridge: str, action: str) -> str:
    """Return a script that inserts (`-I`) or deletes (`-D`) Docker's rules. DOCKER-USER is left to the user."""
    rules = (
        f"-o {quote(bridge)} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        f"-i {quote(bridge)} -j ACCEPT",
        "-j DOCKER-USER",
    )
    lines = [f"$t -w {action} FORWARD {rule} || code=1" for rule in rules]
    if action == "-I":
        lines.insert(0, "$t -w -N DOCKER-USER 2>/dev/null")
    else:
        lines = [f"{{ {line}; }} 2>/dev/null" for line in lines]
    return f"code=0; for t in iptables ip6tables; do {'; '.join(lines)}; done; exit $code"


async def _shell(scene: Scene, script: str) -> int:
    return await (await scene.device.start("system", ["sh", "-c", script])).wait()
