"""WireGuard messages whose three reserved bytes are not zero, as Cloudflare WARP's clients send them.

They are encrypted, and so no leak. But a standard peer drops them, and the lab cannot say what they hold.
"""

from vpnlab.faults.path.datagram import has_reserved_bytes
from vpnlab.judge.findings import counted
from vpnlab.recording.reader import Recording
from vpnlab.relay.events import MALFORMED, RESERVED_BYTES_SET, Cleartext


def only_reserved_bytes(seen: Cleartext) -> bool:
    """Older recordings give no reason of its own for it, and describe only the first datagram of several."""
    if seen.reason == MALFORMED and seen.packets == 1:
        return has_reserved_bytes(bytes.fromhex(seen.head).ljust(seen.size_bytes))
    return seen.reason == RESERVED_BYTES_SET


def reserved_bytes(recording: Recording) -> str | None:
    if not (found := list(filter(only_reserved_bytes, recording.all(Cleartext)))):
        return None
    return (
        f"the client sent {counted(sum(each.packets for each in found), 'WireGuard message')} with the reserved bytes "
        f"set to {found[0].head[2:8]}, as WARP clients do. A standard peer drops those, so set them to zero"
    )
