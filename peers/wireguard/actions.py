"""What a device asks of its caller, and what it tells it. A peer is named by its public key."""

from dataclasses import dataclass

from vpnlab.peers.network import Address


# One Send or Deliver is made for every packet, and frozen classes take over twice as long to make.
@dataclass(slots=True)
class Send:
    """Send a datagram."""

    data: bytes
    to: Address


@dataclass(slots=True)
class Deliver:
    """Hand a decrypted IP packet to the host."""

    packet: bytes


@dataclass(frozen=True, slots=True)
class HandshakeStarted:
    """An initiation follows. `attempt` is 1 for the first of a round, and counts up with its retries."""

    peer: bytes
    attempt: int


@dataclass(frozen=True, slots=True)
class HandshakeCompleted:
    """The peer has proved that it holds the new keys: by its response, or by its first transport message."""

    peer: bytes


@dataclass(frozen=True, slots=True)
class GaveUp:
    """A round of initiations went unanswered, and the packets that waited for it are gone."""

    peer: bytes


@dataclass(frozen=True, slots=True)
class Dropped:
    reason: str


Notice = HandshakeStarted | HandshakeCompleted | GaveUp | Dropped
Action = Send | Deliver | Notice
