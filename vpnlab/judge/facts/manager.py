"""What the faults of a case left untried for a client that runs a network manager."""

from collections.abc import Iterator

from vpnlab.judge.facts.facts import Facts


def manager_notes(facts: Facts) -> Iterator[str]:
    for fault in facts.device_faults() if facts.client.manager else ():
        if fault.limit_if_managed:
            yield f"In {fault.kind}, {fault.limit_if_managed}."
