"""Each planted bug is caught by the check that should catch it."""

from dataclasses import replace

import pytest
from support.live import failures, jobs, param

from vpnlab.judge.judge import judge
from vpnlab.peers.planted.names import CAUGHT_BY
from vpnlab.peers.planted.trigger import STRUCK
from vpnlab.recording.reader import parse_recording
from vpnlab.reports.explain import explain
from vpnlab.worlds.model.run import record, why_unmodelled

CATCHES = [
    (job, check)
    for bug, cases in CAUGHT_BY.items()
    for case, check in cases.items()
    for job in jobs(case, client=f"planted:{bug}")[:1]
    if job.case.suite != "slow"  # minutes of real time: the model's tests have those
]


@pytest.mark.parametrize(("job", "check"), [param(*catch) for catch in CATCHES])
def test_is_caught(job, check, verdict):
    assert check in failures(verdict)
    text, failed = explain(verdict), verdict.checks[check]
    assert failed.at is not None
    assert failed.expected and failed.expected in text
    assert f"replay: vpnlab run {job.case.id} --client {job.client.name} --via {job.via} --seed 1" in text
    assert failed.evidence or check != "leak"


@pytest.mark.parametrize("job", [param(job) for job, _ in CATCHES if not why_unmodelled(replace(job, model=True))])
def test_the_model_tells_the_same_story(job, verdict):
    modelled = judge(parse_recording(record(replace(job, model=True)), "model"))
    assert {name: check.result for name, check in modelled.checks.items()} == {
        name: check.result for name, check in verdict.checks.items()
    }


@pytest.mark.parametrize(
    "job", [param(job) for job in jobs("garbage", client="planted:wrapper.reset.dial.any.after-damage-once")[:1]]
)
def test_a_generated_defect_also_strikes_on_the_kernel(job, verdict):
    assert "notice" in failures(verdict)
    assert verdict.log.strip() == f"vpnlab-tunnel: {STRUCK}"
