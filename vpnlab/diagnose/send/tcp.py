"""Probes hosts with TCP connections, which also works for those that ignore ping."""

import errno
import fcntl
import re
import select
import socket
import struct
import termios
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import product

from vpnlab.diagnose.observations import LOOPBACK
from vpnlab.diagnose.results import Download, ProbeResult, Reach, Reply, Series
from vpnlab.diagnose.send.sockets import MOST_BYTES, open_socket
from vpnlab.diagnose.send.watch import DESTINATION_PORT, EVERY_LINK, SOURCE_PORT, Packet, links_left_by, watching
from vpnlab.diagnose.target import Target, with_port
from vpnlab.peers.addresses import IPAddress

_TRIES = 4
_PILE_UP_S = 0.3
_LEAST_TTL = {4: (socket.IPPROTO_IP, 21), 6: (socket.IPPROTO_IPV6, 73)}
"""The options IP_MINTTL and IPV6_MINHOPCOUNT. At 255 a socket drops what arrives, and that needs no privileges."""
_BEST_FIRST: tuple[ProbeResult, ...] = ("answered", "blocked-in", "refused", "silent", "blocked", "no-route")
_TCPI_RCV_MSS, _TCPI_TOTAL_RETRANS = 20, 100
_SYN_ACK, _RESET = 0x12, 0x04
_HEADER_BYTES = {4: 52, 6: 72}
"""The sizes of the IP and TCP headers together, including the timestamp option."""


def connect(address: IPAddress, ports: Sequence[int], wait_s: float, source: IPAddress | None = None) -> Reach:
    """Connect to each port and return the best result.

    A silent port is tried again on a new socket, because the kernel would resend only after 1 s.
    """
    with ExitStack() as stack:
        rounds = [{stack.enter_context(_bound(address, source)): port for port in ports} for _ in range(_TRIES)]
        own_ports = [sock.getsockname()[1] for sockets in rounds for sock in sockets]
        wanted = [*product((SOURCE_PORT, DESTINATION_PORT), own_ports)]
        watch = stack.enter_context(watching(EVERY_LINK, address, wanted))
        tries: dict[socket.socket, int] = {}
        errors: dict[socket.socket, int] = {}
        for sockets in rounds:
            for sock, port in sockets.items():
                if port not in map(tries.get, errors):
                    tries[sock] = port
                    if (code := sock.connect_ex((str(address), port))) != errno.EINPROGRESS:
                        errors[sock] = code
            until = time.monotonic() + wait_s / _TRIES
            while pending := [x for x in tries if tries[x] not in map(tries.get, errors)]:
                if not (ended := select.select([], pending, [], max(0, until - time.monotonic()))[1]):
                    break
                errors.update({sock: sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for sock in ended})
        seen = watch.read(socket.IPPROTO_TCP, ports)
        results = [(_result(sock, errors.get(sock), seen), port) for sock, port in tries.items()]
    result, port = min(results, key=lambda each: (_BEST_FIRST.index(each[0]), ports.index(each[1])))
    answering = tuple(x for x in ports if {("answered", x), ("refused", x)} & {*results})
    lost = next((x for x in ports if x not in answering), None) if result in ("answered", "refused") else None
    return Reach(
        address=address,
        tcp=result,
        port=port,
        answering=answering,
        lost_port=lost,
        watched=seen is not None or result == "answered",
        left_by=links_left_by(seen, own_ports),
    )


def _bound(address: IPAddress, source: IPAddress | None) -> socket.socket:
    sock = open_socket(address, socket.SOCK_STREAM)
    sock.bind((str(source or ""), 0))
    return sock


def _result(sock: socket.socket, code: int | None, seen: list[Packet] | None) -> ProbeResult:
    if code == 0:
        return "answered"
    if code in (errno.ENETUNREACH, errno.EADDRNOTAVAIL):
        return "no-route"
    if seen is None:
        return "refused" if code == errno.ECONNREFUSED else "silent"
    if not (own := [each for each in seen if each.own_port == sock.getsockname()[1] and each.link != LOOPBACK]):
        return "blocked"
    flags = [each.segment[13] for each in own if not each.outgoing and len(each.segment) > 13]
    # The capture is outside the firewall, so an answer counts only if the socket got it too.
    if any(each & _RESET for each in flags):  # an ICMP error gives the same code, but may come from any host on the way
        return "refused" if code is not None or _ends_now(sock) else "blocked-in"
    if any(each & _SYN_ACK == _SYN_ACK for each in flags):
        return "answered" if code is None and _ends_now(sock) else "blocked-in"
    return "silent"


def _ends_now(sock: socket.socket) -> bool:
    return bool(select.select([], [sock], [], 0.05)[1])


