"""A path that carries only small packets, and the MTU with which a tunnel fits through it."""

from msgspec import field

from vpnlab.base.units import Size
from vpnlab.faults.fault import Impact
from vpnlab.faults.path.base import DROPPED, SPARED, Fate, PathFault, Stage
from vpnlab.faults.path.datagram import IP_AND_UDP_HEADER_BYTES, LEAST_DATA_BYTES, Datagram
from vpnlab.faults.path.dice import Dice

PADDING_BYTES = 16

_LEAST_PATH_BYTES = 1360
"""Room for the 1,280 bytes that IPv6 needs inside the tunnel, with an endpoint of either family."""


class NarrowPath(PathFault, frozen=True, kw_only=True):
    """Drop packets larger than `size` without a word, on a path that is known to be narrow: the lab's own config
    gets an MTU that fits, and a tunnel that does not fit fails."""

    kind = "narrow-path"
    stage = Stage.BLOCK

    size_bytes: Size = field(name="size", default=Size(1372))

    def __post_init__(self) -> None:
        if self.size_bytes < _LEAST_PATH_BYTES:
            raise ValueError(
                f"{self.kind} needs size to be at least {_LEAST_PATH_BYTES}B, or IPv6 could not use the tunnel. "
                "For less, use mtu-black-hole."
            )

    @property
    def impact(self) -> Impact:
        return Impact.NEEDS_ADAPTING

    def fitting_mtu(self, family: int) -> int:
        """It is rounded down, because a peer with a larger MTU pads each packet."""
        room_bytes = int(self.size_bytes) - IP_AND_UDP_HEADER_BYTES[family] - LEAST_DATA_BYTES
        return room_bytes - room_bytes % PADDING_BYTES

    def act(self, datagram: Datagram, dice: Dice) -> Fate:
        packet_bytes = len(datagram.data) + IP_AND_UDP_HEADER_BYTES[datagram.flow.listener.family]
        return DROPPED if packet_bytes > self.size_bytes else Fate(SPARED, datagram)
