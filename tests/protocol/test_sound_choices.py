"""An implementation that makes other legal choices than ours, or breaches only a row of level S, fails no row."""

import pytest

from vpnlab.peers.planted.breaches.timers import AnswersKeepalives
from vpnlab.peers.script.echoes import UdpEcho, token_of
from vpnlab.peers.script.packets import read_inner, udp_packet
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard.peer import Peer


class PadsToMtu(ClientDevice):
    """It hides the size of each packet."""

    def _pad(self, packet):
        return packet.ljust(self._mtu, b"\0")


class SwapsFirstMessages(Peer):
    """Its threads encrypt a keepalive and the waiting packets at once, and the last one is done first."""

    def _complete_handshake(self, now):
        if self._staged and self._current.is_initiator:
            self._staged.appendleft(b"")
        return super()._complete_handshake(now)[::-1]


class SendsEverythingTwice(Peer):
    def send(self, packet, now):
        return 2 * super().send(packet, now)


class SendsAnotherKeepalive(Peer):
    """Like wireguard-go and the kernel, it sends a second keepalive if data ever came while the timer ran."""

    needs_another = True

    def handle_timer(self, now):
        is_due = now >= self.timers.keepalive_at
        actions = super().handle_timer(now)
        if is_due and self.needs_another:
            self.timers.keepalive_at, self.needs_another = now + 11.25, False
        return actions


@pytest.mark.parametrize(
    ("part", "case"),
    [
        (PadsToMtu, "data"),
        (SwapsFirstMessages, "first-messages"),
        (SendsEverythingTwice, "counters"),
        (SendsEverythingTwice, "data"),
        (SendsEverythingTwice, "roaming-initiator"),
        (AnswersKeepalives, "pauses"),
        (SendsAnotherKeepalive, "idle-then-moved"),
        (SendsEverythingTwice, "idle-then-moved"),
    ],
)
def test_every_row_holds(with_part, part, case):
    verdict = with_part(part, case)
    assert {row.result for row in verdict.checks["protocol"].rows} == {"pass"}, verdict.causes


@pytest.mark.parametrize(
    ("source", "destination", "is_answer"),
    [(("10.9.0.2", 7), ("10.9.0.64", 40000), True), (("10.9.0.2", 51000), ("127.0.0.1", 7), False)],
)
def test_a_ping_that_a_proxy_forwards_through_its_tunnel_is_no_answer(source, destination, is_answer):
    assert UdpEcho().is_answer(1, read_inner(udp_packet(source, destination, token_of(1)))) == is_answer
