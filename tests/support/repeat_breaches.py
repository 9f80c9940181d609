"""These defects show only when a message is repeated or late, or when a check is almost right."""

from unittest.mock import patch

from vpnlab.peers.planted.breaches.handshakes import AcceptsLowOrderKeys
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard.messages import INITIATION_TYPE, Rejected
from vpnlab.peers.wireguard.peer import Peer
from vpnlab.peers.wireguard.timers import NEVER, REJECT_AFTER_TIME, Timers


class CountsTagAsPlaintext(ClientDevice):
    """It compares the inner length with the size of the ciphertext."""

    def _admit(self, packet, peer):
        return super()._admit(packet + bytes(16), peer)


class AnyOtherTypeIsData(ClientDevice):
    def receive_datagram(self, data, source, now):
        is_other = data and data[0] not in (1, 2, 3)
        return super().receive_datagram(b"\4" + data[1:] if is_other else data, source, now)


class RefusesOnlyTheZeroKey(ClientDevice):
    """It looks for zeros in the public key, and not in the shared secret."""

    local_class = AcceptsLowOrderKeys

    def _receive_handshake(self, data, kind, *more):
        if not any(data[8:40] if kind == INITIATION_TYPE else data[12:44]):
            raise Rejected("a key of zeros")
        return super()._receive_handshake(data, kind, *more)


class KeepsHandshakeUntilData(Peer):
    """Until data comes in the session, a copy of the response makes the same keys again."""

    def receive_response(self, *given):
        initiation = self._initiation
        actions = super().receive_response(*given)
        self._initiation = initiation
        return actions

    def receive_transport(self, message, index, *more):
        result = super().receive_transport(message, index, *more)
        if self._initiation and self._initiation.index == index:
            self._initiation = None
        return result

    def _update_indexes(self):
        self._indexes = list(set(self._indexes))
        super()._update_indexes()


class RetryConfirmsSession(Peer):
    """Each initiation moves its sessions along by one."""

    def receive_initiation(self, *given):
        unconfirmed = self._next
        actions = super().receive_initiation(*given)
        if unconfirmed:
            self._previous, self._current = self._current, unconfirmed
            self._update_indexes()
        return actions


class OverwritesSessionInUse(Peer):
    """It keeps its sessions in a ring of eight, and sends in whichever one is in the slot that was last confirmed."""

    unconfirmed = 0

    def receive_initiation(self, *given):
        actions = super().receive_initiation(*given)
        self.unconfirmed += 1
        if self._current and self.unconfirmed == 8:
            self._current, self._next = self._next, None
            self._update_indexes()
        return actions

    def _complete_handshake(self, now):
        self.unconfirmed = 0
        return super()._complete_handshake(now)


class RetryEvictsSession(Peer):
    """It has two slots for sessions, and each initiation takes the older one."""

    def receive_initiation(self, *given):
        unconfirmed = self._next
        actions = super().receive_initiation(*given)
        if unconfirmed:
            self._current = None
            self._update_indexes()
        return actions


class AgeCountsFromConfirmation(Peer):
    def _complete_handshake(self, now):
        self._current.expires_at = now + REJECT_AFTER_TIME
        return super()._complete_handshake(now)


class HearsReplayedInitiations(Peer):
    def receive_initiation(self, initiation, source, now):
        self.timers.received(now, False)
        return super().receive_initiation(initiation, source, now)


class OneKeepaliveUntilItSends(Timers):
    has_answered = False

    def sent(self, now, is_data):
        self.has_answered = not is_data and (self.has_answered or now >= self.keepalive_at)
        super().sent(now, is_data)

    def received(self, now, is_data):
        super().received(now, is_data and not self.has_answered)


class NeverRetriesRekey(Peer):
    def _send_initiation(self, now):
        actions = super()._send_initiation(now)
        if self._current and self._current.rekey_on_send_at <= now < self._current.expires_at:
            self.timers.end_round()
        return actions


class NeverRetriesFirstHandshake(Peer):
    def _send_initiation(self, now):
        actions = super()._send_initiation(now)
        if self._current is None:
            self.timers.end_round()
        return actions


