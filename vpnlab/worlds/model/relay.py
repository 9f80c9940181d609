"""The relay in memory: it hands each datagram to the `Path`, and keeps a NAT's mappings towards the peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vpnlab.faults.path import Direction
from vpnlab.peers.network import Address
from vpnlab.relay.path import Listener, Path
from vpnlab.worlds.model.clock import Clock
from vpnlab.worlds.model.ip import UDP, Packet

HOP_S = 0.0002
"""From the device to the router or a peer, or back."""


@dataclass(frozen=True, slots=True)
class _Upstream:
    client: Address
    door: Address
    target: str
    mapping: int


class ModelRelay:
    def __init__(
        self,
        path: Path,
        clock: Clock,
        ports: Iterator[int],
        doors: dict[Address, Listener],
        to_device: Callable[[Packet], None],
        on_activity: Callable[[], None],
    ) -> None:
        """`on_activity` is called when the path has something to flush. A listener's later door is its second port."""
        self.doors = doors
        self._doors_of = {each: [door for door in doors if doors[door] == each] for each in doors.values()}
        self._path = path
        self._clock = clock
        self._ports = ports
        self._to_device = to_device
        self._on_activity = on_activity
        self._targets: dict[str, Callable[[bytes, Address], None]] = {}
        self._upstreams: dict[Address, _Upstream] = {}
        self._sources: dict[tuple[Address, Address, str], Address] = {}

    def attach(self, target: str, on_datagram: Callable[[bytes, Address], None]) -> "_PeerSocket":
        self._targets[target] = on_datagram
        return _PeerSocket(self.carry_down)

    def carry_up(self, packet: Packet) -> None:
        self._carry(packet.data, "up", packet.source, self._doors_of[self.doors[packet.destination]][0], 0, None)

    def carry_down(self, data: bytes, to: Address) -> None:
        if upstream := self._upstreams.get(to):
            self._carry(data, "down", upstream.client, upstream.door, upstream.mapping, upstream.target)

    def _carry(
        self, data: bytes, direction: Direction, client: Address, door: Address, mapping: int, target: str | None
    ) -> None:
        clock, listener = self._clock, self.doors[door]
        now = clock.now
        self._on_activity()
        current = self._path.carry_untouched((data,), direction, client, listener, now, mapping, target)
        if current is not None:
            deliveries = [(data, 0.0, listener.peer, current, False)]
        else:
            # A rejection is not sent on: the client's socket is not connected, so Linux would not tell it.
            outcome = self._path.carry(data, direction, client, listener, now, mapping, target)
            deliveries = [(x.data, x.delay_s, x.target, x.mapping, x.from_second_port) for x in outcome.deliveries]
        for data, delay_s, target, mapping, second in deliveries:
            if direction == "up":
                clock.call_at(now + HOP_S + delay_s, self._deliver_up, data, client, door, target, mapping)
            else:
                source = self._doors_of[listener][1] if second else door
                clock.call_at(now + HOP_S + delay_s, self._to_device, Packet(UDP, source, client, data))

    def _deliver_up(self, data: bytes, client: Address, door: Address, target: str, mapping: int) -> None:
        source = self._sources.get((client, door, target))
        if source is None or self._upstreams[source].mapping < mapping:
            if source is not None:
                del self._upstreams[source]
            source = self._sources[client, door, target] = "127.0.0.1", next(self._ports)
            self._upstreams[source] = _Upstream(client, door, target, mapping)
        self._targets[target](data, source)


class _PeerSocket:
    def __init__(self, carry_down: Callable[[bytes, Address], None]) -> None:
        self._carry_down = carry_down

    def send_to(self, data: bytes, to: Address) -> None:
        self._carry_down(data, to)

    def close(self) -> None:
        """A peer keeps its port for as long as the world lasts."""
