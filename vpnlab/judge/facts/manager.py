"""What the lab did itself, where at home the client's network manager would have done it."""

from collections.abc import Iterator

from vpnlab.judge.facts.facts import Facts


def manager_notes(facts: Facts) -> Iterator[str]:
    for fault in facts.device_faults() if facts.client.manager else ():
        if fault.without_manager:
            yield f"In {fault.kind}, {fault.without_manager}."
