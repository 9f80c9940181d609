"""The lines of a recording about the device's own state: its users, its settings, and where the program runs."""

from typing import Literal

from msgspec import Struct, field

FROM_THE_NETWORK = " (from DHCP or a router advertisement)"
"""In `Settings.lines`, an address or route that the network handed out has this suffix."""
IPV6_OFF = "IPv6 off"
"""In `Settings.lines`, a link on which IPv6 is switched off has this suffix."""

Moment = Literal["before", "up", "stopped", "before-fault", "after-fault"]


class _DeviceEvent(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float


class Users(_DeviceEvent, frozen=True, kw_only=True, tag="device.users"):
    """The device's users, and the rules that were refused for naming others."""

    id_count: int
    """User and group ids below this number exist on the device."""
    refused: tuple[str, ...] = ()
    """The rules so far that did not load because they name a user or group that does not exist."""


class Settings(_DeviceEvent, frozen=True, kw_only=True, tag="device.settings"):
    """The device's network settings, for the check `clean`. The last `device.rules` line before it has the rules."""

    moment: Moment
    start_number: int = field(name="life")
    fault: int | None = None
    """The fault that is being injected or lifted."""
    lines: dict[str, list[str]]
    """One line of text for each setting, grouped by kind: link, namespace, address, route and resolver."""


class Unsaved(_DeviceEvent, frozen=True, kw_only=True, tag="device.unsaved"):
    """The device got a snapshot's rules at a boot or a reload, after which the real machine may have others."""

    moment: Literal["boot", "reload"]
    why: str


class Bypass(_DeviceEvent, frozen=True, kw_only=True, tag="device.bypass"):
    """A snapshot's machine has something that may lead packets around the tunnel, and the device lacks it."""

    what: str


class ProgramMoved(_DeviceEvent, frozen=True, kw_only=True, tag="program.namespace"):
    """The program moved into the tunnel's `ip netns` namespace, or back out of it if the name is None."""

    namespace: str | None
    without_ipv6: bool = False
    """The tunnel lost its IPv6 address when it was moved, so the program makes no requests over IPv6."""
