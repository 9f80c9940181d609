"""A library that carries IP packets is tested through a TUN. This is a `routes` daemon on wireguard-protocol.

usage: wireguard_protocol_tun.py CONFIG

It changes the routes and the resolver, and leaves them so. Run it only in the lab.
"""

import asyncio
import base64
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from wireguard import AsyncInitiator

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def open_tun(config, endpoint):
    """Everything in AllowedIPs goes to the TUN, but for the endpoint."""
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"wg0", IFF_TUN | IFF_NO_PI))
    Path("/etc/resolv.conf").write_text("".join(f"nameserver {server}\n" for server in config["dns"].split(",")))
    commands = [f"link set wg0 mtu {config['mtu']} up"]
    commands += [f"address add {address} dev wg0" for address in config["addresses"].split(",")]
    commands += [f"route add {network} dev wg0 table 100" for network in config["allowed_ips"].split(",")]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    subprocess.run(
        ["ip", "-6" if ":" in endpoint else "-4", "rule", "add", "to", endpoint, "priority", "1"], check=True
    )
    for family in ("-6", "-4"):
        subprocess.run(["ip", family, "rule", "add", "table", "100", "priority", "2"], check=True)
    return tun


async def main(config):
    endpoint = socket.getaddrinfo(config["host"], config["port"], type=socket.SOCK_DGRAM)[0][4][:2]
    tun = open_tun(config, endpoint[0])
    private, public, preshared = (base64.b64decode(config[key]) for key in ("private", "public", "preshared"))
    async with AsyncInitiator(private, public, preshared or None) as tunnel:
        await tunnel.start(endpoint)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        loop.add_reader(tun, lambda: tunnel.tx_packet(os.read(tun, 65536)))
        with suppress(asyncio.CancelledError):
            while True:
                os.write(tun, await tunnel.rx_packet())


asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
