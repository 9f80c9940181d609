"""Cases under pytest-xdist.

A worker learns of its tests a few at a time, and so could not start them side by side. So the cases are split into
one share for each worker, by a rule that both sides know, and the scheduler hands out each share whole.
"""

import zlib
from typing import Any

import pytest

from vpnlab.pytest_plugin.items import PREFIX


def share_of(nodeid: str, workers: int) -> int:
    return zlib.crc32(nodeid.encode()) % workers


def make_scheduler(config: pytest.Config, log: object) -> object | None:
    """Other tests are grouped as --dist says."""
    from xdist import scheduler

    mode = config.getoption("dist")
    if mode == "each":
        return None
    grouping = {
        "loadscope": scheduler.LoadScopeScheduling,
        "loadfile": scheduler.LoadFileScheduling,
        "loadgroup": scheduler.LoadGroupScheduling,
    }
    base: Any = grouping.get(mode, scheduler.LoadScopeScheduling)

    class Shares(base):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            if nodeid.startswith(PREFIX):
                return f"{PREFIX}{share_of(nodeid, self.numnodes)}"
            return super()._split_scope(nodeid) if mode in grouping else nodeid

    return Shares(config, log)
