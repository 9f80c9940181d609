"""Runs the WireGuard server of mitmproxy_rs, and carries each of its flows to the host that the client asked for.

usage: mitmproxy_server.py CONFIG

It needs Python 3.12 or later with mitmproxy_rs. It dials whatever its peers ask for, so run it only in the lab.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

from mitmproxy_rs.wireguard import start_wireguard_server


async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


async def carry_tcp(stream):
    with closing(stream), suppress(OSError):
        reader, writer = await asyncio.open_connection(*stream.get_extra_info("sockname"))
        with closing(writer):
            await asyncio.gather(copy(stream, writer), copy(reader, stream))


async def carry_udp(stream):
    class Answers(asyncio.DatagramProtocol):
        def datagram_received(self, data, _):
            stream.write(data)

    with closing(stream), suppress(OSError):
        host = stream.get_extra_info("sockname")
        remote, _ = await asyncio.get_running_loop().create_datagram_endpoint(Answers, remote_addr=host)
        with closing(remote):
            while data := await stream.read(65536):
                remote.sendto(data)


async def main(config):
    server = await start_wireguard_server(
        "0.0.0.0", config["port"], config["private_key"], config["peers"], carry_tcp, carry_udp
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.close)
    await server.wait_closed()
    os._exit(0)  # The library's threads outlive the server, and can crash Python while it shuts down.


asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
