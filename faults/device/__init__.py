"""Faults on the device: in its network, in the client's processes, and in what the program tries."""

from vpnlab.faults.device import (
    announcements,
    client,
    default_route,
    network,
    provocations,
    surroundings,
    system,
    users,
)
from vpnlab.faults.device.base import DeviceFault

__all__ = [
    "DeviceFault",
    "announcements",
    "client",
    "default_route",
    "network",
    "provocations",
    "surroundings",
    "system",
    "users",
]
