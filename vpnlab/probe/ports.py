"""Give each of the probe's sockets a source port that no recent one had.

A proxy or TUN client may know a session by its source alone, and keep it long after the socket has closed. A message
from the same port would then be lost or follow the earlier one's route, and the verdict would depend on chance.
"""

import socket
from collections import OrderedDict
from contextlib import suppress

_REMEMBERED = 8192
_MOST_TRIES = 16
"""The device may have few ports, so after this many used ones the next is taken, whether it is used or not."""


class FreshPorts:
    """Opens the sockets of a `KernelNetwork` that does not listen."""

    def __init__(self, *, by_proxy: bool) -> None:
        """A proxy sees each TCP connection end, so those need no fresh ports."""
        self._kinds = (socket.SOCK_DGRAM,) if by_proxy else (socket.SOCK_DGRAM, socket.SOCK_STREAM)
        self._used: OrderedDict[int, None] = OrderedDict()

    def __call__(self, family: int, kind: int) -> socket.socket:
        if kind not in self._kinds:
            return socket.socket(family, kind)
        sock = _bound(family, kind)
        for _ in range(_MOST_TRIES):
            if not (port := sock.getsockname()[1]) or port not in self._used:
                break
            sock.close()
            sock = _bound(family, kind)
        self.avoid(sock)
        return sock

    def avoid(self, sock: socket.socket) -> None:
        """Keep later sockets off this one's port."""
        self._used[sock.getsockname()[1]] = None
        if len(self._used) > _REMEMBERED:
            self._used.popitem(last=False)


def _bound(family: int, kind: int) -> socket.socket:
    """For TCP, Linux gives `bind` odd ports and `connect` even ones, so these stay apart from the spray's too."""
    sock = socket.socket(family, kind)
    with suppress(OSError):  # A sandbox may forbid `bind`, and `connect` then chooses the port.
        sock.bind(("", 0))
    return sock
