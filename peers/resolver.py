"""A stub resolver that asks given servers over a given network. It keeps no cache."""

import math
import random
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from ipaddress import ip_address

import anyio
from dnslib import CLASS, QTYPE, RCODE, DNSBuffer, DNSHeader, DNSLabel, DNSQuestion, DNSRecord

from vpnlab.peers.addresses import IPAddress
from vpnlab.peers.network import Address, Network, send_all

_PORT = 53
_RESEND_S = 1.0
_MOST_ALIASES = 8
_TYPES = {4: QTYPE.A, 6: QTYPE.AAAA}
# Once one family is settled, how long the other is awaited. IPv4 is worth a resend.
_STRAGGLER_S = {4: 0.25, 6: 1.5}


class LookupFailed(OSError):
    """The name gave no address. The message says why."""


@dataclass
class _Answer:
    addresses: list[IPAddress] = field(default_factory=list)
    error: str | None = None
    truncated: bool = False


async def resolve(
    network: Network,
    servers: Sequence[str],
    name: str,
    *,
    families: Collection[int],
    random: random.Random,
    timeout_s: float = 10,
) -> list[IPAddress]:
    """The name's addresses in `families` (4, 6 or both), IPv4 first."""
    if not servers:
        raise LookupFailed(f"there is no DNS server to ask for {name}")
    label = _label(name)
    queries = {family: _Query(label, _TYPES[family], random.getrandbits(16)) for family in sorted(families)}

    async def ask(family: int) -> None:
        answer = await queries[family].ask(network, servers)
        # Some servers fail on AAAA alone, so that failure does not cut the wait for A short.
        if answer.addresses or (answer.error and family == 4):
            limit.deadline = min(limit.deadline, anyio.current_time() + _STRAGGLER_S[family])

    with anyio.move_on_after(timeout_s) as limit:
        async with anyio.create_task_group() as tasks:
            for family in queries:
                tasks.start_soon(ask, family)

    answers = [query.answer for query in queries.values() if query.answer]
    if addresses := [address for answer in answers for address in answer.addresses]:
        return addresses
    if errors := [answer.error for answer in answers if answer.error]:
        raise LookupFailed(f"cannot look up {name}: {errors[0]}")
    if len(answers) < len(queries):
        raise LookupFailed(f"cannot look up {name}: no answer from {', '.join(servers)} in {timeout_s:g} s")
    raise LookupFailed(f"{name} has no address")


def _label(name: str) -> DNSLabel:
    try:
        encoded = name.removesuffix(".").encode("idna")
    except UnicodeError:
        encoded = b""
    if not 0 < len(encoded) <= 253 or encoded.endswith(b"."):
        raise LookupFailed(f"{name!r} is not a valid name")
    return DNSLabel(encoded.split(b"."))


class _Query:
    """One question. Resends keep its id and socket, so that a slow answer to the first still counts."""

    def __init__(self, label: DNSLabel, record_type: int, query_id: int) -> None:
        self._id = query_id
        self._question = DNSQuestion(label, record_type)
        self._message = bytes(DNSRecord(DNSHeader(id=query_id, rd=1), q=self._question).pack())
        self.answer: _Answer | None = None

    async def ask(self, network: Network, servers: Sequence[str]) -> _Answer:
        errors = []

        async def ask_in_turn(turn: int, server: str) -> None:
            await anyio.sleep(turn * _RESEND_S)
            try:
                answer = await self._over_udp(network, (server, _PORT), len(servers) * _RESEND_S)
                if answer.truncated:
                    answer = await self._over_tcp(network, (server, _PORT))
            except OSError as error:
                errors.append(f"{server}: {error.strerror or error}")
            else:
                self.answer = self.answer or answer
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for turn, server in enumerate(servers):
                tasks.start_soon(ask_in_turn, turn, server)
        self.answer = self.answer or _Answer(error="; ".join(errors))
        return self.answer

    async def _over_udp(self, network: Network, server: Address, resend_s: float) -> _Answer:
        with closing(network.datagrams(server)) as datagrams:
            while True:
                datagrams.send(self._message)
                with anyio.move_on_after(resend_s):
                    while (answer := self._read(await datagrams.receive())) is None:
                        pass
                    return answer

    async def _over_tcp(self, network: Network, server: Address) -> _Answer:
        stream = await network.connect(server)
        try:
            await send_all(stream, len(self._message).to_bytes(2) + self._message)
            data, size = b"", math.inf
            while len(data) < 2 + size:
                if not (more := await stream.receive()):
                    raise OSError("the answer over TCP was cut short")
                data += more
                if len(data) >= 2:
                    size = int.from_bytes(data[:2])
        except BaseException:
            stream.abort()
            raise
        stream.close()
        answer = self._read(data[2:])
        if answer is None or answer.truncated:
            raise OSError("the answer over TCP was malformed")
        return answer

    def _read(self, data: bytes) -> _Answer | None:
        """None unless `data` is a sound answer to this very question."""
        try:
            buffer = DNSBuffer(data)
            header = DNSHeader.parse(buffer)
            if header.id != self._id or not header.qr or header.q != 1:
                return None
            if DNSQuestion.parse(buffer) != self._question:
                return None
            if header.tc:  # its records may stop anywhere, so they are not parsed
                return _Answer(truncated=True)
            if header.rcode != RCODE.NOERROR:
                return _Answer(error=f"the server answered {RCODE.get(header.rcode)}")
            return _Answer(self._addresses(DNSRecord.parse(data)))
        except Exception:  # dnslib raises many types on bad packets, RecursionError among them
            return None

    def _addresses(self, reply: DNSRecord) -> list[IPAddress]:
        name = self._question.qname
        for _ in range(_MOST_ALIASES + 1):
            records = [record for record in reply.rr if record.rname == name and record.rclass == CLASS.IN]
            if found := [record.rdata for record in records if record.rtype == self._question.qtype]:
                return list(dict.fromkeys(ip_address(bytes(rdata.data)) for rdata in found))
            aliases = [record.rdata.label for record in records if record.rtype == QTYPE.CNAME]
            if not aliases:
                break
            name = aliases[0]
        return []
