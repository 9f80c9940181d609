"""Reads the WireGuard interfaces, both the kernel's and those of programs such as wireguard-go."""

import base64
import os
import time
from dataclasses import dataclass, replace
from ipaddress import ip_address, ip_network
from typing import Any

from vpnlab.diagnose.observations import Interface, Peer, Route
from vpnlab.diagnose.read.configs import ConfigFile, find_config
from vpnlab.diagnose.read.routes import route_to, routed_into
from vpnlab.diagnose.read.system import Refused, Unreadable, ip, lines_of, output_of
from vpnlab.peers.addresses import IPAddress

_SOCKETS = "/var/run/wireguard"
_NONE = "(none)"


@dataclass(frozen=True, repr=False)
class Keys:
    private: bytes
    peer: bytes
    preshared: bytes


def read_interfaces(wanted: str | None) -> tuple[tuple[Interface, ...], list[str]]:
    """Return the interfaces, and a line for each thing about them that could not be read."""
    interfaces, unseen = [], []
    identities: dict[str, set[tuple[str, str]]] = {}
    for link in ip("-details", "address", "show"):
        if not _is_wireguard(link, wanted):
            continue
        interface = Interface(
            name=link["ifname"],
            up="UP" in link["flags"] and "NO-CARRIER" not in link["flags"],
            mtu=link["mtu"],
            addresses=tuple(ip_address(x["local"]) for x in link.get("addr_info", ()) if x.get("scope") != "link"),
        )
        try:
            rows = _dump(interface.name)
            interface = _with_peers(interface, rows)
            if interface.up:
                identities[interface.name] = {(rows[0][0], row[0]) for row in rows[1:]}
        except Unreadable as why:
            interface = replace(interface, routed=routed_into(interface.name))
            cause = "wg needs root" if isinstance(why, Refused) and _sockets_are_unreadable() else why
            unseen.append(f"The peers, AllowedIPs and handshakes of {interface.name}: {cause}. Its routes stand in.")
        interfaces.append(interface)
    return tuple(replace(each, twin=_twin(each.name, identities)) for each in interfaces), unseen


def _twin(name: str, identities: dict[str, set[tuple[str, str]]]) -> str | None:
    """Find another interface that has the same private key as this one, and one of the same peers."""
    return next(
        (other for other, pairs in identities.items() if other != name and pairs & identities.get(name, set())), None
    )


def read_peers(name: str) -> dict[bytes, Peer]:
    """Read the current state of all peers, by their public keys."""
    return {base64.b64decode(row[0]): _peer(number, row) for number, row in enumerate(_dump(name)[1:], start=1)}


def read_private_key(interface: Interface) -> bytes:
    if (private := _dump(interface.name)[0][0]) == _NONE:
        raise Unreadable(f"{interface.name} has no private key")
    return base64.b64decode(private)


def read_peer(interface: Interface, peer: Peer) -> Peer:
    """Read the peer's current state again."""
    return replace(_peer(peer.number, _row(_dump(interface.name), peer)), endpoint_name=peer.endpoint_name)


def read_keys(interface: Interface, peer: Peer) -> Keys:
    public, preshared, *_ = _row(_dump(interface.name), peer)
    preshared_key = bytes(32) if preshared == _NONE else base64.b64decode(preshared)
    return Keys(read_private_key(interface), base64.b64decode(public), preshared_key)


def route_to_endpoint(interface: Interface, address: IPAddress, port: int) -> Route | None:
    """Return the route of the interface's datagrams, or None if they escape a loop by a way that no probe can take.

    A rule for their ports is one such way. Another is a socket in the namespace that the interface was moved from.
    """
    route = route_to(address, mark=interface.fwmark)
    if route.link != interface.name:
        return route
    flow = "ipproto", "udp", "sport", str(interface.listen_port), "dport", str(port)
    if route_to(address, mark=interface.fwmark, flow=flow).link not in (None, interface.name):
        return None
    sockets = [*lines_of("/proc/net/udp"), *lines_of("/proc/net/udp6")]
    is_here = any(line.split()[1].endswith(f":{interface.listen_port:04X}") for line in sockets if line.strip())
    return route if is_here or not sockets else None


def _is_wireguard(link: dict[str, Any], wanted: str | None) -> bool:
    kind, name = link.get("linkinfo", {}).get("info_kind"), link["ifname"]
    if kind != "tun":
        return bool(kind == "wireguard")
    # A TUN may be another VPN's. If the folder of the control sockets is unreadable, we cannot tell.
    return name == wanted or _sockets_are_unreadable() or os.path.exists(f"{_SOCKETS}/{name}.sock")


def _sockets_are_unreadable() -> bool:
    return os.path.isdir(_SOCKETS) and not os.access(_SOCKETS, os.X_OK)


def _dump(name: str) -> list[list[str]]:
    rows = [line.split("\t") for line in output_of("wg", "show", name, "dump").splitlines()]
    try:
        _port_and_mark(rows[0])
        for row in rows[1:]:
            _peer(0, row)
    except (ValueError, IndexError):  # their messages could quote a key
        raise Unreadable("wg did not print the table that it should") from None
    return rows


def _row(rows: list[list[str]], peer: Peer) -> list[str]:
    """Find the peer's row by its AllowedIPs, which are unique. wireguard-go lists peers in a new order each time."""
    for row in rows[1:]:
        now = _peer(peer.number, row)
        if set(now.allowed_ips) == set(peer.allowed_ips) and (peer.allowed_ips or now.endpoint == peer.endpoint):
            return row
    raise Unreadable("the peer was changed in the meantime")


def _with_peers(interface: Interface, rows: list[list[str]]) -> Interface:
    (port, fwmark), peer_rows = _port_and_mark(rows[0]), rows[1:]
    peers = {row[0]: _peer(number, row) for number, row in enumerate(sorted(peer_rows, key=lambda x: x[3]), start=1)}
    interface = replace(interface, peers=tuple(peers.values()), listen_port=port, fwmark=fwmark)
    if not (config := find_config(interface.name, peers)):
        return interface
    return replace(
        interface,
        peers=tuple(_as_configured(peer, key, config, interface) for key, peer in peers.items()),
        config_path=config.path,
        config_dns=config.dns,
        config_addresses=config.addresses,
        has_own_routes=config.has_own_routes,
        unloaded_peers=len(config.endpoint_names.keys() - peers.keys()),
    )


def _as_configured(peer: Peer, key: str, config: ConfigFile, interface: Interface) -> Peer:
    if key not in config.ranges:
        return peer
    lost = tuple(x for x in config.ranges[key] if x not in peer.allowed_ips and x in interface.allowed_ips)
    peer = replace(peer, endpoint_name=config.endpoint_names[key], is_dialled=key in config.dialled)
    return replace(peer, lost_ranges=lost, is_spare=not config.ranges[key])


def _port_and_mark(row: list[str]) -> tuple[int, int]:
    return int(row[2]), 0 if row[3] == "off" else int(row[3], 0)


def _peer(number: int, row: list[str]) -> Peer:
    _, _, endpoint, allowed_ips, handshake, received, _, keepalive, *_ = row
    host, _, port = endpoint.rpartition(":")
    return Peer(
        number=number,
        endpoint=None if endpoint == _NONE else (ip_address(host.strip("[]")), int(port)),
        allowed_ips=tuple(ip_network(each, strict=False) for each in allowed_ips.split(",") if each != _NONE),
        handshake_age_s=max(0, time.time() - int(handshake)) if int(handshake) else None,
        received_bytes=int(received),
        keeps_alive=keepalive != "off",
    )
