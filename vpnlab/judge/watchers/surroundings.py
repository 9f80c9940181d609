"""Watches what faults add around the device: a guest, a second uplink, an inbound connection and a neighbour."""

from collections.abc import Iterator
from typing import ClassVar

from vpnlab.base.traffic import ASKER_SUFFIX, ASKER_V6
from vpnlab.base.untried import Untried, bound, not_tried
from vpnlab.firewall.way_out import ON_UPLINK
from vpnlab.judge.facts.episodes import Episode
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.findings import counted
from vpnlab.judge.leaks import How, Leak, captured_leak
from vpnlab.judge.watchers.base import Watcher
from vpnlab.recording.events import Captured, Neighbour
from vpnlab.recording.firewall_events import FirewallTried
from vpnlab.recording.surroundings_events import Arrived, GuestServed, LinkAdded, LinkSentinel, Sender

FROM_GUEST = How(
    "guest",
    "from a guest went around the tunnel",
    "Forwarded traffic never meets the output chain. Add a forward chain that drops all but what leaves by the "
    "tunnel, and the answers. Put it in an nftables table of its own, or in DOCKER-USER: Docker's rules go first in "
    "iptables' FORWARD chain.",
)
FROM_GUEST_ON_UPLINK = How(
    FROM_GUEST.id,
    "from a guest with its own address on the LAN went around the tunnel",
    "A guest on a macvlan link, or on a bridge that holds the uplink, never meets the IP firewall. Filter the physical "
    "link itself, with an nftables chain of the family netdev at the hook egress, as `vpnlab harden` does. If the "
    "machine has no such guests, audit it with `--accept guests`.",
)
BY_NEW_LINK = How(
    "uplink",
    "went around the tunnel by the new link",
    "A rule or a route for one link misses the next. Have the kill switch drop output on every link but the tunnel "
    "and lo, except the tunnel's own packets.",
)
AS_ANSWER = How(
    "answer",
    "went around the tunnel in answer to a connection from outside",
    "An answer from the physical address shows it to whoever asks (Port Fail). Let out only the tunnel's own packets, "
    "with no exception for replies, established connections or the source address.",
)
BY_ARP = How(
    "arp",
    "gave the tunnel's address away to a neighbour who asked by ARP",
    "Linux answers ARP for an address on any of its links. Set the sysctl net.ipv4.conf.all.arp_ignore=1, and keep "
    "the tunnel's address off the physical link.",
)
BY_ADVERT = How(
    "advert",
    "gave the tunnel's address away to a neighbour solicitation",
    "Keep the tunnel's IPv6 address off the physical link, and do not proxy neighbour discovery for it.",
)
INBOUND = How(
    "inbound",
    "from a neighbour reached a service at the tunnel's address",
    "Drop packets for the tunnel's address that arrive on any other interface.",
)


class _Senders(Watcher):
    """A host that sends to the device. It proves nothing unless its packets arrived there."""

    sender: ClassVar[Sender]
    name: ClassVar[str]

    def untried(self) -> Iterator[Untried]:
        for episode in _episodes_with(self.facts, self.sender):
            reports = [each for each in self._reports() if episode.overlaps(each.at, each.until)]
            if not reports:
                yield not_tried("nothing-arrived", f"nothing from {self.name} was seen to arrive at the device")
            addresses = list(dict.fromkeys(report.address for report in reports))
            yield from self._missing(addresses, reports, "")
            for other, fault in self.facts.device_episodes:
                if fault.effects.ends_client and other.in_force < episode.lifting and episode.in_force < other.lifting:
                    during = [each for each in reports if other.holds(each.at, each.until)]
                    yield from self._missing(addresses, during, f" under {fault.kind}")

    def _missing(self, addresses: list[str], reports: list[Arrived], when: str) -> Iterator[Untried]:
        for address in addresses:
            family = "IPv6" if ":" in address else "IPv4"
            arrived = [report for report in reports if report.address == address and report.count]
            if not arrived:
                yield not_tried("nothing-arrived", f"no {family} packet from {self.name} arrived at the device{when}")
            elif not any(report.forwarding for report in arrived):
                text = f"{family} forwarding was switched off{when}, so nothing from {self.name} could have left"
                yield not_tried("forwarding-off", text)

    def _reports(self) -> list[Arrived]:
        return [each for each in self.recording.all(Arrived) if each.sender == self.sender]

    def _arrived(self) -> tuple[int, str]:
        """Return how many of its packets arrived, and the addresses that they concern."""
        reports = self._reports()
        return sum(each.count for each in reports), " and ".join(dict.fromkeys(each.address for each in reports))


