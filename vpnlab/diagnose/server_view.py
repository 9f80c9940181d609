"""The values that describe what was observed on a server, where the peers are clients."""

from dataclasses import dataclass
from typing import Literal

from vpnlab.peers.addresses import IPAddress, IPNetwork


@dataclass(frozen=True, kw_only=True)
class WayOn:
    """How the server would pass on a client's packets for one destination."""

    client: IPAddress
    destination: IPAddress
    link: str | None
    marked_links: tuple[str, ...] = ()
    """The other links that the packets would take if the firewall gave them a mark."""
    redirected_by: str | None = None
    """A rule that may hand the connections to a transparent proxy, which needs neither forwarding nor NAT."""
    forwards: bool = True
    unforwarded_link: str | None = None
    """The link on the way whose own setting stops IPv4 or its answers, although `ip_forward` is on."""
    has_public_address: bool = False
    dropped_by: str | None = None
    other_client: IPAddress | None = None
    """Another client whose connections may pass, although those of `client` are dropped."""
    passes_ping: bool = False
    has_other_use: bool = False
    """Whether the rules may pass the client's packets on to another place: a LAN, or the other clients."""
    nat_rule: str | None = None
    """A rule that may translate the client's address on `link`."""
    is_nat_in_doubt: bool = False
    nat_rule_elsewhere: str | None = None
    """A rule that may translate the client's address on any link, which need not be `link`."""
    better_client: IPAddress | None = None
    """If `client` gets no NAT, another client that may get it, or that leaves by another link."""
    answers_server: bool | None = None
    """Whether the destination answers the server itself. It is None if that could not be tried."""
    answers_tunnel: bool | None = None
    """Whether the destination also answers a connection from the server's address in the tunnel."""


@dataclass(frozen=True, kw_only=True)
class Caller:
    """A device whose handshake initiation arrived, and led to no session."""

    address: IPAddress
    problem: Literal["for-another-key", "unknown-key", "no-route", "unfinished"]


@dataclass(frozen=True, kw_only=True)
class ServerView:
    port_dropped_by: str | None = None
    is_port_partly_open: bool = False
    """Whether `port_dropped_by` holds for only some of the links and IP versions by which clients may call."""
    has_relay: bool = False
    """Whether a client has called by way of a program on this machine, and so needs no open port."""
    input_dropped_by: str | None = None
    """The rule that drops a client's connections to the server's own address, if that is the target."""
    other_client: IPAddress | None = None
    """Another client, whose connections to the server's own address may pass despite `input_dropped_by`."""
    takes_ping: bool = False
    ways_on: tuple[WayOn, ...] = ()
    unrouted: tuple[tuple[IPNetwork, str], ...] = ()
    """The ranges of clients that are not routed into the tunnel, each with the route that the kernel takes."""
    partly_routed: tuple[tuple[IPNetwork, str], ...] = ()
    """The ranges of clients that may be routed into the tunnel only in part, each with a route that leads elsewhere."""
    callers: tuple[Caller, ...] = ()
    alternating: tuple[tuple[str, ...], ...] = ()
    """For each peer whose endpoint changed and changed back, the endpoints in turn."""
    has_session: bool = False
