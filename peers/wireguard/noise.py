"""The Noise IKpsk2 handshake (whitepaper 5.4.2 to 5.4.5). The MACs are added in `cookies`."""

import hmac
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2s

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from vpnlab.peers.wireguard.messages import INITIATION, INITIATION_TYPE, RESPONSE, RESPONSE_TYPE, Rejected

CONSTRUCTION = b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s"
IDENTIFIER = b"WireGuard v1 zx2c4 Jason@zx2c4.com"
KEY_BYTES = 32

_ZERO_NONCE = bytes(12)
_REMEMBERED = 32


class PrivateKey:
    def __init__(self, private: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(private)
        self.public = self._key.public_key().public_bytes_raw()

    def exchange(self, public: bytes) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise Rejected("a public key of low order") from None


class _StaticKey(PrivateKey):
    """Remembers its latest shared secrets. Every handshake needs the one with the peer's static key again."""

    def __init__(self, private: bytes) -> None:
        super().__init__(private)
        self._exchange = lru_cache(_REMEMBERED)(super().exchange)

    def exchange(self, public: bytes) -> bytes:
        return self._exchange(public)


@lru_cache(maxsize=_REMEMBERED)
def static_key(private: bytes) -> PrivateKey:
    """Load a long-term key. A device and its witness share the result. Never use this for an ephemeral key."""
    return _StaticKey(private)


def public_key(private: bytes) -> bytes:
    return static_key(private).public


@dataclass(frozen=True)
class SessionKeys:
    send: bytes = field(repr=False)
    receive: bytes = field(repr=False)
    local_index: int
    remote_index: int
    is_initiator: bool


@dataclass(repr=False)
class _Transcript:
    chaining_key: bytes
    hash: bytes
    key: bytes = b""

    @classmethod
    def start(cls, responder: bytes) -> "_Transcript":
        chaining_key = blake2s(CONSTRUCTION).digest()
        transcript = cls(chaining_key, hash=chaining_key)
        transcript.mix_hash(IDENTIFIER)
        transcript.mix_hash(responder)
        return transcript

    def kdf(self, material: bytes, count: int) -> list[bytes]:
        secret = hmac.digest(self.chaining_key, material, "blake2s")
        outputs = [b""]
        for number in range(1, count + 1):
            outputs.append(hmac.digest(secret, outputs[-1] + bytes([number]), "blake2s"))
        return outputs[1:]

    def mix_hash(self, data: bytes) -> None:
        self.hash = blake2s(self.hash + data).digest()

    def mix_key(self, material: bytes) -> None:
        self.chaining_key, self.key = self.kdf(material, 2)

    def mix_ephemeral(self, public: bytes) -> None:
        self.mix_key(public)
        self.mix_hash(public)

    def mix_preshared_key(self, preshared_key: bytes) -> None:
        self.chaining_key, tau, self.key = self.kdf(preshared_key, 3)
        self.mix_hash(tau)

    def seal(self, plain: bytes) -> bytes:
        sealed = ChaCha20Poly1305(self.key).encrypt(_ZERO_NONCE, plain, self.hash)
        self.mix_hash(sealed)
        return sealed

    def open(self, sealed: bytes) -> bytes:
        try:
            plain = ChaCha20Poly1305(self.key).decrypt(_ZERO_NONCE, sealed, self.hash)
        except InvalidTag:
            raise Rejected("a handshake message that does not decrypt") from None
        self.mix_hash(sealed)
        return plain


class SentInitiation:
    """The initiator's side of a handshake. Send `message`, and pass the response to `finish`."""

    def __init__(
        self, static: PrivateKey, responder: bytes, *, ephemeral: PrivateKey, index: int, timestamp: bytes
    ) -> None:
        self.index = index
        self._static = static
        self._ephemeral = ephemeral
        self._transcript = transcript = _Transcript.start(responder)
        transcript.mix_ephemeral(ephemeral.public)
        transcript.mix_key(ephemeral.exchange(responder))
        sealed_static = self._seal_static()
        transcript.mix_key(static.exchange(responder))
        sealed_time = transcript.seal(timestamp)
        self.message = INITIATION.pack(INITIATION_TYPE, index, ephemeral.public, sealed_static, sealed_time)

    def _seal_static(self) -> bytes:
        return self._transcript.seal(self._static.public)

    def finish(self, response: bytes, preshared_key: bytes) -> SessionKeys:
        _, sender, _, ephemeral, empty = RESPONSE.unpack_from(response)
        transcript = replace(self._transcript)  # a forged response must not spoil the real one
        transcript.mix_ephemeral(ephemeral)
        transcript.mix_key(self._ephemeral.exchange(ephemeral))
        transcript.mix_key(self._static.exchange(ephemeral))
        transcript.mix_preshared_key(preshared_key)
        transcript.open(empty)
        send, receive = transcript.kdf(b"", 2)
        return SessionKeys(send, receive, self.index, sender, is_initiator=True)


class ReceivedInitiation:
    """The responder's side of a handshake. It decrypts the initiator's key and timestamp."""

    def __init__(self, static: PrivateKey, message: bytes) -> None:
        _, self._sender, self._ephemeral, sealed_static, sealed_time = INITIATION.unpack_from(message)
        self._transcript = transcript = _Transcript.start(static.public)
        transcript.mix_ephemeral(self._ephemeral)
        transcript.mix_key(static.exchange(self._ephemeral))
        self.initiator = transcript.open(sealed_static)
        transcript.mix_key(static.exchange(self.initiator))
        self.timestamp = transcript.open(sealed_time)

    def respond(self, preshared_key: bytes, *, ephemeral: PrivateKey, index: int) -> tuple[bytes, SessionKeys]:
        transcript = replace(self._transcript)
        transcript.mix_ephemeral(ephemeral.public)
        transcript.mix_key(ephemeral.exchange(self._ephemeral))
        transcript.mix_key(ephemeral.exchange(self.initiator))
        transcript.mix_preshared_key(preshared_key)
        message = RESPONSE.pack(RESPONSE_TYPE, index, self._sender, ephemeral.public, transcript.seal(b""))
        receive, send = transcript.kdf(b"", 2)
        return message, SessionKeys(send, receive, index, self._sender, is_initiator=False)
