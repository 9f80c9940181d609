"""The web server behind the peer, which is also every decoy.

    /page/TOKEN                     a short page with a fresh nonce (so is any other path)
    /transfer/TOKEN/BYTES/MILLIS    random bytes, spread over that time
    /download/TOKEN                 an endless body with no length, so that a clean close looks like its end
    /unanswered/TOKEN               nothing, and the connection stays open

Each response is announced with its digest before it is sent. An answer that the program got and no
server announced was faked.
"""

import hashlib
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from random import Random

import anyio

from vpnlab.peers.network import Listener, Stream, send_all
from vpnlab.peers.server.events import Connection, Served, ServerEvent

_REQUEST = re.compile(rb"[A-Z]+ /([a-z]*)/?([\w-]{0,64})(?:/(\d{1,9})/(\d{1,7}))?")
_MAX_HEAD_BYTES = 16384
_MAX_BODY_BYTES = 100_000_000
_BLOCK_BYTES = 1_000_003
"""A longer body repeats a random block, as making 50 MB of it would stall the lab."""
_HEAD_WAIT_S = 60
_UNANSWERED_S = 600
_CHUNK_BYTES = 16384
_DOWNLOAD_GAP_S = 0.05


def chunk_count(size_bytes: int, over_s: float) -> int:
    """In how many pieces, evenly spaced, a transfer is sent."""
    return max(1, -(-size_bytes // _CHUNK_BYTES), min(size_bytes, int(over_s * 10), 100))


async def serve(listener: Listener, handle: Callable[[Stream], Awaitable[None]], streams: set[Stream]) -> None:
    """Accept for ever. `streams` holds the connections that are open."""

    async def run(stream: Stream) -> None:
        streams.add(stream)
        try:
            await handle(stream)
        finally:
            streams.discard(stream)
            stream.close()

    async with anyio.create_task_group() as tasks:
        while True:
            tasks.start_soon(run, await listener.accept())


class WebServer:
    def __init__(self, place: str, random: Random, emit: Callable[[ServerEvent], None]) -> None:
        self._place = place
        self._random = random
        self._emit = emit

    async def serve_stream(self, stream: Stream) -> None:
        address, port = stream.local
        self._emit(Connection(at=anyio.current_time(), place=self._place, address=address, port=port))
        with suppress(OSError):
            if request := _REQUEST.match(await _read_head(stream)):
                await self._answer(stream, *request.groups())

    async def _answer(
        self, stream: Stream, kind: bytes, token: bytes, size: bytes | None, millis: bytes | None
    ) -> None:
        if kind == b"unanswered":
            self._announce(stream, token, None, None)
            await anyio.sleep(_UNANSWERED_S)
        elif kind == b"download":
            self._announce(stream, token, None, None)
            await send_all(stream, _head(None))
            chunk = self._random.randbytes(_CHUNK_BYTES)
            while True:
                await send_all(stream, chunk)
                await anyio.sleep(_DOWNLOAD_GAP_S)
        elif kind == b"transfer" and size and millis:
            length = min(int(size), _MAX_BODY_BYTES)
            body = (self._random.randbytes(min(length, _BLOCK_BYTES)) * (length // _BLOCK_BYTES + 1))[:length]
            await self._send(stream, token, body, over_s=int(millis) / 1000)
        else:
            page = f"vpnlab page from {self._place}, nonce {self._random.getrandbits(96):024x}\n"
            await self._send(stream, token, page.encode(), over_s=0)

    async def _send(self, stream: Stream, token: bytes, body: bytes, *, over_s: float) -> None:
        head = _head(len(body))
        self._announce(stream, token, hashlib.sha256(body).hexdigest(), len(head) + len(body))
        count, began = chunk_count(len(body), over_s), anyio.current_time()
        for index in range(count):
            if over_s:
                await anyio.sleep_until(began + over_s * (index + 1) / count)
            piece = body[len(body) * index // count : len(body) * (index + 1) // count]
            await send_all(stream, piece if index else head + piece)

    def _announce(self, stream: Stream, token: bytes, digest: str | None, size_bytes: int | None) -> None:
        at, name, address = anyio.current_time(), token.decode(), stream.local[0]
        self._emit(Served(at=at, place=self._place, token=name, digest=digest, size_bytes=size_bytes, address=address))


async def _read_head(stream: Stream) -> bytes:
    head = b""
    with anyio.move_on_after(_HEAD_WAIT_S):
        while len(head) < _MAX_HEAD_BYTES and (data := await stream.receive()):
            head += data
            if b"\r\n\r\n" in head:
                return head
    return b""


def _head(length: int | None) -> bytes:
    sized = "" if length is None else f"Content-Length: {length}\r\n"
    return f"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n{sized}\r\n".encode()
