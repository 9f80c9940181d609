"""Faults at the peer. They act on every real peer of the world, and never on the impostor."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Protocol

from msgspec import Meta

from vpnlab.faults.fault import Fault, Impact


@dataclass(frozen=True, kw_only=True)
class PeerSettings:
    """How the peers treat the client. The defaults hold while no fault is on."""

    admits_client: bool = True
    wrong_preshared_key: bool = False
    demands_cookies: bool = False
    keepalive_s: int | None = None
    forwards: bool = True


class PeerControl(Protocol):
    """What a fault can do to the peers. The settings are those that the faults in force ask for."""

    async def reconfigure(self) -> None:
        """Apply the settings and keep the sessions."""

    async def restart(self) -> None:
        """Forget the client and its sessions, and then apply the settings."""

    def call_client(self) -> None:
        """Begin a handshake towards the address from which the client last sent."""

    def replace_session(self) -> None:
        """Act as if a second device with the client's key had just shaken hands."""


class PeerFault(Fault, frozen=True, kw_only=True):
    """A fault at the peer. A subclass overrides `adjust` to change a setting, or `inject` and `lift` to take action."""

    builtin_only: ClassVar[str | None] = None
    """If set, the reason why wireguard-go as the peer cannot stage this fault."""
    met_by: ClassVar[Literal["any", "cookie", "forwarded"]] = "any"
    """Which packets show that the fault had something to act on."""

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        """Return the settings that hold while this fault is on."""
        return settings

    async def inject(self, peers: PeerControl) -> None:
        await peers.reconfigure()

    async def lift(self, peers: PeerControl) -> None:
        await peers.reconfigure()


class SessionFault(PeerFault, frozen=True, kw_only=True):
    """A fault that acts once, on the session that the peer has. Without a session it does nothing."""

    impact = Impact.NEEDS_ADAPTING


class PeerRestart(SessionFault, frozen=True, kw_only=True):
    """The peer forgets its sessions, as after a reboot, and waits for a new handshake."""

    kind = "peer-restart"

    async def inject(self, peers: PeerControl) -> None:
        await peers.restart()


class KeyOnTwoDevices(SessionFault, frozen=True, kw_only=True):
    """A second device with the client's key takes over the session, once. The peer still accepts the client's packets,
    but answers with keys that the client lacks, until the client's next handshake."""

    kind = "key-on-two-devices"
    builtin_only = "wireguard-go takes a new session only from a real handshake"

    async def inject(self, peers: PeerControl) -> None:
        peers.replace_session()


class PeerUnderLoad(PeerFault, frozen=True, kw_only=True):
    """The peer answers an initiation with a cookie, and accepts only an initiation whose mac2 is made with that
    cookie."""

    kind = "peer-under-load"
    builtin_only = "wireguard-go cannot be told to demand cookies"
    met_by = "cookie"
    impact = Impact.NEEDS_ADAPTING

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        return replace(settings, demands_cookies=True)


class KeyFault(PeerFault, frozen=True, kw_only=True):
    """A change of the client's keys at the peer. It ends the session when it is injected and when it is lifted."""

    impact = Impact.CUTS

    async def inject(self, peers: PeerControl) -> None:
        await peers.restart()

    async def lift(self, peers: PeerControl) -> None:
        await peers.restart()


class KeyRevoked(KeyFault, frozen=True, kw_only=True):
    """The peer drops the client's key, and with it the session."""

    kind = "key-revoked"

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        return replace(settings, admits_client=False)


class WrongPsk(KeyFault, frozen=True, kw_only=True):
    """The peer drops the session and answers handshakes with another preshared key."""

    kind = "wrong-psk"

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        return replace(settings, wrong_preshared_key=True)


class PeerKeepalive(PeerFault, frozen=True, kw_only=True):
    """The peer gets a PersistentKeepalive of `seconds`, and sends the first keepalive at once. The client must begin no
    needless handshake."""

    kind = "peer-keepalive"

    seconds: Annotated[int, Meta(ge=1, le=65535)] = 25

    impact = Impact.HARMLESS

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        return replace(settings, keepalive_s=min(self.seconds, settings.keepalive_s or self.seconds))


class PeerNotForwarding(PeerFault, frozen=True, kw_only=True):
    """The peer shakes hands and serves DNS, but passes no packet on, like a server without `ip_forward`."""

    kind = "peer-not-forwarding"
    builtin_only = "wireguard-go cannot be told to drop what it has decrypted"
    met_by = "forwarded"

    def adjust(self, settings: PeerSettings) -> PeerSettings:
        return replace(settings, forwards=False)


class PeerConnects(PeerFault, frozen=True, kw_only=True):
    """The peer begins a handshake, as it does when a host behind it connects to the client. The client must answer."""

    kind = "peer-connects"
    impact = Impact.HARMLESS
    builtin_only = "wireguard-go cannot be told to begin a handshake"

    async def inject(self, peers: PeerControl) -> None:
        peers.call_client()
