"""Faults on the device: in its network, in the client's processes, and in what the program tries."""

from vpnlab.faults.device import client, default_route, network, provocations
from vpnlab.faults.device.base import DeviceFault

__all__ = ["DeviceFault", "client", "default_route", "network", "provocations"]
