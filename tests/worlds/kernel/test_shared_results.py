import os
import tempfile

import anyio
import pytest

from vpnlab.worlds.kernel.process.shared_results import SharedResults


@pytest.fixture
def ask():
    with tempfile.TemporaryFile() as file:

        def ask(key, result):
            async def work():
                return result() if callable(result) else result

            return anyio.run(SharedResults(file).once, key, work)

        yield ask


def test_the_first_result_for_a_key_is_kept_even_if_it_is_empty(ask):
    assert [ask("a", "1 2"), ask("b", ""), ask("a", "3"), ask("b", "4")] == ["1 2", "", "1 2", ""]


def test_keys_that_meet_in_one_slot_do_not_get_each_others_result(ask):
    keys = [str(number) for number in range(300, 0, -1)]
    assert [ask(key, key) for key in keys] == keys


def test_work_that_fails_or_gives_too_much_is_done_again(ask):
    with pytest.raises(OSError, match="Bad file descriptor"):
        ask("a", lambda: os.close(-1))
    assert [ask("a", "9" * 5000), ask("a", "1")] == ["9" * 5000, "1"]
