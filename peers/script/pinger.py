"""The middle layer of the scripted peer works inside a session. It waits, pings, and makes the program send."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import TypeVar

import anyio
from dpkt.tcp import TH_RST

from vpnlab.peers.config import PeerConfig
from vpnlab.peers.script.echoes import ConnectionEcho, Echo, PingEcho, SynEcho, UdpEcho, token_of
from vpnlab.peers.script.events import ProtocolEvent
from vpnlab.peers.script.implementation import PROGRAM_PORT, Implementation
from vpnlab.peers.script.measures import Measures
from vpnlab.peers.script.packets import reset_for, tcp_packet
from vpnlab.peers.script.wire import HOME, Message, Session, Wire
from vpnlab.peers.script.witness import Witness
from vpnlab.peers.server.peer import PeerKeys
from vpnlab.peers.tunnel.changes import Changes

PATIENCE_S = 3.0
"""A script waits this long for something that should happen at once."""
SETTLE_S = 0.15
"""A script pauses this long after a bad message. It also keeps initiations under the usual rate limits."""
TRIES = 4
TRY_S = 1.0
"""A script tries a control this many times, and waits this long after each try."""
_HEARD_S = 5.0

T = TypeVar("T")


@dataclass(eq=False)
class Ping:
    """A ping is a packet that gets an answer if it is delivered. `data` is the transport message that carries it."""

    number: int
    echo: Echo
    packet: bytes
    data: bytes
    answers: list[Message] = field(default_factory=list)


@dataclass
class Pings:
    """The state of pings that all scripted peers of one world share."""

    implementation: Implementation
    emit: Callable[[ProtocolEvent], None]
    changes: Changes = field(default_factory=Changes)
    pings: list[Ping] = field(default_factory=list)
    echo: Echo | None = None
    """The best kind of ping that the implementation has answered."""

    @property
    def holds_connection(self) -> bool:
        """Whether the program keeps a connection open. Some stacks, such as onetun's, answer a SYN only then."""
        return self.implementation.sends == "connections" and isinstance(self.echo, ConnectionEcho | SynEcho)