def connect_series(address: IPAddress, port: int, count: int, *, gap_s: float, wait_s: float) -> list[Series]:
    """Measure loss with connections. One counts as lost if its SYN had to be resent.

    Each is reset before its handshake is complete, so that it does not fill the queue of a small server.
    """
    resends: dict[int, int] = {}
    pending: dict[socket.socket, int] = {}

    def close_answered(until: float) -> None:
        while pending and (ended := select.select([], [*pending], [], max(0, until - time.monotonic()))[1]):
            for sock in ended:
                resends[pending.pop(sock)] = _tcp_info(sock, _TCPI_TOTAL_RETRANS)
                sock.close()

    with suppress(OSError), ExitStack() as stack:
        for number in range(1, count + 1):
            sock = stack.enter_context(open_socket(address, socket.SOCK_STREAM))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)  # holds back the handshake's last packet
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.connect_ex((str(address), port))
            pending[sock], next_at = number, time.monotonic() + gap_s
            close_answered(next_at)
            time.sleep(max(0, next_at - time.monotonic()))
        close_answered(time.monotonic() + wait_s)
        # A firewall may allow only so many connections, so those after the last answered one do not count.
        sent, answered = max(resends, default=0), sum(not each for each in resends.values())
        # If all were answered, but only after a resend, the round trip may just exceed the kernel's 1 s SYN timeout.
        if sent > count // 2 and (answered or len(resends) < sent):
            return [Series(address=address, kind="TCP", sent=sent, answered=answered)]
    return []


def _tcp_info(sock: socket.socket, offset: int) -> int:
    return int(struct.unpack_from("I", sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104), offset)[0])


def send_large(address: IPAddress, port: int, request: bytes, wait_s: float) -> list[Series]:
    """Test whether a full segment is acknowledged. The remote kernel does that even if the server rejects the
    request."""
    with suppress(OSError), open_socket(address, socket.SOCK_STREAM, port=port, wait_s=wait_s) as sock:
        size_bytes = _segment_bytes(sock) + _HEADER_BYTES[address.version]
        sock.sendall(request)
        until = time.monotonic() + wait_s
        while (waiting := _unacknowledged(sock)) and time.monotonic() < until:
            time.sleep(0.02)
        # A reset leaves nothing behind that the kernel would go on sending.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        arrived = len(request) - waiting >= min(len(request), size_bytes - _HEADER_BYTES[address.version])
        sent = 1 if arrived else 1 + _tcp_info(sock, _TCPI_TOTAL_RETRANS)
        return [Series(address=address, kind="TCP", sent=sent, answered=int(arrived), size_bytes=size_bytes)]
    return []


def download(address: IPAddress, port: int, request: bytes, wait_s: float) -> Download | None:
    """Read the reply until a full packet has come. Nothing is acknowledged at first, so that the small replies of a
    fast server queue up there and are sent together."""
    until = time.monotonic() + wait_s
    with suppress(OSError), open_socket(address, socket.SOCK_STREAM, port=port, wait_s=wait_s) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.setsockopt(*_LEAST_TTL[address.version], 255)
        sock.sendall(request)
        time.sleep(_PILE_UP_S)
        sock.setsockopt(*_LEAST_TTL[address.version], 0)
        received = largest = 0
        with suppress(OSError):
            while largest < _segment_bytes(sock) and (left_s := until - time.monotonic()) > 0:
                sock.settimeout(left_s)
                if not (data := sock.recv(MOST_BYTES)):
                    break
                received += len(data)
                largest = max(largest, min(received, _tcp_info(sock, _TCPI_RCV_MSS)))
        size_bytes = largest + _HEADER_BYTES[address.version] if largest else 0
        full = largest >= _segment_bytes(sock)
        # An HTTP reply ends with the connection. Its head may come in a small packet, while the large ones are lost.
        hung = not full and time.monotonic() >= until and (not received or request.startswith(b"GET "))
        return Download(address=address, largest_packet_bytes=size_bytes, full=full, hung=hung)
    return None


def first_reply(address: IPAddress, port: int, request: bytes, wait_s: float) -> Reply:
    """Connect, send the request if there is one, and wait for the first bytes."""
    with suppress(OSError), open_socket(address, socket.SOCK_STREAM, port=port, wait_s=wait_s) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        try:
            sock.sendall(request)
            data = sock.recv(MOST_BYTES)
        except OSError as error:
            return "silent" if isinstance(error, TimeoutError) else "closed"
        return "gateway-error" if re.match(rb"HTTP/1\.[01] 50[234]", data) else "data" if data else "closed"
    return "not-sent"


def _segment_bytes(sock: socket.socket) -> int:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)


def _unacknowledged(sock: socket.socket) -> int:
    return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])


def padded_request(target: Target, port: int, size_bytes: int) -> bytes | None:
    """Return a harmless first message of at least this size, or None if the port's protocol is not known."""
    if target.scheme in ("http", "ws") or (not target.scheme and port == 80):
        host = with_port(target.host, port)
        return f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nX-Padding: {'x' * size_bytes}\r\n\r\n".encode()
    if target.scheme in ("https", "wss") or (not target.scheme and port == 443):
        import ssl

        context, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
        context.set_alpn_protocols(["http/1.1", *(f"padding-{n:0191}" for n in range(min(size_bytes // 200 + 1, 60)))])
        with suppress(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname=target.host.rstrip(".")).do_handshake()
        return hello.read()
    return None
