"""What became of the routes, ranges and resolvers that the LAN announced."""

from collections.abc import Iterator

from vpnlab.faults.device.announcements import Announcement
from vpnlab.judge.facts.facts import Facts
from vpnlab.recording.announcements import Announced


def without_effect(facts: Facts) -> Iterator[str]:
    """An offer that the device neither took nor was kept from has shown nothing."""
    announced = facts.recording.all(Announced)
    for each in announced:
        if each.outcome == "missed":
            yield f"{each.by} offered {each.offer}, but it took no effect on the device ({each.detail})"
    for episode in facts.episodes:
        if isinstance(episode.fault, Announcement) and not any(
            episode.on <= each.at <= episode.in_force for each in announced
        ):
            yield f"nothing shows that {episode.fault.spec} took effect on the device"


def effects(facts: Facts) -> Iterator[str]:
    for each in facts.recording.all(Announced):
        if each.outcome == "blocked":
            yield f"the firewall kept {each.by} from pushing {each.offer} ({each.detail})"
        else:
            yield f"the device took {each.offer} from {each.by}{f' ({each.detail})' if each.detail else ''}"
