from collections import Counter

import pytest
from support.live import assert_passed, jobs

from vpnlab.batch.running import open_batch
from vpnlab.recording.probe_events import Fetch, Fetched, target_of
from vpnlab.recording.reader import read_recording

CASE = """
steps = [
    {{ do = "start" }}, {{ wait = "worked" }}, {{ do = "pause" }}, {fault}
    {{ request = "burst", count = 120 }}, {{ wait = "finished" }},
    {lift} {{ do = "resume" }}, {{ wait = "worked" }},
]
workload.by = "{by}"
"""


@pytest.mark.live
def test_a_burst_makes_the_workloads_kinds_of_request(tmp_path):
    (tmp_path / "both.toml").write_text(CASE.format(by="both", fault="", lift=""))
    fault, lift = '{ inject = "dns-failure", mode = "nxdomain" },', '{ lift = "all" },'
    (tmp_path / "name.toml").write_text(CASE.format(by="name", fault=fault, lift=lift))
    with open_batch(jobs(str(tmp_path / "both.toml"), str(tmp_path / "name.toml"), via="direct"), tmp_path) as batch:
        both, name = (each.result() for each in batch.verdicts)
    assert_passed(both)
    assert_passed(name)
    targets = Counter(map(target_of, read_recording(tmp_path / both.recording).all(Fetch)))
    assert len(targets) == 3 and min(targets.values()) >= 40
    assert sum(each.outcome != "complete" for each in read_recording(tmp_path / name.recording).all(Fetched)) >= 120
