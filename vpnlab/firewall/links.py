"""How the device's links are joined to each other, as a macvlan link is to its parent and a bridge to its ports."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vpnlab.firewall.setting import INNER_LINKS, Setting


@dataclass(frozen=True)
class Stacks:
    pairs: frozenset[tuple[str, str]] = frozenset()
    """Each pair is a link and one that lies below it. The two ends of a veth pair lie below each other."""

    @classmethod
    def read(cls, text: str) -> "Stacks":
        lines = (line.partition(" ") for line in text.split("\n") if line)
        return cls(frozenset((upper, lower) for upper, _, lower in lines))

    def leading_out(self, setting: Setting) -> set[str]:
        """Return the uplinks, and each link from which a packet gets to an uplink without being routed."""
        inner = *INNER_LINKS, *setting.inner_links
        outer = (lower for _, lower in self.pairs if not any(fnmatchcase(lower, each) for each in inner))
        return self._joined_to([*setting.uplinks, *outer])

    def true_tunnels(self, setting: Setting) -> list[str]:
        """Return the tunnels' names, except any that belongs to a link stacked on an uplink, such as a macvlan link."""
        taken = self.leading_out(setting) & {upper for upper, _ in self.pairs}
        return [name for name in setting.tunnels if name not in taken]

    def looping(self) -> set[str]:
        """Return the links on which the device receives its own packets. Such packets arrive with their marks."""
        return self._joined_to(upper for upper, lower in self.pairs if (lower, upper) in self.pairs)

    def _joined_to(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        while more := {name for pair in self.pairs if not found.isdisjoint(pair) for name in pair} - found:
            found |= more
        return found
