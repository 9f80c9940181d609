"""Debian's wireguard-go as the peer: a second opinion on our own protocol."""

import os
import socket
import subprocess
from collections.abc import Sequence
from ipaddress import ip_network
from pathlib import Path

import anyio
from anyio import to_thread

from vpnlab.base.programs import search_path
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.server.peer import PeerKeys
from vpnlab.worlds.kernel.device.mounts import mount
from vpnlab.worlds.kernel.network.links import PEER_LINK, netlink

_SOCKETS = Path("/run/wireguard")
_ANSWER_WAIT_S = 10


class WireguardGo:
    def __init__(self, keys: PeerKeys, client_addresses: Sequence[str]) -> None:
        self._keys = keys
        self._routes = [str(ip_network(address)) for address in client_addresses]

    async def start(self, network: NetworkNamespace, port: int, mtu: int) -> None:
        """It ends with the world's PID namespace."""
        # A folder of its own, which `wg` on the device cannot see, nor can the next peer take its socket.
        _SOCKETS.mkdir(exist_ok=True)
        mount("tmpfs", _SOCKETS)
        self._folder = os.open(_SOCKETS, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(_SOCKETS / f"{PEER_LINK}.sock"))
            listener.listen()
            environment = {"PATH": search_path(), "WG_PROCESS_FOREGROUND": "1", "LOG_LEVEL": "silent"}
            with network.entered():
                self._process = subprocess.Popen(
                    ["wireguard-go", PEER_LINK],
                    env=environment | {"WG_UAPI_FD": str(listener.fileno())},
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        await self._set(f"private_key={self._keys.private_key.hex()}", f"listen_port={port}")
        await to_thread.run_sync(self._set_up_link, network, mtu)
        # It opens its port only once it has noticed that the link is up.
        with anyio.fail_after(_ANSWER_WAIT_S):
            while f":{port:04X} " not in Path(f"/proc/{self._process.pid}/net/udp").read_text():
                await anyio.sleep(0.005)

    def _set_up_link(self, network: NetworkNamespace, mtu: int) -> None:
        with netlink(network) as ip:
            index = socket.if_nametoindex(PEER_LINK)
            ip.link("set", index=index, mtu=mtu, state="up")
            for route in self._routes:
                ip.route("add", dst=route, oif=index)

    async def forget_client(self) -> None:
        await self._set(f"public_key={self._keys.client_key.hex()}", "remove=true")

    async def admit_client(self, preshared_key: bytes | None) -> None:
        preshared = f"preshared_key={(preshared_key or bytes(32)).hex()}"
        allowed_ips = (f"allowed_ip={route}" for route in self._routes)
        await self._set(f"public_key={self._keys.client_key.hex()}", preshared, *allowed_ips)

    async def set_keepalive(self, keepalive_s: int | None) -> None:
        interval = f"persistent_keepalive_interval={keepalive_s or 0}"
        await self._set(f"public_key={self._keys.client_key.hex()}", "update_only=true", interval)

    def demand_cookies(self, demanded: bool) -> None:
        if demanded:
            raise NotImplementedError("wireguard-go demands cookies only under real load")

    async def _set(self, *lines: str) -> None:
        with anyio.fail_after(_ANSWER_WAIT_S):
            async with await anyio.connect_unix(f"/proc/self/fd/{self._folder}/{PEER_LINK}.sock") as stream:
                await stream.send("\n".join(["set=1", *lines, "", ""]).encode())
                answer = await stream.receive()
        if not answer.startswith(b"errno=0"):
            raise RuntimeError(f"wireguard-go refused its settings: {answer.decode().strip()}")
