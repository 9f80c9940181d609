"""A stand-in for mihomo or sing-box as a proxy, to run behind wg-quick in the lab: ruled_proxy.py RULE...

It speaks SOCKS5, with UDP, and HTTP CONNECT on port 1080. A rule is MATCH=ACTION, and the first that matches decides.
MATCH is tcp, udp, a port, the start or the end of a host, or `unreachable`. ACTION is direct, drop, refuse, close
(report success, then close) or surplus (add bytes after the answer). `listen=HOST:PORT` opens one more port.
With `after=uplink` the rules hold only once a link or an address has changed. `bind=tcp` or `bind=udp` binds those
sockets to the tunnel's interface, and `source=udp` binds those only to its address. `check=NAME` dials that host
direct at the start, as the health check of a group with a direct member does.
"""

import asyncio
import select
import socket
import sys
from contextlib import suppress

RULES = [argument.split("=") for argument in sys.argv[1:]]
TUNNEL, TUNNEL_ADDRESS = "wg0", "10.9.0.2"
TUNNELS_OWN_MARK = 51820
SOCKS_REPLIES = {"ok": 0, "refused": 2, "failed": 4}
HTTP_REPLIES = {"ok": 200, "refused": 403, "failed": 502}
LINKS_AND_IPV4_ADDRESSES = 0x11
CHANGES = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
CHANGES.bind((0, LINKS_AND_IPV4_ADDRESSES))


def action_for(transport, host, port):
    if ["after", "uplink"] in RULES and not select.select([CHANGES], [], [], 0)[0]:
        return None
    matching = (
        action
        for match, action in RULES
        if match in (transport, str(port)) or ("." in match and (host.startswith(match) or host.endswith(match)))
    )
    return next(matching, None)


async def connect(kind, host, port, action):
    loop = asyncio.get_running_loop()
    transport = "tcp" if kind == socket.SOCK_STREAM else "udp"
    is_bound, has_source = ["bind", transport] in RULES, ["source", transport] in RULES
    if is_bound or has_source:
        socket.if_nametoindex(TUNNEL)  # so that no name is looked up without the tunnel
    family, *_, address = min(await loop.getaddrinfo(host, port, type=kind))
    sock = socket.socket(family, kind | socket.SOCK_NONBLOCK)
    if is_bound:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, TUNNEL.encode())
    if has_source and family == socket.AF_INET:
        sock.bind((TUNNEL_ADDRESS, 0))
    if action == "direct":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, TUNNELS_OWN_MARK)
    await loop.sock_connect(sock, address)
    return sock


def parse_address(data):
    """Return the host, the port, and the length of a SOCKS address."""
    start, end = {1: (1, 5), 4: (1, 17)}.get(data[0]) or (2, 2 + data[1])
    family = {1: socket.AF_INET, 4: socket.AF_INET6}.get(data[0])
    host = socket.inet_ntop(family, data[start:end]) if family else data[start:end].decode()
    return host, int.from_bytes(data[end : end + 2]), end + 2


async def relay_datagrams(relay):
    loop = asyncio.get_running_loop()
    while True:
        data, program = await loop.sock_recvfrom(relay, 65536)
        host, port, size = parse_address(data[3:])
        if (action := action_for("udp", host, port)) != "drop":
            with suppress(OSError), await connect(socket.SOCK_DGRAM, host, port, action) as far:
                far.send(data[3 + size :])
                relay.sendto(data[: 3 + size] + await loop.sock_recv(far, 65536), program)


async def associate(reader, writer):
    if ["udp", "refuse"] in RULES:
        writer.write(b"\5\7\0\1" + bytes(6))
        return
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as relay:
        relay.bind(("127.0.0.1", 0))
        writer.write(b"\5\0\0\1" + bytes(4) + relay.getsockname()[1].to_bytes(2))
        task = asyncio.create_task(relay_datagrams(relay))
        await reader.read()
        task.cancel()
        await asyncio.wait([task])


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)


async def carry(reader, writer, host, port, reply):
    action = action_for("tcp", host, port)
    if action == "drop":
        await reader.read()
    elif action in ("refuse", "close"):
        writer.write(reply("ok" if action == "close" else "refused"))
    else:
        try:
            far = await connect(socket.SOCK_STREAM, host, port, action)
        except OSError:
            writer.write(reply("ok" if ["unreachable", "close"] in RULES else "failed"))
            return
        far_reader, far_writer = await asyncio.open_connection(sock=far)
        writer.write(reply("ok"))
        tasks = [asyncio.create_task(copy(*ends)) for ends in ((reader, far_writer), (far_reader, writer))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        far_writer.transport.abort()
        if action == "surplus":
            await asyncio.sleep(0.05)
            writer.write(b"surplus")


async def serve(reader, writer):
    with suppress(OSError, ValueError, IndexError):
        first = await reader.read(65536)
        if first.startswith(b"CONNECT "):
            host, _, port = first.split()[1].decode().rpartition(":")
            await carry(reader, writer, host.strip("[]"), int(port), lambda x: b"HTTP/1.1 %d\r\n\r\n" % HTTP_REPLIES[x])
        elif first.startswith(b"\5"):
            writer.write(b"\5\0")
            request = await reader.read(65536)
            if request[1] == 3:
                await associate(reader, writer)
            else:
                host, port, _ = parse_address(request[3:])
                await carry(reader, writer, host, port, lambda x: bytes([5, SOCKS_REPLIES[x], 0, 1]) + bytes(6))
    writer.close()


async def main():
    for address in ["127.0.0.1:1080", *(value for key, value in RULES if key == "listen")]:
        await asyncio.start_server(serve, *address.split(":"))
    for name in (value for key, value in RULES if key == "check"):
        with suppress(OSError):
            (await connect(socket.SOCK_STREAM, name, 443, "direct")).close()
    await asyncio.Event().wait()


asyncio.run(main())
