import pytest
from support.live import ROOT

IGNORES_THE_OUTCOME = """
import subprocess, sys

def test_unmarked():
    subprocess.run([sys.executable, "-m", "vpnlab", "run", "steady", "--via=direct"])
"""


@pytest.mark.live
def test_an_unmarked_test_that_builds_a_world_in_a_subprocess_fails(run_pytest, tmp_path):
    (tmp_path / "test_it.py").write_text(IGNORES_THE_OUTCOME)
    run = run_pytest("-o", f"pythonpath={ROOT / 'tests'}", plugins=["support.live_marker"])
    assert "1 failed" in run.stdout and "Mark it with @pytest.mark.live" in run.stdout, run.stdout
