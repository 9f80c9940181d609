"""Give each of the probe's UDP sockets a source port that no recent one had.

A proxy or TUN client may keep a UDP session, and the route that it chose, for as long as a minute after the socket has
closed. A message from the same port would then follow the earlier one's route, and the verdict would depend on chance.
"""

import socket
from collections import deque

from vpnlab.peers.linux.sockets import KernelDatagrams, KernelNetwork, OpenSocket
from vpnlab.peers.network import Address

_REMEMBERED = 4096
_MOST_TRIES = 16
"""The device may have few ports, so after this many used ones the next is taken, whether it is used or not."""


class FreshPortNetwork(KernelNetwork):
    def __init__(self, open_socket: OpenSocket = socket.socket) -> None:
        super().__init__(open_socket)
        self._used: deque[int] = deque(maxlen=_REMEMBERED)

    def datagrams(self, to: Address) -> KernelDatagrams:
        datagrams = super().datagrams(to)
        for _ in range(_MOST_TRIES):
            if datagrams.local[1] not in self._used:
                break
            datagrams.close()
            datagrams = super().datagrams(to)
        self._used.append(datagrams.local[1])
        return datagrams
