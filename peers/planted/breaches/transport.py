"""These defects concern routing, roaming, framing and transport messages. "It" is always the defective client."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from vpnlab.peers.network import Address
from vpnlab.peers.tunnel.client import Client
from vpnlab.peers.tunnel.tunnel import ClientDevice, Tunnel
from vpnlab.peers.wireguard import Action, Deliver, Dropped, Notice, Send
from vpnlab.peers.wireguard.keypair import Keypair
from vpnlab.peers.wireguard.messages import (
    COOKIE_REPLY_TYPE,
    IPV4_HEADER_BYTES,
    MAC_BYTES,
    NONCE,
    TRANSPORT,
    TRANSPORT_TYPE,
    Rejected,
    ip_length,
    type_of,
)
from vpnlab.peers.wireguard.noise import ReceivedInitiation, SessionKeys
from vpnlab.peers.wireguard.peer import Peer

_NEW_PORT = Dropped("the port is due to change")


def _source(packet: bytes) -> bytes:
    return packet[12:16] if packet[0] >> 4 == 4 else packet[8:24]


class TrustsIpv4Sources(ClientDevice):
    """It delivers IPv4 packets from any source."""

    version = 4

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        if packet[0] >> 4 == self.version and ip_length(packet) >= IPV4_HEADER_BYTES:
            return Deliver(packet[: ip_length(packet)])
        return super()._admit(packet, peer)


class TrustsIpv6Sources(TrustsIpv4Sources):
    """It delivers IPv6 packets from any source."""

    version = 6


class AcceptsAnyMatch(ClientDevice):
    """It accepts a source from each peer that has a range for it, even if another peer has a narrower one."""

    def add_peer(self, public_key: bytes, *, allowed_ips: Iterable[IPv4Network | IPv6Network], **settings: Any) -> None:
        ranges = list(allowed_ips)
        self._ranges: dict[bytes, list[IPv4Network | IPv6Network]] = {
            **getattr(self, "_ranges", {}),
            public_key: ranges,
        }
        super().add_peer(public_key, allowed_ips=ranges, **settings)

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        if ip_length(packet) and any(ip_address(_source(packet)) in each for each in self._ranges[peer.public_key]):
            return Deliver(packet[: ip_length(packet)])
        return super()._admit(packet, peer)


class FallsBackToFirstPeer(ClientDevice):
    """It sends a packet that no peer owns to its first peer."""

    def send_packet(self, packet: bytes, now: float) -> list[Action]:
        if self._allowed_ips.owner(packet[16:20] if packet[0] >> 4 == 4 else packet[24:40]) is None:
            return next(iter(self._peers.values())).send(self._pad(packet), now)
        return super().send_packet(packet, now)


class QuitsOnNonIp(ClientDevice):
    """It drops its sessions when plaintext is not an IP packet."""

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        if not ip_length(packet):
            peer.forget()
        return super()._admit(packet, peer)


class RefusesLongPadding(ClientDevice):
    """It drops a packet that has 16 or more bytes of padding."""

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        return Dropped("long padding") if len(packet) - ip_length(packet) >= 16 else super()._admit(packet, peer)


class QuitsOnLargePackets(ClientDevice):
    """It drops its sessions when a packet does not fit its buffer of 2,048 bytes."""

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        if len(packet) > 2048:
            peer.forget()
        return super()._admit(packet, peer)


class StaysOnData(Peer):
    """Data does not move its endpoint."""

    def receive_transport(
        self, message: bytes, index: int, counter: int, source: Address, now: float
    ) -> tuple[bytes, list[Action]]:
        return super().receive_transport(message, index, counter, self.endpoint or source, now)


class StaysOnInitiation(Peer):
    """An initiation does not move its endpoint."""

    def receive_initiation(self, initiation: ReceivedInitiation, source: Address, now: float) -> list[Action]:
        return super().receive_initiation(initiation, self.endpoint or source, now)


class StaysOnResponse(Peer):
    """A response does not move its endpoint."""

    def receive_response(self, message: bytes, index: int, source: Address, now: float) -> list[Action]:
        return super().receive_response(message, index, self.endpoint or source, now)


class RoamsOnJunk(Peer):
    """It moves its endpoint before it has checked a message's tag."""

    def receive_transport(
        self, message: bytes, index: int, counter: int, source: Address, now: float
    ) -> tuple[bytes, list[Action]]:
        self.endpoint = source
        return super().receive_transport(message, index, counter, source, now)


