"""The interface through which a fault has the LAN announce something to the device."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from vpnlab.faults.device.controls import Unstageable

Daemon = Literal["systemd-resolved", "dhcpcd"]
Withdraw = Callable[[], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Offer:
    routes: tuple[str, ...] = ()
    """Ranges to be reached through the router."""
    local: str | None = None
    """A range that is said to be on the link. For DHCP it is written with the address that the device gets in it."""
    resolver: str | None = None
    domain: str = ""
    """The search domain that goes with the resolver."""

    def __str__(self) -> str:
        if self.resolver:
            return f"the resolver {self.resolver} with the search domain {self.domain}"
        return f"the local range {self.local}" if self.local else f"a route to {' and '.join(self.routes)}"


class Announcer(Protocol):
    """Each call records whether the device took the offer, and returns what withdraws it."""

    @property
    def resolved_runs(self) -> bool: ...

    async def by_dhcp(self, offer: Offer) -> Withdraw: ...

    async def by_advertisement(self, offer: Offer) -> Withdraw: ...

    async def to_resolved(self, offer: Offer) -> Withdraw: ...


class NoAnnouncer:
    resolved_runs = False

    async def by_dhcp(self, offer: Offer) -> Withdraw:
        raise Unstageable("this world's device runs no daemons, and its router announces nothing")

    by_advertisement = to_resolved = by_dhcp
