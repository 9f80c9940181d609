"""The values that describe what became of the probes to a host and to the endpoint."""

from dataclasses import dataclass
from typing import Literal

from vpnlab.peers.addresses import IPAddress

ProbeResult = Literal["answered", "refused", "silent", "blocked", "blocked-in", "no-route", "not-sent"]
"""`blocked` means that the probe did not leave the machine. `blocked-in` means that its answer arrived on the link, but
did not reach the socket."""

VersionResult = Literal["answered", "partly", "stopped", "silent"]
"""How a resolver responded that stands in for the target in one IP version."""


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How one host responded to a ping and to a TCP connection."""

    address: IPAddress
    ping: ProbeResult = "not-sent"
    tcp: ProbeResult = "not-sent"
    port: int = 0
    answering: tuple[int, ...] = ()
    """The ports that accepted or refused."""
    lost_port: int | None = None
    """A port that gave no answer, while another did."""
    watched: bool = True
    """Whether packets were captured, so that it is known whether the connection left the machine."""
    left_by: tuple[str, ...] | None = None
    """The links by which the connections left or, if they could not be captured, the links that the kernel chooses."""

    @property
    def answered(self) -> bool:
        return self.ping == "answered" or self.tcp in ("answered", "refused")

    @property
    def was_reached(self) -> bool:
        """Return whether the host was surely reached. An uncaptured refusal may come from the local firewall."""
        return "answered" in (self.ping, self.tcp) or (self.tcp == "refused" and self.watched)

    @property
    def is_held_back(self) -> bool:
        """Return whether this machine's firewall kept the probes from leaving."""
        return self.ping != "answered" and (
            self.tcp == "blocked" or (self.ping == "blocked" and self.tcp != "answered" and not self.watched)
        )


@dataclass(frozen=True, kw_only=True)
class Series:
    """A series of identical probes to one host that is known to answer them."""

    address: IPAddress
    kind: Literal["ping", "DNS", "TCP"]
    sent: int
    answered: int
    size_bytes: int = 0
    """The size of each probe with its headers, where the size matters."""
    fragment_bytes: int = 0
    """If answers came in fragments, the size of the largest fragment."""

    @property
    def lost(self) -> int:
        return self.sent - self.answered


PortCheckResult = Literal["silent", "refused", "unreachable", "blocked", "not-sent"]
HandshakeResult = Literal["accepted", "wrong-preshared-key", "cookie", "silent", "blocked", "blocked-in", "not-sent"]


@dataclass(frozen=True, kw_only=True)
class Silence:
    """The results of probing the endpoint after nothing came back from the peer."""

    waited_s: float
    port_check: PortCheckResult = "not-sent"
    """What happened to a plain datagram sent to the endpoint's port."""
    name_leads_to: tuple[IPAddress, ...] | None = None
    """The endpoint's name now resolves to these. This is None if there is no name, or no resolver answered."""
    own_port: HandshakeResult = "not-sent"
    other_port: HandshakeResult = "not-sent"
    foreign_messages: int = 0
    """How many data messages came from the endpoint to the interface's port while the interface accepted none."""


Reply = Literal["data", "gateway-error", "closed", "silent", "not-sent"]
"""What came first on an open connection. `gateway-error` is HTTP's status 502, 503 or 504."""

HopResult = Literal["expired", "rejected", "no-route", "no-host", "arrived"]


@dataclass(frozen=True, kw_only=True)
class Hop:
    """An ICMP error about a datagram that was sent with a TTL of `number`."""

    number: int
    sender: IPAddress
    result: HopResult


@dataclass(frozen=True, kw_only=True)
class Traced:
    """How far packets get on their way to a host that does not answer."""

    address: IPAddress
    hops: tuple[Hop, ...] = ()
    endpoint_answers: bool = False
    """Whether the endpoint's own address answers a ping through the tunnel."""


@dataclass(frozen=True, kw_only=True)
class Download:
    """A reply over TCP that should be long enough to fill a packet."""

    address: IPAddress
    largest_packet_bytes: int
    full: bool
    """Whether the largest packet was as large as the connection allows."""
    hung: bool = False
    """Whether the time ran out while the reply was still due."""


@dataclass(frozen=True, kw_only=True)
class Detour:
    """A policy or firewall rule that routes some of the machine's traffic differently from the rest."""

    rule: str
    links: tuple[str, ...] = ()
    """The links by which the kernel would send that traffic, as far as `ip route get` can tell."""
    traffic: str = ""
    """For a policy rule, the arguments of `ip route get` that show its leak. The tunnel's own datagrams never count."""
    skips_tunnel: bool = False
    """Whether forwarded `traffic` enters the tunnel without NAT. `rule` then says why this seems to be a gateway."""
    stand_in: IPAddress | None = None
    """This machine's address in the subnet of that traffic, if its packets enter the tunnel without NAT too."""
    stopped_by: str | None = None
    """The setting or rule that stops forwarded `traffic`, although `rule` says that this is its gateway."""
    unexamined: bool = False
