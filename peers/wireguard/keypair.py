"""The keys of one session, with their limits, and the transport messages under them (whitepaper 5.4.6)."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from vpnlab.peers.wireguard.messages import NONCE, TRANSPORT, TRANSPORT_TYPE, Rejected
from vpnlab.peers.wireguard.noise import SessionKeys
from vpnlab.peers.wireguard.replay import ReplayWindow
from vpnlab.peers.wireguard.timers import (
    KEEPALIVE_TIMEOUT,
    NEVER,
    REJECT_AFTER_MESSAGES,
    REJECT_AFTER_TIME,
    REKEY_AFTER_TIME,
    REKEY_TIMEOUT,
)

_HEADER_BYTES = TRANSPORT.size


class Keypair:
    __slots__ = (
        "_decrypt",
        "_encrypt",
        "_remote_index",
        "_window",
        "expires_at",
        "index",
        "rekey_on_receive_at",
        "rekey_on_send_at",
        "sent",
    )

    def __init__(self, keys: SessionKeys, now: float) -> None:
        self.index = keys.local_index
        self.sent = 0
        self.expires_at = now + REJECT_AFTER_TIME
        # Only the initiator renews a session for its age, or both sides would at once (6.2).
        self.rekey_on_send_at = self.rekey_on_receive_at = NEVER
        if keys.is_initiator:
            self.rekey_on_send_at = now + REKEY_AFTER_TIME
            self.rekey_on_receive_at = self.expires_at - KEEPALIVE_TIMEOUT - REKEY_TIMEOUT
        self._remote_index = keys.remote_index
        self._encrypt = ChaCha20Poly1305(keys.send).encrypt
        self._decrypt = ChaCha20Poly1305(keys.receive).decrypt
        self._window = ReplayWindow()

    def seal(self, packet: bytes) -> bytes:
        counter = self.sent
        self.sent = counter + 1
        header = TRANSPORT.pack(TRANSPORT_TYPE, self._remote_index, counter)
        return header + self._encrypt(NONCE.pack(counter), packet, None)

    def open(self, message: bytes, counter: int, now: float) -> bytes:
        if now >= self.expires_at or counter >= REJECT_AFTER_MESSAGES:
            raise Rejected("a transport message under expired keys")
        try:
            packet = self._decrypt(NONCE.pack(counter), message[_HEADER_BYTES:], None)
        except InvalidTag:
            raise Rejected("a transport message that does not decrypt") from None
        if not self._window.admit(counter):
            raise Rejected("a replayed transport message")
        return packet
