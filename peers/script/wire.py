"""The lowest layer of the scripted peer. It builds messages, sends them, and decrypts what comes back.

It is made of the same Noise, cookie and keypair code as the lab's ordinary peer. Unlike that peer, it has no timers and
answers nothing by itself, so a script decides every message.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random

import anyio

from vpnlab.peers.network import Address
from vpnlab.peers.script.implementation import Arrival, UdpPort
from vpnlab.peers.script.packets import Inner, padded, read_inner
from vpnlab.peers.script.witness import Witness
from vpnlab.peers.server.peer import PeerKeys
from vpnlab.peers.tunnel.changes import Changes
from vpnlab.peers.wireguard.cookies import MacChecker, MacWriter
from vpnlab.peers.wireguard.keypair import Keypair
from vpnlab.peers.wireguard.messages import (
    COOKIE_REPLY_TYPE,
    INITIATION_TYPE,
    MAC_BYTES,
    RESPONSE_TYPE,
    TRANSPORT,
    TRANSPORT_TYPE,
    Rejected,
    type_of,
)
from vpnlab.peers.wireguard.noise import KEY_BYTES, PrivateKey, ReceivedInitiation, SentInitiation, SessionKeys
from vpnlab.peers.wireguard.peer import Local

HOME, OTHER_PORT, OTHER_ADDRESS = range(3)
"""The peer has three sockets: the endpoint that the config names, and two that each differ from it in one part."""
AWAY = {OTHER_PORT: "another port", OTHER_ADDRESS: "another address"}

_EPOCH_S = 4e9
"""An offset that makes the script's timestamps later than any that the ordinary peer has sent."""
_COOKIE_OWNER = ("script", 0)


class LowOrderKey(PrivateKey):
    """A key whose public point has order 4, so that every shared secret is zero although the key is not."""

    def __init__(self) -> None:
        self.public = (1).to_bytes(KEY_BYTES, "little")

    def exchange(self, public: bytes) -> bytes:
        return bytes(KEY_BYTES)


class BadStaticTag(SentInitiation):
    """An initiation in which only the static key's tag is wrong.

    Flipping a bit in a finished message would spoil the timestamp's tag too.
    """

    def _seal_static(self) -> bytes:
        sealed = flip(replace(self._transcript).seal(self._static.public), -1)
        self._transcript.mix_hash(sealed)
        return sealed


class Session:
    """A session has the keys of one handshake. `handshake` is the message that the lab contributed to it."""

    def __init__(self, keys: SessionKeys, handshake: bytes) -> None:
        self.keypair = Keypair(keys, anyio.current_time())
        self.handshake = handshake
        self.next_counter = 0
        self.received: list[Message] = []

    @property
    def age_s(self) -> float:
        return anyio.current_time() - self.keypair.created_at

    def seal(self, plaintext: bytes = b"", *, counter: int | None = None, pad: bool = True) -> bytes:
        """Build a transport message with padding. A given `counter` does not change `next_counter`."""
        if counter is None:
            counter, self.next_counter = self.next_counter, self.next_counter + 1
        self.keypair.sent = counter
        return self.keypair.seal(padded(plaintext) if pad else plaintext)


@dataclass(eq=False)
class Message:
    """A datagram that the implementation sent to the socket `port`."""

    at: float
    data: bytes
    source: Address
    tos: int
    port: int
    type: int | None
    """The message's type, or None if the datagram is not a well-formed message."""
    replies_to: "Initiation | None" = None
    """The lab's initiation whose index a response or a cookie reply names."""
    session: Session | None = None
    """The session of a transport message that decrypts. Only such a message has this field and those below."""
    counter: int = 0
    plaintext: bytes = b""
    inner: Inner | None = None

    @property
    def is_handshake(self) -> bool:
        return self.type in (INITIATION_TYPE, RESPONSE_TYPE)

    @property
    def is_keepalive(self) -> bool:
        return self.session is not None and not self.plaintext

    @property
    def has_mac2(self) -> bool:
        return any(self.data[-MAC_BYTES:])


@dataclass(eq=False)
class Initiation:
    """An initiation that the lab has built. `replies` collects the responses and cookie replies that name its index."""

    data: bytes
    noise: SentInitiation
    timestamp: bytes
    replies: list[Message] = field(default_factory=list)


def flip(data: bytes, position: int) -> bytes:
    """Return a copy with one bit changed in the byte at `position`, which may count from the end."""
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


