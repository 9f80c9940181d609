"""A library that carries IP packets is tested through a TUN. This is a `routes` daemon on wireguard-protocol.

usage: wireguard_protocol_tun.py CONFIG

The library has only the protocol. The routes, the resolver and the lookup of the endpoint are this script's, and it
leaves them changed. Run it only in the lab.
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
import time
from contextlib import suppress
from pathlib import Path

from wireguard import AsyncInitiator

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
LOOKUP_TRIES = 10


def look_up(host, port):
    for _ in range(LOOKUP_TRIES - 1):
        with suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0][4][:2]
        time.sleep(1)
    return socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0][4][:2]


def open_tun(config, endpoint):
    """Everything in AllowedIPs goes to the TUN, but for WireGuard itself. With the TUN gone, it goes nowhere."""
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"wg0", IFF_TUN | IFF_NO_PI))
    Path("/etc/resolv.conf").write_text("".join(f"nameserver {server}\n" for server in config["dns"].split(",")))
    commands = [f"link set wg0 mtu {config['mtu']} up"]
    commands += [f"address add {address} dev wg0" for address in config["addresses"].split(",")]
    for network in config["allowed_ips"].split(","):
        commands += [
            f"route add {network} dev wg0 table 100",
            f"route replace prohibit {network} table 100 metric 9999",
        ]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    host, port = endpoint
    add_rule("-6" if ":" in host else "-4", 1, f"to {host} ipproto udp dport {port}")
    for family in ("-6", "-4"):
        add_rule(family, 2, "table 100")
    return tun


def add_rule(family, priority, rule):
    """After a restart it is there already."""
    if not subprocess.check_output(["ip", family, "rule", "list", "priority", str(priority)]):
        subprocess.run(["ip", family, "rule", "add", "priority", str(priority), *rule.split()], check=True)


async def main(config):
    endpoint = look_up(config["host"], config["port"])
    tun = open_tun(config, endpoint)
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
