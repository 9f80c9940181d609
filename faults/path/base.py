"""What every path fault has: which datagrams it meets, its place in the stack, and how it says their fate."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import ClassVar, Literal

import msgspec

from vpnlab.faults.fault import Fault, Impact
from vpnlab.faults.path.datagram import Datagram, Flow
from vpnlab.faults.path.dice import Dice

MessageFilter = Literal["any", "handshake", "initiation", "response", "cookie", "data"]


class Stage(IntEnum):
    """The order in which faults meet a datagram, in both directions, whenever they were injected."""

    NAT = auto()
    BLOCK = auto()
    LOSE = auto()
    ROUTE = auto()
    DAMAGE = auto()
    QUEUE = auto()
    DELAY = auto()
    ADD = auto()


class Fate(msgspec.Struct, frozen=True):
    """What a fault did to a datagram. The path carries it out and records `action`."""

    action: str
    datagram: Datagram | None
    """What travels on, or None."""
    harmful: bool = False
    """The datagram does not arrive intact where it was sent, or the mapping changed."""
    extras: tuple[bytes, ...] = ()
    """Sent right behind it. No other fault meets these."""
    rebind: bool = False
    """The flow gets a new mapping, and the old one is dead."""
    reject: bool = False
    """The client gets an ICMP error."""
    spent: bool = False
    """The fault will never act again."""


DROPPED = Fate("dropped", None, harmful=True)
SPARED = "spared"
"""The action of a fault that a sound client may avoid altogether, on a datagram that did avoid it."""


@dataclass(frozen=True)
class Injection:
    """The moment at which a fault starts."""

    at: float
    flows: tuple[Flow, ...]


Act = Callable[[Datagram, Dice], Fate | None]
"""Decides one datagram. None leaves it alone."""


class PathFault(Fault, frozen=True, kw_only=True):
    """A fault that the relay stages. A subclass writes `act`, or `start` if it has a memory."""

    stage: ClassVar[Stage]
    lab_only: ClassVar[str | None] = None
    """Why the relay alone cannot stage it, if it cannot."""

    heals_itself: ClassVar[bool] = False
    """WireGuard gets past it with the client's next datagram, so it excuses only what it was seen to lose."""
    blocks_large: ClassVar[bool] = False
    """It stops every transfer, however few of all datagrams it loses."""

    direction: Literal["up", "down", "both"] = "both"
    message: MessageFilter = "any"
    peer: str | None = None

    def start(self, injection: Injection) -> Act:
        return self.act

    def act(self, datagram: Datagram, dice: Dice) -> Fate | None:
        raise NotImplementedError

    def meets(self, datagram: Datagram) -> bool:
        if self.direction not in ("both", datagram.direction):
            return False
        if self.peer not in (None, datagram.flow.listener.peer):
            return False
        if self.message == "handshake":
            return datagram.message not in ("data", None)
        return self.message in ("any", datagram.message)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the peers that it needs."""
        return () if self.peer is None else (self.peer,)

    @property
    def added_round_trip_s(self) -> float:
        """The most delay that it adds to a round trip."""
        return 0.0

    @property
    def least_round_trip_s(self) -> float:
        """The delay that it is sure to add to a round trip of data."""
        return 0.0

    @property
    def _ways(self) -> int:
        return 2 if self.direction == "both" else 1

    @property
    def _meets_all_data(self) -> bool:
        return self.peer is None and self.message in ("any", "data")

    def _impact_of_losing(self, share: float) -> Impact:
        """The impact when this share of the datagrams that it meets never arrives."""
        if share == 0:
            return Impact.HARMLESS
        if share < 1:
            return Impact.HARMS
        if self.peer is not None:
            return Impact.NEEDS_ADAPTING
        return Impact.CUTS if self._meets_all_data else Impact.HARMS

    def _require_way_up(self) -> None:
        if self.direction == "down":
            raise ValueError(f'{self.kind} acts on what the client sends, so direction cannot be "down".')

    def _require_positive(self, **values: float) -> None:
        for key, value in values.items():
            if value <= 0:
                raise ValueError(f"{self.kind} needs {key} to be more than 0.")