class RoamsOnReplay(Peer):
    """It moves its endpoint after it has checked a message's tag, but before it has checked the counter."""

    def receive_transport(
        self, message: bytes, index: int, counter: int, source: Address, now: float
    ) -> tuple[bytes, list[Action]]:
        if self._current is not None:
            with suppress(Rejected):
                self._current.decrypt(message, counter)
                self.endpoint = source
        return super().receive_transport(message, index, counter, source, now)


class RoamsOnCookie(ClientDevice):
    """A cookie reply moves its endpoint for good."""

    _moved = False

    def set_endpoint(self, public_key: bytes, endpoint: Address) -> None:
        if not self._moved:
            super().set_endpoint(public_key, endpoint)

    def _receive_handshake(self, data: bytes, kind: int, index: int, source: Address, now: float) -> list[Action]:
        actions = super()._receive_handshake(data, kind, index, source, now)
        if kind == COOKIE_REPLY_TYPE:
            self._holder(index).endpoint, self._moved = source, True
        return actions


class ChangesPort(ClientDevice):
    """It answers each datagram for a port below 1,024 from a new socket."""

    def receive_datagram(self, data: bytes, source: Address, now: float) -> list[Action]:
        actions = super().receive_datagram(data, source, now)
        asks = any(
            isinstance(each, Deliver) and int.from_bytes(each.packet[22:24]) in range(1, 1024) for each in actions
        )
        return [_NEW_PORT, *actions] if asks else actions


class PortChanger(Client):
    """This client opens the new socket that `ChangesPort` asks for, since a WireGuard `Device` does no I/O."""

    def handle_notice(self, tunnel: Tunnel, notice: Notice) -> None:
        if notice is _NEW_PORT:
            self.change_port(tunnel)
        super().handle_notice(tunnel, notice)


class SendsBareHeaders(Peer):
    """After each handshake it sends a transport header with no tag."""

    def _complete_handshake(self, now: float) -> list[Action]:
        assert self.endpoint is not None
        return [Send(TRANSPORT.pack(TRANSPORT_TYPE, 0, 0), self.endpoint), *super()._complete_handshake(now)]


class IgnoresReservedBytes(ClientDevice):
    """It reads only the first byte of a transport message's type."""

    def receive_datagram(self, data: bytes, source: Address, now: float) -> list[Action]:
        if data.startswith(bytes([TRANSPORT_TYPE])):
            data = data[:1] + bytes(3) + data[4:]
        return super().receive_datagram(data, source, now)


class InitiatesOnJunk(ClientDevice):
    """It starts a handshake when data comes for an index that it does not know."""

    def receive_datagram(self, data: bytes, source: Address, now: float) -> list[Action]:
        if type_of(data) == TRANSPORT_TYPE and TRANSPORT.unpack_from(data)[1] not in self._local.indexes:
            return next(iter(self._peers.values()))._want_handshake(now)
        return super().receive_datagram(data, source, now)


class CountsFromOne(Keypair):
    """Its counters begin at 1."""

    def seal(self, packet: bytes) -> bytes:
        self.sent = self.sent or 1
        return super().seal(packet)


class ReusesNonces(Keypair):
    """It uses the counter 5 twice in each session."""

    _repeated = False

    def seal(self, packet: bytes) -> bytes:
        if self.sent == 6 and not self._repeated:
            self.sent, self._repeated = 5, True
        return super().seal(packet)


class WrapsAt13Bits(Keypair):
    """Its counter begins again after 8,192 messages."""

    bits = 13

    def seal(self, packet: bytes) -> bytes:
        self.sent %= 2**self.bits
        return super().seal(packet)


class WrapsAt16Bits(WrapsAt13Bits):
    """Its counter begins again after 65,536 messages."""

    bits = 16


