"""What the placeholders of a client file stand for, given a config."""

from vpnlab.base.traffic import WEB_PORT
from vpnlab.clients.file import Client
from vpnlab.clients.templates import Pieces, Value, fill_lines
from vpnlab.peers.config import Config, Endpoint, encode_key
from vpnlab.peers.config.model import PeerConfig

DEFAULT_MTU = 1420


def config_fields(config: Config, text: str, client: Client, folder: str, target: str) -> dict[str, Value]:
    """`text` is the config as wg-quick reads it. A peer with no endpoint is none of the lab's, and is passed over."""
    assert config.private_key
    addresses, servers = [each.ip for each in config.addresses], list(map(str, config.dns_servers))
    shared: dict[str, Value] = {
        "wg_quick": text,
        "private_key": encode_key(config.private_key),
        "address": next(map(str, addresses), ""),
        "address_v4": next((str(each) for each in addresses if each.version == 4), ""),
        "address_v6": next((str(each) for each in addresses if each.version == 6), ""),
        "addresses": list(map(str, config.addresses)),
        "dns": servers,
        "dns_server": next(iter(servers), ""),
        "mtu": config.mtu or DEFAULT_MTU,
        "dir": folder,
        "target": str(Endpoint(target, WEB_PORT)),
        "target_host": target,
        "target_port": WEB_PORT,
    }
    peers = [shared | _peer_fields(peer) for peer in config.peers if peer.endpoint]
    return peers[0] | {"peers": Pieces(tuple(fill_lines(client.peer_template, peer) for peer in peers))}


def _peer_fields(peer: PeerConfig) -> dict[str, Value]:
    assert peer.endpoint
    return {
        "public_key": encode_key(peer.public_key),
        "preshared_key": encode_key(peer.preshared_key) if peer.preshared_key else "",
        "endpoint": str(peer.endpoint),
        "endpoint_host": peer.endpoint.host,
        "endpoint_port": peer.endpoint.port,
        "allowed_ips": list(map(str, peer.allowed_ips)),
        "keepalive": peer.keepalive_s or 0,
    }
