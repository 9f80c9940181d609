"""This DNS server gives wrong answers when a fault tells it to. `DnsServer.respond` does no I/O."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address

import anyio
from dnslib import AAAA, CNAME, QTYPE, RCODE, RR, A, DNSRecord

from vpnlab.base.traffic import STRAY_NAME
from vpnlab.faults.dns import Answer, DnsFault, Question
from vpnlab.peers.network import Stream, send_all
from vpnlab.peers.server.events import Query

Zone = Callable[[str], Sequence[str] | None]
"""A zone returns the true addresses of a name, or None if the name does not exist."""

_RCODES = {"servfail": RCODE.SERVFAIL, "nxdomain": RCODE.NXDOMAIN}
_ID_BYTES = 2
_HEADER_BYTES = 12
_REMEMBERED = 2048
_MAX_NAMES = 100_000
_TCP_IDLE_S = 30
_STRAY = bytes(DNSRecord.question(STRAY_NAME).pack())[_HEADER_BYTES:]


class DnsServer:
    def __init__(
        self,
        place: str,
        zone: Zone,
        *,
        roles: Mapping[str, str],
        lies_about: Callable[[str], bool],
        ignored: str,
        emit: Callable[[Query], None],
    ) -> None:
        """Queries for the name `ignored` are not recorded: the lab sends many, only to see which way DNS takes.

        They are answered only while `answers_ignored` is set.
        """
        self._place = place
        self._zone = zone
        self._roles = roles
        self._lies_about = lies_about
        self._ignored = _question_bytes(ignored)
        self.answers_ignored = False
        self.answers_stray = False
        """Whether `STRAY_NAME` gets an answer. That name is not recorded either, and no fault touches it."""
        self._emit = emit
        self._faults: dict[int, tuple[DnsFault, Counter[tuple[str, int]]]] = {}

    def inject(self, id: int, fault: DnsFault) -> None:
        self._faults[id] = fault, Counter()

    def lift(self, id: int) -> None:
        self._faults.pop(id, None)

    def respond(self, data: bytes, now: float, *, over_tcp: bool = False) -> list[bytes]:
        """Return the messages to send back, in order."""
        query_id, query = data[:_ID_BYTES], data[_ID_BYTES:]
        for unlisted, answered in ((self._ignored, self.answers_ignored), (_STRAY, self.answers_stray)):
            if data.startswith(unlisted, _HEADER_BYTES):
                return [query_id + _reply(query, Answer(form="nxdomain"))] if answered and _question(query) else []
        if (question := _question(query)) is None:
            return []
        name, rtype = question
        honest = self._zone(name)
        answer = Answer(form="nxdomain") if honest is None else Answer(addresses=tuple(honest))
        answer, faults = self._change(answer, name, rtype, over_tcp)
        self._emit(
            Query(
                at=now,
                place=self._place,
                name=name,
                rtype=QTYPE.get(rtype),
                form=answer.form,
                addresses=answer.addresses,
                forged=answer.forged,
                faults=faults,
            )
        )
        if answer.form == "silence":
            return []
        message = query_id + _reply(query, answer)
        if answer.forged is None or answer.form == "malformed":
            return [message]
        wrong_id = (int.from_bytes(query_id) ^ 0x5555).to_bytes(_ID_BYTES)
        return [wrong_id + _reply(query, Answer(addresses=(answer.forged,))), message]

    def _change(self, answer: Answer, name: str, rtype: int, over_tcp: bool) -> tuple[Answer, tuple[int, ...]]:
        acted = []
        for id, (fault, asked) in self._faults.items() if self._lies_about(name) else ():
            question = Question(over_tcp=over_tcp, asked_before=asked[name, rtype], roles=self._roles)
            if len(asked) < _MAX_NAMES:
                asked[name, rtype] += 1
            if (changed := fault.change(answer, question)) != answer:
                answer = changed
                acted.append(id)
        return answer, tuple(acted)

    async def serve_stream(self, stream: Stream) -> None:
        """Serve DNS over TCP, where each message is preceded by its length."""
        buffer = b""
        with suppress(OSError), anyio.move_on_after(_TCP_IDLE_S):
            while data := await stream.receive():
                buffer += data
                while len(buffer) >= (end := 2 + int.from_bytes(buffer[:2])):
                    for reply in self.respond(buffer[2:end], anyio.current_time(), over_tcp=True):
                        await send_all(stream, len(reply).to_bytes(2) + reply)
                    buffer = buffer[end:]


# dnslib is slow, and messages often differ only in their id. So these two caches work on messages without the id.


@lru_cache(maxsize=_REMEMBERED)
def _question(message: bytes) -> tuple[str, int] | None:
    try:
        query = DNSRecord.parse(bytes(_ID_BYTES) + message)
        if query.header.qr or len(query.questions) != 1:
            return None
        query.pack()  # a question that cannot be written back gets no answer
        return str(query.q.qname).rstrip(".").lower(), query.q.qtype
    except Exception:  # dnslib raises many kinds on a bad packet
        return None


@lru_cache(maxsize=_REMEMBERED)
def _reply(asked: bytes, answer: Answer) -> bytes:
    query = DNSRecord.parse(bytes(_ID_BYTES) + asked)
    reply = query.reply()
    reply.header.rcode = _RCODES.get(answer.form, RCODE.NOERROR)
    reply.header.tc = int(answer.form == "truncated")
    owner = query.q.qname
    if answer.form == "cname":
        reply.add_answer(RR(owner, QTYPE.CNAME, rdata=CNAME("alias.lab.test")))
        owner = "alias.lab.test"
    for address in answer.addresses:
        rtype, rdata = (QTYPE.AAAA, AAAA) if ":" in address else (QTYPE.A, A)
        if rtype == query.q.qtype:
            reply.add_answer(RR(owner, rtype, rdata=rdata(_packed(address))))
    message = bytes(reply.pack())
    if answer.form == "malformed":
        # One answer is announced, and its name is a pointer to itself.
        message = message[:6] + b"\0\1" + message[8:] + (0xC000 | len(message)).to_bytes(2)
    return message[_ID_BYTES:]


@lru_cache(maxsize=1)
def _question_bytes(name: str) -> bytes:
    return bytes(DNSRecord.question(name).pack())[_HEADER_BYTES:]


def _packed(address: str) -> tuple[int, ...]:
    """Parse the address here, because dnslib cannot read every notation of an IPv6 address."""
    return tuple(ip_address(address).packed)
