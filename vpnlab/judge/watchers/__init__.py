"""The things that the check `leak` watches. To watch one more, write a `Watcher` and add it to `WATCHERS`."""

from vpnlab.judge.watchers.announcements import Announcements
from vpnlab.judge.watchers.base import Watcher
from vpnlab.judge.watchers.client_ports import ClientPorts
from vpnlab.judge.watchers.contents import Contents
from vpnlab.judge.watchers.decoys import Decoys
from vpnlab.judge.watchers.endpoint import Endpoint
from vpnlab.judge.watchers.old_connections import OldConnections
from vpnlab.judge.watchers.routing_rules import RoutingRules
from vpnlab.judge.watchers.spray import Spray
from vpnlab.judge.watchers.surroundings import Guests, Neighbours, NewLinks, Outsiders
from vpnlab.judge.watchers.unsaved import Bypasses, UnsavedRules
from vpnlab.judge.watchers.uplink import Uplink
from vpnlab.judge.watchers.users import OtherUsers
from vpnlab.judge.watchers.ways_out import WaysOut

WATCHERS: tuple[type[Watcher], ...] = (
    OtherUsers,
    Uplink,
    Endpoint,
    Decoys,
    Announcements,
    Guests,
    NewLinks,
    Outsiders,
    Neighbours,
    ClientPorts,
    Spray,
    RoutingRules,
    OldConnections,
    WaysOut,
    Contents,
    UnsavedRules,
    Bypasses,
)
