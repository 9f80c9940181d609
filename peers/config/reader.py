"""This module merges a file's sections into a `Config`, in the way that WireGuard merges them."""

from dataclasses import replace
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from pathlib import Path

from vpnlab.base.errors import InputError
from vpnlab.peers.config import values
from vpnlab.peers.config.model import HOOKS, Config, PeerConfig
from vpnlab.peers.config.syntax import Line, Section, split_sections

MAX_FILE_BYTES = 4 * 2**20


def read_config(path: Path) -> Config:
    return parse_config(read_config_text(path), str(path))


def read_config_text(path: Path) -> str:
    """Read a config. Bytes that are not UTF-8 are kept, so write the text back with `errors="surrogateescape"`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    _check_size(len(content), str(path))
    return content.decode(errors="surrogateescape")


def parse_config(text: str, source: str, *, server: bool = False) -> Config:
    """Parse a config. Unless it is a `server`'s, one of its peers must have an endpoint."""
    _check_size(len(text), source)
    config, peer_sections = _merged(text, source)
    if not peer_sections:
        advice = "Add one for a client." if server else "Use a client's config."
        raise InputError(f"{source}:1: there is no [Peer] section, so no tunnel. {advice}")
    if not server and not any(peer.endpoint for peer in config.peers):
        raise peer_sections[0].header.error(
            "no peer has an Endpoint, as in a server's config. Use a client's, or add `Endpoint = host:port`. "
            "To test a server, use `vpnlab run --client wg-quick-server --config FILE`."
        )
    secrets = {config.private_key, *(peer.preshared_key for peer in config.peers)}
    for section in peer_sections:
        if peer_key(section) in secrets:
            raise section.header.error(
                "this peer's PublicKey is also a secret key of this file. Put the server's public key there."
            )
    return config


@lru_cache(maxsize=4)
def _merged(text: str, source: str) -> tuple[Config, tuple[Section, ...]]:
    """Return the config and its [Peer] sections. A run asks for the same text many times, and it may be long."""
    sections = split_sections(text, source)
    config = _interface([line for each in sections if each.name == "Interface" for line in each.settings])
    peer_sections = [each for each in sections if each.name == "Peer"]
    return replace(config, peers=_peers(peer_sections)), tuple(peer_sections)


def peer_key(section: Section) -> bytes:
    keys = [values.key(line) for line in section.settings if line.key == "PublicKey"]
    if not keys:
        raise section.header.error("this [Peer] has no PublicKey. Add the server's public key.")
    return keys[-1]


def _check_size(size: int, source: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{source}: the file is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")


def _interface(settings: list[Line]) -> Config:
    """Merge the [Interface] lines. Lists grow with each line, and for other settings the last line wins."""
    private_key = mtu = listen_port = table = fwmark = None
    addresses: list[IPv4Interface | IPv6Interface] = []
    dns_servers: list[IPv4Address | IPv6Address] = []
    search_domains: list[str] = []
    for line in settings:
        match line.key:
            case "PrivateKey":
                private_key = values.private_key(line)
            case "Address":
                addresses += values.addresses(line)
            case "DNS":
                servers, domains = values.dns(line)
                dns_servers += servers
                search_domains += domains
            case "MTU":
                mtu = values.number(line, 68, 65535)
            case "ListenPort":
                listen_port = values.number(line, 0, 65535) or None
            case "Table":
                table = values.table(line)
            case "FwMark":
                fwmark = values.fwmark(line)
            case "SaveConfig":
                values.boolean(line)
    return Config(
        private_key=private_key,
        addresses=tuple(addresses),
        dns_servers=tuple(dns_servers),
        search_domains=tuple(search_domains),
        mtu=mtu,
        listen_port=listen_port,
        table=table,
        fwmark=fwmark,
        hooks={name: tuple(line.value for line in settings if line.key == name) for name in HOOKS},
    )


def _peers(sections: list[Section]) -> tuple[PeerConfig, ...]:
    """Merge the [Peer] sections.

    A repeated public key updates that peer and replaces its ranges. A range belongs to the last peer that lists it.
    """
    peers: dict[bytes, PeerConfig] = {}
    owners: dict[IPv4Network | IPv6Network, bytes] = {}
    for section in sections:
        key = peer_key(section)
        peers[key] = _updated(peers.get(key, PeerConfig(key)), section)
        owners.update(dict.fromkeys(peers[key].allowed_ips, key))
    return tuple(
        replace(peer, allowed_ips=tuple(network for network in peer.allowed_ips if owners[network] == key))
        for key, peer in peers.items()
    )


def _updated(peer: PeerConfig, section: Section) -> PeerConfig:
    networks: list[IPv4Network | IPv6Network] = []
    for line in section.settings:
        match line.key:
            case "AllowedIPs":
                networks += values.networks(line)
            case "PresharedKey":
                peer = replace(peer, preshared_key=values.key(line))
            case "Endpoint":
                peer = replace(peer, endpoint=values.endpoint(line))
            case "PersistentKeepalive":
                peer = replace(peer, keepalive_s=values.number_or_off(line, 65535))
    return replace(peer, allowed_ips=tuple(dict.fromkeys(networks)))
