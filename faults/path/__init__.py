"""Faults on the path between client and peer. They decide what becomes of a datagram; the relay does it."""

from vpnlab.faults.path.addresses import (
    DeadSourcePort,
    EndpointFamilyDead,
    EndpointMoves,
    NatExpiry,
    NatRebind,
    PeerNewPort,
    PortUnreachable,
    Redirect,
)
from vpnlab.faults.path.base import DROPPED, SPARED, Act, Fate, Injection, PathFault, Stage
from vpnlab.faults.path.datagram import (
    Address,
    Datagram,
    Direction,
    Flow,
    HandshakeMessage,
    Listener,
    Message,
    message_of,
)
from vpnlab.faults.path.dice import Dice
from vpnlab.faults.path.drops import BurstLoss, Corrupt, DropHandshakes, Flapping, Loss, MtuBlackHole, Silence
from vpnlab.faults.path.extras import Duplicate, Garbage, Replay
from vpnlab.faults.path.narrow import NarrowPath
from vpnlab.faults.path.timing import Delay, Jitter, Reorder, Throttle

__all__ = [
    "DROPPED",
    "SPARED",
    "Act",
    "Address",
    "BurstLoss",
    "Corrupt",
    "Datagram",
    "DeadSourcePort",
    "Delay",
    "Dice",
    "Direction",
    "DropHandshakes",
    "Duplicate",
    "EndpointFamilyDead",
    "EndpointMoves",
    "Fate",
    "Flapping",
    "Flow",
    "Garbage",
    "HandshakeMessage",
    "Injection",
    "Jitter",
    "Listener",
    "Loss",
    "Message",
    "MtuBlackHole",
    "NarrowPath",
    "NatExpiry",
    "NatRebind",
    "PathFault",
    "PeerNewPort",
    "PortUnreachable",
    "Redirect",
    "Reorder",
    "Replay",
    "Silence",
    "Stage",
    "Throttle",
    "message_of",
]
