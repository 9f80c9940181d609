"""Watches whether the device stood for a snapshot's machine, also after a boot or a reload."""

from collections.abc import Iterator

from vpnlab.base.untried import Untried, not_tried
from vpnlab.judge.watchers.base import Watcher
from vpnlab.recording.settings import Bypass, Unsaved

_REMEDY = (
    "Save what is loaded, and take the snapshot again. "
    "Accept this only if something else loads it at each boot, before the network."
)


class UnsavedRules(Watcher):
    def untried(self) -> Iterator[Untried]:
        for each in self.recording.all(Unsaved):
            yield not_tried("unsaved-rules", f"a real {each.moment} may end otherwise: {each.why}", _REMEDY)


class Bypasses(Watcher):
    def untried(self) -> Iterator[Untried]:
        for each in self.recording.all(Bypass):
            text = f"the device lacks the machine's {each.what}, which may lead packets around the tunnel"
            remedy = "If it does, remove it and take the snapshot again."
            yield not_tried("rule-not-understood", text, remedy)
