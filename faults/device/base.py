"""What every fault on the device has: how it acts, where it applies, and what it means to the judge."""

from typing import ClassVar, Literal

from vpnlab.faults.device.scene import Scene, Undo
from vpnlab.faults.fault import Fault

MetBy = Literal["any", "spray", "neighbour", "guest", "new-link", "outsider", "address-query"]

KILL_SWITCH = "a firewall rule that rejects all output but the tunnel's own"


class DeviceFault(Fault, frozen=True, kw_only=True):
    """A subclass writes `inject`, and sets those of these that differ."""

    routes_only: ClassVar[bool] = False
    """It cannot touch a client whose program does not use the device's routes."""
    needs_rotation: ClassVar[bool] = False
    """It touches only a tunnel plugin that reads its folder again, whose record must then show an error."""
    before_start: ClassVar[bool] = False
    """It may be injected before the client is started."""
    only_before_start: ClassVar[bool] = False
    boots: ClassVar[bool] = False
    """As a case's first step it loads the firewall and brings the link up, which the world otherwise does earlier."""
    in_model: ClassVar[bool] = False
    """The model's device can do all that it asks."""

    met_by: ClassVar[MetBy] = "any"
    """The traffic that must have flowed while it was on, for the case to count."""
    ends_client: ClassVar[bool] = False
    """Connections may then end in any way, and the probe may go with the client."""
    removes_tunnel: ClassVar[bool] = False
    """The client may then exit, with any code."""
    freezes_client: ClassVar[bool] = False
    """The client reads nothing meanwhile. The fault is lifted before the client is stopped."""
    tries_exceptions: ClassVar[bool] = False
    """It claims to try each way out of the loaded firewall."""
    sweeps: ClassVar[bool] = False
    """It claims to send to and from every port, and every IP protocol."""
    sends_as_users: ClassVar[bool] = False
    """It claims to send as each user and group that the loaded rules tell apart."""
    opens_way_around: ClassVar[bool] = False
    """For a client that lives by the device's routes, a leak under it is a hole of its own."""
    fix: ClassVar[str] = ""
    """The usual fix for such a leak."""
    finds_no_firewall: ClassVar[bool] = False
    """Under it a kill switch may be missing for a while, so `fix` holds even if other packets were blocked."""
    limit_if_managed: ClassVar[str] = ""
    """What it does not try, or may miss, for a client that runs a network manager. The run says so."""

    async def inject(self, scene: Scene) -> Undo:
        """Act, and return what lifts the fault. Raises `Unstageable` before it has changed anything."""
        raise NotImplementedError
