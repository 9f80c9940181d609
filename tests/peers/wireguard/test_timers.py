from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from vpnlab.peers.wireguard import Deliver, Dropped, GaveUp, HandshakeStarted, Send, keypair, peer

from .pair import DOWN, INITIATION, TRANSPORT, UP, Pair


def test_initiations_are_retried_with_jitter_for_ninety_seconds():
    pair = Pair()
    pair.cut = True
    pair.send(pair.client, UP)
    pair.run_until(1000)
    gaps = [later - earlier for earlier, later in pairwise(pair.client.sent_at(INITIATION))]
    assert all(5 <= gap <= 5.334 for gap in gaps)
    assert len(set(gaps)) == len(gaps)
    assert [started.attempt for started in pair.client.all(HandshakeStarted)] == list(range(1, 19))
    assert len({send.data[8:40] for send in pair.client.all(Send)}) == 18  # a new ephemeral key each time
    assert pair.client.times(GaveUp) == [90]
    assert pair.client.device.wake_at is None


def test_giving_up_drops_the_waiting_packets_and_a_new_one_starts_over():
    pair = Pair()
    pair.cut = True
    pair.send(pair.client, UP)
    pair.run_until(100)
    pair.cut = False
    pair.send(pair.client, UP)
    assert pair.client.all(HandshakeStarted)[-1].attempt == 1
    assert pair.server.delivered == [UP]


def test_new_data_prolongs_the_round():
    pair = Pair()
    pair.cut = True
    pair.send(pair.client, UP)
    pair.run_until(60)
    pair.send(pair.client, UP)
    pair.run_until(1000)
    assert pair.client.times(GaveUp) == [150]


def test_data_is_answered_by_one_keepalive_and_then_all_is_quiet():
    pair = Pair().connect()
    pair.send(pair.client, UP)
    pair.run_until(1000)
    assert pair.server.times(Send) == [10]
    assert len(pair.server.all(Send)[0].data) == 32
    assert pair.client.times(Send) == [0]
    assert pair.client.delivered == []


def test_an_answer_makes_the_keepalive_needless():
    pair = Pair().connect()
    pair.send(pair.client, UP)
    pair.run_until(3)
    pair.send(pair.server, DOWN)
    pair.run_until(100)
    assert (pair.server.times(Send), pair.client.times(Send)) == ([3], [0, 13])


def test_new_handshake_starts_fifteen_seconds_after_the_first_unanswered_data():
    pair = Pair().connect()
    pair.cut = True
    for second in range(2, 20):
        pair.run_until(second)
        pair.send(pair.client, UP)
    (at,) = pair.client.sent_at(INITIATION)
    assert 17 <= at <= 17.334


def test_initiator_alone_renews_a_busy_session_every_two_minutes():
    pair = Pair().connect()
    for second in range(400):
        pair.run_until(second)
        pair.send(pair.server, DOWN)
        pair.send(pair.client, UP)
    assert pair.client.sent_at(INITIATION) == [120, 240, 360]
    assert pair.server.sent_at(INITIATION) == []
    assert len(pair.server.delivered) == len(pair.client.delivered) == 400


def test_initiator_that_only_receives_renews_before_the_keys_expire():
    pair = Pair().connect()
    for second in (164, 165):
        pair.run_until(second)
        pair.send(pair.server, DOWN)
    assert pair.client.sent_at(INITIATION) == [165]


def test_either_side_renews_after_many_messages(monkeypatch):
    monkeypatch.setattr(peer, "REKEY_AFTER_MESSAGES", 3)
    pair = Pair().connect()
    for second in (6, 7, 8, 9):
        pair.run_until(second)
        pair.send(pair.server, DOWN)
    assert pair.server.sent_at(INITIATION) == [8]


def test_no_message_is_sent_past_the_last_counter(monkeypatch):
    monkeypatch.setattr(peer, "REJECT_AFTER_MESSAGES", 3)
    pair = Pair().connect()
    for _ in range(4):
        pair.send(pair.server, DOWN)
    assert len(pair.client.delivered) == 3
    pair.run_until(6)
    assert len(pair.client.delivered) == 4


def test_no_message_is_taken_past_the_last_counter(monkeypatch):
    monkeypatch.setattr(keypair, "REJECT_AFTER_MESSAGES", 3)
    pair = Pair().connect()
    for _ in range(4):
        pair.send(pair.server, DOWN)
    assert len(pair.client.delivered) == 3


def test_keys_expire_after_three_minutes():
    pair = Pair().connect()
    data = [pair.seal(pair.client, UP) for _ in range(2)]
    pair.now = 179.9
    assert pair.to_server(data[0]) == [Deliver(UP)]
    pair.now = 180
    assert pair.to_server(data[1]) == [Dropped("a transport message under expired keys")]
    assert pair.seal(pair.server, DOWN)[0] == INITIATION


def test_keys_are_erased_after_nine_minutes():
    pair = Pair().connect()
    data = pair.seal(pair.client, UP)
    assert pair.server.device.wake_at == 540
    pair.cut = True
    pair.run_until(540)
    assert pair.to_server(data) == [Dropped("a message for no session")]
    assert pair.server.device.wake_at is None


def test_persistent_keepalive_fills_each_silence():
    pair = Pair(keepalive_s=25).connect()
    pair.run_until(60)
    pair.send(pair.client, UP)
    pair.run_until(100)
    assert pair.client.sent_at(TRANSPORT) == [25, 50, 60, 95]  # the server's own keepalive came at 70


def test_persistent_keepalive_reconnects_after_giving_up():
    pair = Pair(keepalive_s=1)
    pair.cut = True
    pair.carry(pair.client, pair.initiate())
    pair.run_until(100)
    assert pair.client.times(GaveUp) == [90]
    assert all(later - earlier >= 5 for earlier, later in pairwise(pair.client.sent_at(INITIATION)))
    pair.cut = False
    pair.run_until(106)
    pair.send(pair.server, DOWN)
    assert pair.client.delivered == [DOWN]


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 5, 14, 60, 125, 170, 600]), st.booleans(), st.booleans())),
    st.sampled_from([None, 25]),
)
def test_traffic_flows_again_after_any_history_of_outages(history, keepalive_s):
    pair = Pair(keepalive_s=keepalive_s).connect()
    for wait_s, cut, up in history:
        pair.cut = cut
        pair.send(*((pair.client, UP) if up else (pair.server, DOWN)))
        pair.run_until(pair.now + wait_s)
    pair.cut = False
    pair.send(pair.client, UP)
    pair.run_until(pair.now + 21)
    pair.client.log.clear()
    pair.server.log.clear()
    pair.send(pair.client, UP)
    pair.send(pair.server, DOWN)
    assert (pair.server.delivered, pair.client.delivered) == ([UP], [DOWN])
