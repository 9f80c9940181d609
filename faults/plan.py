"""Which host has which address in a world. Faults, the runner and the judge all name hosts by this plan."""

from functools import lru_cache
from ipaddress import ip_network

from msgspec import Struct, field

from vpnlab.faults.allowed import Allowed, parse_allowed
from vpnlab.faults.dns import WRONG_HOST
from vpnlab.faults.ranges import Ranges

DEFAULT_UPLINK = "eth0"
METADATA = "169.254.169.254"
LINK_LOCAL_V6 = "fe80::1"


class Lan(Struct, frozen=True):
    """A local network: a /24 and a /64, each given as the text that its addresses begin with."""

    prefix: str
    prefix_v6: str

    @property
    def router(self) -> tuple[str, str]:
        return f"{self.prefix}.1", f"{self.prefix_v6}1"

    @property
    def device(self) -> tuple[str, str]:
        return f"{self.prefix}.10", f"{self.prefix_v6}10"

    @property
    def visitor(self) -> tuple[str, str]:
        """The addresses of the neighbour that tries the client's ports."""
        return f"{self.prefix}.98", f"{self.prefix_v6}98"


class RelayAddress(Struct, frozen=True, omit_defaults=True):
    """An address at which the relay listens for one peer."""

    peer: str
    ip: str = field(name="address")
    port: int
    name: str | None = None
    moved: bool = False
    """If true, the endpoint's name resolves to this address only after the fault `endpoint-moves`."""
    second: bool = False
    """Whether this is a second port beside an earlier relay address. No config names such a port."""


class LabClient(Struct, frozen=True):
    """One of the lab's own clients, which connect to a server under test."""

    peer: str
    addresses: tuple[str, ...]
    """Its own addresses inside the tunnel."""
    targets: tuple[str, ...]
    """The hosts behind the server that only this client asks for."""


class Plan(Struct, frozen=True, kw_only=True):
    """The addresses of one world. A pair of addresses has the IPv4 one first."""

    lan: Lan
    other_lan: Lan
    outside: tuple[str, str]
    wrong_host: str
    relay_addresses: tuple[RelayAddress, ...] = field(name="doors")
    addresses: tuple[str, ...]
    """The client's addresses inside the tunnel."""
    dns_servers: tuple[str, ...]
    search_domains: tuple[str, ...]
    allowed_ips: tuple[str, ...]
    targets: tuple[str, ...]
    """Where the program sends its requests: inside AllowedIPs, one for each peer and family."""
    ports: tuple[int, ...] = ()
    """The ports at which the probe tries to get past a kill switch."""
    untried: int = 0
    """How many ports and ranges the probe left out. It is only read to upgrade recordings of the first release."""
    bad_configs: tuple[str, ...] = ()
    uplink: str = DEFAULT_UPLINK
    """The name of the device's physical link."""
    allowed: tuple[str, ...] = ()
    """The traffic that the user lets go around the tunnel, as `--allow` writes it."""
    user: tuple[int, int] | None = None
    """If the tunnel is meant for one user only, that user's uid and gid. The program runs with these ids."""
    assumed_setup: bool = False
    """The config is one for `wg setconf` and came without its script, so the addresses and routes are the lab's."""
    clients: tuple[LabClient, ...] = ()
    """If a server is under test, the lab's peers are its clients, and each sends from its relay address."""

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(relay_address.peer for relay_address in self.relay_addresses))

    @property
    def web_addresses(self) -> list[str]:
        """The addresses that the probe's names resolve to: the first target of each family."""
        return list({":" in target: target for target in reversed(self.targets)}.values())[::-1]

    @property
    def tunnelled_hosts(self) -> list[str]:
        """The hosts that must only be reached through the tunnel. A full tunnel answers for both families."""
        return list(dict.fromkeys([*self.targets, *(self.outside if self.ranges().full else ())]))

    @property
    def roles(self) -> dict[str, str]:
        """The address for each role, such as `lan` or `loopback`, that a DNS fault can give as its answer."""
        return {
            "loopback": "127.0.0.1",
            "metadata": METADATA,
            "lan": self.lan.router[0],
            "outside": self.outside[0],
            "loopback-v6": "::1",
            "link-local-v6": LINK_LOCAL_V6,
            "mapped": "::ffff:127.0.0.1",
            "unspecified": "0.0.0.0",
            "multicast": "233.252.0.1",
            WRONG_HOST: self.wrong_host,
        }

    def ranges(self) -> Ranges:
        return _ranges(self.allowed_ips)

    def allowed_traffic(self) -> tuple[Allowed, ...]:
        return _allowed(self.allowed, (self.lan, self.other_lan))


@lru_cache(maxsize=16)
def _allowed(texts: tuple[str, ...], lans: tuple[Lan, ...]) -> tuple[Allowed, ...]:
    own = [ip_network(text) for lan in lans for text in (f"{lan.prefix}.0/24", f"{lan.prefix_v6}/64")]
    return tuple(parse_allowed(text, own) for text in texts)


@lru_cache(maxsize=16)
def _ranges(allowed_ips: tuple[str, ...]) -> Ranges:
    return Ranges(map(ip_network, allowed_ips))
