"""One request, by the device's routes or through a proxy."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from random import Random
from typing import Literal

import anyio

from vpnlab.base.traffic import MARKER
from vpnlab.peers.network import Address, Network, Stream, send_all
from vpnlab.recording.probe_events import Fetch, Fetched, Mode, Receiving, Report

_FLOWING_BYTES = 50_000
"""Of an endless body. One with a length may be short, and flows from its first byte."""
_MAX_HEAD_BYTES = 16384
_SOCKS_NOT_ALLOWED = 2


@dataclass(frozen=True, kw_only=True)
class Way:
    """How the program's traffic gets out."""

    network: Network
    mode: Mode
    proxy: Address | None
    resolvers: Callable[[], Sequence[str]]
    random: Random


class _Refused(Exception):
    """The proxy says that its rules forbid the connection, which is more than that it failed."""


class Attempt:
    def __init__(self, request: Fetch, way: Way, report: Callable[[Report], None]) -> None:
        self._request = request
        self._way = way
        self._report = report
        self._scope = anyio.CancelScope()
        self._stream: Stream | None = None
        self._buffer = b""
        self._stage: Literal["proxy", "lookup", "connect", "read"] = "proxy"
        self._bytes_up = self._bytes_down = 0

    def abandon(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        outcome: Literal["complete", "refused", "error", "timeout", "abandoned"] = "abandoned"
        problem, digest = "", None
        try:
            with self._scope, anyio.move_on_after(self._request.timeout_s) as patience:
                digest = await self._exchange(await self._connect(), patience)
                outcome = "complete"
            if patience.cancelled_caught:
                outcome = "timeout"
        except _Refused as refusal:
            outcome, problem = "refused", str(refusal)
        except OSError as error:
            outcome, problem = "error", error.strerror or str(error)
        finally:
            self._hang_up()
        self._report(
            Fetched(
                at=anyio.current_time(),
                id=self._request.id,
                outcome=outcome,
                stage=self._stage,
                error=problem[:200],
                bytes_up=self._bytes_up,
                bytes_down=self._bytes_down,
                digest=digest,
            )
        )

    def _hang_up(self) -> None:
        if self._stream is None:
            return
        if self._way.proxy is None:
            # An orphaned socket would send later, and the client would be blamed for it.
            self._stream.abort()
        else:
            self._stream.close()

    async def _connect(self) -> Stream:
        if self._way.proxy is None:
            return await self._connect_directly()
        self._stream = stream = await self._way.network.connect(self._way.proxy)
        await (self._ask_socks(stream) if self._way.mode == "socks5" else self._ask_http(stream))
        return stream

    async def _connect_directly(self) -> Stream:
        way, host = self._way, self._request.host
        if host.endswith(".test"):
            from vpnlab.peers.resolver import resolve  # dnslib is of no use behind a proxy

            self._stage = "lookup"
            found = await resolve(way.network, way.resolvers(), host, families=(4, 6), random=way.random)
            host = str(found[0])
        self._stage = "connect"
        self._stream = await way.network.connect((host, self._request.port))
        return self._stream

    async def _ask_socks(self, stream: Stream) -> None:
        await send_all(stream, b"\5\1\0")
        if await self._take(stream, 2) != b"\5\0":
            raise OSError("the proxy does not offer SOCKS5 without a password")
        host = self._request.host
        if host.endswith(".test"):
            target = bytes([3, len(host)]) + host.encode()
        else:
            target = (b"\4" if ":" in host else b"\1") + ip_address(host).packed
        await send_all(stream, b"\5\1\0" + target + self._request.port.to_bytes(2))
        self._stage = "connect"
        _, code, _, kind = await self._take(stream, 4)
        if code == _SOCKS_NOT_ALLOWED:
            raise _Refused("SOCKS reply 2, not allowed")
        if code:
            raise OSError(f"SOCKS reply {code}")
        length = {1: 4, 4: 16}.get(kind) or (await self._take(stream, 1))[0]
        await self._take(stream, length + 2)

    async def _ask_http(self, stream: Stream) -> None:
        target = f"{self._authority}:{self._request.port}"
        await send_all(stream, f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        self._stage = "connect"
        code, line = _status(await self._take_head(stream))
        if code == 403:
            raise _Refused(line)
        if code != 200:
            raise OSError(line)

    @property
    def _authority(self) -> str:
        return f"[{self._request.host}]" if ":" in self._request.host else self._request.host

    async def _exchange(self, stream: Stream, patience: anyio.CancelScope) -> str:
        """Send the request, and read the body to its end. Returns its digest."""
        request = self._request
        self._stage, self._bytes_down = "read", len(self._buffer)
        text = f"GET {request.path} HTTP/1.1\r\nHost: {self._authority}\r\nUser-Agent: {MARKER}\r\n\r\n"
        await send_all(stream, text.encode())
        self._bytes_up = len(text)
        if request.half_close:
            stream.send_eof()
        head = await self._take_head(stream)
        code, line = _status(head)
        if code != 200:
            raise OSError(line)
        sized = re.search(rb"(?im)^content-length: *(\d{1,12})", head)
        digest, size, flowing = hashlib.sha256(self._buffer), len(self._buffer), False
        while sized is None or size < int(sized[1]):
            if request.purpose not in ("page", "knock"):
                patience.deadline = anyio.current_time() + request.timeout_s
                if not flowing and size >= (_FLOWING_BYTES if sized is None else 1):
                    flowing = True
                    self._report(Receiving(at=anyio.current_time(), id=request.id))
            data = await self._receive(stream, may_end=sized is None)
            if not data:
                break
            digest.update(data)
            size += len(data)
        return digest.hexdigest()

    async def _receive(self, stream: Stream, *, may_end: bool = False) -> bytes:
        data = await stream.receive()
        if not data and not may_end:
            raise OSError("the connection was closed early")
        if self._stage == "read":
            self._bytes_down += len(data)
        return data

    async def _take(self, stream: Stream, size: int) -> bytes:
        while len(self._buffer) < size:
            self._buffer += await self._receive(stream)
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        return taken

    async def _take_head(self, stream: Stream) -> bytes:
        while b"\r\n\r\n" not in self._buffer:
            if len(self._buffer) > _MAX_HEAD_BYTES:
                raise OSError("the answer is not HTTP")
            self._buffer += await self._receive(stream)
        head, _, self._buffer = self._buffer.partition(b"\r\n\r\n")
        return head


def _status(head: bytes) -> tuple[int, str]:
    match = re.match(rb"HTTP/1\.[01] (\d{3})[ -~]*", head)
    return (int(match[1]), match[0].decode()) if match else (0, "the answer is not HTTP")
