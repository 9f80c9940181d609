"""The built-in rows. The table in docs/protocol.md is generated from them."""

from vpnlab.peers.script.row import Row
from vpnlab.peers.script.rows import ages, cookies, data, endpoints, handshakes, responses, routing, timers, two_peers

_FOUND = [
    each
    for module in (routing, endpoints, handshakes, responses, data, cookies, timers, ages, two_peers)
    for each in vars(module).values()
    if isinstance(each, Row)
]
ROWS = {each.id: each for each in sorted(_FOUND, key=lambda each: each.number)}
