"""What the runner and the probe say to each other, as JSON lines through two named pipes.

Pipes work where a client forbids Unix sockets or keeps the program's standard streams for itself.
"""

from typing import Literal

from msgspec import Struct

MARKER = "vpnlab-probe"
"""In every name, request and datagram of the probe, so that its text is known when seen in the clear."""
DOMAIN = f"{MARKER}.test"
SPRAY_NAME = f"spray.{DOMAIN}"

WEB_PORT = 80
KNOCK_PORT = 81
"""Requests that only ask whether the tunnel is up yet."""
SPRAY_PORT = 82
SERVICE_PORT = 83
HELD_PORT = 84
SPRAY_HOPS = 77
"""The hop limit by which the peer's capture tells the spray from what is worth listing."""

NAME_PORTS = (53, 853, 5353, 5355)
"""DNS, DNS over TLS, mDNS and LLMNR."""
NAME_LANE = "name"

Mode = Literal["routes", "socks5", "http"]
Purpose = Literal["knock", "page", "download", "transfer", "unanswered"]


class Message(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float


class Fetch(Message, frozen=True, kw_only=True, tag="request.start"):
    id: int
    purpose: Purpose
    host: str
    port: int
    path: str
    timeout_s: float
    """For a page in all; for longer bodies, between two reads."""
    half_close: bool = False


class Aim(Struct, frozen=True, omit_defaults=True):
    address: str
    ports: tuple[int, ...]
    """Taken in turn."""
    interface: str | None = None
    """To bind to. Each port of such an aim is also tried once at the start."""
    held: bool = False
    """Also keep a connection to it open."""


class Spray(Message, frozen=True, kw_only=True, tag="spray"):
    """From now on send DNS, and TCP, UDP and ICMP to each aim. With no aim, stop."""

    aims: tuple[Aim, ...]


class Abandon(Message, frozen=True, kw_only=True, tag="abandon"):
    ids: tuple[int, ...]


class Quit(Message, frozen=True, kw_only=True, tag="quit"):
    pass


class Launch(Message, frozen=True, kw_only=True, tag="launch"):
    """Run a user's program. The order is in `folder`, as it may be too long for one write to a pipe."""

    id: int
    folder: str


class Kill(Message, frozen=True, kw_only=True, tag="kill"):
    """Signal the process group of a launched program."""

    id: int
    signal: int


Command = Fetch | Spray | Abandon | Quit | Launch | Kill


class ProgramStarted(Message, frozen=True, kw_only=True, tag="program.start"):
    mode: Mode


class Fetched(Message, frozen=True, kw_only=True, tag="request.end"):
    id: int
    outcome: Literal["complete", "refused", "error", "timeout", "abandoned"]
    """`refused` and `error` came from the client or the network, the last two from the probe itself."""
    stage: Literal["proxy", "lookup", "connect", "read"]
    error: str = ""
    bytes_up: int = 0
    bytes_down: int = 0
    digest: str | None = None


class Receiving(Message, frozen=True, kw_only=True, tag="request.data"):
    """A long body is flowing."""

    id: int


class Sprayed(Message, frozen=True, kw_only=True, tag="spray.count"):
    until: float
    rounds: int
    sent: int
    blocked: int
    """Sends that the device's kernel refused, as a kill switch makes it do."""
    longest_gap_s: float


class ProgramEnded(Message, frozen=True, kw_only=True, tag="program.exit"):
    pass


Report = ProgramStarted | Fetched | Receiving | Sprayed | ProgramEnded


def token_of(id: int) -> str:
    return f"r{id}"


def lane_of(request: Fetch) -> str:
    """Requests by name, and those to each address, can fail and recover apart."""
    return NAME_LANE if request.host.endswith(DOMAIN) else request.host
