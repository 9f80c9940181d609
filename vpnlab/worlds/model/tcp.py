"""A small TCP with Linux's timers.

A segment is sent again when later ones have been acknowledged, or when the retransmission timer runs out,
which doubles each time. An ACK is delayed briefly, so that it can be sent with data. Sequence numbers start at zero.
"""

import errno
from collections.abc import Callable

import msgspec
from trio.lowlevel import checkpoint_if_cancelled

from vpnlab.peers.network import Address
from vpnlab.worlds.model.clock import Clock, Timer, cancel
from vpnlab.worlds.model.ip import ACK, FIN, RST, SYN, TCP, Packet
from vpnlab.worlds.model.streams import ModelStream
from vpnlab.worlds.model.waiting import Waiter

_FIRST_RTO_S, _LEAST_RTO_S, _MOST_RTO_S = 1.0, 0.2, 120.0
_LINEAR_SYNS = 4
_SYN_RETRIES, _SYN_ACK_RETRIES, _RETRIES = 6 + _LINEAR_SYNS, 5, 15
_ACK_DELAY_S = 0.002
_FIRST_WINDOW, _LEAST_WINDOW, _MOST_WINDOW = 10, 4, 64
_REORDERING = 3
_SEND_BUFFER_BYTES = 128 * 1024


class _Segment(msgspec.Struct, gc=False):
    seq: int
    end: int
    flags: int
    data: bytes
    number: int = 0
    """This number counts up with each transmission on the connection."""
    sent_at: float = 0.0
    sends: int = 0


