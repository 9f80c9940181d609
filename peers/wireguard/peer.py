"""A device keeps a handshake, sessions, timers and a queue of packets for each peer.

A peer has up to three sessions (whitepaper 6.3). Packets go out under `current`. `previous` still decrypts what
was in flight. A responder's new session is `next` until the initiator has used it, which confirms the keys.
"""

from collections import deque
from random import Random
from typing import Protocol

from vpnlab.peers.network import Address
from vpnlab.peers.wireguard.actions import Action, Dropped, GaveUp, HandshakeCompleted, HandshakeStarted, Send
from vpnlab.peers.wireguard.cookies import MacWriter
from vpnlab.peers.wireguard.keypair import Keypair
from vpnlab.peers.wireguard.messages import Rejected, tai64n
from vpnlab.peers.wireguard.noise import (
    KEY_BYTES,
    PrivateKey,
    ReceivedInitiation,
    SentInitiation,
    SessionKeys,
    static_key,
)
from vpnlab.peers.wireguard.timers import NEVER, REJECT_AFTER_MESSAGES, REKEY_AFTER_MESSAGES, Timers

MOST_STAGED = 128

_KEEPALIVE = b""
_NO_ENDPOINT = Dropped("the peer has no endpoint")


class Observer(Protocol):
    """An observer is shown what a device receives, before the device decides whether to accept it."""

    def saw_transport(self, keypair: Keypair, message: bytes, counter: int, plaintext: bytes, now: float) -> None:
        """Observe a transport message that has decrypted."""

    def saw_other(self, data: bytes, now: float) -> None:
        """Observe a datagram that is not a transport message."""

    def gave_cookie(self) -> None: ...


class Local:
    """The state that all peers of one device share."""

    def __init__(self, private_key: bytes, random: Random, epoch_s: float, observer: Observer | None = None) -> None:
        self.observer = observer
        self.static = static_key(private_key)
        self.random = random
        self.indexes: dict[int, Peer] = {}
        self._epoch_ns = round(epoch_s * 1e9)
        self._last_ns = -1

    def ephemeral(self) -> PrivateKey:
        return PrivateKey(self.random.randbytes(KEY_BYTES))

    def free_index(self) -> int:
        index = self.random.getrandbits(32)
        while index in self.indexes:
            index = (index + 1) % 2**32
        return index

    def timestamp(self, now: float) -> bytes:
        # If this were rounded, a second device with the same key that started just after would look like a replay.
        self._last_ns = max(self._last_ns + 1, self._epoch_ns + round(now * 1e9))
        return tai64n(self._last_ns)


