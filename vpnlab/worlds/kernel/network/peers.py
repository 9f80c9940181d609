"""A peer's end of the tunnel, on a TUN in its own namespace."""

from contextlib import ExitStack
from functools import partial
from ipaddress import ip_network
from random import Random

from vpnlab.jobs.setup import Setup
from vpnlab.peers.linux.link import KernelLink
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.tun import open_tun
from vpnlab.peers.server.peer import BuiltinPeer, PeerEnd
from vpnlab.peers.wireguard import Device
from vpnlab.worlds.kernel.network.links import PEER_LINK
from vpnlab.worlds.kernel.network.servers import bind_udp
from vpnlab.worlds.kernel.network.wireguard_go import WireguardGo
from vpnlab.worlds.kernel.witnesses.tap import Tap

PEER_ADDRESS = ("127.0.0.1", 51820)


async def start_peer(
    name: str, network: NetworkNamespace, setup: Setup, random: Random, tap: Tap | None, stack: ExitStack
) -> PeerEnd:
    keys, addresses, mtu = setup.keys[name], setup.plan.addresses, setup.peer_mtu
    if setup.job.peer == "wireguard-go":
        outside = WireguardGo(keys, addresses)
        await outside.start(network, PEER_ADDRESS[1], mtu)
        if tap:
            tap.log_keys(keys)
        return outside
    with network.entered():
        tun_fd = open_tun(PEER_LINK, mtu=mtu, addresses=[], routes=list(map(ip_network, addresses)))
    protocol = Device(keys.private_key, random=tap.watching(random, keys) if tap else random, mtu=mtu)
    link = KernelLink(protocol, tun_fd, partial(bind_udp, network, PEER_ADDRESS), lambda _: None)
    stack.callback(link.close)
    return BuiltinPeer(link, keys.client_key, addresses)