class StaysOnConfirmingData(Peer):
    def receive_transport(self, message, index, counter, source, now):
        confirms = self._next and self._next.index == index
        return super().receive_transport(message, index, counter, self.endpoint if confirms else source, now)


class ForgeryUsesUpLateCounter(Peer):
    def _open(self, keypair, message, counter, now):
        try:
            return super()._open(keypair, message, counter, now)
        except Rejected:
            if counter < keypair.window._highest:
                keypair.window.admit(counter)
            raise


class IgnoresNanoseconds(Peer):
    """It refuses lower seconds, and the very same timestamp."""

    def receive_initiation(self, initiation, source, now):
        if initiation.timestamp[:8] == self._last_timestamp[:8] and initiation.timestamp != self._last_timestamp:
            self._last_timestamp = b""
        return super().receive_initiation(initiation, source, now)


class PadsUpTo1420(ClientDevice):
    """Its interface has the config's MTU, but its padding stops at a constant."""

    def _pad(self, packet):
        return packet.ljust(min(len(packet) + -len(packet) % 16, 1420), b"\0")


class ForgedResponseEndsRetries(Peer):
    """It stops the timer before it has verified the response."""

    def receive_response(self, message, index, *more):
        if self._initiation and self._initiation.index == index:
            self.timers.end_round()
        return super().receive_response(message, index, *more)


class OldSessionEndsRetries(Peer):
    def receive_transport(self, *given):
        is_retrying = self.timers.give_up_at != NEVER
        result = super().receive_transport(*given)
        if is_retrying:
            self.timers.end_round()
        return result


class NeverResetsTries(Timers):
    tries = 0

    def initiation_sent(self, now):
        super().initiation_sent(now)
        self.tries += 1
        if self.tries >= 18:
            self.end_round()


class RekeysOnlyWhenSendingData(Peer):
    def send(self, packet, now):
        if packet or not self._current:
            return super().send(packet, now)
        with patch.object(self._current, "rekey_on_send_at", NEVER):
            return super().send(packet, now)


class RekeysOnlyWhenReceivingData(Peer):
    def receive_transport(self, message, *more):
        if len(message) > 32 or not self._current:
            return super().receive_transport(message, *more)
        with patch.object(self._current, "rekey_on_receive_at", NEVER):
            return super().receive_transport(message, *more)


class StaysOnPreviousSession(Peer):
    def receive_transport(self, message, index, counter, source, now):
        is_previous = self._previous and self._previous.index == index
        return super().receive_transport(message, index, counter, self.endpoint if is_previous else source, now)


REPEATED = [
    (PadsUpTo1420, "data", "padding-within-mtu"),
    (ForgedResponseEndsRetries, "first-messages", "retries"),
    (OldSessionEndsRetries, "old-keys-initiator", "rekeys-on-send"),
    (NeverResetsTries, "gives-up", "gives-up"),
    (RekeysOnlyWhenSendingData, "second-rekey", "rekeys-again"),
    (RekeysOnlyWhenReceivingData, "old-keys-receiving", "rekeys-on-receive"),
    (StaysOnPreviousSession, "roaming-responder", "roams-on-data"),
    (CountsTagAsPlaintext, "data", "inner-length"),
    (AnyOtherTypeIsData, "initiations", "drops-bad-framing"),
    (RefusesOnlyTheZeroKey, "initiations", "low-order-key"),
    (RefusesOnlyTheZeroKey, "routing", "low-order-key"),
    (KeepsHandshakeUntilData, "roaming-initiator", "replayed-response"),
    (RetryConfirmsSession, "initiations", "waits-for-confirmation"),
    (OverwritesSessionInUse, "initiations", "waits-for-confirmation"),
    (RetryEvictsSession, "initiations", "previous-session"),
    (AgeCountsFromConfirmation, "old-keys-responder", "keys-expire"),
    (HearsReplayedInitiations, "retries", "handshake-after-silence"),
    (OneKeepaliveUntilItSends, "pauses", "timers-after-pause"),
    (NeverRetriesRekey, "old-keys-initiator", "rekeys-on-send"),
    (NeverRetriesFirstHandshake, "first-messages", "retries"),
    (StaysOnConfirmingData, "roaming-responder", "roams-on-data"),
    (ForgeryUsesUpLateCounter, "data", "window-after-tag"),
]
