"""Run by test_wireguard_go.py: our device and wireguard-go talk on loopback, in fresh namespaces.

The argument is who initiates, `us` or `them`, or `cookie` for them while we are under load.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from ipaddress import ip_interface, ip_network
from pathlib import Path
from random import Random, SystemRandom

from pyroute2 import IPRoute

from vpnlab.peers.linux import namespaces
from vpnlab.peers.linux.link import KernelLink
from vpnlab.peers.linux.tun import bring_up, open_tun
from vpnlab.peers.wireguard import Device, Send, public_key

OUR_KEY, THEIR_KEY, PRESHARED_KEY = (Random(seed).randbytes(32) for seed in range(3))
OUR_PORT, THEIR_PORT = 51820, 51821
OUR_HOSTS, THEIR_HOSTS = ("10.9.0.1", "fd09::1"), ("10.9.0.2", "fd09::2")
RANGES = [ip_network("10.9.0.0/24"), ip_network("fd09::/64")]


class WatchedDevice(Device):
    def __init__(self):
        super().__init__(OUR_KEY, random=SystemRandom(), epoch_s=time.time() - time.monotonic())
        self.handshake = []

    def receive_datagram(self, data, source, now):
        actions = super().receive_datagram(data, source, now)
        for way, each in [("in", data), *(("out", a.data) for a in actions if isinstance(a, Send))]:
            if each[0] != 4:
                self.handshake.append(f"{way} {each[0]}")
        return actions


def give_addresses(name, hosts):
    with IPRoute() as netlink:
        for host, network in zip(hosts, RANGES, strict=True):
            netlink.addr("add", index=socket.if_nametoindex(name), address=host, prefixlen=network.prefixlen)
    bring_up(name)


def start_wireguard_go(name, *settings):
    path = f"/run/wireguard/{name}.sock"
    Path(path).parent.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as control:
        listener.bind(path)
        listener.listen()
        process = subprocess.Popen(
            ["wireguard-go", "--foreground", name],
            env=os.environ | {"WG_UAPI_FD": str(listener.fileno())},
            pass_fds=[listener.fileno()],
            stdout=sys.stderr,
            preexec_fn=namespaces.die_with_parent,
        )
        control.settimeout(20)
        control.connect(path)
        control.sendall("\n".join(["set=1", *settings, "\n"]).encode())
        assert control.recv(100).startswith(b"errno=0")
    return process


def wait_until_bound(port):
    for _ in range(2000):
        if f":{port:04X} " in Path("/proc/net/udp6").read_text():
            return
        time.sleep(0.01)
    raise TimeoutError("wireguard-go did not open its port")


def open_socket():
    sock = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    sock.bind(("::", OUR_PORT))
    return sock


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()


async def echoed_bytes(caller, listener, host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening, sock = (each.socket(family, socket.SOCK_STREAM) for each in (listener, caller))
    listening.bind((host, 80))
    sock.setblocking(False)
    sent = Random(host).randbytes(500_000)
    async with await asyncio.start_server(echo, sock=listening):
        await asyncio.get_running_loop().sock_connect(sock, (host, 80))
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write(sent)
        writer.write_eof()
        received = await reader.read()
        writer.close()
    assert received == sent
    return len(received)


async def exchange(role, ours, theirs):
    device = WatchedDevice()
    device.under_load = role == "cookie"
    device.add_peer(
        public_key(THEIR_KEY),
        allowed_ips=RANGES,
        preshared_key=PRESHARED_KEY,
        endpoint=("127.0.0.1", THEIR_PORT) if role == "us" else None,
    )
    with ours.entered():
        fd = open_tun("ours", mtu=1420, addresses=[ip_interface(host) for host in OUR_HOSTS], routes=RANGES)
        addresses = [line.split()[0] for line in Path("/proc/thread-self/net/if_inet6").read_text().splitlines()]
    link = KernelLink(device, fd, open_socket, lambda notice: None)
    ends, hosts = ((ours, theirs), THEIR_HOSTS) if role == "us" else ((theirs, ours), OUR_HOSTS)
    async with asyncio.timeout(30):
        echoed = [await echoed_bytes(*ends, host) for host in hosts]
    link.close()
    return {"handshake": device.handshake, "echoed": echoed, "ipv6_addresses": addresses}


def enter_namespaces():
    namespaces.enter_user_namespace(namespaces.NEW_NET | namespaces.NEW_MOUNT)
    namespaces.call_libc("mount", b"tmpfs", b"/run", b"tmpfs", 0, None)
    bring_up("lo")


def main(role):
    enter_namespaces()
    process = start_wireguard_go(
        "theirs",
        f"private_key={THEIR_KEY.hex()}",
        f"listen_port={THEIR_PORT}",
        f"public_key={public_key(OUR_KEY).hex()}",
        f"preshared_key={PRESHARED_KEY.hex()}",
        *(f"allowed_ip={network}" for network in RANGES),
        *([] if role == "us" else [f"endpoint=127.0.0.1:{OUR_PORT}"]),
    )
    try:
        give_addresses("theirs", THEIR_HOSTS)
        wait_until_bound(THEIR_PORT)
        ours, theirs = namespaces.NetworkNamespace.create(), namespaces.NetworkNamespace.current()
        print(json.dumps(asyncio.run(exchange(role, ours, theirs))))
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    main(sys.argv[1])
