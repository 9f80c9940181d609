import subprocess
import sys
from random import Random

import pytest

from vpnlab.peers.wireguard import (
    Deliver,
    Device,
    Dropped,
    GaveUp,
    HandshakeCompleted,
    HandshakeStarted,
    Send,
    public_key,
)

from .pair import COOKIE_REPLY, DOWN, ELSEWHERE, INITIATION, RESPONSE, TRANSPORT, UP, End, Pair, datagram


def test_public_key_matches_rfc_7748():
    private = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    assert public_key(private).hex() == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"


def test_first_packet_waits_for_the_handshake_it_starts():
    pair = Pair()
    pair.send(pair.client, UP)
    assert pair.client.log[0][1] == HandshakeStarted(pair.server.key, 1)
    assert [len(send.data) for send in pair.client.all(Send)] == [148, 64]
    assert [len(send.data) for send in pair.server.all(Send)] == [92]
    assert pair.client.all(HandshakeCompleted) == [HandshakeCompleted(pair.server.key)]
    assert pair.server.all(HandshakeCompleted) == [HandshakeCompleted(pair.client.key)]
    assert pair.server.delivered == [UP]


def test_same_seed_gives_the_same_bytes():
    assert Pair().initiate() == Pair().initiate()


@pytest.mark.parametrize(("theirs", "works"), [(b"k" * 32, True), (b"x" * 32, False), (None, False)])
def test_preshared_keys_must_match(theirs, works):
    pair = Pair(preshared_keys=(b"k" * 32, theirs))
    pair.send(pair.client, UP)
    assert pair.server.delivered == ([UP] if works else [])
    assert bool(pair.client.all(HandshakeCompleted)) == works


def test_impostor_and_stranger_get_nowhere():
    pair = Pair()
    other = End(3, ELSEWHERE)
    other.know(pair.client, "0.0.0.0/0")
    other.know(pair.server, "0.0.0.0/0", endpoint=pair.server.address)
    assert other.device.receive_datagram(datagram(pair.initiate()), pair.client.address, 0) == [
        Dropped("a handshake message for another key")
    ]
    assert pair.to_server(datagram(other.device.initiate(pair.server.key, 0))) == [
        Dropped("an initiation from an unknown key")
    ]


def test_replayed_or_older_initiation_gets_no_response():
    pair = Pair()
    older, newer = datagram(pair.initiate()), datagram(pair.initiate())
    assert datagram(pair.to_server(newer))[0] == RESPONSE
    assert pair.to_server(newer) == pair.to_server(older) == [Dropped("a replayed initiation")]


def test_device_restarted_within_a_millisecond_is_no_replay():
    pair = Pair()
    for seed in range(5):
        pair.client.device = Device(pair.client.private_key, random=Random(10 + seed), epoch_s=1.8e9)
        pair.client.know(pair.server, "10.9.0.0/24", endpoint=pair.server.address)
        pair.now += 0.0001
        pair.send(pair.client, UP)
    assert pair.server.delivered == [UP] * 5


def test_response_counts_once_and_only_for_the_latest_initiation():
    pair = Pair()
    stale = datagram(pair.to_server(datagram(pair.initiate())))
    response = datagram(pair.to_server(datagram(pair.initiate())))
    assert pair.to_client(stale) == [Dropped("a message for no session")]
    assert pair.to_client(response)[0] == HandshakeCompleted(pair.server.key)
    assert pair.to_client(response) == [Dropped("a response to no initiation")]


def test_bad_response_does_not_spoil_the_real_one():
    pair = Pair()
    initiation = datagram(pair.initiate())
    twin = Pair(preshared_keys=(None, b"x" * 32))
    assert pair.to_client(datagram(twin.to_server(initiation))) == [
        Dropped("a handshake message that does not decrypt")
    ]
    assert pair.to_client(datagram(pair.to_server(initiation)))[0] == HandshakeCompleted(pair.server.key)


def test_responder_sends_nothing_until_the_keys_are_confirmed():
    pair = Pair()
    response = datagram(pair.to_server(datagram(pair.initiate())))
    assert pair.server.device.send_packet(DOWN, 0) == []
    pair.carry(pair.client, pair.to_client(response))
    assert pair.client.delivered == [DOWN]
    assert pair.server.sent_at(INITIATION) == []


