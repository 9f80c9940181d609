"""What the servers saw. `place` is a peer's name, `router` or `device`."""

from msgspec import Struct


class ServerEvent(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float
    place: str


class Query(ServerEvent, frozen=True, kw_only=True, tag="dns.query"):
    name: str
    rtype: str
    form: str
    addresses: tuple[str, ...]
    """All that the name stood for in this answer, of both families."""
    forged: str | None = None
    faults: tuple[int, ...] = ()
    """The faults that changed the answer."""


class Connection(ServerEvent, frozen=True, kw_only=True, tag="web.connection"):
    address: str
    port: int


class Served(ServerEvent, frozen=True, kw_only=True, tag="web.request"):
    token: str
    digest: str | None
    """Of the body, which holds a nonce. An endless body has none."""
    size_bytes: int | None
    """Of the whole response."""
    address: str | None = None
    """At which the request came in."""
    port: int | None = None