class Peer:
    keypair_class = Keypair
    timers_class = Timers
    writer_class = MacWriter

    def __init__(
        self,
        local: Local,
        public_key: bytes,
        preshared_key: bytes,
        endpoint: Address | None,
        keepalive_s: int | None,
    ) -> None:
        self.public_key = public_key
        self.endpoint = endpoint
        self.macs = self.writer_class(public_key)
        self.timers = self.timers_class(local.random, keepalive_s)
        self._local = local
        self._preshared_key = preshared_key
        self._last_timestamp = b""
        self._initiation: SentInitiation | None = None
        self._previous: Keypair | None = None
        self._current: Keypair | None = None
        self._next: Keypair | None = None
        self._indexes: list[int] = []
        self._staged: deque[bytes] = deque()

    def send(self, packet: bytes, now: float) -> list[Action]:
        """Send a padded packet, or keep it until there is a session."""
        keypair, endpoint = self._current, self.endpoint
        if endpoint is None:
            return [_NO_ENDPOINT]
        is_data = packet != _KEEPALIVE
        if keypair is None or now >= keypair.expires_at or keypair.sent >= REJECT_AFTER_MESSAGES:
            return self._stage(packet) + self._want_handshake(now, for_data=is_data)
        actions: list[Action] = [Send(keypair.seal(packet), endpoint)]
        self.timers.sent(now, is_data)
        if now >= keypair.rekey_on_send_at or keypair.sent >= REKEY_AFTER_MESSAGES:
            actions += self._want_handshake(now, for_data=is_data)
        return actions

    def receive_transport(
        self, message: bytes, index: int, counter: int, source: Address, now: float
    ) -> tuple[bytes, list[Action]]:
        """Return the decrypted packet, still padded, and the actions that its arrival causes."""
        for keypair in (self._current, self._previous, self._next):
            if keypair is not None and keypair.index == index:
                break
        else:
            raise Rejected("a transport message for no session")
        packet = self._open(keypair, message, counter, now)
        self.endpoint = source
        self.timers.received(now, packet != _KEEPALIVE)
        if keypair is self._next:
            self._previous, self._current, self._next = self._current, keypair, None
            return packet, self._complete_handshake(now)
        if now >= keypair.rekey_on_receive_at and keypair is self._current:
            return packet, self._want_handshake(now)
        return packet, []

    def initiate(self, now: float) -> list[Action]:
        self.timers.start_round(now)
        return self._send_initiation(now)

    def receive_initiation(self, initiation: ReceivedInitiation, source: Address, now: float) -> list[Action]:
        if initiation.timestamp <= self._last_timestamp:
            raise Rejected("a replayed initiation")
        response, keys = initiation.respond(
            self._preshared_key, ephemeral=self._local.ephemeral(), index=self._local.free_index()
        )
        self._last_timestamp = initiation.timestamp
        self.endpoint = source
        self._previous, self._next = None, self.keypair_class(keys, now)
        self._update_indexes()
        self.timers.received(now, False)
        self.timers.session_derived(now)
        self.timers.handshake_sent(now)
        return [Send(self.macs.add_macs(response, now), source)]

    def receive_response(self, message: bytes, index: int, source: Address, now: float) -> list[Action]:
        if self._initiation is None or self._initiation.index != index:
            raise Rejected("a response to no initiation")
        keypair = self.keypair_class(self._initiation.finish(message, self._preshared_key), now)
        self.endpoint = source
        # When both sides initiated at once, the other is about to send under our `next`.
        self._previous, self._current, self._next = self._next or self._current, keypair, None
        self._initiation = None
        self.timers.received(now, False)
        self.timers.session_derived(now)
        if not self._staged:
            self._staged.append(_KEEPALIVE)  # the responder cannot send until it has heard from us
        return self._complete_handshake(now)

    def handle_timer(self, now: float) -> list[Action]:
        timers = self.timers
        actions: list[Action] = []
        if now >= timers.zero_at:
            timers.zero_at = NEVER
            self._previous = self._current = self._next = None
            if timers.give_up_at == NEVER:
                self._initiation = None
            self._update_indexes()
        if now >= timers.give_up_at:
            timers.end_round()
            self._initiation = None
            self._staged.clear()
            self._update_indexes()
            actions.append(GaveUp(self.public_key))
        if now >= timers.unanswered_at:
            timers.unanswered_at = NEVER
            timers.want_handshake(now, False)
        if now >= min(timers.keepalive_at, timers.persistent_at):
            timers.sent(now, False)  # moves both deadlines on, even if there is no session to send under
            actions += self.send(_KEEPALIVE, now)
        if now >= timers.initiate_at:
            actions += self._send_initiation(now)
        return actions

    def replace_session(self) -> None:
        """Act as if another device with the peer's key had just shaken hands. Packets then go out under keys that the
        peer lacks, while what the peer sends in its old session still decrypts."""
        if self._current is None:
            return
        local = self._local
        keys = SessionKeys(
            send=local.random.randbytes(KEY_BYTES),
            receive=local.random.randbytes(KEY_BYTES),
            local_index=local.free_index(),
            remote_index=local.random.getrandbits(32),
            is_initiator=False,
        )
        self._previous, self._current, self._next = self._current, Keypair(keys, self._current.created_at), None
        self._update_indexes()

    def forget(self) -> None:
        self._initiation = self._previous = self._current = self._next = None
        self._update_indexes()

    def _open(self, keypair: Keypair, message: bytes, counter: int, now: float) -> bytes:
        packet = keypair.decrypt(message, counter)
        if observer := self._local.observer:
            observer.saw_transport(keypair, message, counter, packet, now)
        keypair.admit(counter, now)
        return packet

    def _stage(self, packet: bytes) -> list[Action]:
        if packet != _KEEPALIVE:
            self._staged.append(packet)
        if len(self._staged) <= MOST_STAGED:
            return []
        self._staged.popleft()
        return [Dropped("too many packets wait for a handshake")]

    def _want_handshake(self, now: float, *, for_data: bool = False) -> list[Action]:
        self.timers.want_handshake(now, for_data)
        return self._send_initiation(now) if now >= self.timers.initiate_at else []

    def _send_initiation(self, now: float) -> list[Action]:
        self.timers.initiation_sent(now)
        if self.endpoint is None:
            return [_NO_ENDPOINT]
        local = self._local
        try:
            self._initiation = SentInitiation(
                local.static,
                self.public_key,
                ephemeral=local.ephemeral(),
                index=local.free_index(),
                timestamp=local.timestamp(now),
            )
        except Rejected as reason:
            return [Dropped(str(reason))]
        self._update_indexes()
        return [
            HandshakeStarted(self.public_key, self.timers.attempt),
            Send(self.macs.add_macs(self._initiation.message, now), self.endpoint),
        ]

    def _complete_handshake(self, now: float) -> list[Action]:
        self.timers.end_round()
        self._update_indexes()
        actions: list[Action] = [HandshakeCompleted(self.public_key)]
        staged, self._staged = self._staged, deque()
        for packet in staged:
            actions += self.send(packet, now)
        return actions

    def _update_indexes(self) -> None:
        for index in self._indexes:
            del self._local.indexes[index]
        holders = (self._initiation, self._previous, self._current, self._next)
        self._indexes = [holder.index for holder in holders if holder is not None]
        self._local.indexes.update(dict.fromkeys(self._indexes, self))
