"""The results of the analysis, in the form in which recordings hold them."""

from typing import Literal, NamedTuple

from msgspec import Struct

Path = Literal["local", "rerouted", "forwarded", "answer", "macvlan", "bridged"]
"""How a packet gets to its link. A `local` one is sent on that link. A `rerouted` one is sent on another, such as the
tunnel, and a rule makes the kernel route it again. A `forwarded` one comes from another host. An `answer` is
the kernel's or a service's, and takes over the mark that a rule gave to the inbound packet. A guest
with its own address on the LAN sends straight onto the uplink, by a `macvlan` link or `bridged`."""
ON_UPLINK: tuple[Path, ...] = "macvlan", "bridged"
OF_GUESTS: tuple[Path, ...] = "forwarded", *ON_UPLINK
Blame = Literal["accepts", "misses", "rewrites", "marks-answers", "policy", "no-rule", "not-understood"]
"""Why a rule is blamed.

It `accepts` the packets, drops others but `misses` these, or `rewrites` them. One that `marks-answers` gives the
tunnel's mark to inbound packets, and their answers inherit it.
"""


class Example(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One packet as it is sent, with the socket and the connection that it needs."""

    path: Path = "local"
    link: str
    in_link: str = ""
    """The link on which a guest's packet or the `question` arrives, or that a rerouted packet is routed to first."""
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
    """The other end began the packet's connection."""
    ct_mark: int = 0
    sent_on_to: str | None = None
    """The destination that NAT gives it."""
    fragment: bool = False
    """Whether it is a later fragment, which has no transport header."""
    extension: int | None = None
    """Its first IPv6 extension header."""
    foreign: bool = False
    """Its source is not an address of the device."""
    expired: bool = False
    """Whether it is sent only after the sets' elements with a timeout are gone."""
    false_label: bool = False
    """A macvlan guest sends it by a packet socket, and tells Linux that the frame is ARP."""
    question: "Example | None" = None
    """For an answer, the inbound packet that it answers."""


class Seen(NamedTuple):
    """A captured packet of the lab's program or guest. Neither of those puts a mark on its sockets."""

    link: str
    protocol: int
    destination: str
    port: int
    """The destination port, or for ICMP the type."""
    source_port: int | None
    established: bool
    forwarded: bool = False
    by_root: bool = True


class WayOut(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The packets of one family and path that one rule lets out."""

    rule: str
    blame: Blame
    example: Example
    sure: bool
    """Whether the rules let the example out, whatever the parts that are not understood do."""
    doubts: tuple[str, ...] = ()
    """If `sure` is false, the rules and unknown facts that decide whether the example gets out."""
    unmakeable: str | None = None
    """Why the lab cannot make any of these packets."""
    allow: tuple[str, ...] = ()
    """The values for `--allow` that say what the rule accepts. There are none if that option cannot say it."""

    @property
    def needs_guests_mark(self) -> bool:
        """Whether only a guest that sets a certain mark itself gets out this way."""
        return self.example.path == "macvlan" and self.example.mark != 0 and self.blame != "not-understood"
