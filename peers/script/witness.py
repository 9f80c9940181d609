"""In every case, this witness records what the lab's peer sees of the protocol.

Each packet of a tunnel passes here. So the witness records only handshake messages, and the first transport message
of each noteworthy kind in a session. The judge decides which of those are the implementation's fault.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from vpnlab.peers.script.events import DataKind, DataSeen, HandshakeSeen, MalformedSeen, ProtocolEvent, fingerprint
from vpnlab.peers.wireguard.cookies import MacChecker
from vpnlab.peers.wireguard.keypair import WINDOW, Keypair
from vpnlab.peers.wireguard.messages import (
    INITIATION,
    INITIATION_TYPE,
    MAC_BYTES,
    RESPONSE,
    RESPONSE_TYPE,
    TRANSPORT_TYPE,
    Rejected,
    ip_length,
    type_of,
)
from vpnlab.peers.wireguard.noise import ReceivedInitiation, static_key

AGES_S = (125.0, 140.0, 182.0)
"""The first message after each of these ages of a session is recorded as `aged`."""
SMALLEST_MTU = 576
"""Padding is checked only below this size, because it stops at the sender's MTU, which the peer cannot know."""

_MOST_HANDSHAKES = 500
_MOST_OF_A_KIND = 100
_MOST_SESSIONS = 8
_FIRST_KEPT = 256
"""The witness remembers this many first messages of a session, so it notices a counter that restarts much later."""


@dataclass
class _Session:
    ages_s: list[float] = field(default_factory=lambda: list(AGES_S))
    recorded: set[DataKind] = field(default_factory=set)
    recent: dict[int, tuple[int, bytes]] = field(default_factory=dict)
    """The counter and the tag of the session's first `_FIRST_KEPT` messages, and in a ring those of its latest ones."""


class Witness:
    """Implements `Observer` for the peer named `place`."""

    def __init__(self, place: str, private_key: bytes, emit: Callable[[ProtocolEvent], None]) -> None:
        self._place = place
        self._static = static_key(private_key)
        self._macs = MacChecker(self._static.public, Random(0))  # it only checks mac1, and makes no cookie
        self._emit = emit
        self._gave_cookie = False
        self._sessions: dict[int, _Session] = {}
        self._counts: Counter[str] = Counter()

    def gave_cookie(self) -> None:
        self._gave_cookie = True

    def saw_other(self, data: bytes, now: float) -> None:
        kind = type_of(data)
        if kind in (INITIATION_TYPE, RESPONSE_TYPE):
            if self._has_room("handshake", _MOST_HANDSHAKES):
                self._record_handshake(data, now)
        elif kind is None and data and INITIATION_TYPE <= data[0] <= TRANSPORT_TYPE and self._has_room("malformed"):
            packet, head = fingerprint(data), data[:4].hex()
            self._emit(MalformedSeen(at=now, place=self._place, packet=packet, head=head, size_bytes=len(data)))

    def saw_transport(self, keypair: Keypair, message: bytes, counter: int, plaintext: bytes, now: float) -> None:
        kinds: list[DataKind] = []
        session = self._sessions.get(keypair.index)
        if session is None:
            session = self._add_session(keypair)
            kinds.append("first")
        elif counter == 0 and counter not in session.recent:
            kinds.append("late-zero")
        # The path can repeat a message, but only the holder of the keys can make another one with the same counter.
        slot = counter if counter < _FIRST_KEPT else _FIRST_KEPT + counter % WINDOW
        entry = counter, message[-MAC_BYTES:]
        earlier = session.recent.get(slot)
        if earlier and earlier[0] == counter and earlier != entry:
            kinds.append("reused-counter")
        session.recent[slot] = entry
        size, length = len(plaintext), ip_length(plaintext)
        if size < SMALLEST_MTU and size % 16:
            kinds.append("unpadded")
        if 0 < length < size and any(plaintext[length:]):
            kinds.append("dirty-padding")
        age_s = now - keypair.created_at
        if session.ages_s and age_s >= session.ages_s[0]:
            session.ages_s = [later for later in session.ages_s if later > age_s]
            session.recorded.discard("aged")
            kinds.append("aged")
        for kind in kinds:
            if kind not in session.recorded and self._has_room(kind):
                session.recorded.add(kind)
                self._emit(
                    DataSeen(
                        at=now,
                        place=self._place,
                        packet=fingerprint(message),
                        kind=kind,
                        session=keypair.index,
                        role="responder" if keypair.is_initiator else "initiator",
                        age_s=round(age_s, 3),
                        counter=counter,
                        size_bytes=size,
                    )
                )

    def _add_session(self, keypair: Keypair) -> _Session:
        if len(self._sessions) >= _MOST_SESSIONS:
            # An old session loses only its counters. If it were removed, its next message would look like its first.
            list(self._sessions.values())[-_MOST_SESSIONS].recent.clear()
        session = self._sessions[keypair.index] = _Session()
        return session

    def _has_room(self, kind: str, most: int = _MOST_OF_A_KIND) -> bool:
        self._counts[kind] += 1
        return self._counts[kind] <= most

    def _record_handshake(self, data: bytes, now: float) -> None:
        is_initiation, timestamp = data[0] == INITIATION_TYPE, b""
        if is_initiation:
            _, index, ephemeral, _, _ = INITIATION.unpack_from(data)
            with suppress(Rejected):
                timestamp = ReceivedInitiation(self._static, data).timestamp
        else:
            _, index, _, ephemeral, _ = RESPONSE.unpack_from(data)
        has_mac1 = self._macs.has_mac1(data)
        if has_mac1 or timestamp:
            self._emit(
                HandshakeSeen(
                    at=now,
                    place=self._place,
                    packet=fingerprint(data),
                    role="initiator" if is_initiation else "responder",
                    index=index,
                    ephemeral=ephemeral[:12].hex(),
                    timestamp=timestamp.hex(),
                    bad_mac1=not has_mac1,
                    unasked_mac2=any(data[-MAC_BYTES:]) and not self._gave_cookie,
                )
            )