def test_responder_initiates_when_the_confirmation_is_lost():
    pair = Pair()
    pair.to_client(datagram(pair.to_server(datagram(pair.initiate()))))
    pair.send(pair.server, DOWN)
    pair.run_until(6)
    assert pair.server.sent_at(INITIATION) == [5]
    assert pair.client.delivered == [DOWN]


def test_both_sides_may_initiate_at_once():
    pair = Pair()
    pair.server.device.set_endpoint(pair.client.key, pair.client.address)
    up, down = datagram(pair.initiate()), datagram(pair.server.device.initiate(pair.client.key, 0))
    for _ in range(2):
        up, down = datagram(pair.to_client(down)), datagram(pair.to_server(up))
    pair.send(pair.client, UP)
    pair.send(pair.server, DOWN)
    assert (pair.server.delivered, pair.client.delivered) == ([UP], [DOWN])


def test_packets_in_flight_survive_one_new_handshake_but_not_two():
    pair = Pair().connect()
    up = [pair.seal(pair.client, UP) for _ in range(2)]
    down = [pair.seal(pair.server, DOWN) for _ in range(2)]
    pair.connect()
    assert pair.to_server(up[0]) + pair.to_client(down[0]) == [Deliver(UP), Deliver(DOWN)]
    pair.connect()
    assert pair.to_server(up[1]) == pair.to_client(down[1]) == [Dropped("a message for no session")]


def test_removed_peer_loses_its_session_and_its_ranges():
    pair = Pair().connect()
    pair.send(pair.server, DOWN)
    pair.server.device.remove_peer(pair.client.key)
    assert pair.server.device.wake_at is None
    assert pair.to_server(pair.seal(pair.client, UP)) == [Dropped("a message for no session")]
    assert pair.server.device.send_packet(DOWN, 0) == [Dropped("the destination is outside AllowedIPs")]


def test_peer_with_an_all_zero_key_is_given_up_on():
    pair = Pair()
    pair.client.device.add_peer(bytes(32), allowed_ips=[], endpoint=ELSEWHERE)
    pair.carry(pair.client, pair.client.device.initiate(bytes(32), 0))
    pair.run_until(100)
    assert set(pair.client.all(Dropped)) == {Dropped("a public key of low order")}
    assert pair.client.all(GaveUp) == [GaveUp(bytes(32))]


def test_loaded_responder_answers_the_retry_that_carries_its_cookie():
    pair = Pair()
    pair.server.device.under_load = True
    pair.send(pair.client, UP)
    pair.run_until(6)
    assert [send.data[0] for send in pair.server.all(Send)] == [COOKIE_REPLY, RESPONSE]
    assert [send.data[0] for send in pair.client.all(Send)] == [INITIATION, INITIATION, TRANSPORT]
    assert pair.server.delivered == [UP]


def test_loaded_initiator_demands_a_cookie_too():
    pair = Pair()
    pair.client.device.under_load = True
    pair.send(pair.client, UP)
    assert pair.client.sent_at(COOKIE_REPLY) == [0]
    assert pair.server.delivered == []
    pair.run_until(6)
    assert pair.server.delivered == [UP]


def test_cookie_holds_for_one_source_and_two_minutes():
    pair = Pair()
    pair.server.device.under_load = True
    pair.connect()
    first, second = datagram(pair.initiate()), datagram(pair.initiate())
    other_port = (pair.client.address[0], 1)
    assert datagram(pair.to_server(first, other_port))[0] == COOKIE_REPLY
    assert datagram(pair.to_server(first))[0] == RESPONSE
    pair.now = 120
    assert datagram(pair.to_server(second))[0] == COOKIE_REPLY
    assert datagram(pair.initiate())[-16:] == bytes(16)


def test_damaged_cookie_is_not_used():
    pair = Pair()
    pair.server.device.under_load = True
    reply = datagram(pair.to_server(datagram(pair.initiate())))
    assert pair.to_client(reply[:-16] + bytes(16)) == [Dropped("a cookie reply that does not decrypt")]
    assert datagram(pair.initiate())[-16:] == bytes(16)


def test_what_the_reference_client_imports_is_light():
    modules = ("config", "wireguard", "link", "linux.link", "linux.tun")
    code = "".join(f"import vpnlab.peers.{name};" for name in modules) + "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"nacl", "pyroute2", "msgspec"} & set(loaded.split())
