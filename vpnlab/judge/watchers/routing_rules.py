"""The client's own routing rules, which the messages to other services try. `Uplink` sees those that get out."""

from collections.abc import Iterable

from vpnlab.base.untried import Untried
from vpnlab.judge.services import unsent
from vpnlab.judge.watchers.base import Watcher


class RoutingRules(Watcher):
    def untried(self) -> Iterable[Untried]:
        return unsent(self.facts)