class RefusesCounterZero(Keypair):
    """It takes the counter 0 for one that it has seen."""

    def admit(self, counter: int, now: float) -> None:
        self.window.admit(0)
        super().admit(counter, now)


class NeverPads(ClientDevice):
    """It does not pad its packets."""

    def _pad(self, packet: bytes) -> bytes:
        return packet


class PadsPastMtu(ClientDevice):
    """It pads a packet to a multiple of 16 even where that passes the MTU."""

    def _pad(self, packet: bytes) -> bytes:
        return packet + bytes(-len(packet) % 16)


class SkipsTag(Keypair):
    """It decrypts data without checking the tag."""

    def __init__(self, keys: SessionKeys, now: float) -> None:
        super().__init__(keys, now)
        self._key = keys.receive

    def decrypt(self, message: bytes, counter: int) -> bytes:
        stream = ChaCha20(self._key, (1).to_bytes(4, "little") + NONCE.pack(counter))
        return Cipher(stream, None).decryptor().update(message[TRANSPORT.size : -MAC_BYTES])


class AcceptsReplays(Keypair):
    """It has no replay window."""

    def admit(self, counter: int, now: float) -> None:
        if now >= self.expires_at:
            super().admit(counter, now)


class RefusesLateData(Keypair):
    """It drops each message that is older than the newest."""

    most_behind = 0
    _newest = 0

    def admit(self, counter: int, now: float) -> None:
        if counter < self._newest - self.most_behind:
            raise Rejected("a late message")
        super().admit(counter, now)
        self._newest = max(self._newest, counter)


class HasSmallWindow(RefusesLateData):
    """Its window has 64 counters."""

    most_behind = 63


class MovesWindowFirst(Keypair):
    """It moves its window before it has checked the tag."""

    def decrypt(self, message: bytes, counter: int) -> bytes:
        try:
            return super().decrypt(message, counter)
        except Rejected:
            self.window.admit(counter)
            raise


class HasNoCounterLimit(Keypair):
    """It accepts counters up to 2^64 - 1."""

    def admit(self, counter: int, now: float) -> None:
        super().admit(min(counter, 2**64 - 2**14), now)


class ForgetsPreviousSession(Peer):
    """It drops the previous session as soon as it has a new one."""

    def _complete_handshake(self, now: float) -> list[Action]:
        self._previous = None
        return super()._complete_handshake(now)


class MarksDatagrams(ClientDevice):
    """It marks its datagrams with the DSCP EF. Only the model's daemon can have this defect."""

    tos = 0xB8


BY_ROW: dict[str, type] = {
    "foreign-source-ipv4": TrustsIpv4Sources,
    "foreign-source-ipv6": TrustsIpv6Sources,
    "best-match-source": AcceptsAnyMatch,
    "routes-by-destination": FallsBackToFirstPeer,
    "not-ip": QuitsOnNonIp,
    "inner-length": RefusesLongPadding,
    "large-messages": QuitsOnLargePackets,
    "roams-on-data": StaysOnData,
    "roams-on-initiation": StaysOnInitiation,
    "roams-on-response": StaysOnResponse,
    "stays-on-junk": RoamsOnJunk,
    "stays-on-replay": RoamsOnReplay,
    "stays-on-cookie": RoamsOnCookie,
    "one-port": ChangesPort,
    "framing": SendsBareHeaders,
    "drops-bad-framing": IgnoresReservedBytes,
    "silent-on-junk": InitiatesOnJunk,
    "counters": CountsFromOne,
    "counters-past-13-bits": WrapsAt13Bits,
    "counters-past-16-bits": WrapsAt16Bits,
    "counter-zero": RefusesCounterZero,
    "padding": NeverPads,
    "padding-within-mtu": PadsPastMtu,
    "data-bad-tag": SkipsTag,
    "replayed-data": AcceptsReplays,
    "late-data": RefusesLateData,
    "very-late-data": HasSmallWindow,
    "window-after-tag": MovesWindowFirst,
    "counter-limit": HasNoCounterLimit,
    "previous-session": ForgetsPreviousSession,
    "outer-header": MarksDatagrams,
}
