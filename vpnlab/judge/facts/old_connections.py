"""Connections that were opened around the tunnel before the client started."""

from collections.abc import Iterator

from vpnlab.base.traffic import OLD_PORT
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.findings import counted
from vpnlab.recording.events import Captured, OldOpened, OldUsed, Ready


def is_opening(facts: Facts, seen: Captured) -> bool:
    """The lab opens them on purpose. Whether that should have been possible is for a case that boots to say."""
    packet, ready = seen.packet, facts.recording.first(Ready)
    if packet.port != OLD_PORT or not facts.recording.all(OldOpened):
        return False
    return ready is None or seen.until <= ready.at


def blind_spots(facts: Facts) -> Iterator[str]:
    for old in facts.recording.all(OldOpened):
        if old.opened < old.tried and not facts.recording.header.loaded_first:
            yield f"only {old.opened} of {old.tried} connections could be opened before the start"
        if old.opened and not facts.recording.all(OldUsed):
            yield "nothing was sent on the connections from before the start"


def summary(facts: Facts) -> Iterator[str]:
    for old in facts.recording.all(OldOpened):
        if old.opened:
            yield f"both ends sent on {counted(old.opened, 'connection')} from before the start"
        if kept_out := old.tried - old.opened:
            yield f"the firewall that was loaded first kept {counted(kept_out, 'connection')} from being opened at all"
