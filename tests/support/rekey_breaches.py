"""These defects show only in a rekey, or with keys that are old or unconfirmed. "It" is the defective client."""

from copy import deepcopy

from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard.actions import Send
from vpnlab.peers.wireguard.cookies import COOKIE_LIFETIME, MacWriter
from vpnlab.peers.wireguard.keypair import ReplayWindow
from vpnlab.peers.wireguard.messages import TRANSPORT_TYPE, type_of
from vpnlab.peers.wireguard.peer import Peer


class RekeyKeepsWindow(Peer):
    """As the initiator, it writes the new keys over a copy of the old session."""

    def _complete_handshake(self, now):
        if self._current.is_initiator and self._previous:
            self._current.window = deepcopy(self._previous.window)
        return super()._complete_handshake(now)


class RekeyLosesWindow(Peer):
    """As the initiator, it keeps only the keys of the previous session."""

    def _complete_handshake(self, now):
        if self._current.is_initiator and self._previous:
            self._previous.window = ReplayWindow()
        return super()._complete_handshake(now)


class IgnoresResponseInRekey(Peer):
    def receive_response(self, *given):
        return [] if self._current else super().receive_response(*given)


class StaysOnResponseInRekey(Peer):
    def receive_response(self, message, index, source, now):
        return super().receive_response(message, index, self.endpoint if self._current else source, now)


class RetriesAtFirstEndpoint(Peer):
    """The task that retries has its own copy of the endpoint."""

    def _send_initiation(self, now):
        if not self.timers.attempt:
            self.first = self.endpoint
        actions = super()._send_initiation(now)
        return [Send(each.data, self.first) if isinstance(each, Send) else each for each in actions]


class KeepaliveTakesNewestKeys(Peer):
    def send(self, packet, now):
        if packet or self._next is None:
            return super().send(packet, now)
        return [Send(self._next.seal(packet), self.endpoint)]


class InitiatesForEachPacketAfterExpiry(Peer):
    def send(self, packet, now):
        if packet and self._current and now >= self._current.expires_at:
            return self._stage(packet) + self.initiate(now)
        return super().send(packet, now)


class InitiatesOnDataWithoutKeys(ClientDevice):
    """It takes data that it cannot decrypt for a sign that its peer wants a session."""

    def receive_datagram(self, data, source, now):
        actions = super().receive_datagram(data, source, now)
        for peer in self._peers.values():
            if type_of(data) == TRANSPORT_TYPE and peer._current and now >= peer._current.expires_at:
                actions += peer._want_handshake(now)
        return actions


class UseRenewsCookie(MacWriter):
    def add_macs(self, message, now):
        if now < self._cookie_expires_at:
            self._cookie_expires_at = now + COOKIE_LIFETIME
        return super().add_macs(message, now)


REKEYED = [
    (RekeyKeepsWindow, "persistent-keepalive", "counter-zero"),
    (RekeyLosesWindow, "rekey", "previous-session"),
    (StaysOnResponseInRekey, "idle-then-moved", "roams-on-response"),
    (RetriesAtFirstEndpoint, "idle-then-moved", "rekeys-at-new-endpoint"),
    (KeepaliveTakesNewestKeys, "confirmation", "waits-for-confirmation"),
    (InitiatesForEachPacketAfterExpiry, "old-keys-responder", "initiation-spacing"),
    (InitiatesOnDataWithoutKeys, "old-keys-junk", "silent-with-old-keys"),
    (UseRenewsCookie, "old-cookie-responder", "cookie-expires"),
]
"""Each entry has a defect, the case of the suite `protocol` that must catch it, and the row that it breaches."""
