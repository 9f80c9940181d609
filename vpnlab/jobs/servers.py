"""Plans the world around a server under test, and says which cases and faults apply to a server."""

import re
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import ip_address
from itertools import chain, islice

from msgspec import structs

from vpnlab.base.errors import InputError
from vpnlab.faults import path, peer
from vpnlab.faults.case import MAX_CLIENTS, Case, Tunnel
from vpnlab.faults.device import client, network
from vpnlab.faults.fault import Fault
from vpnlab.faults.path.addresses import DeadSourcePort
from vpnlab.faults.plan import LabClient, Plan
from vpnlab.jobs.addresses import make_plan
from vpnlab.peers.addresses import IPAddress, special_kind
from vpnlab.peers.config import Config, Endpoint, encode_key
from vpnlab.peers.config.model import PeerConfig

LISTEN_PORT = 51820

_FOR_CLIENTS_ONLY = (
    *(path.Redirect, DeadSourcePort, path.EndpointMoves, path.EndpointFamilyDead, path.PeerNewPort),
    path.NarrowPath,  # TCP fits it in both directions once the client's MTU does, whatever the server's is
)
_FOR_SERVERS_TOO = (
    *(path.PathFault, peer.PeerRestart, peer.WrongPsk, peer.PeerKeepalive),
    *(client.ClientKilled, client.ClientStopped, client.ClientFrozen, network.LinkDrop),
)
_CLIENT_SETTING = re.compile(r"(?im)^[ \t]*(?:Endpoint|ListenPort)[ \t]*=.*\n?")
_INTERFACE = re.compile(r"(?i)\[\s*Interface\s*\].*")
_HOSTS_TRIED = 4


def why_not_for_server(fault: Fault) -> str | None:
    if isinstance(fault, _FOR_SERVERS_TOO) and not isinstance(fault, _FOR_CLIENTS_ONLY):
        return None
    return f"{fault.kind} tests a client, and this is a server"


def why_case_not_for_server(case: Case) -> str | None:
    tunnel = case.tunnel
    if tunnel.endpoint.startswith("name") or case.workload.by == "name":
        return "it is about looking up names, which a server does not do"
    if tunnel.needs_plugin or case.tests_status:
        return "it tests a feature of clients, and this is a server"
    return next(filter(None, map(why_not_for_server, case.faults)), None)


def default_config(tunnel: Tunnel) -> str:
    """Return a typical server's config, with one address of each family for each client. Its keys are dummies."""
    lines = ["[Interface]", "Address = 10.9.0.1/24, fd09::1/64"]
    if tunnel.mtu:
        lines.append(f"MTU = {tunnel.mtu}")
    for host in range(2, 2 + (tunnel.clients or 1)):
        lines += ["[Peer]", f"PublicKey = {encode_key(bytes([host]) * 32)}"]
        if tunnel.preshared_key:
            lines.append(f"PresharedKey = {encode_key(bytes(range(32)))}")
        lines.append(f"AllowedIPs = 10.9.0.{host}/32, fd09::{host}/128")
        if tunnel.keepalive:
            lines.append(f"PersistentKeepalive = {tunnel.keepalive}")
    return "\n".join(lines)


def listening(text: str, port: int) -> str:
    """Return the config with this `ListenPort` and no `Endpoint`, so that the server must learn where its peers are."""
    text = _CLIENT_SETTING.sub("", text)
    return _INTERFACE.sub(lambda header: f"{header[0]}\nListenPort = {port}", text, count=1)


def plan_for_server(config: Config, tunnel: Tunnel, source: str) -> tuple[Plan, list[PeerConfig]]:
    """Return the plan, and the config's peers that the lab's clients play, in the order of `plan.clients`."""
    usable = (each for each in config.peers if _addresses_of(each, config))
    played = list(islice(usable, MAX_CLIENTS))
    if config.addresses and not played:
        raise InputError(f"{source}: no peer's AllowedIPs hold an address for a client. Use the server's config.")
    # The plan of a client's world has an outer address for each peer, which here is where that peer sends from.
    outer = "2001:db8:ffff::{}" if tunnel.endpoint == "ipv6" else "192.0.2.{}"
    endpoints = [Endpoint(outer.format(10 + index), LISTEN_PORT) for index in range(len(played))]
    peers = tuple(replace(each, endpoint=endpoint) for each, endpoint in zip(played, endpoints, strict=True))
    plan = make_plan(replace(config, peers=peers, dns_servers=()), endpoints, source, both_families=False)
    if any(_owner(ip_address(host), config) for host in plan.outside):
        raise InputError(
            f"{source}: a peer's AllowedIPs cover the internet, as in a client's config. Use the server's config."
        )

    clients, spare_addresses = [], []
    for index, (each, home) in enumerate(zip(played, plan.relay_addresses, strict=True)):
        addresses = _addresses_of(each, config)
        hosts = (ip_address(host) + index for host in plan.outside)
        targets = (host for host in hosts if any(host.version == own.version for own in addresses))
        clients.append(LabClient(home.peer, tuple(map(str, addresses)), tuple(map(str, targets))))
        spare_addresses.append(structs.replace(home, ip=outer.format(110 + index), moved=True))
    plan = structs.replace(
        plan,
        clients=tuple(clients),
        targets=tuple(target for each in clients for target in each.targets),
        relay_addresses=(*plan.relay_addresses, *spare_addresses),
    )
    return plan, played


def _addresses_of(wanted: PeerConfig, config: Config) -> list[IPAddress]:
    """Return one tunnel address that this peer owns in each of the server's address families."""
    versions = sorted({address.version for address in config.addresses})
    firsts = (next(_owned_hosts(wanted, config, version), None) for version in versions)
    return [host for host in firsts if host]


def _owned_hosts(wanted: PeerConfig, config: Config, version: int) -> Iterator[IPAddress]:
    own = {address.ip for address in config.addresses}
    subnets = (address.network for address in config.addresses)
    for subnet in (each for each in chain(subnets, wanted.allowed_ips) if each.version == version):
        for host in map(ip_address, map(str, islice(subnet.hosts(), _HOSTS_TRIED))):
            if host not in own and not special_kind(host) and _owner(host, config) is wanted:
                yield host


def _owner(host: IPAddress, config: Config) -> PeerConfig | None:
    matches = [(subnet.prefixlen, each) for each in config.peers for subnet in each.allowed_ips if host in subnet]
    return max(matches, key=lambda match: match[0])[1] if matches else None
