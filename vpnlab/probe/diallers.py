"""Ask each kind of proxy for a TCP connection, and a SOCKS5 proxy for a UDP relay."""

import re
from collections.abc import Awaitable, Callable

from vpnlab.peers.addresses import address_text, is_name, parse_address
from vpnlab.peers.network import Address, Stream, send_all

_MAX_HEAD_BYTES = 16384
_SOCKS_CONNECT, _SOCKS_UDP_ASSOCIATE = b"\5\1\0", b"\5\3\0"
_SOCKS_NOT_ALLOWED = 2
_HTTP_REFUSALS = (403, 405, 451)


class Refused(Exception):
    """The proxy answered that its rules forbid the connection. This is different from a connection that failed."""


class Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.buffer = b""
        self.size_bytes = 0

    async def receive(self, *, may_end: bool = False) -> bytes:
        data = await self.stream.receive()
        if not data and not may_end:
            raise OSError("the connection was closed early")
        self.size_bytes += len(data)
        return data

    async def take(self, size: int) -> bytes:
        while len(self.buffer) < size:
            self.buffer += await self.receive()
        taken, self.buffer = self.buffer[:size], self.buffer[size:]
        return taken

    async def take_head(self) -> bytes:
        while b"\r\n\r\n" not in self.buffer:
            if len(self.buffer) > _MAX_HEAD_BYTES:
                raise OSError("the answer is not HTTP")
            self.buffer += await self.receive()
        head, _, self.buffer = self.buffer.partition(b"\r\n\r\n")
        return head


def status_of(head: bytes) -> tuple[int, str]:
    match = re.match(rb"HTTP/1\.[01] (\d{3})[ -~]*", head)
    return (int(match[1]), match[0].decode()) if match else (0, "the answer is not HTTP")


def authority(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def socks_datagram(to: Address, data: bytes) -> bytes:
    """Wrap `data` for a SOCKS5 proxy's UDP relay."""
    return bytes(3) + _socks_address(to) + data


async def associate_udp(proxy: Reader, proxy_host: str) -> Address:
    """Return the address of a SOCKS5 proxy's UDP relay. A proxy that answers with an error or hangs up has refused."""
    await _greet_socks5(proxy)
    await send_all(proxy.stream, _SOCKS_UDP_ASSOCIATE + _socks_address(("0.0.0.0", 0)))
    try:
        host, port = await _read_socks_reply(proxy)
    except OSError as error:
        raise Refused(error.strerror or str(error)) from error
    return proxy_host if is_name(host) or parse_address(host).is_unspecified else host, port


def _socks_address(address: Address) -> bytes:
    host, port = address
    if is_name(host):
        return bytes([3, len(host)]) + host.encode() + port.to_bytes(2)
    return (b"\4" if ":" in host else b"\1") + parse_address(host).packed + port.to_bytes(2)


async def _greet_socks5(proxy: Reader) -> None:
    await send_all(proxy.stream, b"\5\1\0")
    if await proxy.take(2) != b"\5\0":
        raise OSError("the proxy does not offer SOCKS5 without a password")


async def _dial_socks5(proxy: Reader, to: Address, asked: Callable[[], None]) -> None:
    await _greet_socks5(proxy)
    await send_all(proxy.stream, _SOCKS_CONNECT + _socks_address(to))
    asked()
    await _read_socks_reply(proxy)


async def _read_socks_reply(proxy: Reader) -> Address:
    """Return the address in a reply that reports success."""
    _, code, _, kind = await proxy.take(4)
    if code == _SOCKS_NOT_ALLOWED:
        raise Refused("SOCKS reply 2, not allowed")
    if code:
        raise OSError(f"SOCKS reply {code}")
    if length := {1: 4, 4: 16}.get(kind):
        host = address_text(parse_address(await proxy.take(length)))
    else:
        host = (await proxy.take((await proxy.take(1))[0])).decode(errors="replace")
    return host, int.from_bytes(await proxy.take(2))


async def _dial_http(proxy: Reader, to: Address, asked: Callable[[], None]) -> None:
    target = f"{authority(to[0])}:{to[1]}"
    await send_all(proxy.stream, f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    asked()
    code, line = status_of(await proxy.take_head())
    if code in _HTTP_REFUSALS:
        raise Refused(line)
    if code != 200:
        raise OSError(line)


async def _dial_forward(proxy: Reader, to: Address, asked: Callable[[], None]) -> None:
    """Send nothing, because a forwarded port has a fixed destination and no handshake."""
    asked()


DIALLERS: dict[str, Callable[[Reader, Address, Callable[[], None]], Awaitable[None]]] = {
    "socks5": _dial_socks5,
    "http": _dial_http,
    "forward": _dial_forward,
}
"""The key is the scheme of the proxy's URL. A dialler calls `asked` once it has told the proxy where to connect."""


def dialler_name(scheme: str) -> str:
    """Return the dialler for a URL's scheme, or the nearest one for a scheme such as socks5h."""
    if scheme in DIALLERS:
        return scheme
    return "socks5" if scheme.startswith("socks") else "http"
