"""Watches whether a boot or a reload gave the device the rules that the real machine would have after one."""

from collections.abc import Iterator

from vpnlab.base.untried import Untried, not_tried
from vpnlab.judge.watchers.base import Watcher
from vpnlab.recording.settings import Unsaved

_REMEDY = (
    "Save what is loaded, and take the snapshot again. "
    "Accept this only if something else loads it at each boot, before the network."
)


class UnsavedRules(Watcher):
    def untried(self) -> Iterator[Untried]:
        for each in self.recording.all(Unsaved):
            yield not_tried("unsaved-rules", f"a real {each.moment} may end otherwise: {each.why}", _REMEDY)
