"""A SOCKS5 proxy with a chosen flaw, to run behind wg-quick in the lab: flawed_proxy.py FLAW"""

import asyncio
import itertools
import socket
import sys

FLAW = sys.argv[1]
numbers = itertools.count(1)
held = []


async def copy(reader, writer):
    while data := await asyncio.wait_for(reader.read(65536), 0.4 if FLAW == "impatient" else None):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


async def serve(reader, writer):
    try:
        await reader.readexactly(3)
        writer.write(b"\5\0")
        kind = (await reader.readexactly(4))[3]
        raw = await reader.readexactly({1: 4, 4: 16}.get(kind) or (await reader.readexactly(1))[0])
        host = raw.decode() if kind == 3 else socket.inet_ntop(socket.AF_INET if kind == 1 else socket.AF_INET6, raw)
        port = int.from_bytes(await reader.readexactly(2))
        number = next(numbers) if port == 80 else 1
        if FLAW == "hangs" and number % 4 == 0:
            await reader.read()
        if FLAW == "leaks" or (FLAW == "caches" and number < 100):
            held.append(b"x" * 500_000)
        try:
            far_reader, far_writer = await asyncio.open_connection(host, port)
        except OSError:
            if FLAW == "mute":
                await reader.read()
            writer.write(b"\5\4\0\1" + bytes(6))
            return
        writer.write(b"\5\0\0\1" + bytes(6))
        up = asyncio.create_task(copy(reader, far_writer))
        up.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await copy(far_reader, writer)
        finally:
            up.cancel()
            far_writer.transport.abort()
    except (OSError, EOFError):
        pass
    finally:
        writer.close()


async def main():
    await (await asyncio.start_server(serve, "127.0.0.1", 1080)).serve_forever()


asyncio.run(main())
