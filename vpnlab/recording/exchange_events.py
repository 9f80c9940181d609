"""These events record exchanges. In an exchange, the probe sends one message to a service and awaits its echo."""

from typing import Literal

from msgspec import Struct

Transport = Literal["tcp", "udp", "ping"]
Form = Literal[
    "plain", "http", "tls", "quic", "dtls", "dns", "stun", "ssh", "ntp", "rdp", "bittorrent", "utp", "tracker"
]  # fmt: skip
"""The protocol whose first message the probe imitates."""
ExchangeOutcome = Literal["complete", "refused", "error", "timeout", "abandoned", "impossible"]


class _Event(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float


class Service(Struct, frozen=True, omit_defaults=True):
    """A destination, with the kind of message that the probe sends to it."""

    transport: Transport
    host: str
    """An address or a name."""
    port: int = 0
    form: Form = "plain"
    server_name: str | None = None
    """The message names this server, if its form has a place for that."""
    required: bool = True
    """If true, the tunnel must carry the message. If false, it may be dropped, but must not go around the tunnel."""
    record_type: str = "A"
    """What the message asks for, if its form is `dns`."""
    source_port: int = 0
    """The port that the message is sent from, or 0 for any."""


class ExchangesPlanned(_Event, frozen=True, kw_only=True, tag="exchange.plan"):
    """The probe is about to try many services."""

    count: int
    left_out: int
    """How many of the ports, ranges and names in the client's settings are not tried, because there are too many."""
    cut_files: tuple[str, ...] = ()
    """The files and folders of settings that were too large to be read to their end."""
    unread_files: tuple[str, ...] = ()
    """The configs that a process of the client was given, and that were gone or were a stream."""
    untriable: tuple[str, ...] = ()
    """The kinds of rule in the settings for which the lab can make no message, such as `geoip`."""
    routed_ports: tuple[int, ...] = ()
    """The source ports by which a rule may choose the route, apart from the tunnel's own port."""


class Exchange(_Event, frozen=True, kw_only=True, tag="exchange.start"):
    """The probe sent one message to a service."""

    id: int
    service: Service
    timeout_s: float
    repeats: int | None = None
    """The id of a lost exchange, if this one only asks whether that service is lost every time."""


class Exchanged(_Event, frozen=True, kw_only=True, tag="exchange.end"):
    """An exchange ended."""

    id: int
    outcome: ExchangeOutcome
    """`refused`: the proxy said that its rules forbid it. `impossible`: the program could not open such a socket."""
    error: str = ""


ExchangeEvent = ExchangesPlanned | Exchange | Exchanged
