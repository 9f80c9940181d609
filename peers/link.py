"""A running end of a tunnel. The kernel implements this in `linux.link`, and the model in memory."""

from typing import Protocol

from vpnlab.peers.wireguard import Device


class Link(Protocol):
    """A `Device` plugged into a UDP socket, a TUN and a clock."""

    device: Device

    def initiate(self, peer: bytes) -> None:
        """Start a handshake now, with retries."""

    def set_keepalive(self, peer: bytes, keepalive_s: int | None) -> None:
        """Change the persistent keepalive, and send the first now."""

    def rebind(self) -> None:
        """Go on from a new source port."""

    def close(self) -> None: ...
