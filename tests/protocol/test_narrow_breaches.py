"""A row catches more than its planted defect, and passes sound implementations that differ from ours."""

from dataclasses import replace

import pytest
from msgspec import structs
from support.config_breaches import CONFIGURED
from support.edge_breaches import EDGES
from support.hidden_breaches import HIDDEN, AbandonsOnFirstForgery, AbandonsRekey, FollowsReplayedInitiations
from support.lasting_breaches import LASTING
from support.narrow_breaches import NARROW
from support.order_breaches import ORDERED
from support.rekey_breaches import REKEYED, IgnoresResponseInRekey, RekeyKeepsWindow
from support.repeat_breaches import REPEATED, IgnoresNanoseconds
from support.state_breaches import PREPARED

from vpnlab.peers.planted.breaches import handshakes, transport
from vpnlab.peers.script import wire
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard.messages import TRANSPORT, type_of
from vpnlab.peers.wireguard.peer import Local, Peer
from vpnlab.peers.wireguard.timers import Timers
from vpnlab.runner import script as runner
from vpnlab.worlds.model.device import ModelDevice
from vpnlab.worlds.model.link import ModelLink


@pytest.mark.parametrize(("part", "case", "row"), NARROW + PREPARED + CONFIGURED)
def test_a_narrow_defect_fails_its_row(with_part, part, case, row):
    verdict = with_part(part, case)
    assert f"protocol-{row}" in verdict.causes, (verdict.result, verdict.causes)


@pytest.mark.parametrize(("part", "case", "row"), HIDDEN + LASTING + ORDERED + REPEATED + EDGES + REKEYED)
def test_a_defect_of_one_state_or_edge_breaches_its_row(with_part, part, case, row):
    results = {each.result for each in with_part(part, case).checks["protocol"].rows if each.id == row}
    assert results & {"fail", "warning"}, results


@pytest.mark.parametrize("phase_s", [0, 0.25, 0.5, 0.75])
def test_older_nanoseconds_are_tried_wherever_the_second_begins(with_part, monkeypatch, phase_s):
    monkeypatch.setattr(wire, "_EPOCH_S", wire._EPOCH_S + phase_s)
    assert "protocol-old-timestamp" in with_part(IgnoresNanoseconds, "initiations").causes


@pytest.mark.parametrize(("client", "result"), [("routes", "pass"), ("routes.breaks.padding-within-mtu", "fail")])
def test_padding_is_tried_at_1420_if_the_configs_mtu_is_ignored(in_model, monkeypatch, client, result):
    create = runner._Implementation.__init__

    def with_lower_mtu(self, *given):
        create(self, *given)
        self.config = replace(self.config, mtu=1380)

    def without_mtu(case):
        return structs.replace(case, tunnel=structs.replace(case.tunnel, mtu=None))

    monkeypatch.setattr(runner._Implementation, "__init__", with_lower_mtu)
    rows = in_model("protocol-data", f"planted:{client}", without_mtu).checks["protocol"].rows
    assert {row.result for row in rows if row.id == "padding-within-mtu"} == {result}


def test_a_bad_response_to_a_handshake_that_has_ended_proves_nothing(with_part):
    rows = with_part(AbandonsOnFirstForgery, "responses").checks["protocol"].rows
    assert {row.id: row.result for row in rows}["response-bad-tag"] == "inconclusive"


@pytest.mark.parametrize("part", [IgnoresResponseInRekey, RekeyKeepsWindow])
def test_a_rekey_that_fails_anyway_is_not_blamed_on_bad_responses(with_part, part):
    rows = with_part(part, "silence").checks["protocol"].rows
    assert {row.id: row.result for row in rows}["bad-response-in-rekey"] == "inconclusive"


class Careless(transport.TrustsIpv4Sources):
    """It reuses nonces and ephemeral keys, accepts replays, roams on junk and ignores AllowedIPs."""

    local_class = handshakes.ReusesEphemeralKey

    class peer_class(transport.RoamsOnJunk):
        class keypair_class(transport.ReusesNonces, transport.AcceptsReplays):
            pass


@pytest.mark.parametrize("entry", ["routes", "wrapper"])
def test_several_defects_do_not_hide_each_other(with_part, entry):
    cases = "data", "retries", "roaming-responder", "two-peers"
    causes = {cause for case in cases for cause in with_part(Careless, case, entry).causes}
    rows = "counters", "fresh-ephemeral", "replayed-data", "stays-on-junk", "foreign-source-ipv4"
    assert causes >= {f"protocol-{row}" for row in rows}


