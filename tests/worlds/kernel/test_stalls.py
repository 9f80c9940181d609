"""The lab notes when it stalled, for as long as the case lasts."""

import anyio
import trio.testing

from vpnlab.recording.events import Stall
from vpnlab.worlds.kernel.witnesses.watch import Watch


def stalls(*, before_the_end_s, after_the_end_s):
    events, clock = [], trio.testing.MockClock(autojump_threshold=0)

    async def case():
        watch = Watch(events.append)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch.tick)
            await anyio.sleep(1.05)
            clock.jump(before_the_end_s)
            watch.end_timing()
            clock.jump(after_the_end_s)
            await anyio.sleep(1)
            tasks.cancel_scope.cancel()

    trio.run(case, clock=clock)
    return [round(event.until - event.at) for event in events if isinstance(event, Stall)]


def test_a_stall_in_the_cases_last_moment_counts():
    assert stalls(before_the_end_s=3, after_the_end_s=5) == [3]


def test_the_work_on_the_log_after_the_case_is_no_stall():
    assert stalls(before_the_end_s=0, after_the_end_s=5) == []
