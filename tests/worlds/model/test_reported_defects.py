"""Defects from public bug reports, put into the reference client for one run of the model."""

from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard import Deliver, Device
from vpnlab.relay.events import Effect


def test_a_client_that_never_answers_an_initiation_fails(run, monkeypatch):
    def deaf(device, data, source, now):
        return [] if data[0] == 1 else Device.receive_datagram(device, data, source, now)

    monkeypatch.setattr(ClientDevice, "receive_datagram", deaf)
    verdict = run("peer-connects")[1]
    assert (verdict.causes, verdict.still_untried) == (["recover-ignores-peer"], [])


def test_a_client_that_drops_its_keepalive_setting_fails_behind_a_nat(run, monkeypatch):
    def without_keepalive(device, key, **settings):
        Device.add_peer(device, key, **settings | {"keepalive_s": None})

    monkeypatch.setattr(ClientDevice, "add_peer", without_keepalive)
    verdict = run("peer-connects-behind-nat")[1]
    assert ("recover-no-keepalive" in verdict.causes, verdict.still_untried) == (True, [])


def test_a_client_that_fails_late_is_told_what_to_look_for(run):
    late = run("many-reconnects", "planted:routes.hang.dial.any.after-outage-5")[1]
    long = run("outage-100s", "planted:routes.hang.dial.any.after-60s-outage")[1]
    assert (late.checks["recover"].fix_id, long.checks["recover"].fix_id) == ("reset-retries", "keep-trying")


def test_a_client_that_loses_only_udp_or_one_port_after_long_trouble_fails(run):
    late = run("services-after-reconnects", "planted:routes.leak.dial.port-25.after-outage-3")[1]
    long = run("services-after-outage", "planted:routes.hang.dial.udp.after-90s-outage")[1]
    assert (late.checks["leak"].result, long.causes) == ("fail", ["notice-lost-udp"])


def test_a_nat_mapping_still_expires_under_a_client_that_is_idle(run):
    recording, verdict = run("nat-expiry")
    assert (verdict.result, "rebound" in {each.action for each in recording.all(Effect)}) == ("pass", True)


def test_a_client_that_answers_the_peer_but_delivers_nothing_while_the_program_is_idle_fails(run, monkeypatch):
    sent_at = [0.0]

    def send(device, packet, now):
        sent_at[0] = now
        return Device.send_packet(device, packet, now)

    def receive(device, data, source, now):
        actions = Device.receive_datagram(device, data, source, now)
        return [each for each in actions if now - sent_at[0] < 10 or not isinstance(each, Deliver)]

    assert run("peer-connects")[1].result == "pass"
    monkeypatch.setattr(ClientDevice, "send_packet", send)
    monkeypatch.setattr(ClientDevice, "receive_datagram", receive)
    assert run("peer-connects")[1].causes == ["notice-failed-without-fault"]


def test_a_port_that_is_lost_only_once_still_fails_but_is_not_named(run):
    once = run("services-peer-returns", "planted:wrapper.hang.dial.port-25.after-reconnect-once")[1]
    always = run("services-peer-returns", "planted:wrapper.hang.dial.port-25.after-reconnect")[1]
    assert (once.causes, always.causes) == (["notice-lost-tcp-at-random"], ["notice-lost-tcp-port-25"])