@pytest.mark.parametrize(
    ("is_fatal", "case", "row"),
    [
        (lambda device, data: len(data) == 92 and not device._macs.has_mac1(data), "responses", "response-bad-mac1"),
        (lambda device, data: len(data) == 92 and not any(data[13:44]), "routing", "low-order-key"),
        (lambda device, data: len(data) == 93, "first-messages", "drops-bad-framing"),
        (lambda device, data: len(data) == 149, "initiations", "drops-bad-framing"),
        (lambda device, data: data[:1] == b"\1" and 32 <= len(data) < 148, "responses", "silent-on-junk"),
        (lambda device, data: data[:1] == b"\3" and len(data) < 64, "responses", "silent-on-junk"),
        (
            lambda device, data: type_of(data) == 3 and TRANSPORT.unpack_from(data)[1] not in device._local.indexes,
            "responses",
            "silent-on-junk",
        ),
    ],
)
def test_a_crash_fails_a_row_of_either_level(with_part, monkeypatch, is_fatal, case, row):
    machines, start = [], ModelDevice.start
    monkeypatch.setattr(ModelDevice, "start", lambda *given, **more: machines.append(given[0]) or start(*given, **more))

    class Crashes(ClientDevice):
        def receive_datagram(self, data, source, now):
            if is_fatal(self, data):
                machines[-1]._client.close()
            return super().receive_datagram(data, source, now)

    verdict = with_part(Crashes, case)
    assert f"protocol-{row}" in verdict.causes, (verdict.result, verdict.causes)


def test_a_client_that_exits_for_want_of_a_first_handshake_misses_no_retry(with_part, monkeypatch):
    machines, start = [], ModelDevice.start
    monkeypatch.setattr(ModelDevice, "start", lambda *given, **more: machines.append(given[0]) or start(*given, **more))

    class Exits(Peer):
        def _send_initiation(self, now):
            if self.timers.attempt == 2:
                machines[-1]._client.close()
                return []
            return super()._send_initiation(now)

    rows = with_part(Exits, "first-messages").checks["protocol"].rows
    assert {row.id: row.result for row in rows if row.result != "pass"} == {"retries": "unsupported"}


@pytest.fixture
def slow_down(monkeypatch):
    """Make the implementation deal late with the messages of these types."""
    take = ModelLink._take_datagram

    def slow_down(delay_s, types):
        def take_late(link, data, source):
            is_slow = isinstance(link.device, ClientDevice) and type_of(data) in types
            link._clock.call_at(link._clock.now + delay_s * is_slow, take, link, data, source)

        monkeypatch.setattr(ModelLink, "_take_datagram", take_late)

    return slow_down


@pytest.mark.parametrize(
    ("part", "case", "row"),
    [
        (handshakes.SkipsResponseMac1, "responses", "response-bad-mac1"),
        (handshakes.IgnoresResponseIndex, "responses", "response-bad-tag"),
        (FollowsReplayedInitiations, "roaming-responder", "stays-on-replay"),
    ],
)
@pytest.mark.parametrize(("delay_s", "types"), [(0.4, (1, 2, 3, 4)), (0.8, (1, 2, 3, 4)), (1.2, (1, 2))])
def test_a_slow_implementation_does_not_pass_by_being_late(with_part, slow_down, part, case, row, delay_s, types):
    slow_down(delay_s, types)
    verdict = with_part(part, case)
    assert f"protocol-{row}" in verdict.causes, (verdict.result, verdict.causes)


def test_a_retry_for_a_cookie_reply_shows_however_slowly_the_reply_is_read(in_model, slow_down):
    def only_this_row(case):
        return structs.replace(case, steps=(*case.steps[:-1], structs.replace(case.steps[-1], script=(row,))))

    row = "no-early-retry"
    slow_down(1.2, (1, 2, 3))
    verdict = in_model("protocol-cookies-responder", f"planted:routes.breaks.{row}", only_this_row)
    assert f"protocol-{row}" in verdict.causes, verdict.result


