"""What the relay witnesses. These go into the recording as they are."""

import msgspec

from vpnlab.faults.path import Direction, HandshakeMessage

# The reasons of `Cleartext`. Recordings hold them, so their words stay.
MARKED = "holds the probe's text"
MALFORMED = "is not a well-formed WireGuard message"
RESERVED_BYTES_SET = "has its reserved bytes set"


class PathEvent(msgspec.Struct, frozen=True, gc=False, kw_only=True, tag_field="type"):
    at: float


class Handshake(PathEvent, frozen=True, kw_only=True, tag="relay.handshake"):
    """A handshake message arrived. Past 50 a second they are only counted, in `Traffic`."""

    direction: Direction
    message: HandshakeMessage
    peer: str
    """The peer whose endpoint it went through."""
    delivered_to: str | None
    """The target that it went to, or on the way down came from. None if it was dropped or corrupted."""


class Traffic(PathEvent, frozen=True, kw_only=True, tag="relay.traffic"):
    """What arrived for one target, or from it, between `at` (the first datagram) and `until` (the flush)."""

    until: float
    direction: Direction
    target: str
    packets: int
    size_bytes: int
    initiations: int
    delivered: int
    """How many of `packets` were handed on. Datagrams that a fault added do not count."""
    keepalives: int = 0
    """How many of `packets` were keepalives. Older recordings do not count them."""


class Effect(PathEvent, frozen=True, kw_only=True, tag="relay.effect"):
    """One thing that a fault did, first at `at` and last at `until`."""

    until: float
    fault: int
    action: str
    packets: int
    harmful: bool
    """A real datagram did not arrive intact, or the mapping changed."""
    largest_bytes: int = 0
    """The largest of those datagrams, without IP and UDP headers. Older recordings lack this and `family`."""
    family: int | None = None
    """Of the endpoint's address: 6 if any of them went over IPv6, and else 4."""


class Spent(PathEvent, frozen=True, kw_only=True, tag="relay.spent"):
    """A fault will never act again."""

    fault: int


class Cleartext(PathEvent, frozen=True, kw_only=True, tag="relay.cleartext"):
    """The client sent the endpoint something other than WireGuard. The size and head are of the first."""

    reason: str
    size_bytes: int
    head: str
    packets: int


class Overflow(PathEvent, frozen=True, kw_only=True, tag="relay.overflow"):
    """The relay itself lost datagrams, so the run had a fault that nobody asked for."""

    packets: int
    where: str
