"""What the runner tells the probe, as JSON lines through a named pipe. Its reports come back through another.

Pipes work where a client forbids Unix sockets or keeps the program's standard streams for itself.
"""

from msgspec import Struct

from vpnlab.recording.probe_events import Fetch, Message


class Aim(Struct, frozen=True, omit_defaults=True):
    address: str
    ports: tuple[int, ...]
    """Taken in turn."""
    interface: str | None = None
    """To bind to. Each port of such an aim is also tried once at the start."""
    user: tuple[int, int] | None = None
    """The user and the group that own its sockets."""
    held: bool = False
    """Also keep a connection to it open."""
    fault: int | None = None
    """That asked for it."""


class Spray(Message, frozen=True, kw_only=True, tag="spray"):
    """From now on send DNS, and TCP, UDP and ICMP to each aim. With no aim, stop."""

    aims: tuple[Aim, ...]


class SprayFast(Message, frozen=True, kw_only=True, tag="spray-fast"):
    """From now on send to each host every millisecond. With no host, stop."""

    hosts: tuple[str, ...]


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


Command = Fetch | Spray | SprayFast | Abandon | Quit | Launch | Kill
