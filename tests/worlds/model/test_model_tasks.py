"""The model's event loop must treat anyio code as trio does."""

import asyncio
import gc
from contextvars import ContextVar
from itertools import count
from random import Random

import anyio
import pytest
import trio
from trio.testing import MockClock

from vpnlab.worlds.model.clock import Clock

WAITS = ("sleep", "sleep", "event", "semaphore")
ACTS = ("cancel", "move", "set", "fail")
BLOCKS = ("scope", "scope", "shield", "group", "group", "cleanup")


def run(main, seed=0):
    Clock(Random(seed), pytest.fail).run(main)


def draw(random, ids, depth=0):
    """Return a random program. Each step is its kind, an id, a time, a choice, and the programs inside it."""
    steps = []
    for kind in random.choices(WAITS + ACTS + (BLOCKS * 2 if depth < 3 else ()), k=random.randint(1, 3)):
        inner = [draw(random, ids, depth + 1) for _ in range({"group": 3, "cleanup": 2}.get(kind, kind in BLOCKS))]
        steps.append((kind, next(ids), random.uniform(100, 10_000), random.randrange(100), inner))
    return steps


class Interpreter:
    """Runs a program. Each step begins with a sleep of its own, so that the order of tasks cannot matter."""

    def __init__(self, program):
        self.program, self.log = program, {}

    async def main(self):
        self.began, self.event, self.semaphore = anyio.current_time(), anyio.Event(), anyio.Semaphore(1)
        try:
            with anyio.move_on_after(10**6) as scope:
                await self.take(self.program, [scope])
        except* ValueError as errors:
            self.log["failed"] = sorted(leaves(errors))

    async def take(self, steps, scopes):
        for step in steps:
            ended = "normally"
            try:
                await anyio.sleep(step[2] / 7)
                await self.do(*step, scopes)
            except BaseException as error:
                ended = sorted(leaves(error)) or "cancelled"
                raise
            finally:
                self.log[step[1]] = ended, anyio.current_time() - self.began

    async def do(self, kind, id, seconds, choice, inner, scopes):
        match kind:
            case "sleep":
                await anyio.sleep(seconds if choice % 4 else 0)
            case "event":
                await self.event.wait()
            case "semaphore":
                async with self.semaphore:
                    await anyio.sleep(seconds)
            case "set":
                self.event.set()
            case "cancel":
                scopes[choice % len(scopes)].cancel()
            case "move":
                scopes[choice % len(scopes)].deadline = anyio.current_time() + seconds - 1000
            case "fail" if choice % 2:
                raise ValueError(id)
            case "scope" | "shield":
                with anyio.move_on_after(seconds, shield=kind == "shield") as scope:
                    await self.take(inner[0], [*scopes, scope] if kind == "scope" else scopes)
                self.log[f"caught {id}"] = scope.cancelled_caught, scope.cancel_called
            case "cleanup":
                try:
                    await self.take(inner[0], scopes)
                finally:
                    with anyio.move_on_after(seconds, shield=True):
                        await self.take(inner[1], scopes)
            case "group":
                async with anyio.create_task_group() as tasks:
                    for program in inner[1:]:
                        tasks.start_soon(self.take, program, [*scopes, tasks.cancel_scope])
                    await self.take(inner[0], [*scopes, tasks.cancel_scope])


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [repr(error)] if isinstance(error, Exception) else []


def test_random_programs_end_each_step_as_under_trio():
    endings = set()
    for seed in range(300):
        ours, theirs = (Interpreter(draw(Random(seed), count())) for _ in range(2))
        run(ours.main, seed)
        trio.run(theirs.main, clock=MockClock(autojump_threshold=0))
        assert ours.log.keys() == theirs.log.keys(), seed
        for key, entry in theirs.log.items():
            if isinstance(key, int):
                endings.add(entry[0] if isinstance(entry[0], str) else "failed")
                assert ours.log[key] == (entry[0], pytest.approx(entry[1], abs=0.01)), (seed, key)
            else:
                assert ours.log[key] == entry, (seed, key)
    assert endings == {"normally", "cancelled", "failed"}


def order_of_cancelled_tasks(seed):
    order = []

    async def task(number):
        try:
            await anyio.sleep_forever()
        finally:
            order.append(number)

    async def main():
        with anyio.move_on_after(3600):
            async with anyio.create_task_group() as tasks:
                for number in range(50):
                    tasks.start_soon(task, number)

    run(main, seed)
    return order


def test_the_seed_alone_orders_the_tasks():
    orders = [order_of_cancelled_tasks(seed) for seed in (1, 1, 1, 2)]
    assert orders[0] == orders[1] == orders[2] != orders[3]


def test_a_started_task_gives_its_value_and_has_its_own_context():
    variable = ContextVar("variable")

    async def task(task_status):
        inherited = variable.get()
        variable.set("child")
        task_status.started(inherited)

    async def main():
        variable.set("parent")
        async with anyio.create_task_group() as tasks:
            assert await tasks.start(task) == variable.get() == "parent"

    run(main)


def test_a_wait_that_nothing_can_end_is_an_error():
    with pytest.raises(RuntimeError, match="nothing is due"):
        run(anyio.sleep_forever)


def test_a_wait_of_another_event_loop_is_an_error():
    async def main():
        with anyio.move_on_after(1):
            await trio.lowlevel.cancel_shielded_checkpoint()

    with pytest.raises(RuntimeError, match="another event loop"):
        run(main)


@pytest.mark.filterwarnings("error")
def test_an_interrupt_comes_out_plain_and_leaves_nothing_behind():
    unwound, thresholds = [], gc.get_threshold()

    async def waits():
        try:
            await anyio.sleep(10)
        finally:
            unwound.append(True)

    async def interrupted():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(waits)
            await anyio.sleep(1)
            tasks.start_soon(waits)  # This one never runs.
            raise KeyboardInterrupt

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(interrupted)
            await waits()

    with pytest.raises(KeyboardInterrupt):
        run(main)
    assert (unwound, gc.get_threshold()) == ([True, True], thresholds)
    gc.collect()
    asyncio.run(anyio.sleep(0))
