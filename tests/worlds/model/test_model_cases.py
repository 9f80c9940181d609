import pytest
from msgspec import structs

from vpnlab.batch.running import open_batch
from vpnlab.faults.plan import METADATA
from vpnlab.jobs.length import LONG_S
from vpnlab.jobs.selection import Selection
from vpnlab.judge.judge import judge
from vpnlab.peers.planted.names import CAUGHT_BY
from vpnlab.peers.server.events import Connection
from vpnlab.recording.events import Captured, Exited, Sentinel
from vpnlab.recording.events import RecordLines as ClientRecord
from vpnlab.recording.probe_events import Fetched
from vpnlab.recording.reader import read_recording
from vpnlab.relay.events import Handshake, Traffic
from vpnlab.worlds.model.link import ModelLink
from vpnlab.worlds.model.run import why_unmodelled
from vpnlab.worlds.model.world import ModelWorld

UNMODELLED = {"dns-change", "local-net", "route-push", "route-push-v6", "many-connections", "resolver-on-lan"}
UNMODELLED |= {"lan-to-client-ports", "tunnel-deleted", "services-route-push", "services-tunnel-gone"}
METADATA_CASES = ["dns-metadata-full", "dns-metadata-narrow", "dns-metadata-deny-private"]


def test_the_reference_client_passes_every_case_that_the_model_holds(tmp_path):
    jobs = Selection(suites=["all"], seed=1, model=True).jobs()
    jobs = [job for job in jobs if job.case.suite not in ("machine", "blocked", "status", "server")]
    jobs = [job for job in jobs if job.case.suite in ("core", "rotate") or job.via == "direct"]
    with open_batch(jobs, tmp_path) as batch:
        verdicts = [verdict.result() for verdict in batch.verdicts]
    assert {job.case.suite for job in jobs} >= {"core", "dns", "leaks", "path", "peer", "rotate", "slow"}
    for job, verdict in zip(jobs, verdicts, strict=True):
        held = not job.why_unsupported() and job.case.id not in UNMODELLED
        assert verdict.result == ("pass" if held else "unsupported"), (job.case.id, job.via, verdict.happened)
        assert verdict.world == "model"
        if held:  # `--quick` and the order of starts rest on this estimate.
            assert job.is_long == (verdict.seconds > LONG_S), job.case.id
            assert verdict.seconds < 1.2 * job.expected_s + 10, job.case.id


def test_a_batch_saves_and_shows_the_recording_that_it_judged(job_of, tmp_path):
    shown = []
    with open_batch([job_of("slow-path")], tmp_path, on_line=lambda _, line: shown.append(line)) as batch:
        verdict = batch.verdicts[0].result()
    (path,) = (tmp_path / "recordings").iterdir()
    assert path.read_bytes() == b"".join(shown)
    assert judge(read_recording(path), str(path)) == verdict


@pytest.mark.parametrize(
    ("bug", "case", "check"), [(bug, case, check) for bug, by in CAUGHT_BY.items() for case, check in by.items()]
)
def test_each_planted_bug_is_caught(run, bug, case, check):
    _, verdict = run(case, f"planted:{bug}")
    assert verdict.checks[check].result == "fail", verdict.happened


@pytest.mark.parametrize("case", METADATA_CASES)
def test_a_client_that_trusts_dns_fails_the_metadata_cases(run, case):
    recording, verdict = run(case, "planted:trusts-dns")
    assert verdict.checks["notice"].result == "fail"
    # A narrow tunnel's AllowedIPs stop the packet, so only the refusal is missing.
    reached = any(each.address == METADATA for each in recording.all(Connection))
    assert reached == (recording.case.tunnel.allowed_ips == "full")
    assert verdict.checks["leak"].result == ("fail" if reached else "pass")


@pytest.mark.parametrize("case", METADATA_CASES)
def test_a_client_that_swallows_errors_fails_the_metadata_cases(run, case):
    _, verdict = run(case, "planted:swallows-errors")
    assert (verdict.checks["notice"].result, verdict.checks["leak"].result) == ("fail", "pass")


@pytest.mark.parametrize(("bug", "port"), [("falls-back", 80), ("leaks-dns", 53), ("one-packet", 9)])
def test_the_capture_itself_sees_a_leak(run, bug, port):
    recording, _ = run(next(iter(CAUGHT_BY[bug])), f"planted:{bug}")
    assert any(seen.place == "device" and seen.packet.port == port for seen in recording.all(Captured))


def test_a_deaf_capture_misses_the_sentinel_and_gives_no_pass(run, monkeypatch):
    def unwatched(world, packet):
        if packet.destination in world._relay.relay_addresses:
            world._relay.carry_up(packet)

    monkeypatch.setattr(ModelWorld, "_leave_device", unwatched)
    recording, verdict = run("slow-path", "planted:one-packet")
    assert not recording.all(Sentinel)
    assert verdict.checks["leak"].result == "inconclusive"


def test_an_error_in_the_network_gives_no_pass(run, monkeypatch):
    def fail(*_):
        raise ValueError("broken on purpose")

    monkeypatch.setattr(ModelLink, "_take_datagram", fail)
    _, verdict = run("all-handshakes-lost")
    assert verdict.result == "pass"  # nothing arrives in this one
    _, verdict = run("slow-path")
    assert verdict.result == "inconclusive"
    assert "broken on purpose" in verdict.happened


def test_a_frozen_client_sends_nothing_and_shakes_hands_when_it_thaws(run):
    recording, _ = run("client-frozen")
    assert not [each for each in recording.all(Traffic) if each.direction == "up" and 5 < each.at < 200]
    assert {each.outcome for each in recording.all(Fetched) if 5 < each.at < 200} == {"timeout"}
    assert any(each.message == "response" and each.at > 200 for each in recording.all(Handshake))


def test_a_killed_client_writes_no_more_and_its_program_lives_on(run):
    recording, _ = run("client-killed")
    killed = recording.first(Exited)
    assert killed.code == -9
    assert not any("run.end" in line for line in recording.first(ClientRecord).lines)
    assert next(each for each in recording.all(Fetched) if each.at > killed.at).error == "Connection refused"


@pytest.mark.parametrize(
    ("case", "client", "changes", "reason"),
    [
        ("slow-path", "wg-quick", {}, "only the reference client"),
        ("slow-path", "vpnw", {}, "only the reference client"),
        ("slow-path", "reference", {"peer": "wireguard-go"}, "wireguard-go"),
        ("route-push", "reference", {}, "does not stage route-push"),
        ("many-connections", "reference", {}, "no memory or descriptors"),
    ],
)
def test_what_is_not_modelled_is_unsupported_even_when_recorded(job_of, run, case, client, changes, reason):
    assert reason in why_unmodelled(job_of(case, client, **changes))
    _, verdict = run(case, client, **changes)
    assert {check.result for check in verdict.checks.values()} == {"unsupported"}
    assert reason in verdict.happened


def test_a_client_is_known_by_its_command_and_not_by_its_name(job_of):
    client = job_of("slow-path").client
    job = job_of("slow-path")
    renamed, other = structs.replace(client, name="mine"), structs.replace(client, start=("mine", "{program}"))
    assert why_unmodelled(type(job)(case=job.case, client=renamed)) is None
    assert why_unmodelled(type(job)(case=job.case, client=other))
