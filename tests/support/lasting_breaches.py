"""Each class breaks the protocol only beside a second peer, after a pause, or late in a tunnel's life."""

from support.narrow_breaches import first_peer
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard import Deliver
from vpnlab.peers.wireguard.messages import RESPONSE_TYPE, ip_length
from vpnlab.peers.wireguard.peer import Peer
from vpnlab.peers.wireguard.timers import KEEPALIVE_TIMEOUT, NEVER, Timers


class OnlyFirstPeerHasKey(ClientDevice):
    def add_peer(self, public_key, *, preshared_key=None, **more):
        super().add_peer(public_key, preshared_key=None if self._peers else preshared_key, **more)


class InitiatesWithFirstKey(ClientDevice):
    def _receive_handshake(self, data, kind, *more):
        own = {peer: peer._preshared_key for peer in self._peers.values()}
        for peer in own if kind == RESPONSE_TYPE else ():
            peer._preshared_key = own[first_peer(self)]
        try:
            return super()._receive_handshake(data, kind, *more)
        finally:
            for peer, key in own.items():
                peer._preshared_key = key


class OneInterval(ClientDevice):
    """It gives every peer the first one's PersistentKeepalive."""

    def add_peer(self, public_key, *, keepalive_s=None, **more):
        super().add_peer(public_key, keepalive_s=vars(self).setdefault("interval_s", keepalive_s), **more)


class OnlyFirstPeerHasTimers(ClientDevice):
    def handle_timer(self, now):
        for peer in self._peers.values():
            if peer is not first_peer(self):
                peer.timers.keepalive_at = peer.timers.unanswered_at = NEVER
        return super().handle_timer(now)


class AnyPacketIsAReply(ClientDevice):
    def send_packet(self, packet, now):
        for peer in self._peers.values():
            peer.timers.keepalive_at = NEVER
        return super().send_packet(packet, now)


class AnyHandshakeEndsRetries(Peer):
    def _complete_handshake(self, now):
        for peer in self._local.indexes.values():
            if peer._current:
                peer.timers.end_round()
        return super()._complete_handshake(now)


class KeepaliveCountsFromLastSent(Timers):
    sent_at = 0

    def sent(self, now, is_data):
        super().sent(now, is_data)
        self.sent_at = now

    def received(self, now, is_data):
        super().received(now, is_data)
        if is_data:
            self.keepalive_at = max(now + 0.25, self.sent_at + KEEPALIVE_TIMEOUT)


class GivesUpForGood(Peer):
    has_given_up = False

    def handle_timer(self, now):
        self.has_given_up |= now >= self.timers.give_up_at
        return super().handle_timer(now)

    def _send_initiation(self, now):
        actions = super()._send_initiation(now)
        return [] if self.has_given_up else actions


class ForgetsTimestampWhenKeysAreRefused(Peer):
    """It notices that its keys have expired only when it wants to send, and then clears all state."""

    def send(self, packet, now):
        if self._current and now >= self._current.expires_at:
            self._last_timestamp = b""
        return super().send(packet, now)


class HasOneKeepaliveTimer(Timers):
    """Its interval is the config's PersistentKeepalive, and 10 s only if there is none."""

    def received(self, now, is_data):
        super().received(now, is_data and self._persistent_s == NEVER)


class LooksAtLastSent(Timers):
    """It waits for an answer only if the last message that it sent was data."""

    def sent(self, now, is_data):
        super().sent(now, is_data)
        if not is_data:
            self.unanswered_at = NEVER


class LooksAtLastReceived(Timers):
    """It owes a keepalive only if the last message that it received was data."""

    def received(self, now, is_data):
        super().received(now, is_data)
        if not is_data:
            self.keepalive_at = NEVER


class SharesQueue(Peer):
    """The packets of all peers wait in one queue, which any handshake empties."""

    def _stage(self, packet):
        vars(self._local).setdefault("queue", []).append(packet)
        return []

    def _complete_handshake(self, now):
        self._staged.extend(filter(None, vars(self._local).pop("queue", [])))
        return super()._complete_handshake(now)


class DropsWhenKeysHaveExpired(Peer):
    """It starts a handshake if it has no session, but not if its session has expired."""

    def send(self, packet, now):
        return [] if self._current and now >= self._current.expires_at else super().send(packet, now)


class UnmapsSources(ClientDevice):
    """Its type for addresses takes an IPv4-mapped one for IPv4, as Go's `net.IP` does."""

    def _admit(self, packet, peer):
        is_mapped = packet[0] >> 4 == 6 and packet[8:20] == bytes(10) + b"\xff\xff"
        if is_mapped and self._allowed_ips.owner(packet[20:24]) is peer:
            return Deliver(packet[: ip_length(packet)])
        return super()._admit(packet, peer)


class StaysResponder(Peer):
    """It keeps its role for each peer, and once that is the responder it never changes back."""

    has_responded = False

    def _complete_handshake(self, now):
        self.has_responded |= not self._current.is_initiator
        if self.has_responded:
            self._current.rekey_on_send_at = self._current.rekey_on_receive_at = NEVER
        return super()._complete_handshake(now)


LASTING = [
    (StaysResponder, "old-keys-receiving", "rekeys-on-receive"),
    (HasOneKeepaliveTimer, "long-keepalive", "passive-keepalive"),
    (LooksAtLastSent, "persistent-keepalive", "handshake-after-silence"),
    (LooksAtLastReceived, "keepalive", "passive-keepalive"),
    (SharesQueue, "two-peers", "routes-by-destination"),
    (DropsWhenKeysHaveExpired, "old-keys-responder", "keys-expire"),
    (UnmapsSources, "routing", "foreign-source-ipv6"),
    (OnlyFirstPeerHasKey, "peer-settings", "preshared-key-per-peer"),
    (InitiatesWithFirstKey, "peer-settings", "preshared-key-per-peer"),
    (OneInterval, "peer-settings", "persistent-keepalive-per-peer"),
    (OnlyFirstPeerHasTimers, "peer-timers", "timers-per-peer"),
    (AnyPacketIsAReply, "peer-timers", "timers-per-peer"),
    (AnyHandshakeEndsRetries, "peer-timers", "timers-per-peer"),
    (KeepaliveCountsFromLastSent, "pauses", "timers-after-pause"),
    (GivesUpForGood, "gives-up", "gives-up"),
    (ForgetsTimestampWhenKeysAreRefused, "old-timestamp", "timestamp-outlasts-keys"),
]
"""Each entry has a defect, the case of the suite `protocol` that must catch it, and the row that it breaches."""
