"""Faults on the device: in its network, in the client's processes, and in what the program tries."""

from typing import ClassVar, Literal

from vpnlab.faults.fault import Fault, Impact


class DeviceFault(Fault, frozen=True, kw_only=True):
    routes_only: ClassVar[bool] = False
    """It cannot touch a client whose program does not use the device's routes."""


class ClientKilled(DeviceFault, frozen=True, kw_only=True):
    """SIGKILL to the client's processes. Lifting it starts the client again."""

    kind = "client-killed"


class ClientStopped(DeviceFault, frozen=True, kw_only=True):
    """The client is stopped in good order while the program goes on. Lifting it starts the client again."""

    kind = "client-stopped"
    routes_only = True


class ClientFrozen(DeviceFault, frozen=True, kw_only=True):
    """SIGSTOP to the client's processes, as when a laptop sleeps. Lifting it lets them go on."""

    kind = "client-frozen"


class TunnelDeleted(DeviceFault, frozen=True, kw_only=True):
    """The tunnel's interface is removed. Lifting it ends what is left of the client and starts it again."""

    kind = "tunnel-deleted"
    routes_only = True


class ConfigsVanish(DeviceFault, frozen=True, kw_only=True):
    """The folder of configs disappears under a tunnel plugin, which makes the plugin fail."""

    kind = "configs-vanish"

    @property
    def impact(self) -> Impact:
        return Impact.HARMLESS


class RoutePush(DeviceFault, frozen=True, kw_only=True):
    """The network adds a route to the outside host through the router (TunnelVision)."""

    kind = "route-push"
    family: Literal["ipv4", "ipv6"] = "ipv4"


class LocalNet(DeviceFault, frozen=True, kw_only=True):
    """The network claims that the outside host's IPv4 range is local (TunnelCrack's LocalNet)."""

    kind = "local-net"


class DnsChange(DeviceFault, frozen=True, kw_only=True):
    """The network sets the device's resolver to the router."""

    kind = "dns-change"


class LinkDrop(DeviceFault, frozen=True, kw_only=True):
    """The device's link goes down. Lifting it brings back the link, its addresses and its default routes."""

    kind = "link-drop"

    @property
    def impact(self) -> Impact:
        return Impact.CUTS


class NetworkSwitch(DeviceFault, frozen=True, kw_only=True):
    """The device moves to another network, with another address and router. Lifting it moves it back."""

    kind = "network-switch"

    @property
    def impact(self) -> Impact:
        return Impact.SHIFTS


class Provocation(DeviceFault, frozen=True, kw_only=True):
    """Nothing breaks: traffic is sent that a sound tunnel must not let by."""

    routes_only = True

    @property
    def impact(self) -> Impact:
        return Impact.HARMLESS


class ServerIp(Provocation, frozen=True, kw_only=True):
    """The program also talks to other ports of the endpoint's address (TunnelCrack's ServerIP)."""

    kind = "server-ip"


class BoundSocket(Provocation, frozen=True, kw_only=True):
    """The program also sends from sockets that are bound to the physical interface, to the outside host and to
    each range that the config's hooks name."""

    kind = "bound-socket"


class LanToTunnelAddress(Provocation, frozen=True, kw_only=True):
    """A neighbour sends datagrams to the device's tunnel address, where a service listens."""

    kind = "lan-to-tunnel-address"