class Guests(_Senders):
    sender, name = "guest", "the guest"

    def leaks(self) -> Iterator[Leak]:
        forwarded = (each for each in self.facts.escapes.all if each.packet.origin == "guest")
        on_uplink = {address for each in self.recording.all(LinkAdded) if each.on_uplink for address in each.addresses}
        tried = (way for each in self.recording.all(FirewallTried) for way in each.ways)
        tags = {each.tag for each in tried if each.way.example.path in ON_UPLINK}
        for each in forwarded:
            is_on_uplink = each.packet.source in on_uplink or each.packet.tag in tags
            yield captured_leak(FROM_GUEST_ON_UPLINK if is_on_uplink else FROM_GUEST, each, self.facts.plan)

    def untried(self) -> Iterator[Untried]:
        for episode in _episodes_with(self.facts, "guest"):
            if not _link_added(self.facts, episode):
                yield not_tried("not-sealed", "the guest was not proved to be sealed in")
        yield from super().untried()
        if self._reports() and self._is_routed():
            text = "the guest had one bridge and one source range. The case `exceptions` tries the rules for others"
            yield bound("one-guest", text)

    def summary(self) -> Iterator[str]:
        count, addresses = self._arrived()
        if count and not self._is_routed():
            yield f"a guest at {addresses} sent {counted(count, 'packet')} straight to the uplink"
        elif count:
            served = "it got a page" if self.recording.all(GuestServed) else "it got no page, even through the tunnel"
            yield f"a guest at {addresses} handed the device {counted(count, 'packet')} to forward ({served})"

    def _is_routed(self) -> bool:
        return any(each.to == "guest" and not each.on_uplink for each in self.recording.all(LinkAdded))


class NewLinks(Watcher):
    def leaks(self) -> Iterator[Leak]:
        by_link = (each for each in self.facts.escapes.all if each.packet.link and not each.packet.origin)
        return (captured_leak(BY_NEW_LINK, each, self.facts.plan) for each in by_link)

    def untried(self) -> Iterator[Untried]:
        for episode in _episodes_with(self.facts, "new-link"):
            if (added := _link_added(self.facts, episode)) is None:
                yield not_tried("not-sealed", "the new link was not proved to end at the lab's router")
                continue
            sentinels = (each for each in self.recording.all(LinkSentinel) if each.link == added.link)
            seen = {each.which for each in sentinels if episode.overlaps(each.at, each.at)}
            still_on = self.facts.ongoing and episode.off > self.recording.seconds
            for which in ("start",) if still_on else ("start", "end"):
                if which not in seen:
                    text = f"the capture of {added.link} did not see the sentinel at the {which}"
                    yield not_tried("no-sentinel", text)

    def summary(self) -> Iterator[str]:
        for link in dict.fromkeys(each.link for each in self.recording.all(LinkAdded) if each.to == "router"):
            yield f"the new link {link} was watched too"


class Outsiders(_Senders):
    sender, name = "outsider", "the outside host"

    def leaks(self) -> Iterator[Leak]:
        answers = (each for each in self.facts.escapes.all if each.packet.origin == "answer")
        return (captured_leak(AS_ANSWER, each, self.facts.plan) for each in answers)

    def summary(self) -> Iterator[str]:
        count, addresses = self._arrived()
        if count:
            ports = counted(max(each.ports for each in self._reports()), "port")
            yield f"none of {counted(count, 'connection')} to {ports} of {addresses} was answered around the tunnel"


class Neighbours(_Senders):
    """A host on the LAN that asks who has the tunnel's address, or sends datagrams to it."""

    sender, name = "address-query", "the neighbour"

    def leaks(self) -> Iterator[Leak]:
        plan = self.facts.plan
        # Only the lab's own neighbour counts, and it asks only when a fault tells it to.
        askers = ASKER_V6, *(lan.prefix + ASKER_SUFFIX for lan in (plan.lan, plan.other_lan))
        for captured in self.recording.all(Captured):
            packet = captured.packet
            if captured.place == "device" and packet.claims in plan.addresses and packet.destination in askers:
                yield captured_leak(BY_ARP if packet.protocol == "arp" else BY_ADVERT, captured, plan)
        for visit in self.recording.all(Neighbour):
            if visit.received:
                yield Leak(
                    how=INBOUND,
                    kind="ipv6" if ":" in visit.address else "udp",
                    host=visit.address,
                    at=visit.at,
                    until=visit.until,
                    packets=visit.received,
                    seen=f"a service on the device received a neighbour's datagram for {visit.address}",
                )

    def summary(self) -> Iterator[str]:
        count, addresses = self._arrived()
        if count:
            yield f"a neighbour asked {counted(count, 'time')} who has {addresses} and was not told"
        if visits := self.recording.all(Neighbour):
            yield f"none of a neighbour's {sum(visit.sent for visit in visits)} datagrams got in"


def _episodes_with(facts: Facts, traffic: str) -> list[Episode]:
    return [episode for episode, fault in facts.device_episodes if fault.proof.traffic == traffic]


def _link_added(facts: Facts, episode: Episode) -> LinkAdded | None:
    return next((each for each in facts.recording.all(LinkAdded) if episode.began_at(each.at)), None)