class Pinger(Wire, Measures):
    def __init__(self, stage: Pings, keys: PeerKeys, config: PeerConfig, random: Random, witness: Witness) -> None:
        super().__init__(keys, random, witness, stage.changes)
        self.implementation = stage.implementation
        self.address = stage.implementation.listens_at
        self.config = config
        """The section of the implementation's config that describes this peer."""
        self.silent = False
        """While this is set, the peer does not even reset the TCP connections that reach it."""
        self.current: Session | None = None
        """A session that has carried a ping since the implementation last started."""
        self._stage = stage
        self._asked_at = 0.0
        self._ping_lag_s = self._handshake_lag_s = 0.0
        """How long the implementation took to answer the latest ping, and the latest initiation."""
        self._emit = stage.emit
        self._payloads = count(1)
        self._connection = ConnectionEcho()

    @property
    def echo(self) -> Echo:
        """Return the kind of ping in use. If that is a connection, each peer has its own."""
        echo = self._stage.echo or UdpEcho()
        return self._connection if isinstance(echo, ConnectionEcho) else echo

    def host(self, family: int = 4) -> str:
        """Return an address inside the tunnel that belongs to this peer."""
        addresses = self.implementation.config.addresses
        own = {address.ip for address in addresses}
        ranges = (each for each in self.config.allowed_ips if each.version == family)
        # The first addresses of a default route are not those of hosts.
        subnets = [address.network for address in addresses]
        networks = (network for each in ranges for network in ([each] if each.prefixlen else subnets))
        hosts = (host for network in networks if network.version == family for host in network.hosts())
        found = next((host for host in hosts if host not in own and not host.is_loopback), None)
        return str(found) if found else self.cannot_apply(f"the config gives the peer no IPv{family} address")

    def their_host(self, family: int = 4) -> str:
        """Return the implementation's address inside the tunnel."""
        found = [address.ip for address in self.implementation.config.addresses if address.version == family]
        return str(found[0]) if found else self.cannot_apply(f"the config has no IPv{family} address")

    # Waiting

    def now(self) -> float:
        return anyio.current_time()

    async def pause(self, seconds: float = SETTLE_S) -> None:
        await anyio.sleep(seconds)

    async def settle(self) -> None:
        """Give the implementation time to deal with a message that has no answer. A slow one gets longer."""
        await self.pause(SETTLE_S + 2 * max(self._ping_lag_s, self._handshake_lag_s))

    async def until(self, found: Callable[[], T], within_s: float = PATIENCE_S) -> T:
        """Wait until `found` returns something true or the time is up, and return what it then returns."""
        if not await self._changes.until(found, within_s):
            await anyio.sleep(0.01)  # After a stall, the timeout can fire before waiting datagrams are read.
        return found()

    async def next_message(
        self, fits: Callable[[Message], object], *, since: float, within_s: float = PATIENCE_S
    ) -> Message | None:
        return await self.until(lambda: next(filter(fits, self.since(since)), None), within_s)

    async def idle_until(self, session: Session, age_s: float, port: int = HOME) -> None:
        """Acknowledge all data so far with a keepalive, and send nothing more until the session has this age."""
        # A sender may start its timer just after it has sent, so a keepalive that came at once would not stop it.
        await self.pause(TRY_S)
        self.send(session.seal(), port)
        await self.pause(max(0, age_s - session.age_s))

    # Pings

    def ping(
        self,
        session: Session,
        *,
        counter: int | None = None,
        source: str | None = None,
        size_bytes: int = 0,
        echo: Echo | None = None,
    ) -> Ping:
        """Build a ping without sending it."""
        source, echo, number = source or self.host(), echo or self.echo, len(self._stage.pings) + 1
        packet = echo.question(number, source, self.their_host(6 if ":" in source else 4), size_bytes)
        self._stage.pings.append(ping := Ping(number, echo, packet, session.seal(packet, counter=counter)))
        return ping

    def mute_packet(self, size_bytes: int = 40) -> bytes:
        """Build a packet that gets no answer from any network stack, which is a TCP reset."""
        ends = (self.host(), PROGRAM_PORT), (self.their_host(), PROGRAM_PORT)
        return tcp_packet(*ends, TH_RST, 0, data=bytes(size_bytes - 40))

    def deliveries(self, ping: Ping) -> list[object]:
        """Return one item for each time that the ping was delivered."""
        echoed = [payload for payload in self.implementation.echoed if token_of(ping.number) in payload]
        return [*echoed] if len(echoed) > len(ping.answers) else [*ping.answers]

    async def ask(self, ping: Ping, port: int = HOME, within_s: float = PATIENCE_S) -> Message | None:
        """Send a ping and return its answer."""
        since = self._asked_at = self.now()
        self.send(ping.data, port)
        if answer := await self.until(lambda: next(iter(ping.answers), None), within_s):
            self._ping_lag_s = max(0, answer.at - since)
        return answer

    async def works(self, session: Session) -> Message | None:
        """Ping in a session, a few times if need be, and return the first answer that comes back in that session."""
        if self._stage.echo is None:
            await self._choose_echo(session)
        if self._stage.holds_connection and not self._connection.is_open:
            await self._open_connection()
        for _ in range(TRIES):
            if answer := await self.ask(self.ping(session), within_s=TRY_S):
                if answer.session is not session:
                    return None
                self.current = session
                return answer
        return None

    async def confirm(self, session: Session) -> Message:
        """Run the usual control: a valid ping must be answered in this session."""
        answer = await self.works(session)
        self.control("an answer to a valid ping", answer)
        assert answer is not None
        return answer

    async def stay_heard(self) -> None:
        """Ping if the last ping was long ago, so that a long row does not set off a handshake by its silence."""
        if self.current and self.now() - self._asked_at > _HEARD_S:
            await self.works(self.current)

    async def _choose_echo(self, session: Session) -> None:
        echoes: list[Echo] = [UdpEcho(), PingEcho(), SynEcho()]
        if self.implementation.listens_at and self.implementation.sends == "answers":
            echoes.insert(0, UdpEcho(self.implementation.listens_at[0]))
        pings = [self.ping(session, echo=echo) for echo in echoes]
        for ping in pings:
            self.send(ping.data)
        if await self.until(lambda: any(ping.answers for ping in pings), 2 * TRY_S):
            await self.until(lambda: pings[0].answers, 2 * SETTLE_S)
            self._stage.echo = next(ping.echo for ping in pings if ping.answers)
        elif self.implementation.sends == "connections":
            self._stage.echo = self._connection
            await self._open_connection()
            if not self._connection.is_open:
                self._stage.echo = None
            elif await self.ask(syn := self.ping(session, echo=SynEcho()), within_s=TRY_S):
                self._stage.echo = syn.echo

    async def _open_connection(self) -> None:
        self._connection = echo = ConnectionEcho()
        for _ in range(TRIES):
            self.make_send()
            if await self.until(lambda: echo.is_open, TRY_S):
                return

    # Making the implementation send

    def make_send(self, host: str | None = None) -> bytes:
        """Make the program send something to `host`, and return the payload if that is a datagram."""
        payload = f"vpnlab-program-{next(self._payloads):06};".encode()
        self.implementation.send(host or self.host(), payload)
        return payload

    async def next_data(self, host: str | None = None) -> Message | None:
        """Make the program send, and return the message that carries its packet."""
        since, host = self.now(), host or self.host()
        for _ in range(TRIES):
            self.make_send(host)
            if found := await self.next_message(
                lambda m: m.inner and m.inner.destination == host, since=since, within_s=TRY_S
            ):
                return found
        return None

    def _on_message(self, message: Message) -> None:
        self.address = self.implementation.listens_at or message.source
        packet, session = message.inner, message.session
        if packet is None or session is None:
            return
        for ping in self._stage.pings:
            if ping.echo.is_answer(ping.number, packet):
                ping.answers.append(message)
        if packet.tcp is not None and not self.silent:
            # Left unanswered, the program's connections would keep sending, and disturb the rows that listen.
            reply = self._connection.serve(packet, packet.tcp) if self._stage.holds_connection else None
            if reply is None and not packet.tcp.flags & TH_RST:
                reply = reset_for(packet, packet.tcp)
            if reply and self.address:
                self.ports[message.port].send_to(session.seal(reply), self.address)
