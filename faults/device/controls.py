"""The part of the `Device` interface through which a fault acts. The runner adds the rest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from vpnlab.faults.device.rules import LoadedRules

Role = Literal["client", "program", "system"]
"""Of a process and all that it starts. Only the client's are stopped, killed and judged as the client."""
Signal = Literal["SIGTERM", "SIGKILL", "SIGSTOP", "SIGCONT"]


class Unstageable(Exception):
    """The fault does not apply to this client or world, which makes the case unsupported."""


class Namespace(NamedTuple):
    """One that `ip netns` knows. Another may later take its name."""

    name: str
    inode: int


@dataclass(frozen=True, kw_only=True)
class Link:
    name: str
    """For a tunnel in another namespace it is `NAMESPACE/LINK`, by which it can be changed like any link."""
    namespace: Namespace | None = None
    kind: str | None = None
    up: bool
    carrier: bool = True
    has_ipv6: bool = True
    """A hook may have switched it off."""
    addresses: tuple[str, ...] = ()
    """Each with its prefix length."""


@dataclass(frozen=True, kw_only=True)
class Route:
    destination: str
    gateway: str | None = None
    link: str | None = None
    metric: int = 0
    table: int = 254


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    links: Mapping[str, Link]
    routes: tuple[Route, ...]

    def tunnels(self, addresses: Collection[str]) -> list[Link]:
        """The client's interfaces, which have these addresses. A dead end that a hook made is not one of them."""
        # A TUN has a carrier only while a process holds it open.
        able = [x for x in self.links.values() if x.up and (x.kind == "wireguard" or (x.kind == "tun" and x.carrier))]
        return [x for x in able if any(each.partition("/")[0] in addresses for each in x.addresses)] or able


class User(NamedTuple):
    uid: int
    gid: int


class Started(Protocol):
    async def wait(self) -> int:
        """The exit code, which is negative for a signal."""


class Controls(Protocol):
    """A call raises OSError where the device refuses, and `Unstageable` where this world has no such thing."""

    id_count: int
    """The users and the groups below this number exist. With 1, there is only root."""

    async def start(
        self,
        role: Role,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        user: User | None = None,
    ) -> Started:
        """As root, or as `user`, who may not be able to read the lab's own Python and files."""

    async def read_rules(self) -> LoadedRules:
        """Each reading goes into the recording."""

    async def refused_rules(self) -> list[str]:
        """Those that failed to load because they name a user or group that the device lacks. This is recorded too."""

    async def processes(self, role: Role) -> list[str]:
        """The command line of each."""

    async def signal(self, role: Role, name: Signal) -> None: ...

    async def read_file(self, path: str, most_bytes: int = -1) -> bytes:
        """Only a regular file is read."""

    async def write_file(self, path: str, content: bytes) -> None:
        """A new file is private."""

    async def make_folder(self, path: str) -> None: ...

    async def remove_folder(self, path: str) -> None: ...

    async def set_link(self, name: str, *, up: bool) -> None: ...

    async def remove_link(self, name: str) -> None: ...

    async def add_address(self, link: str, address: str) -> None: ...

    async def remove_address(self, link: str, address: str) -> None: ...

    async def add_route(self, route: Route) -> None: ...

    async def remove_route(self, route: Route) -> None: ...

    async def snapshot(self) -> Snapshot: ...
