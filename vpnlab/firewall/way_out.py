"""What the analysis finds, as a recording holds it."""

from typing import Literal

from msgspec import Struct

Path = Literal["local", "rerouted", "forwarded"]
"""Sent by the device on a link. Sent into the tunnel or to itself, and turned to a link by a rule. Passed on."""
Blame = Literal["accepts", "misses", "rewrites", "policy", "no-rule", "not-understood"]
"""What the rule does: it accepts the packets; it drops others, but not these; it changes them so that they get out."""


class Example(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One packet as it is sent, with all that it needs."""

    path: Path = "local"
    link: str
    in_link: str = ""
    """Of a forwarded one."""
    source: str
    destination: str
    protocol: int
    source_port: int = 0
    port: int = 0
    flags: int = 0
    icmp_type: int = 0
    icmp_code: int = 0
    hops: int = 64
    user: int = 0
    group: int = 0
    mark: int = 0
    state: str = "new"
    reply: bool = False
    """The other end began its connection."""
    ct_mark: int = 0
    sent_on_to: str | None = None
    """The destination that NAT gives it."""


class WayOut(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The packets of one family and path that one rule lets out."""

    rule: str
    blame: Blame
    example: Example
    sure: bool
    """The rules let the example out, whatever is not understood about them."""
    doubts: tuple[str, ...] = ()
    """Otherwise: what that depends on."""
    unmakeable: str | None = None
    """Why the lab cannot make any of these packets."""
