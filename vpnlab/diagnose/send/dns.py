"""Sends DNS queries straight to one resolver. The C library's lookup has no time limit, and hides who answered."""

import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from dnslib import EDNS0, QTYPE, RCODE, DNSHeader, DNSQuestion, DNSRecord, EDNSOption

from vpnlab.diagnose.observations import ROOT, Lookup, Resolver
from vpnlab.diagnose.results import Series
from vpnlab.diagnose.send.sockets import MOST_BYTES, exchange, open_socket, why_not_sent
from vpnlab.diagnose.send.watch import EVERY_LINK, SOURCE_PORT, links_left_by, watching

_ROUNDS = 7
_ROUNDS_FOR_THE_OTHER_FAMILY = 4
_PADDING_OPTION = 12
_LONG_NAME = ".".join(["x" * 60] * 4) + ".invalid"
_LONG_QUERIES = 40


def look_up(resolver: Resolver, name: str, wait_s: float) -> Lookup:
    try:
        sock = _connect(resolver)
    except OSError as error:
        return Lookup(resolver=resolver, name=name, result=why_not_sent(error))
    own_port = sock.getsockname()[1]
    with sock, watching(EVERY_LINK, resolver.address, [(SOURCE_PORT, own_port)]) as watch:
        lookup = _look_up(sock, resolver, name, wait_s)
        return replace(lookup, left_by=links_left_by(watch.read(socket.IPPROTO_UDP, [resolver.port]), [own_port]))


def _look_up(sock: socket.socket, resolver: Resolver, name: str, wait_s: float) -> Lookup:
    queries = [_query(name, kind) for kind in ((QTYPE.NS,) if name == ROOT else (QTYPE.A, QTYPE.AAAA))]
    replies: dict[int, DNSRecord] = {}
    lookup = Lookup(resolver=resolver, name=name, result="silent")

    def take(data: bytes) -> bool:
        nonlocal lookup
        for index, query in enumerate(queries):
            if reply := _reply_to(query, data):
                replies[index] = reply
            elif data[:2] == query.pack()[:2]:
                lookup = replace(lookup, result="error", error="with a malformed message")
        return len(replies) == len(queries)

    try:
        rounds_since_reply = 0
        for _ in range(_ROUNDS):
            open_queries = [query.pack() for index, query in enumerate(queries) if index not in replies]
            if not open_queries or rounds_since_reply >= _ROUNDS_FOR_THE_OTHER_FAMILY:
                break
            exchange(sock, open_queries, take, gap_s=0, wait_s=wait_s / _ROUNDS)
            rounds_since_reply += bool(replies)
    except ConnectionRefusedError:
        return replace(lookup, result="error", error=f"that its port {resolver.port} is closed")
    except OSError as error:
        return replace(lookup, result=why_not_sent(error))
    whole = (_over_tcp(resolver, queries[i], wait_s / 2) if x.header.tc else x for i, x in sorted(replies.items()))
    answered = _with_replies(lookup, list(whole)) if replies else lookup
    answered = replace(answered, is_partial=0 < len(replies) < len(queries))
    # Without the answer for IPv4, the lack of an IPv6 address does not show that the name is unknown.
    return lookup if answered.result == "no-such-name" and 0 not in replies else answered


def query_series(resolver: Resolver, name: str, count: int, *, gap_s: float, wait_s: float) -> list[Series]:
    queries = {query.header.id: query for query in (_query(name, QTYPE.A) for _ in range(count))}
    answered: set[int] = set()

    def take(data: bytes) -> bool:
        answered.update({int.from_bytes(data[:2])} & queries.keys())
        return len(answered) == len(queries)

    with suppress(OSError), _connect(resolver) as sock:
        sent = exchange(sock, (query.pack() for query in queries.values()), take, gap_s=gap_s, wait_s=wait_s)
        return [Series(address=resolver.address, kind="DNS", sent=sent, answered=len(answered))]
    return []


def padded_query(size_bytes: int) -> bytes:
    """Return a query for TCP that is a little longer than `size_bytes`."""
    query = _query(ROOT, QTYPE.NS)
    query.add_ar(EDNS0(opts=[EDNSOption(_PADDING_OPTION, bytes(size_bytes))]))
    return _framed(query)


def long_queries() -> bytes:
    """Return non-recursive queries for TCP. Each answer repeats the long name, so together they fill packets."""
    queries = (DNSRecord(DNSHeader(id=n, rd=0), q=DNSQuestion(_LONG_NAME)) for n in range(1, _LONG_QUERIES + 1))
    return b"".join(map(_framed, queries))


def _query(name: str, kind: int) -> DNSRecord:
    return DNSRecord(DNSHeader(id=secrets.randbits(16), rd=1), q=DNSQuestion(name, kind))


def _framed(query: DNSRecord) -> bytes:
    message = bytes(query.pack())
    return len(message).to_bytes(2) + message


def _connect(resolver: Resolver, kind: int = socket.SOCK_DGRAM, wait_s: float = 0) -> socket.socket:
    return open_socket(resolver.address, kind, link=resolver.link or "", port=resolver.port, wait_s=wait_s)


def _reply_to(query: DNSRecord, data: bytes) -> DNSRecord | None:
    with suppress(Exception):  # dnslib raises many kinds on a bad packet
        reply = DNSRecord.parse(data)
        if reply.header.qr and reply.header.id == query.header.id and reply.questions in ([], query.questions):
            return reply
    return None


def _over_tcp(resolver: Resolver, query: DNSRecord, wait_s: float) -> DNSRecord | None:
    with suppress(OSError), _connect(resolver, socket.SOCK_STREAM, wait_s) as sock:
        sock.sendall(_framed(query))
        with sock.makefile("rb", MOST_BYTES) as stream:
            return _reply_to(query, stream.read(int.from_bytes(stream.read(2))))
    return None


def _with_replies(lookup: Lookup, replies: Iterable[DNSRecord | None]) -> Lookup:
    if not (whole := [reply for reply in replies if reply]):
        return replace(lookup, result="error", error="with a truncated message, and not over TCP")
    records = (record for reply in whole for record in reply.rr if record.rtype in (QTYPE.A, QTYPE.AAAA))
    packed = (bytes(getattr(record.rdata, "data", b"")) for record in records)
    addresses = tuple(dict.fromkeys(ip_address(each) for each in packed if len(each) in (4, 16)))
    code = whole[0].header.rcode
    if addresses or (lookup.name == ROOT and code not in (RCODE.SERVFAIL, RCODE.REFUSED)):
        return replace(lookup, result="answered", addresses=addresses, error="")
    if code in (RCODE.NOERROR, RCODE.NXDOMAIN):
        return replace(lookup, result="no-such-name", error="")
    return replace(lookup, result="error", error=str(RCODE.get(code)))
