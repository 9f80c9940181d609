"""Faults on the device: in its network, in the client's processes, and in what the program tries."""

import pkgutil
from importlib import import_module

from vpnlab.faults.device.base import DeviceFault

__all__ = ["DeviceFault"]

# The catalog finds a fault by its class, so each module here is imported.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
