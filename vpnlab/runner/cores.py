"""Records how long the client and the program waited for a core, so that a swamped machine is not blamed on them."""

import anyio

from vpnlab.recording.events import Waited
from vpnlab.runner.world import World

_EVERY_S = 0.4
_WORTH_A_LINE_S = 0.02


async def watch_waits(world: World) -> None:
    """Until cancelled, or at once in a world where nothing waits."""
    since, before = anyio.current_time(), await world.device.core_waits()
    while before is not None:
        await anyio.sleep(_EVERY_S)
        now, waits = anyio.current_time(), await world.device.core_waits() or {}
        # The threads of one process wait side by side. Processes often wait one after the other.
        longest: dict[int, float] = {}
        for (process, thread), total_s in waits.items():
            longest[process] = max(longest.get(process, 0), total_s - before.get((process, thread), 0))
        if (waited_s := sum(longest.values())) >= _WORTH_A_LINE_S:
            # The kernel counts a wait when it is over, so one may be longer than the time since the last look.
            began = min(since, now - max(longest.values()))
            world.recorder.emit(Waited(at=began, until=now, seconds=round(min(waited_s, now - began), 3)))
        since, before = now, waits
