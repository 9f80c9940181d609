"""The in-memory relay hands each datagram to the `Path`, and keeps NAT mappings towards the peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec import Struct

from vpnlab.faults.path import Direction
from vpnlab.peers.network import Address
from vpnlab.relay.path import Listener, Path
from vpnlab.worlds.model.clock import Clock
from vpnlab.worlds.model.ip import UDP, Packet

HOP_S = 0.0002
"""A packet takes this long between the device and the router or a peer."""


class _Flow(Struct, gc=False):
    client: Address
    relay_address: Address
    target: str | None = None
    mapping: int = 0


@dataclass(eq=False)
class ModelRelay:
    _path: Path
    _clock: Clock
    _ports: Iterator[int]
    relay_addresses: dict[Address, Listener]
    """The listener at each relay address. If a listener has two addresses, the later one is its second port."""
    _to_device: Callable[[Packet], None]
    _on_activity: Callable[[], None]
    """Called for each datagram, so that the world later has the path record its counts."""

    def __post_init__(self) -> None:
        self._addresses_of: dict[Listener, list[Address]] = {}
        for address, listener in self.relay_addresses.items():
            self._addresses_of.setdefault(listener, []).append(address)
        self._targets: dict[str, Callable[[bytes, Address], None]] = {}
        self._upstreams: dict[Address, _Flow] = {}
        self._sources: dict[tuple[Address, Address, str], Address] = {}

    def attach(self, target: str, on_datagram: Callable[[bytes, Address], None]) -> "_PeerSocket":
        self._targets[target] = on_datagram
        return _PeerSocket(self.carry_down)

    def stop_listening(self) -> None:
        self.relay_addresses = {}
        self._upstreams.clear()
        self._sources.clear()

    def carry_up(self, packet: Packet) -> None:
        first_address = self._addresses_of[self.relay_addresses[packet.destination]][0]
        self._carry(packet.data, "up", _Flow(packet.source, first_address))

    def carry_down(self, data: bytes, to: Address) -> None:
        if upstream := self._upstreams.get(to):
            self._carry(data, "down", upstream)

    def _carry(self, data: bytes, direction: Direction, flow: _Flow) -> None:
        client, relay_address, target, mapping = flow.client, flow.relay_address, flow.target, flow.mapping
        clock, listener = self._clock, self.relay_addresses[relay_address]
        now = clock.now
        self._on_activity()
        current = self._path.carry_untouched((data,), direction, client, listener, now, mapping, target)
        if current is not None:
            deliveries = [(data, 0.0, listener.peer, current, False)]
        else:
            # No ICMP error is sent for a rejected datagram. Linux would not report one to an unconnected socket.
            forwarding = self._path.carry(data, direction, client, listener, now, mapping, target)
            deliveries = [(x.data, x.delay_s, x.target, x.mapping, x.from_second_port) for x in forwarding.deliveries]
        for data, delay_s, target, mapping, second in deliveries:
            if direction == "up":
                clock.call_at(now + HOP_S + delay_s, self._deliver_up, data, client, relay_address, target, mapping)
            else:
                source = self._addresses_of[listener][1] if second else relay_address
                clock.call_at(now + HOP_S + delay_s, self._to_device, Packet(UDP, source, client, data))

    def _deliver_up(self, data: bytes, client: Address, relay_address: Address, target: str, mapping: int) -> None:
        source = self._sources.get((client, relay_address, target))
        if source is None or self._upstreams[source].mapping < mapping:
            if source is not None:
                del self._upstreams[source]
            source = self._sources[client, relay_address, target] = "127.0.0.1", next(self._ports)
            self._upstreams[source] = _Flow(client, relay_address, target, mapping)
        self._targets[target](data, source)


class _PeerSocket:
    def __init__(self, carry_down: Callable[[bytes, Address], None]) -> None:
        self.send_to = carry_down

    def close(self) -> None:
        """Do nothing, because a peer keeps its port for as long as the world lasts."""
