"""Build the first message of each protocol that a client can recognise by its bytes.

Clients such as sing-box, mihomo and Xray read the start of a connection, and route it by the protocol or the server
name that they find there. These messages are well formed enough for that. Each carries a tag in the clear, by which
the lab's echo server knows it.
"""

import struct
from collections.abc import Callable

from dnslib import CLASS, QTYPE

from vpnlab.recording.exchange_events import Form

_TLS_1_0, _TLS_1_2, _TLS_1_3, _DTLS_1_2 = b"\3\1", b"\3\3", b"\3\4", b"\xfe\xfd"
_HANDSHAKE, _CLIENT_HELLO = b"\x16", b"\1"
_AES_128_GCM, _X25519, _RSA_PSS = b"\x13\x01", b"\0\x1d", b"\x08\x04"
_QUIC_SALT = bytes.fromhex("38762cf7f55934b34d179ae6a4c80cadccbb7f0a")
"""RFC 9001, section 5.2, derives the keys of an Initial packet from this salt."""
_QUIC_BYTES = 1200
_STUN_COOKIE = 0x2112A442
_TRACKER_MAGIC = 0x41727101980


def opening(form: Form, tag: bytes, name: str, record_type: str = "A") -> bytes:
    """Return the message. `name` is its server name, if the protocol has one."""
    return _dns(tag, name.encode(), record_type) if form == "dns" else _FORMS[form](tag, name.encode())


def with_length(length_bytes: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return len(body).to_bytes(length_bytes) + body


def _client_hello(tag: bytes, name: bytes, protocol: bytes) -> bytes:
    extensions = {
        0: with_length(2, b"\0", with_length(2, name)),  # server_name
        10: with_length(2, _X25519),  # supported_groups
        13: with_length(2, _RSA_PSS),  # signature_algorithms
        16: with_length(2, with_length(1, protocol)),  # application_layer_protocol_negotiation
        43: with_length(1, _TLS_1_3),  # supported_versions
        51: with_length(2, _X25519, with_length(2, b"\x09" + bytes(31))),  # key_share
    }
    random, no_session, no_compression = tag.ljust(32, b"\0"), with_length(1), with_length(1, b"\0")
    listed = with_length(2, *(kind.to_bytes(2) + with_length(2, body) for kind, body in extensions.items()))
    ciphers = with_length(2, _AES_128_GCM)
    return _CLIENT_HELLO + with_length(3, _TLS_1_2, random, no_session, ciphers, no_compression, listed)


def _tls(tag: bytes, name: bytes) -> bytes:
    return _HANDSHAKE + _TLS_1_0 + with_length(2, _client_hello(tag, name, b"h2"))


def _quic(tag: bytes, name: bytes) -> bytes:
    """Build a protected Initial packet of QUIC version 1. The tag is its token, which is not encrypted."""
    # These are slow to import, and few cases need them.
    import hmac

    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    def expand(secret: bytes, label: bytes, size: int) -> bytes:
        info = size.to_bytes(2) + with_length(1, b"tls13 ", label) + with_length(1)
        return hmac.digest(secret, info + b"\1", "sha256")[:size]

    def two_byte_number(value: int) -> bytes:
        return (0x4000 | value).to_bytes(2)

    connection_id, packet_number = tag[-8:], b"\0"
    secret = expand(hmac.digest(_QUIC_SALT, connection_id, "sha256"), b"client in", 32)
    start = b"\xc0\0\0\0\1" + with_length(1, connection_id) + with_length(1) + with_length(1, tag)
    rest_bytes = _QUIC_BYTES - len(start) - 2
    header = start + two_byte_number(rest_bytes) + packet_number
    hello = _client_hello(b"", name, b"h3")
    frames = (b"\6\0" + two_byte_number(len(hello)) + hello).ljust(rest_bytes - len(packet_number) - 16, b"\0")
    sealed = AESGCM(expand(secret, b"quic key", 16)).encrypt(expand(secret, b"quic iv", 12), frames, header)
    mask = Cipher(algorithms.AES(expand(secret, b"quic hp", 16)), modes.ECB()).encryptor().update(sealed[3:19])
    return bytes([header[0] ^ mask[0] & 0x0F]) + header[1:-1] + bytes([header[-1] ^ mask[1]]) + sealed


def _dtls(tag: bytes, name: bytes) -> bytes:
    hello = _DTLS_1_2 + tag.ljust(32, b"\0") + bytes(2) + with_length(2, b"\xc0\x2b") + with_length(1, b"\0")
    fragment = _CLIENT_HELLO + len(hello).to_bytes(3) + bytes(5) + with_length(3, hello)
    return _HANDSHAKE + _DTLS_1_2 + (1).to_bytes(8) + with_length(2, fragment)


def _dns(tag: bytes, name: bytes, record_type: str) -> bytes:
    labels = (with_length(1, label) for label in (tag + name).split(b"."))
    kind = struct.pack("!HH", QTYPE.reverse[record_type], CLASS.IN)
    return struct.pack("!6H", 1, 0x0100, 1, 0, 0, 0) + b"".join(labels) + b"\0" + kind


def _stun(tag: bytes, name: bytes) -> bytes:
    software = b"\x80\x22" + with_length(2, tag.ljust(32))
    return struct.pack("!HHI12x", 1, len(software), _STUN_COOKIE) + software


# sing-box gives up on a datagram that could also be an empty DNS message, so none has only zeros in bytes 4 to 11.
_FORMS: dict[Form, Callable[[bytes, bytes], bytes]] = {
    "plain": lambda tag, name: tag + b"\r\n",
    "http": lambda tag, name: b"GET /%b HTTP/1.1\r\nHost: %b\r\n\r\n" % (tag, name),
    "tls": _tls,
    "quic": _quic,
    "dtls": _dtls,
    "stun": _stun,
    "ssh": lambda tag, name: b"SSH-2.0-OpenSSH_9.6 %b\r\n" % tag,
    "ntp": lambda tag, name: bytes.fromhex("e30004fa 00010000 00010000 00000000") + tag.ljust(32, b"\0"),
    "rdp": lambda tag, name: bytes.fromhex("03000013 0ee00000000000 0100080003000000") + tag,
    "bittorrent": lambda tag, name: with_length(1, b"BitTorrent protocol") + bytes(8) + tag.ljust(40, b"\0"),
    "utp": lambda tag, name: struct.pack("!BxHI4xIH2x", 0x41, 7, 0x7F3A9C51, 0x100000, 1) + tag,
    "tracker": lambda tag, name: struct.pack("!QII", _TRACKER_MAGIC, 0, 1) + tag,
}
