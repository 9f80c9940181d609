"""Cases under pytest-xdist.

A worker learns of its tests a few at a time, and so could not start them side by side. So the cases are split into
one share for each worker, by a rule that both sides know, and the scheduler hands out each share whole.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import pytest

from vpnlab.pytest_plugin.items import PREFIX


def deal(nodeids: Iterable[str], workers: int) -> dict[str, int]:
    """The share of each case among the selected tests."""
    cases = (nodeid for nodeid in nodeids if nodeid.startswith(PREFIX))
    return {nodeid: index % workers for index, nodeid in enumerate(cases)}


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
        @cached_property
        def shares(self) -> dict[str, int]:
            return deal(self.collection, self.numnodes)

        def _split_scope(self, nodeid: str) -> str:
            if nodeid in self.shares:
                return f"{PREFIX}{self.shares[nodeid]}"
            return super()._split_scope(nodeid) if mode in grouping else nodeid

    return Shares(config, log)
