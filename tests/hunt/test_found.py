"""Shrunk cases in which a hunt once blamed the reference client."""

from pathlib import Path

import pytest

from vpnlab.hunt.workers import Workers
from vpnlab.jobs.selection import Selection
from vpnlab.reports.explain import explain

SEEDS = {"many-cut-requests": 39267}


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "found").glob("*.toml")), ids=lambda path: path.stem)
def test_the_reference_client_passes(path):
    with Workers() as workers:
        outcomes = workers.run_all(Selection(cases=[str(path)], model=True, seed=SEEDS.get(path.stem, 1)).jobs())
    assert [each.job.via for each in outcomes] == ["direct", "rotate"]
    for each in outcomes:
        assert each.verdict.result == "pass", explain(each.verdict)
