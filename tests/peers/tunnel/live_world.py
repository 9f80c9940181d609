"""Run `live_world.py FOLDER ARGUMENTS...`: a peer in fresh namespaces, and the client against it.

The peer listens on 127.0.0.1 of a network with no link out. Behind it, 203.0.113.80 serves pages
under any name.
The client's output and exit code become this script's.
"""

import asyncio
import random
import socket
import sys
from ipaddress import ip_interface, ip_network
from pathlib import Path

from dnslib import QTYPE, RR, A, DNSRecord

from vpnlab.peers.config import encode_key
from vpnlab.peers.linux.link import KernelLink
from vpnlab.peers.linux.namespaces import NEW_NET, NetworkNamespace, enter_user_namespace
from vpnlab.peers.linux.tun import bring_up, open_tun
from vpnlab.peers.wireguard import Device, public_key

CLIENT_KEY, PEER_KEY = bytes(range(32)), bytes(range(1, 33))
CONFIG = f"""
[Interface]
PrivateKey = {encode_key(CLIENT_KEY)}
Address = 10.9.0.2/24, fd09::2/64
DNS = 10.9.0.1
PostUp = touch hook-ran
[Peer]
PublicKey = {encode_key(public_key(PEER_KEY))}
Endpoint = localhost:51820
AllowedIPs = 0.0.0.0/0, ::/0
"""


async def serve_page(reader, writer):
    path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
    writer.write(b"HTTP/1.0 200 OK\r\n\r\n%s for %s\n" % (path, writer.get_extra_info("peername")[0].encode()))
    writer.close()


def answer_query(dns):
    data, source = dns.recvfrom(512)
    reply = DNSRecord.parse(data).reply()
    if reply.q.qtype == QTYPE.A:
        reply.add_answer(RR(reply.q.qname, rdata=A("203.0.113.80")))
    dns.sendto(reply.pack(), source)


async def main(folder, arguments):
    bring_up("lo")
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 51820))
    with NetworkNamespace.create().entered():
        addresses = [ip_interface("10.9.0.1/24"), ip_interface("203.0.113.80/32")]
        tun = open_tun("peer", mtu=1420, addresses=addresses, routes=[])
        web = socket.create_server(("203.0.113.80", 80), backlog=1024)
        dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        dns.bind(("10.9.0.1", 53))
    asyncio.get_running_loop().add_reader(dns, answer_query, dns)
    device = Device(PEER_KEY, random=random.Random(1))
    device.add_peer(public_key(CLIENT_KEY), allowed_ips=[ip_network("10.9.0.2/32")])
    KernelLink(device, tun, lambda: udp, lambda notice: None)
    (folder / "wg0.conf").write_text(CONFIG)
    async with await asyncio.start_server(serve_page, sock=web):
        client = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, cwd=folder)
        return await client.wait()


if __name__ == "__main__":
    enter_user_namespace(NEW_NET)
    sys.exit(asyncio.run(main(Path(sys.argv[1]), sys.argv[2:])))
