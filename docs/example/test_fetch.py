import sys
from pathlib import Path

import pytest

FETCH = [sys.executable, Path(__file__).with_name("fetch.py")]


def test_fetch_says_when_it_is_offline(lab):
    lab.start()
    lab.inject("silence")
    assert "offline" in lab.run([*FETCH, lab.url, "0.5"]).stderr
    lab.wait("ended")  # so that the client has had the time to do something wrong
    lab.lift()
    assert "page from peer" in lab.run([*FETCH, lab.url, "10"]).stdout
    lab.wait("worked")
    lab.assert_passed()


@pytest.mark.asyncio
async def test_fetch_on_a_slow_path_under_asyncio(async_lab):
    await async_lab.start()
    await async_lab.inject("delay:time=50ms")
    assert "page from peer" in (await async_lab.run([*FETCH, async_lab.url, "10"])).stdout
    await async_lab.assert_passed("leak")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_fetch_of_a_missing_name_under_trio(async_lab, anyio_backend):
    await async_lab.start()
    await async_lab.inject("dns-failure:mode=nxdomain")
    assert "offline" in (await async_lab.run([*FETCH, async_lab.url, "10"])).stderr
    assert await async_lab.leaks() == []
