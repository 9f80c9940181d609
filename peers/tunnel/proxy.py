"""Read the proxy's requests: SOCKS5 CONNECT, HTTP CONNECT and absolute-form HTTP, all on one port."""

import errno
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio

from vpnlab.peers.addresses import IPAddress, is_name, parse_address
from vpnlab.peers.network import Stream, send_all

_MOST_HEAD_BYTES = 65536
_PARTING_S = 1.0
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(r"([A-Za-z-]+) (\S+) (HTTP/1\.[01])")
_FOR_THE_PROXY = ("connection", "keep-alive", "proxy-connection", "proxy-authorization", "host")

_SOCKS_REFUSED = 2
_SOCKS_HOST_UNREACHABLE = 4
_SOCKS_BY_ERRNO: dict[int | None, int] = {errno.ENETUNREACH: 3, errno.ECONNREFUSED: 5}
_SOCKS_BAD_COMMAND = 7
_SOCKS_BAD_ADDRESS_TYPE = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request says where the program wants to connect, and builds the replies of its protocol."""

    proto: str  # socks5, http-connect or http
    target: str | IPAddress
    port: int
    payload: bytes  # These bytes came with the request, and are for the destination.

    def opened(self) -> bytes:
        if self.proto == "socks5":
            return _socks_reply(0)
        return b"HTTP/1.1 200 Connection established\r\n\r\n" if self.proto == "http-connect" else b""

    def refused(self, reason: str) -> bytes:
        if self.proto == "socks5":
            return _socks_reply(_SOCKS_REFUSED)
        return _http_reply("403 Forbidden", f"refused: {reason}")

    def failed(self, reason: str, number: int | None = None) -> bytes:
        if self.proto == "socks5":
            return _socks_reply(_SOCKS_BY_ERRNO.get(number, _SOCKS_HOST_UNREACHABLE))
        return _http_reply("502 Bad Gateway", reason)


class _BadRequest(Exception):
    def __init__(self, reply: bytes) -> None:
        self.reply = reply


async def read_request(stream: Stream) -> Request | None:
    """Read a request. Return None if the program went away, or was told that the request is not supported."""
    reader = _Reader(stream)
    try:
        await reader.fill()
        return await (_read_socks(reader, stream) if reader.buffer[0] == 5 else _read_http(reader))
    except _BadRequest as bad:
        await reply_and_close(stream, bad.reply)
    except (EOFError, OSError):
        pass
    return None


async def reply_and_close(stream: Stream, reply: bytes) -> None:
    """Send a last reply and close. Unread bytes would turn the close into a reset, which can lose it."""
    with suppress(OSError), anyio.move_on_after(_PARTING_S):
        await send_all(stream, reply)
        stream.send_eof()
        while await stream.receive():
            pass
    stream.close()


class _Reader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.buffer = b""

    async def fill(self) -> None:
        if not (data := await self._stream.receive()):
            raise EOFError
        self.buffer += data

    async def take(self, count: int) -> bytes:
        while len(self.buffer) < count:
            await self.fill()
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken

    async def take_counted(self) -> bytes:
        return await self.take((await self.take(1))[0])


async def _read_socks(reader: _Reader, stream: Stream) -> Request:
    await reader.take(1)
    if 0 not in await reader.take_counted():  # 0 is "no authentication"
        raise _BadRequest(b"\x05\xff")
    await send_all(stream, b"\x05\x00")
    version, command, _, address_type = await reader.take(4)
    if (version, command) != (5, 1):
        raise _BadRequest(_socks_reply(_SOCKS_BAD_COMMAND))
    target: str | IPAddress
    match address_type:
        case 1:
            target = parse_address(await reader.take(4))
        case 3:
            target = _target((await reader.take_counted()).decode(errors="replace"))
        case 4:
            target = parse_address(await reader.take(16))
        case _:
            raise _BadRequest(_socks_reply(_SOCKS_BAD_ADDRESS_TYPE))
    port = int.from_bytes(await reader.take(2))
    return Request(proto="socks5", target=target, port=port, payload=reader.buffer)


async def _read_http(reader: _Reader) -> Request:
    if not reader.buffer[:1].isalpha():
        raise _bad_http("this proxy speaks SOCKS5 and HTTP/1.1")
    while not (end := _END_OF_HEAD.search(reader.buffer, endpos=_MOST_HEAD_BYTES)):
        if len(reader.buffer) >= _MOST_HEAD_BYTES:
            raise _bad_http(f"the request's head is over {_MOST_HEAD_BYTES} bytes")
        await reader.fill()
    first, *headers = re.split(r"\r?\n", reader.buffer[: end.start()].decode("latin-1"))
    rest = reader.buffer[end.end() :]
    if not (line := _REQUEST_LINE.fullmatch(first)):
        raise _bad_http("the request line is malformed")
    method, uri, version = line.groups()
    try:
        url = urlsplit(f"//{uri}" if method == "CONNECT" else uri)
        host, port = url.hostname, url.port
    except ValueError:
        raise _bad_http("the host or the port is malformed") from None

    if method == "CONNECT":
        if not host or port is None:
            raise _bad_http("CONNECT needs HOST:PORT")
        return Request(proto="http-connect", target=_target(host), port=port, payload=rest)
    if url.scheme != "http" or not host:
        raise _bad_http("ask for an http:// URL, or use CONNECT")
    path = uri[len(f"http://{url.netloc}") :]
    head = [
        f"{method} {path if path.startswith('/') else '/' + path} {version}",
        f"Host: {url.netloc.rpartition('@')[2]}",
        *(header for header in headers if header.partition(":")[0].lower() not in _FOR_THE_PROXY),
        "Connection: close",  # the program's next request may be for another host
    ]
    payload = "\r\n".join([*head, "", ""]).encode("latin-1") + rest
    return Request(proto="http", target=_target(host), port=80 if port is None else port, payload=payload)


def _target(host: str) -> str | IPAddress:
    return host if is_name(host) else parse_address(parse_address(host).packed)  # This drops any %zone.


def _socks_reply(code: int) -> bytes:
    return bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0])


def _http_reply(status: str, text: str) -> bytes:
    body = f"vpnlab-tunnel: {text}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + body


def _bad_http(text: str) -> _BadRequest:
    return _BadRequest(_http_reply("400 Bad Request", text))
