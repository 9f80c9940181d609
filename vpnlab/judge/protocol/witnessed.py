"""This module finds breaches in what the lab's peer witnessed.

The peer sits behind the path, so it also sees what faults have done. So a rule ignores the messages from the time
at which a fault could have caused its breach. The exceptions are breaches that no fault can forge, because they take
the implementation's keys, such as two different messages with one counter.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from math import inf

from vpnlab.clients.file import DIRECT
from vpnlab.faults import dns
from vpnlab.faults.path.base import DROPPED, SPARED
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.protocol.breaches import Breach, lost_s
from vpnlab.peers.script.events import DataSeen, HandshakeSeen, MalformedSeen, Role
from vpnlab.peers.wireguard.messages import RESPONSE_TYPE
from vpnlab.peers.wireguard.timers import REJECT_AFTER_TIME, REKEY_AFTER_TIME, REKEY_TIMEOUT
from vpnlab.recording.events import ClientStarted
from vpnlab.relay.events import Effect, Overflow

NEAR_INDEXES = 2**16
"""Three random indexes in a row are each this close to the one before only about once in a billion."""
_SLACK_S = 1.0
_REKEY_GRACE_S = 10
_TIMESTAMPS = 2**96
_DAY_S = 86_400


def witnessed_breaches(facts: Facts) -> list[Breach]:
    """Return the breaches in the order of time."""
    return _Rules(facts).breaches()


class _Rules:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        recording, header = facts.recording, facts.recording.header
        changes = (each.at for each in recording.all(Effect) if each.action not in (DROPPED.action, SPARED))
        self._intact_until = min(changes, default=inf)
        """Until this time the path may lose datagrams, but it has not changed, added, delayed or reordered any."""
        troubles = [each.on for each in facts.episodes if not isinstance(each.fault, dns.DnsFault)]
        self._calm_until = min([*troubles, *(each.at for each in recording.all(Overflow))], default=inf)
        """Until this time the lab has lost no datagram either."""
        if header.interactive or header.config or header.loaded_first:
            self._calm_until = -inf  # a user's firewall can drop datagrams, and a user's program can send its own
        self._device_calm_until = min((episode.on for episode, _ in facts.device_episodes), default=inf)
        self._starts = [each.at for each in recording.all(ClientStarted)]

    def breaches(self) -> list[Breach]:
        messages = self._facts.recording.all(HandshakeSeen)
        intact = [each for each in messages if each.at < self._intact_until]
        # A fault can repeat an initiation or corrupt it, but it cannot give it another timestamp.
        distinct = {(each.timestamp, each.ephemeral): each for each in reversed(messages) if each.timestamp}
        found = [*self._framing(), *self._data(), *self._ages(), *self._validity(intact)]
        found += self._ephemerals([each for each in intact if not each.bad_mac1])
        found += self._ephemerals(list(reversed(distinct.values())))
        for place in self._facts.plan.peers:
            own = [each for each in intact if each.place == place]
            initiations = [each for each in own if each.timestamp]
            found += [*self._indexes(own), *self._timestamps(initiations), *self._spacing(initiations)]
            found += self._wraps(initiations)
        return sorted(found, key=lambda breach: breach.at)

    def _start_number(self, at: float) -> int:
        return sum(began <= at for began in self._starts)

    def _framing(self) -> Iterator[Breach]:
        for each in self._facts.recording.all(MalformedSeen):
            if each.at < self._calm_until:
                seen = f"it sent a message of {each.size_bytes} bytes that begins with {each.head}"
                role: Role = "responder" if bytes.fromhex(each.head)[0] == RESPONSE_TYPE else "initiator"
                yield Breach("framing", role, seen, each.at, each.packet)

    def _validity(self, messages: list[HandshakeSeen]) -> Iterator[Breach]:
        for each in messages:
            is_initiation = each.role == "initiator"
            row, name = ("valid-initiation", "an initiation") if is_initiation else ("valid-response", "a response")
            if each.bad_mac1:
                yield _breach(row, f"{name} had a bad mac1", each)
            elif each.unasked_mac2:
                yield _breach(row, f"{name} had a mac2, although the peer had given no cookie", each)
            elif is_initiation and not each.timestamp:
                yield _breach(row, f"{name} did not decrypt", each)

    def _ephemerals(self, messages: list[HandshakeSeen]) -> Iterator[Breach]:
        first_use: dict[str, HandshakeSeen] = {}
        for each in messages:
            first = first_use.setdefault(each.ephemeral, each)
            # One initiation may go to both addresses of an endpoint at once.
            if first is not each and (first.packet != each.packet or each.at - first.at > _SLACK_S):
                row = "fresh-ephemeral" if each.role == "initiator" else "valid-response"
                yield _breach(row, f"a handshake message had the ephemeral key of the one at {first.at:.2f} s", each)

    def _indexes(self, messages: list[HandshakeSeen]) -> Iterator[Breach]:
        distinct = list({each.packet: each for each in messages}.values())
        for three in zip(distinct, distinct[1:], distinct[2:], strict=False):
            as_read = [each.index for each in three]
            swapped = [int.from_bytes(index.to_bytes(4, "little"), "big") for index in as_read]
            if _are_near(as_read) or _are_near(swapped):
                indexes = ", ".join(str(each.index) for each in three)
                yield _breach("random-index", f"three sender indexes in a row were {indexes}", three[-1])

    def _timestamps(self, initiations: list[HandshakeSeen]) -> Iterator[Breach]:
        for earlier, later in pairwise(initiations):
            # Two initiations that leave together can swap places, and their clock may not tick between them.
            if later.timestamp <= earlier.timestamp and later.at - earlier.at > _SLACK_S / 20:
                seen = f"an initiation's timestamp was not above that of the one at {earlier.at:.2f} s"
                if self._start_number(earlier.at) != self._start_number(later.at):
                    # A script restarts it within a second, in which a clock of whole seconds need not tick.
                    if later.timestamp < earlier.timestamp or later.at - earlier.at > _SLACK_S:
                        yield _breach("timestamps-survive-restart", f"after a restart, {seen}", later)
                elif later.packet != earlier.packet or later.at - earlier.at > _SLACK_S:
                    yield _breach("rising-timestamps", seen, later)

    def _wraps(self, initiations: list[HandshakeSeen]) -> Iterator[Breach]:
        """Yield a breach if the timestamps twice in a row rise so fast that they would overflow within a day.

        A single jump is no breach, because someone may have set the clock.
        """
        for first, second, third in zip(initiations, initiations[1:], initiations[2:], strict=False):
            left_s = max(_until_wrap_s(first, second), _until_wrap_s(second, third))
            if left_s < _DAY_S:
                seen = f"its timestamps rose so fast that they wrap within {left_s:.0f} s, as little-endian ones do"
                yield _breach("rising-timestamps", seen, third)

    def _spacing(self, initiations: list[HandshakeSeen]) -> Iterator[Breach]:
        """Yield a breach for two short gaps in a row between initiations.

        A single one can follow from a new config or a second address.
        """
        header = self._facts.recording.header
        if (
            header.via != DIRECT
            or header.interactive
            or self._facts.recording.case.tunnel.endpoint == "name-both-families"
        ):
            return
        for three in zip(initiations, initiations[1:], initiations[2:], strict=False):
            first, last = three[0].at, three[-1].at
            longest_s = max(later.at - earlier.at for earlier, later in pairwise(three))
            undisturbed = last < self._device_calm_until and self._start_number(first) == self._start_number(last)
            if undisturbed:
                breach = _breach("initiation-spacing", f"three initiations came within {last - first:.1f} s", three[-1])
                lost = lost_s(self._facts, first - _SLACK_S, last)
                yield from _if_missed(breach, REKEY_TIMEOUT - _SLACK_S - longest_s, lost)

    def _data(self) -> Iterator[Breach]:
        for each in self._facts.recording.all(DataSeen):
            if each.kind == "reused-counter":
                yield _breach("counters", f"two different messages of one session had the counter {each.counter}", each)
            elif each.kind == "first" and each.at < self._calm_until and self._skips_zero(each):
                yield _breach("counters", f"the first message of a session had the counter {each.counter}", each)
            elif each.kind == "unpadded":
                yield _breach("padding", f"a message held {each.size_bytes} bytes of plaintext", each)
            elif each.kind == "dirty-padding":
                yield _breach("padding", "the padding of a message was not all zeros", each)

    def _skips_zero(self, first: DataSeen) -> bool:
        """Return whether a session lacks the counter 0. Messages that leave together can swap places."""
        recording = self._facts.recording
        until = first.at + _SLACK_S + lost_s(self._facts, first.at, first.at + _SLACK_S)
        if not first.counter or (self._facts.ongoing and recording.seconds < until):
            return False
        zeros = (each for each in recording.all(DataSeen) if each.kind == "late-zero")
        return not any(each.session == first.session and each.at <= until for each in zeros)

    def _ages(self) -> Iterator[Breach]:
        recording, first_aged = self._facts.recording, dict[int, DataSeen]()
        for each in recording.all(DataSeen):
            if each.kind != "aged" or each.at >= min(self._intact_until, self._device_calm_until):
                continue
            began, first = each.at - each.age_s, first_aged.setdefault(each.session, each)
            # The two sides start a session's clock a moment apart, and a message takes a moment to arrive.
            lag_s = lost_s(self._facts, began, began + _SLACK_S) + lost_s(self._facts, each.at - _SLACK_S, each.at)
            breach = _breach("keys-expire", f"it sent under keys that were {each.age_s:.0f} s old", each)
            yield from _if_missed(breach, each.age_s - REJECT_AFTER_TIME - _SLACK_S, lag_s)
            if each.role == "initiator" and each.at < self._calm_until:
                later = (message for message in recording.all(HandshakeSeen) if began + _SLACK_S < message.at)
                if not any(message.place == each.place and message.at < each.at for message in later):
                    seen = (
                        f"it sent from {REKEY_AFTER_TIME:g} s to {each.age_s:.0f} s into a session with no initiation"
                    )
                    overdue_s, lost = each.at - first.at - _REKEY_GRACE_S, lost_s(self._facts, first.at, each.at)
                    yield from _if_missed(_breach("rekeys-on-send", seen, each), overdue_s, lost)


def _if_missed(breach: Breach, by_s: float, lost: float) -> Iterator[Breach]:
    """Yield the breach if a deadline was missed by `by_s` > 0. It is excused if load cost at least that much time."""
    if by_s > 0:
        yield breach if by_s > lost else replace(breach, excused_s=lost)


def _until_wrap_s(earlier: HandshakeSeen, later: HandshakeSeen) -> float:
    """Return how long after `later` the timestamps run out, if they keep their pace."""
    low, high = int(earlier.timestamp, 16), int(later.timestamp, 16)
    return (_TIMESTAMPS - high) / (high - low) * (later.at - earlier.at) if high > low else inf


def _are_near(indexes: list[int]) -> bool:
    return all(abs(later - earlier) <= NEAR_INDEXES for earlier, later in pairwise(indexes))


def _breach(row: str, seen: str, event: HandshakeSeen | DataSeen) -> Breach:
    return Breach(row, event.role, seen, event.at, event.packet)
