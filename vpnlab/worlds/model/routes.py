"""Models the device's routes, which a program uses when it has no proxy."""

from collections.abc import Sequence
from ipaddress import ip_address

from vpnlab.peers.addresses import IPNetwork
from vpnlab.peers.config import Config
from vpnlab.peers.network import Address, Datagrams, Listener, Stream
from vpnlab.peers.tunnel.host import DEFAULT_MTU
from vpnlab.worlds.model.sockets import ModelNetwork
from vpnlab.worlds.model.stack import Stack, destination_of


class Routes:
    """Implements `Network`. The tunnel's interface, routes and resolver outlast the daemon, so nothing leaks."""

    def __init__(self, uplink: Stack, resolver: str) -> None:
        self.resolvers: Sequence[str] = [resolver]
        self._uplink = uplink
        self._tun: Stack | None = None
        self._allowed_ips: Sequence[IPNetwork] = ()

    def lead_into_tunnel(self, config: Config) -> Stack:
        """Route AllowedIPs into the tunnel and return its interface. The daemon must set the interface's `output`."""
        if self._tun is None:
            addresses = [str(address.ip) for address in config.addresses]
            self._tun = Stack(self._uplink.clock, self._uplink.ports, addresses, config.mtu or DEFAULT_MTU)
        self._allowed_ips = [network for peer in config.peers for network in peer.allowed_ips]
        self.resolvers = [str(server) for server in config.dns_servers] or self.resolvers
        return self._tun

    def stack_for(self, host: str) -> Stack:
        host, loopback = destination_of(host)
        address = ip_address(host)
        tunnelled = not loopback and any(address in network for network in self._allowed_ips)
        return self._tun if self._tun and tunnelled else self._uplink

    async def connect(self, to: Address, from_port: int = 0) -> Stream:
        return await ModelNetwork(self.stack_for(to[0])).connect(to)

    def listen(self, at: Address) -> Listener:
        return ModelNetwork(self._uplink).listen(at)

    def datagrams(self, to: Address, from_port: int = 0) -> Datagrams:
        return ModelNetwork(self.stack_for(to[0])).datagrams(to)

    def pings(self, host: str) -> Datagrams:
        return ModelNetwork(self.stack_for(host)).pings(host)
