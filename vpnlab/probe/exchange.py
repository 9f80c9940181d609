"""Send one message to a service over TCP, UDP or ICMP, with or without a proxy, and await its echo."""

import errno
from collections.abc import Callable
from contextlib import ExitStack

import anyio

from vpnlab.base.traffic import DOMAIN, exchange_tag
from vpnlab.peers.network import Datagrams, send_all
from vpnlab.probe.diallers import DIALLERS, Reader, Refused, associate_udp, socks_datagram
from vpnlab.probe.fetch import Way
from vpnlab.probe.openings import opening, with_length
from vpnlab.recording.exchange_events import Exchange, Exchanged, ExchangeOutcome

_RESEND_S = 0.4


class _NoSocket(Exception):
    """The program may not open the socket that the exchange needs."""


class ExchangeAttempt:
    def __init__(self, exchange: Exchange, way: Way, report: Callable[[Exchanged], None]) -> None:
        self._exchange = exchange
        self._service = service = exchange.service
        self._way = way
        self._report = report
        self._scope = anyio.CancelScope()
        self._sockets = ExitStack()
        self._tag = exchange_tag(exchange.id).encode()
        self._message = opening(service.form, self._tag, service.server_name or f"www.{DOMAIN}", service.record_type)

    def abandon(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        outcome: ExchangeOutcome = "abandoned"
        problem = ""
        try:
            with self._sockets, self._scope, anyio.move_on_after(self._exchange.timeout_s) as time_limit:
                await {"tcp": self._over_tcp, "udp": self._over_udp, "ping": self._ping}[self._service.transport]()
                outcome = "complete"
            if time_limit.cancelled_caught:
                outcome = "timeout"
        except Refused as refusal:
            outcome, problem = "refused", str(refusal)
        except _NoSocket as error:
            outcome, problem = "impossible", str(error)
        except OSError as error:
            is_taken = self._service.source_port and error.errno == errno.EADDRINUSE
            outcome, problem = "impossible" if is_taken else "error", error.strerror or str(error)
        self._report(Exchanged(at=anyio.current_time(), id=self._exchange.id, outcome=outcome, error=problem[:200]))

    async def _over_tcp(self) -> None:
        way, service = self._way, self._service
        to = way.proxy or (await way.address_of(service.host), service.port)
        stream = await way.network.connect(to, service.source_port)
        self._sockets.callback(way.hang_up, stream)
        reader = Reader(stream)
        if way.proxy:
            await DIALLERS[way.mode](reader, (service.host, service.port), lambda: None)
        await send_all(stream, with_length(2, self._message) if service.form == "dns" else self._message)
        received = reader.buffer
        while self._tag not in received:
            received = received[-len(self._tag) :] + await reader.receive()

    async def _over_udp(self) -> None:
        way, service = self._way, self._service
        if way.proxy is None:
            to, message = (await way.address_of(service.host), service.port), self._message
        else:
            control = await way.network.connect(way.proxy)  # The association lasts while this connection is open.
            self._sockets.callback(way.hang_up, control)
            to = await associate_udp(Reader(control), way.proxy[0])
            message = socks_datagram((service.host, service.port), self._message)
        await self._send_until_answered(way.network.datagrams(to, service.source_port), message)

    async def _ping(self) -> None:
        try:
            pings = self._way.network.pings(self._service.host)
        except PermissionError as error:
            raise _NoSocket(error.strerror) from error
        await self._send_until_answered(pings, self._message)

    async def _send_until_answered(self, datagrams: Datagrams, message: bytes) -> None:
        self._sockets.callback(datagrams.close)
        # A DNS server does not echo the query, so its answer need only hold the tag. Others echo the whole message.
        expected = self._tag if self._service.form == "dns" else self._message
        while True:
            datagrams.send(message)
            with anyio.move_on_after(_RESEND_S):
                while expected not in await datagrams.receive():
                    pass
                return
