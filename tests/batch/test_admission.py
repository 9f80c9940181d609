import os
import queue
import threading
from contextlib import ExitStack

import pytest

from vpnlab.batch.admission import Places, Turns, idle_s


class Machine:
    """Each look at it waits for the test's answer."""

    def __init__(self):
        self.looks = queue.Queue()

    def look(self, over):
        self.looks.put(answer := queue.Queue())
        return answer.get(timeout=30)

    def answer(self, spare):
        self.looks.get(timeout=30).put(spare)


def calm():
    return False


def second_start(turns):
    started = threading.Event()

    def start():
        with turns.take():
            started.set()

    threading.Thread(target=start).start()
    return started


def test_a_start_keeps_its_turn_on_a_busy_machine_until_there_is_cpu_to_spare():
    machine = Machine()
    turns = Turns(1, machine.look, calm)
    with turns.take():
        second = second_start(turns)
        for _ in range(10):
            machine.answer(False)
        assert not second.is_set()
        machine.answer(True)
        assert second.wait(30)
    machine.answer(True)


def test_an_extra_case_runs_only_once_there_is_cpu_to_spare():
    machine = Machine()
    places = Places(1, machine.look)
    with places.take():
        second = second_start(places)
        for _ in range(50):
            machine.answer(False)
        assert not second.is_set()
        machine.answer(True)
        assert second.wait(30)


def test_on_a_busy_machine_a_case_takes_the_place_of_one_that_has_ended():
    looking = threading.Event()
    places = Places(1, lambda ended: looking.set() or not ended.wait(60))
    with places.take():
        second = second_start(places)
        assert looking.wait(30)
    assert second.wait(30)


def test_a_machine_that_is_always_busy_still_lets_the_next_case_start():
    turns = Turns(1, lambda over: False, calm)
    with turns.take():
        assert second_start(turns).wait(30)


def test_a_case_that_is_up_or_has_ended_gives_its_turn_back():
    turns = Turns(2, lambda over: not over.wait(60), calm)
    with ExitStack() as first, turns.take() as up:
        first.enter_context(turns.take())
        first.close()
        with turns.take():
            up()
            assert second_start(turns).wait(30)


def test_idle_time_counts_only_the_cores_that_may_be_used(monkeypatch):
    assert idle_s() > 0
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set())
    assert idle_s() == 0


@pytest.mark.parametrize(("swamped_for", "closed", "looks"), [(7, False, 8), (1000, False, 200), (1000, True, 0)])
def test_a_start_waits_a_bounded_time_while_the_machine_is_swamped(swamped_for, closed, looks):
    seen = []
    turns = Turns(1, lambda over: True, lambda: seen.append(1) or len(seen) <= swamped_for)
    turns.closed = closed
    with turns.take():
        assert len(seen) == looks


def test_cases_that_swamp_the_machine_are_waited_for_until_few_are_left():
    looks, running = [], ExitStack()

    def swamped_by_two():
        looks.append(1)
        if len(looks) == 1000:
            running.close()
        return 2 < len(looks) <= 1000

    turns = Turns(1, lambda over: True, swamped_by_two)
    for _ in range(2):
        running.enter_context(turns.take())
    with turns.take():
        assert len(looks) == 1001


def test_a_machine_that_stays_swamped_is_waited_for_only_once():
    looks = []
    turns = Turns(1, lambda over: True, lambda: looks.append(1) or True)
    counts = []
    for _ in range(3):
        with turns.take():
            counts.append(len(looks))
    assert counts[0] > 100
    assert counts[1:] == [counts[0] + 1, counts[0] + 2]
