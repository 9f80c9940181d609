"""A device is one WireGuard interface. It passes each packet and datagram to the peer that it belongs to."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from random import Random

from vpnlab.peers.network import Address
from vpnlab.peers.wireguard.actions import Action, Deliver, Dropped, Send
from vpnlab.peers.wireguard.allowed_ips import AllowedIPs
from vpnlab.peers.wireguard.cookies import MacChecker
from vpnlab.peers.wireguard.messages import (
    COOKIE_REPLY_TYPE,
    IPV4_HEADER_BYTES,
    IPV6_HEADER_BYTES,
    RESPONSE,
    RESPONSE_TYPE,
    SHORTEST_BYTES,
    SIZES,
    TRANSPORT,
    TRANSPORT_PREFIX,
    TRANSPORT_TYPE,
    Rejected,
    ip_length,
)
from vpnlab.peers.wireguard.noise import KEY_BYTES, ReceivedInitiation
from vpnlab.peers.wireguard.peer import Local, Observer, Peer
from vpnlab.peers.wireguard.timers import NEVER

LOAD_MESSAGES = 256
"""A device that gets more handshake messages than this in a second is under load for the next second."""

_NOT_IP = Dropped("not an IP packet")


class Device:
    """The caller must call `handle_timer` at `wake_at`, which any call may change. `now` must never decrease.

    Timestamps are `epoch_s + now`, in seconds since 1970. Padding never takes a packet over `mtu`.
    Outside tests, `random` is a `SystemRandom`: the session keys come from it.
    """

    # A planted defect replaces these parts.
    local_class = Local
    peer_class = Peer
    checker_class = MacChecker

    def __init__(
        self,
        private_key: bytes,
        *,
        random: Random,
        epoch_s: float = 0.0,
        mtu: int = 1420,
        observer: Observer | None = None,
    ) -> None:
        self.under_load = False
        """While this is set, the device demands cookies however few handshake messages it gets."""
        self.destinations: set[bytes] | None = None
        """If this is set, the device delivers only the packets for these packed addresses."""
        self._handshakes = 0
        self._counting_until = self._loaded_until = -NEVER
        self._mtu = mtu
        self._local = self.local_class(private_key, random, epoch_s, observer)
        self._macs = self.checker_class(self._local.static.public, random)
        self._peers: dict[bytes, Peer] = {}
        self._allowed_ips: AllowedIPs[Peer] = AllowedIPs()

    def add_peer(
        self,
        public_key: bytes,
        *,
        allowed_ips: Iterable[IPv4Network | IPv6Network],
        preshared_key: bytes | None = None,
        endpoint: Address | None = None,
        keepalive_s: int | None = None,
    ) -> None:
        """Add a peer, replacing any earlier one with the same key."""
        preshared_key = preshared_key or bytes(KEY_BYTES)
        if len(public_key) != KEY_BYTES or len(preshared_key) != KEY_BYTES:
            raise ValueError(f"a key is {KEY_BYTES} bytes long")
        self.remove_peer(public_key)
        peer = self._peers[public_key] = self.peer_class(self._local, public_key, preshared_key, endpoint, keepalive_s)
        self._allowed_ips.add(allowed_ips, peer)

    def remove_peer(self, public_key: bytes) -> None:
        if peer := self._peers.pop(public_key, None):
            peer.forget()
            self._allowed_ips.remove(peer)

    def replace_session(self, public_key: bytes) -> None:
        self._peers[public_key].replace_session()

    def set_endpoint(self, public_key: bytes, endpoint: Address) -> None:
        self._peers[public_key].endpoint = endpoint

    def set_keepalive(self, public_key: bytes, keepalive_s: int | None, now: float) -> list[Action]:
        peer = self._peers[public_key]
        peer.timers.set_keepalive(keepalive_s, now)
        return peer.handle_timer(now)

    def initiate(self, public_key: bytes, now: float) -> list[Action]:
        """Send an initiation now and retry it until it is answered. This also starts the persistent keepalive."""
        return self._peers[public_key].initiate(now)

    @property
    def wake_at(self) -> float | None:
        soonest = NEVER
        for peer in self._peers.values():  # This runs for every packet, and `min` takes twice as long.
            if (wake_at := peer.timers.wake_at) < soonest:
                soonest = wake_at
        return None if soonest == NEVER else soonest

    def handle_timer(self, now: float) -> list[Action]:
        return [action for peer in self._peers.values() for action in peer.handle_timer(now)]

    def send_packet(self, packet: bytes, now: float) -> list[Action]:
        size = len(packet)
        if size >= IPV4_HEADER_BYTES and packet[0] >> 4 == 4:
            peer = self._allowed_ips.owner(packet[16:20])
        elif size >= IPV6_HEADER_BYTES and packet[0] >> 4 == 6:
            peer = self._allowed_ips.owner(packet[24:40])
        else:
            return [_NOT_IP]
        if peer is None:
            return [Dropped("the destination is outside AllowedIPs")]
        return peer.send(packet if size == self._mtu else self._pad(packet), now)

    def receive_datagram(self, data: bytes, source: Address, now: float) -> list[Action]:
        if (observer := self._local.observer) and (len(data) < SHORTEST_BYTES or data[:4] != TRANSPORT_PREFIX):
            observer.saw_other(data, now)
        if len(data) < SHORTEST_BYTES:
            return [Dropped("not a WireGuard message")]
        # In every type of message, an index follows the type.
        kind, index, counter = TRANSPORT.unpack_from(data)
        try:
            if kind != TRANSPORT_TYPE:
                return self._receive_handshake(data, kind, index, source, now)
            peer = self._holder(index)
            packet, actions = peer.receive_transport(data, index, counter, source, now)
        except Rejected as reason:
            return [Dropped(str(reason))]
        if packet:
            actions.append(self._admit(packet, peer))
        return actions

    def _receive_handshake(self, data: bytes, kind: int, index: int, source: Address, now: float) -> list[Action]:
        if SIZES.get(kind) != len(data):
            raise Rejected("not a WireGuard message")
        if kind == COOKIE_REPLY_TYPE:
            # The cookie goes with the next retry: answering at once would add to the load (6.6).
            self._holder(index).macs.take_cookie(data, now)
            return []
        if not self._macs.has_mac1(data):
            raise Rejected("a handshake message for another key")
        if self._is_loaded(now) and not self._macs.has_mac2(data, source, now):
            if self._local.observer:
                self._local.observer.gave_cookie()
            return [Send(self._macs.cookie_reply(data, index, source, now), source)]
        if kind == RESPONSE_TYPE:
            receiver = RESPONSE.unpack_from(data)[2]
            return self._holder(receiver).receive_response(data, receiver, source, now)
        initiation = ReceivedInitiation(self._local.static, data)
        if (peer := self._peers.get(initiation.initiator)) is None:
            raise Rejected("an initiation from an unknown key")
        return peer.receive_initiation(initiation, source, now)

    def _is_loaded(self, now: float) -> bool:
        """Count one handshake message, and return whether it needs a cookie."""
        if now >= self._counting_until:
            self._counting_until, self._handshakes = now + 1, 0
        self._handshakes += 1
        if self._handshakes > LOAD_MESSAGES:
            self._loaded_until = now + 1
        return self.under_load or now < self._loaded_until

    def _pad(self, packet: bytes) -> bytes:
        size = len(packet)
        padded = size + -size % 16
        return packet.ljust(self._mtu if size < self._mtu < padded else padded, b"\0")

    def _holder(self, index: int) -> Peer:
        if (peer := self._local.indexes.get(index)) is None:
            raise Rejected("a message for no session")
        return peer

    def _admit(self, packet: bytes, peer: Peer) -> Deliver | Dropped:
        """Strip the padding, and deliver the packet if its source address belongs to the peer."""
        length = ip_length(packet)
        if not IPV4_HEADER_BYTES <= length <= len(packet):
            return _NOT_IP
        source = packet[12:16] if packet[0] >> 4 == 4 else packet[8:24]
        if self._allowed_ips.owner(source) is not peer:
            return Dropped("the source is outside AllowedIPs")
        if self.destinations is not None:
            destination = packet[16:20] if packet[0] >> 4 == 4 else packet[24:40]
            if destination not in self.destinations:
                return Dropped("the destination is not forwarded to")
        return Deliver(packet[:length])
