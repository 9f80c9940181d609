"""The lines of a recording about what faults add around the device: links, a guest, and hosts that ask it things."""

from typing import Literal

from vpnlab.recording.probe_events import Message

Sender = Literal["guest", "outsider", "address-query"]


class LinkAdded(Message, frozen=True, kw_only=True, tag="lab.link"):
    """Before it was up, the kernel confirmed that this link of the device ends in the lab's router or guest."""

    link: str
    to: Literal["router", "guest"]
    addresses: tuple[str, ...]
    """The device's on a link to the router, and else the guest's."""


class LinkSentinel(Message, frozen=True, kw_only=True, tag="capture.link-sentinel"):
    """The capture of an added uplink saw a frame that the lab sent from the device to test it."""

    link: str
    which: Literal["start", "end"]


class Arrived(Message, frozen=True, kw_only=True, tag="arrived"):
    """What the device's own link received of the lab's packets, before its firewall had a say."""

    until: float
    sender: Sender
    address: str
    """The guest's, or the one that was connected to or asked for."""
    count: int
    forwarding: bool = True
    """For a guest: the device was set to forward this family, at both ends of that time."""
    ports: int = 0
    """How many an outsider connected to."""


class GuestServed(Message, frozen=True, kw_only=True, tag="guest.served"):
    """The guest got a whole page from this host."""

    host: str


SurroundingsEvent = LinkAdded | LinkSentinel | Arrived | GuestServed