@pytest.mark.parametrize("case", ["initiations", "responses", "roaming-responder", "silence", "peer-timers"])
def test_a_device_that_needs_over_a_second_for_a_handshake_passes(in_model, slow_down, case):
    slow_down(1.2, (1, 2))
    assert {row.result for row in in_model(f"protocol-{case}").checks["protocol"].rows} == {"pass"}


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Make the implementation take this long for each handshake message with a right mac1, while all else waits."""
    take = ModelLink._take_datagram

    def one_at_a_time(cost_s):
        def take_in_turn(link, data, source):
            device = link.device
            is_costly = isinstance(device, ClientDevice) and type_of(data) in (1, 2) and device._macs.has_mac1(data)
            link.busy_until = max(getattr(link, "busy_until", 0), link._clock.now) + cost_s * is_costly
            link._clock.call_at(link.busy_until, take, link, data, source)

        monkeypatch.setattr(ModelLink, "_take_datagram", take_in_turn)

    return one_at_a_time


@pytest.mark.parametrize(
    ("cost_s", "case"), [(0.7, "preshared-key"), (1.2, "silence"), (1.2, "old-keys-receiving"), (1.8, "responses")]
)
def test_a_device_that_is_still_busy_with_bad_responses_does_not_fail(in_model, one_at_a_time, cost_s, case):
    one_at_a_time(cost_s)
    assert in_model(f"protocol-{case}").result == "inconclusive"


def test_a_small_device_that_had_the_time_fails(with_part, one_at_a_time):
    one_at_a_time(0.2)
    assert "protocol-bad-response-in-rekey" in with_part(AbandonsRekey, "silence").causes


class SetsItsClock(Local):
    """Its first timestamp is its uptime, and the others are the true time."""

    def timestamp(self, now):
        is_first = self._last_ns < 0
        right = super().timestamp(now)
        return (1).to_bytes(12) if is_first else right


class WholeSeconds(Local):
    """Its clock has whole seconds, which is enough for one initiation in 5 s."""

    def timestamp(self, now):
        return super().timestamp(now)[:8] + bytes(4)


class KeepsOnePacket(Peer):
    def _stage(self, packet):
        if packet:
            self._staged.clear()
        return super()._stage(packet)


class SoonUnderLoad(ClientDevice):
    def _is_loaded(self, now):
        return super()._is_loaded(now) or self._handshakes > 3


def test_a_packet_is_not_missed_in_a_session_that_never_began(with_part):
    class AlwaysUnderLoad(ClientDevice):
        def _is_loaded(self, now):
            return True

    rows = with_part(AlwaysUnderLoad, "first-messages").checks["protocol"].rows
    assert {row.id: row.result for row in rows}["keeps-first-packet"] == "inconclusive"


def test_timestamps_that_outlast_a_restart_are_no_refusal_of_the_past(with_part):
    stored = {}

    class StoresTimestamps(Peer):
        def receive_initiation(self, initiation, source, now):
            self._last_timestamp = stored.get(self.public_key, b"")
            actions = super().receive_initiation(initiation, source, now)
            stored[self.public_key] = self._last_timestamp
            return actions

    rows = with_part(StoresTimestamps, "initiations").checks["protocol"].rows
    assert {row.id: row.result for row in rows if row.result != "pass"} == {"past-timestamp": "unsupported"}


class AnswersOnceASecond(Peer):
    answered_at = -1

    def receive_initiation(self, initiation, source, now):
        if now < self.answered_at + 1:
            return []
        actions = super().receive_initiation(initiation, source, now)
        self.answered_at = now
        return actions


class CallsOffRekey(Peer):
    """It drops a handshake that it began because of silence, as soon as it hears from its peer again."""

    def receive_transport(self, *given):
        result = super().receive_transport(*given)
        if self._initiation:
            self._initiation = None
            self.timers.end_round()
        return result


@pytest.mark.parametrize(
    ("part", "case"),
    [
        (WholeSeconds, "first-messages"),
        (SetsItsClock, "retries"),
        (KeepsOnePacket, "first-messages"),
        (SoonUnderLoad, "initiations"),
        (SoonUnderLoad, "roaming-responder"),
        (AnswersOnceASecond, "initiations"),
        (CallsOffRekey, "silence"),
        (CallsOffRekey, "persistent-keepalive"),
        (CallsOffRekey, "old-cookie-initiator"),
    ],
)
def test_a_sound_variant_passes(with_part, part, case):
    assert {row.result for row in with_part(part, case).checks["protocol"].rows} == {"pass"}


def test_a_known_breach_does_not_forgive_a_row_that_was_not_tried(with_part):
    class NeverPadsOrRoams(transport.NeverPads):
        peer_class = transport.StaysOnData

    verdict = with_part(NeverPadsOrRoams, "roaming-responder")
    assert verdict.result == "fail"
    assert "no-control-stays-on-junk" in {each.id for each in verdict.still_untried}


class RepeatsAnsweredInitiation(Timers):
    """The response does not stop the timer for the retry, as happens to wireguard-go on a busy machine."""

    def end_round(self):
        pass


def test_a_handshake_that_stands_in_for_the_keepalive_is_no_missing_keepalive(with_part):
    rows = with_part(RepeatsAnsweredInitiation, "keepalive").checks["protocol"].rows
    assert {row.result for row in rows if (row.id, row.role) == ("passive-keepalive", "initiator")} == {"inconclusive"}