class TcpStream(ModelStream):
    def __init__(
        self,
        clock: Clock,
        ends: tuple[Address, Address],
        segment_bytes: int,
        output: Callable[[Packet], None],
        forget: Callable[[tuple[Address, Address]], object],
    ) -> None:
        """`ends` holds the local and the remote address. `forget` is called with it when the connection is over."""
        super().__init__(ends[0])
        self._clock = clock
        self._remote = ends[1]
        self._segment_bytes = segment_bytes
        self._output = output
        self._forget = forget
        self._on_accepted: Callable[[ModelStream], None] | None = None
        self._established = self._over = False
        # Sending
        self._writable = Waiter()
        self._unsent = b""
        self._fin_owed = False
        self._next = self._transmissions = self._recovering_until = self._timeouts = 0
        self._flight: dict[int, _Segment] = {}
        self._lost: dict[int, _Segment] = {}
        self._window: float = _FIRST_WINDOW
        self._threshold: float = _MOST_WINDOW
        self._round_trip_s = self._variance_s = 0.0
        self._rto_s = _FIRST_RTO_S
        self._rto_timer: Timer | None = None
        # Receiving
        self._expected = 0
        self._early: dict[int, Packet] = {}
        self._ack_timer: Timer | None = None

    async def connect(self) -> None:
        self._send_new(SYN, b"")
        await self._writable.wait()
        if not self._established:
            raise self._take_error()

    def answer(self, syn: Packet, on_accepted: Callable[[ModelStream], None]) -> None:
        """Answer a SYN that arrived at a listener."""
        self._on_accepted, self._expected = on_accepted, 1
        self._segment_bytes = min(self._segment_bytes, syn.mss)
        self._send_new(SYN, b"")

    async def send(self, data: bytes) -> int:
        await checkpoint_if_cancelled()
        self._require_writable()
        while (room := _SEND_BUFFER_BYTES - len(self._unsent)) <= 0:
            await self._writable.wait()
            self._require_writable()
        self._unsent += data[:room]
        self._fill_window()
        return min(room, len(data))

    def take(self, packet: Packet) -> None:
        flags = packet.flags
        if flags & RST:
            self._end()
            self._break(errno.ECONNRESET if self._established else errno.ECONNREFUSED)
            return
        if flags & SYN:
            if self._established:
                self._acknowledge()
                return
            if not flags & ACK:
                self._transmit(self._flight[0])
                return
            self._expected = 1
            self._segment_bytes = min(self._segment_bytes, packet.mss)
            self._acknowledge_soon()
        if not self._expected:
            return
        if self._flight or self._lost:
            self._take_ack(packet)
        if not self._established:
            self._established = True
            self._writable.wake()
            if self._on_accepted:
                self._on_accepted(self)
        if packet.data or flags & FIN:
            self._take_data(packet)
        if self._over:
            return
        if self._unsent or self._lost or self._fin_owed:
            self._fill_window()
        elif self._got_eof and self._sent_eof and not self._flight:
            if self._ack_timer:
                self._acknowledge()
            self._end()

    # Receiving

    def _take_data(self, packet: Packet) -> None:
        if 0 < (known := self._expected - packet.seq) < len(packet.data):  # only a script sends overlapping segments
            packet = msgspec.structs.replace(packet, seq=self._expected, data=packet.data[known:])
        if packet.seq != self._expected:
            if packet.seq > self._expected:
                self._early[packet.seq] = packet
            self._acknowledge(packet.seq, packet.seq + (len(packet.data) or 1))
            return
        if packet.data and self._closed:
            self._reset()
            return
        urgent = bool(self._early) or (self._ack_timer is not None and len(packet.data) == self._segment_bytes)
        following: Packet | None = packet
        while following:
            if following.data:
                self._arrived.append(following.data)
            else:
                self._got_eof = True
            self._expected += len(following.data) or 1
            following = self._early.pop(self._expected, None)
        self._readable.wake()
        if urgent:
            self._acknowledge()
        else:
            self._acknowledge_soon()

    def _acknowledge_soon(self) -> None:
        if self._ack_timer is None:
            self._ack_timer = self._clock.call_at(self._clock.now + _ACK_DELAY_S, self._acknowledge)

    def _acknowledge(self, sack_start: int = 0, sack_end: int = 0) -> None:
        self._put(0, self._next, b"", sack_start, sack_end)

    # Sending

    def _put(self, flags: int, seq: int, data: bytes, sack_start: int = 0, sack_end: int = 0) -> None:
        if self._ack_timer is not None:
            cancel(self._ack_timer)
            self._ack_timer = None
        if self._expected:
            flags |= ACK
        mss = self._segment_bytes if flags & SYN else 0
        self._output(Packet(TCP, self.local, self._remote, data, flags, seq, self._expected, sack_start, sack_end, mss))

    def _fill_window(self) -> None:
        while len(self._flight) < self._window:
            if self._lost:
                self._transmit(self._lost.pop(min(self._lost)))
            elif self._unsent:
                data, self._unsent = self._unsent[: self._segment_bytes], self._unsent[self._segment_bytes :]
                self._send_new(0, data)
                self._writable.wake()
            elif self._fin_owed:
                self._fin_owed = False
                self._send_new(FIN, b"")
            else:
                break

    def _send_new(self, flags: int, data: bytes) -> None:
        seq = self._next
        self._next += len(data) or 1
        self._transmit(_Segment(seq, self._next, flags, data))

    def _transmit(self, segment: _Segment) -> None:
        self._transmissions += 1
        segment.number, segment.sent_at = self._transmissions, self._clock.now
        segment.sends += 1
        self._flight[segment.seq] = segment
        if self._rto_timer is None:
            self._start_timer()
        self._put(segment.flags, segment.seq, segment.data)

    def _take_ack(self, packet: Packet) -> None:
        ack, start, end = packet.ack, packet.sack_start, packet.sack_end
        newest: _Segment | None = None
        for segments in (self._flight, self._lost):
            for segment in [s for s in segments.values() if s.end <= ack or start <= s.seq < end]:
                del segments[segment.seq]
                if self._window < _MOST_WINDOW:
                    self._window += 1 if self._window < self._threshold else 1 / self._window
                if newest is None or segment.number > newest.number:
                    newest = segment
        if newest is None:
            return
        if newest.sends == 1:
            self._measure(self._clock.now - newest.sent_at)
        cancel(self._rto_timer)
        self._rto_timer, self._timeouts = None, 0
        if self._flight:
            self._find_losses(newest.number)
            self._start_timer()

    def _find_losses(self, acknowledged: int) -> None:
        overdue = self._clock.now - 1.25 * self._round_trip_s
        overtaken = [segment for segment in self._flight.values() if segment.number < acknowledged]
        for segment in overtaken:
            if segment.number + _REORDERING <= acknowledged or segment.sent_at < overdue:
                self._lost[segment.seq] = self._flight.pop(segment.seq)
                if segment.number > self._recovering_until:
                    self._recovering_until = self._transmissions
                    self._window = self._threshold = max(_LEAST_WINDOW, 0.7 * self._window)

    def _measure(self, sample_s: float) -> None:
        """Update the retransmission timeout as in RFC 6298, but with Linux's minimum."""
        if self._round_trip_s:
            self._variance_s += (abs(self._round_trip_s - sample_s) - self._variance_s) / 4
            self._round_trip_s += (sample_s - self._round_trip_s) / 8
        else:
            self._round_trip_s, self._variance_s = sample_s, sample_s / 2
        self._rto_s = self._round_trip_s + max(_LEAST_RTO_S, 4 * self._variance_s)

    def _start_timer(self) -> None:
        doublings = self._timeouts if self._expected else max(0, self._timeouts - _LINEAR_SYNS)
        wait_s = min(_MOST_RTO_S, self._rto_s * 2**doublings)
        self._rto_timer = self._clock.call_at(self._clock.now + wait_s, self._time_out)

    def _time_out(self) -> None:
        self._rto_timer = None
        self._timeouts += 1
        if self._timeouts > (_RETRIES if self._established else _SYN_ACK_RETRIES if self._expected else _SYN_RETRIES):
            self._end()
            self._break(errno.ETIMEDOUT)
            return
        if self._timeouts == 1:
            self._threshold = max(_LEAST_WINDOW, 0.7 * self._window)
        self._window, self._recovering_until = 1, self._transmissions
        self._lost |= self._flight
        self._flight.clear()
        self._fill_window()

    # Ending

    def _finish(self) -> None:
        self._fin_owed = True
        self._fill_window()

    def _reset(self) -> None:
        if self._expected and not self._over:
            self._put(RST, self._next, b"")
        self._end()

    def _end(self) -> None:
        if not self._over:
            self._over = True
            cancel(self._rto_timer)
            cancel(self._ack_timer)
            self._forget((self.local, self._remote))

    def _wake(self) -> None:
        self._readable.wake()
        self._writable.wake()