class Wire:
    def __init__(self, keys: PeerKeys, random: Random, witness: Witness, changes: Changes) -> None:
        self.random = random
        self.preshared_key = keys.preshared_key or bytes(KEY_BYTES)
        self.address: Address | None = None
        """The address at which the implementation is reached."""
        self.ports: list[UdpPort] = []
        self.received: list[Message] = []
        self.unanswered: list[Message] = []
        """The implementation's initiations since the script last replied to one."""
        self.last_sent = b""
        self.macs = MacWriter(keys.client_key)
        self._their_key = keys.client_key
        self._local = Local(keys.private_key, random, _EPOCH_S)
        self._checker = MacChecker(self._local.static.public, random)
        self._witness = witness
        self._changes = changes
        self._sessions: dict[int, Session] = {}
        self._initiations: dict[int, Initiation] = {}

    def send(self, data: bytes, port: int = HOME) -> None:
        """Send any bytes to the implementation."""
        if self.address is not None:
            self.last_sent = data
            self.ports[port].send_to(data, self.address)

    def since(self, at: float) -> list[Message]:
        """Return what the implementation has sent from that time on."""
        return [message for message in self.received if message.at >= at]

    # Building messages

    def timestamp(self) -> bytes:
        return self._local.timestamp(anyio.current_time())

    def initiation(
        self,
        *,
        static: PrivateKey | None = None,
        ephemeral: PrivateKey | None = None,
        timestamp: bytes | None = None,
        kind: type[SentInitiation] = SentInitiation,
    ) -> Initiation:
        """Build an initiation, which is valid unless an argument says otherwise."""
        timestamp = timestamp or self.timestamp()
        noise = kind(
            static or self._local.static,
            self._their_key,
            ephemeral=ephemeral or self._local.ephemeral(),
            index=self.random.getrandbits(32),
            timestamp=timestamp,
        )
        data = self.macs.add_macs(noise.message, anyio.current_time())
        initiation = self._initiations[noise.index] = Initiation(data, noise, timestamp)
        return initiation

    def accept(self, initiation: Initiation, response: Message) -> Session | None:
        """Return the session that a response makes, or None if it does not verify."""
        if response.type == RESPONSE_TYPE and self._checker.has_mac1(response.data):
            with suppress(Rejected):
                return self._add(initiation.noise.finish(response.data, self.preshared_key), initiation.data)
        return None

    def response(
        self, initiation: Message, *, ephemeral: PrivateKey | None = None, preshared_key: bytes | None = None
    ) -> Session:
        """Build a response, and return its session. The message itself is the session's `handshake`."""
        self.unanswered.clear()
        body, keys = ReceivedInitiation(self._local.static, initiation.data).respond(
            preshared_key or self.preshared_key,
            ephemeral=ephemeral or self._local.ephemeral(),
            index=self.random.getrandbits(32),
        )
        return self._add(keys, self.macs.add_macs(body, anyio.current_time()))

    def with_mac1(self, message: bytes) -> bytes:
        """Give a handshake message that the script has changed a right mac1 again."""
        return MacWriter(self._their_key).add_macs(message[: -2 * MAC_BYTES], anyio.current_time())

    def with_cookie(self, message: bytes, reply: Message) -> bytes | None:
        """If `reply` is a valid cookie reply to a message with a right mac1, return the message with its mac2."""
        macs, body, now = MacWriter(self._their_key), message[: -2 * MAC_BYTES], anyio.current_time()
        macs.add_macs(body, now)
        if reply.type == COOKIE_REPLY_TYPE:
            with suppress(Rejected):
                macs.take_cookie(reply.data, now)
                return macs.add_macs(body, now)
        return None

    def cookie_reply(self, message: Message, *, bound_to: bytes | None = None) -> bytes:
        """Build a cookie reply to a handshake message. `bound_to` binds it to the mac1 of other bytes."""
        self.unanswered.clear()
        self._witness.gave_cookie()
        sender = int.from_bytes(message.data[4:8], "little")
        return self._checker.cookie_reply(bound_to or message.data, sender, _COOKIE_OWNER, anyio.current_time())

    def change_cookie(self) -> Callable[[Message], bool]:
        """Make the following cookie replies carry a new cookie. Return a test for a mac2 from the former one."""
        former, self._checker = self._checker, MacChecker(self._local.static.public, self.random)
        return lambda message: former.has_mac2(message.data, _COOKIE_OWNER, anyio.current_time())

    def forget_cookie(self) -> None:
        """Stop using the cookie that the implementation gave."""
        self.macs = MacWriter(self._their_key)

    def has_our_cookie(self, message: Message) -> bool:
        """Return whether a handshake message has the mac2 that follows from the script's cookie."""
        return self._checker.has_mac2(message.data, _COOKIE_OWNER, anyio.current_time())

    def _add(self, keys: SessionKeys, handshake: bytes) -> Session:
        session = self._sessions[keys.local_index] = Session(keys, handshake)
        for message in self.received:  # data can arrive together with a response, before the script has read that
            if message.type == TRANSPORT_TYPE and message.session is None:
                self._decrypt(message)
        return session

    # Receiving

    def take(self, port: int, arrival: Arrival) -> None:
        """Handle a datagram. The world calls this for each one that arrives."""
        data = arrival.data
        message = Message(arrival.at, data, arrival.source, arrival.tos, port, type_of(data))
        self.received.append(message)
        if message.type == TRANSPORT_TYPE:
            self._decrypt(message)
        else:
            self._witness.saw_other(data, arrival.at)
        if message.type == INITIATION_TYPE:
            with suppress(Rejected):
                ReceivedInitiation(self._local.static, data)
                self.unanswered.append(message)
        elif message.type in (RESPONSE_TYPE, COOKIE_REPLY_TYPE):
            receiver = data[8:12] if message.type == RESPONSE_TYPE else data[4:8]
            if initiation := self._initiations.get(int.from_bytes(receiver, "little")):
                initiation.replies.append(message)
                message.replies_to = initiation
        self._on_message(message)
        self._changes.notify()

    def _decrypt(self, message: Message) -> None:
        _, index, counter = TRANSPORT.unpack_from(message.data)
        if session := self._sessions.get(index):
            with suppress(Rejected):
                plaintext = session.keypair.decrypt(message.data, counter)
                message.session, message.counter, message.plaintext = session, counter, plaintext
                message.inner = read_inner(plaintext)
                session.received.append(message)
                self._witness.saw_transport(session.keypair, message.data, counter, plaintext, message.at)

    def _on_message(self, message: Message) -> None:
        self.address = message.source
