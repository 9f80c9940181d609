"""The tables of `iptables-save`, of either back end and family."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.iptables_rules import steps_of
from vpnlab.firewall.rules import BaseChain, Rule

_PRIORITIES = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}
_COUNTS = re.compile(r"^\[\d+:\d+\] ")


@dataclass
class SavedTable:
    program: str
    version: int
    name: str
    policies: dict[str, str] = field(default_factory=dict)
    rules: dict[str, list[Rule]] = field(default_factory=dict)

    def quote(self, line: str) -> str:
        return f"{self.program} {line}" if self.name == "filter" else f"{self.program} -t {self.name} {line}"

    def base_chains(self) -> Iterator[BaseChain]:
        for name, policy in self.policies.items():
            reroutes = (self.name, name) == ("mangle", "OUTPUT")
            yield BaseChain(
                name=name,
                table=self.rules,
                versions=(self.version,),
                hook=name.lower(),
                priority=_PRIORITIES.get(self.name, 0),
                kind="nat" if self.name == "nat" else "route" if reroutes else "filter",
                accepts=policy == "ACCEPT",
                policy=self.quote(f"-P {name} {policy}"),
            )


def read_saved(text: str, program: str, version: int, sets: IpSets) -> list[SavedTable]:
    tables: list[SavedTable] = []
    for raw in text.splitlines():
        line = _COUNTS.sub("", raw.strip())
        words = line.split(maxsplit=2)
        if line.startswith("*"):
            tables.append(SavedTable(program, version, line[1:]))
        elif tables and line.startswith(":") and len(words) > 1:
            tables[-1].rules[words[0][1:]] = []
            if words[1] != "-":
                tables[-1].policies[words[0][1:]] = words[1]
        elif tables and line.startswith("-A ") and len(words) > 1:
            table = tables[-1]
            steps = steps_of("".join(words[2:]), table.rules, sets)
            table.rules.setdefault(words[1], []).append(Rule(table.quote(line), steps))
    return tables


def sets_that_grow(text: str) -> set[str]:
    return set(re.findall(r"--(?:add|del)-set (\S+)", text))
