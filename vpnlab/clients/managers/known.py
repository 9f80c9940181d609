"""The network managers, by the names that a client file's `manager` takes."""

from vpnlab.clients.managers.daemon import Manager
from vpnlab.clients.managers.networkd import Networkd
from vpnlab.clients.managers.networkmanager import NetworkManager

MANAGERS: dict[str, Manager] = {"networkd": Networkd(), "networkmanager": NetworkManager()}
