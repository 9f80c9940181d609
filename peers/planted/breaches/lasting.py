"""These defects show only with a second peer, after a pause, or in an old tunnel. "It" is the defective client."""

from typing import Any

from vpnlab.peers.network import Address
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard import Action, Deliver, Dropped
from vpnlab.peers.wireguard.keypair import Keypair
from vpnlab.peers.wireguard.noise import ReceivedInitiation
from vpnlab.peers.wireguard.peer import Peer
from vpnlab.peers.wireguard.timers import KEEPALIVE_TIMEOUT, NEVER, REJECT_AFTER_TIME, REKEY_TIMEOUT, Timers


class SharesPresharedKey(ClientDevice):
    """It uses the first peer's preshared key for all peers."""

    def add_peer(self, public_key: bytes, **settings: Any) -> None:
        if first := next(iter(self._peers.values()), None):
            settings["preshared_key"] = first._preshared_key
        super().add_peer(public_key, **settings)


class HearsAnyPeer(ClientDevice):
    """It takes data from one peer for a sign of life from all."""

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        for each in self._peers.values():
            each.timers.unanswered_at = NEVER
        return super()._admit(packet, peer)


class SharesKeepaliveTimer(ClientDevice):
    """A packet for one peer puts off the persistent keepalives of all."""

    def send_packet(self, packet: bytes, now: float) -> list[Action]:
        for peer in self._peers.values():
            peer.timers.persistent_at = now + peer.timers._persistent_s
        return super().send_packet(packet, now)


class CountsFromLastHeard(Timers):
    """It counts the silence from the last message that it heard, and not from the data that it sent."""

    _heard_at = NEVER

    def received(self, now: float, is_data: bool) -> None:
        super().received(now, is_data)
        self._heard_at = now

    def sent(self, now: float, is_data: bool) -> None:
        super().sent(now, is_data)
        if is_data:
            self.unanswered_at = max(now + 0.25, self._heard_at + KEEPALIVE_TIMEOUT + REKEY_TIMEOUT)


class RekeysOnce(Peer):
    """It notes that it has begun a rekey because of a session's age, and never clears that note."""

    _has_rekeyed = False

    def send(self, packet: bytes, now: float) -> list[Action]:
        if keypair := self._current:
            if self._has_rekeyed:
                keypair.rekey_on_send_at = NEVER
            self._has_rekeyed |= now >= keypair.rekey_on_send_at
        return super().send(packet, now)


class ForgetsTimestampWithKeys(Peer):
    """It forgets a peer's greatest timestamp when the keys expire."""

    def receive_initiation(self, initiation: ReceivedInitiation, source: Address, now: float) -> list[Action]:
        if self._current and now >= self._current.expires_at and not self._next:
            self._last_timestamp = b""
        return super().receive_initiation(initiation, source, now)


class InitiatesAtFirstEndpoint(Peer):
    """Only its data follows a peer that has moved."""

    _first: Address | None = None

    def receive_response(self, message: bytes, index: int, source: Address, now: float) -> list[Action]:
        actions = super().receive_response(message, index, source, now)
        self._first = self._first or source
        return actions

    def _send_initiation(self, now: float) -> list[Action]:
        moved, self.endpoint = self.endpoint, self._first or self.endpoint
        actions = super()._send_initiation(now)
        self.endpoint = moved
        return actions


class WantsKeepaliveAnswered(Peer):
    """It takes its own keepalive for data, and starts a handshake when no answer comes."""

    def handle_timer(self, now: float) -> list[Action]:
        is_due = now >= self.timers.keepalive_at
        actions = super().handle_timer(now)
        if is_due:
            self.timers.sent(now, True)
        return actions


class AgesKeysFromConfirmation(Peer):
    """It counts a session's age from its confirmation."""

    def _open(self, keypair: Keypair, message: bytes, counter: int, now: float) -> bytes:
        if keypair is self._next:
            keypair.expires_at = now + REJECT_AFTER_TIME
        return super()._open(keypair, message, counter, now)


class KeepaliveNeedsSession(Peer):
    """It skips a keepalive for which it has no keys, and only data starts a handshake."""

    def send(self, packet: bytes, now: float) -> list[Action]:
        has_keys = self._current and now < self._current.expires_at
        return super().send(packet, now) if packet or has_keys else []


class KeepaliveEndsWithRetries(Peer):
    """When it gives up a handshake, it stops all its timers, also that of the persistent keepalive."""

    def handle_timer(self, now: float) -> list[Action]:
        if now >= self.timers.give_up_at:
            self.timers.persistent_at = NEVER
        return super().handle_timer(now)


class RefusesPastTimestamps(Peer):
    """It takes an initiation for a replay if its timestamp is over a day behind its own clock."""

    def receive_initiation(self, initiation: ReceivedInitiation, source: Address, now: float) -> list[Action]:
        if int.from_bytes(initiation.timestamp[:8]) < int.from_bytes(self._local.timestamp(now)[:8]) - 86_400:
            return []
        return super().receive_initiation(initiation, source, now)


class HasOneExpiryTimer(Peer):
    """One timer ends all of a peer's keys, and each new session starts it again."""

    def _complete_handshake(self, now: float) -> list[Action]:
        if self._current and self._previous and now < self._previous.expires_at:
            self._previous.expires_at = self._current.expires_at
        return super()._complete_handshake(now)


class RekeysBeforeItDecrypts(Peer):
    """It looks at a session's age before it has checked the tag."""

    def _open(self, keypair: Keypair, message: bytes, counter: int, now: float) -> bytes:
        if now >= keypair.rekey_on_receive_at and keypair is self._current:
            self.timers.want_handshake(now, False)
        return super()._open(keypair, message, counter, now)


BY_ROW: dict[str, type] = {
    "previous-keys-expire": HasOneExpiryTimer,
    "silent-with-old-keys": RekeysBeforeItDecrypts,
    "past-timestamp": RefusesPastTimestamps,
    "keepalive-outlasts-retries": KeepaliveEndsWithRetries,
    "keepalive-outlasts-keys": KeepaliveNeedsSession,
    "rekeys-at-new-endpoint": InitiatesAtFirstEndpoint,
    "silent-after-keepalive": WantsKeepaliveAnswered,
    "unconfirmed-keys-expire": AgesKeysFromConfirmation,
    "preshared-key-per-peer": SharesPresharedKey,
    "timers-per-peer": HearsAnyPeer,
    "persistent-keepalive-per-peer": SharesKeepaliveTimer,
    "timers-after-pause": CountsFromLastHeard,
    "rekeys-again": RekeysOnce,
    "timestamp-outlasts-keys": ForgetsTimestampWithKeys,
}
