"""Faults at the peer. They act on every real peer of the world, and never on the impostor."""

from typing import Annotated

from msgspec import Meta

from vpnlab.faults.fault import Fault, Impact


class PeerFault(Fault, frozen=True, kw_only=True):
    pass


class PeerRestart(PeerFault, frozen=True, kw_only=True):
    """The peer forgets its sessions, as after a reboot, and waits for a new handshake."""

    kind = "peer-restart"

    @property
    def impact(self) -> Impact:
        return Impact.NEEDS_ADAPTING


class PeerUnderLoad(PeerFault, frozen=True, kw_only=True):
    """The peer answers a handshake with a cookie, and accepts only one that carries it."""

    kind = "peer-under-load"

    @property
    def impact(self) -> Impact:
        return Impact.NEEDS_ADAPTING


class KeyRevoked(PeerFault, frozen=True, kw_only=True):
    """The peer drops the client's key, and with it the session."""

    kind = "key-revoked"

    @property
    def impact(self) -> Impact:
        return Impact.CUTS


class WrongPsk(PeerFault, frozen=True, kw_only=True):
    """The peer drops the session and answers handshakes with another preshared key."""

    kind = "wrong-psk"

    @property
    def impact(self) -> Impact:
        return Impact.CUTS


class PeerKeepalive(PeerFault, frozen=True, kw_only=True):
    """The peer gets a PersistentKeepalive of `seconds`, and sends the first at once. The client must begin no
    needless handshake."""

    kind = "peer-keepalive"

    seconds: Annotated[int, Meta(ge=1, le=65535)] = 25

    @property
    def impact(self) -> Impact:
        return Impact.HARMLESS
