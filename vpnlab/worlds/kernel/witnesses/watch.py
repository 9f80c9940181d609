"""Flushes the captures regularly, proves that the router's capture works, and records when the lab itself stalled."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Literal

import anyio

from vpnlab.base.units import next_beat
from vpnlab.faults.validation import IMPOSTOR
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.recording.events import Event, Sentinel, Stall
from vpnlab.recording.packets import Dial, PacketTally
from vpnlab.runner.device import Device
from vpnlab.runner.world import DEVICE
from vpnlab.worlds.kernel.network.links import PEER_LINK, ROUTER_LINK
from vpnlab.worlds.kernel.witnesses import capture

TICK_S = 0.1

_STALL_S = 0.1
_SENTINEL_WAIT_S = 5


class Watch:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._captures: list[capture.Capture] = []
        self._sentinels: dict[bytes, anyio.Event] = {}
        self._due = inf
        self.guest_ports: set[int] = set()
        self.dials: set[Dial] = set()

    def watch_router(
        self,
        router: NetworkNamespace,
        bulk: list[list[capture.Match]],
        link: str = ROUTER_LINK,
        *,
        added: str | None = None,
    ) -> Callable[[], None]:
        """Capture on a router's link, and return a function that stops the capture.

        If a fault added the link, `added` is the device's name for its own end.
        """
        tally = PacketTally(
            DEVICE, self._emit, head_bytes=64, link=added, dials=self.dials, guest_ports=self.guest_ports
        )
        self._captures.append(witness := capture.Capture(router, link, bulk, tally, self._on_sentinel))

        def stop() -> None:
            self._captures.remove(witness)
            witness.close()

        return stop

    def watch_peer(self, name: str, network: NetworkNamespace) -> None:
        bulk = [] if name == IMPOSTOR else [*capture.tcp_without_syn(), *capture.spray()]
        self._captures.append(capture.Capture(network, PEER_LINK, bulk, PacketTally(name, self._emit)))

    def close(self) -> None:
        """Close the captures, which records what they still hold."""
        while self._captures:
            self._captures.pop().close()

    async def tick(self) -> None:
        self._due = anyio.current_time()
        while self._due < inf:
            self._due = next_beat(self._due, TICK_S)
            await anyio.sleep_until(self._due)
            self._note_stall()
            for witness in self._captures:
                witness.flush()

    def end_timing(self) -> None:
        """Stop recording stalls. The case is over, so slow work such as writing a long log cannot affect its result."""
        self._note_stall()
        self._due = inf

    def _note_stall(self) -> None:
        if (now := anyio.current_time()) - self._due > _STALL_S:
            self._emit(Stall(at=self._due, until=now))
            self._due = now

    async def send_sentinel(self, which: Literal["start", "end"], device: Device, link: str) -> None:
        if await self.sees_sentinel(device, link):
            self._emit(Sentinel(at=anyio.current_time(), which=which))

    async def sees_sentinel(self, device: Device, link: str) -> bool:
        nonce, seen = os.urandom(64), anyio.Event()
        self._sentinels[nonce] = seen
        # If the client has taken the link away, no sentinel is seen, and the judge says so.
        for ether_type, head in capture.SENTINEL_HEADS.items():
            with suppress(OSError), anyio.move_on_after(_SENTINEL_WAIT_S):
                with device.open_socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sock:
                    sock.sendto(head + nonce, (link, ether_type, 0, 0, b"\xff" * 6))  # this raises if a filter drops it
                await seen.wait()
                break
        return seen.is_set()

    def _on_sentinel(self, data: bytes) -> bool:
        if seen := self._sentinels.pop(data, None):
            seen.set()
        return seen is not None
