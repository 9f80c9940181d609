"""An anyio that lacks the private table in which the model enters its backend."""

import subprocess
import sys


def test_the_model_refuses_it_and_names_one_that_works(tmp_path):
    change = "import anyio._core._eventloop as loop; del loop.loaded_backends"
    script = f"{change}; from vpnlab.cli.main import main; main()"
    command = [sys.executable, "-c", script, "run", "steady", "--model", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 3
    assert "pip install 'anyio==" in result.stderr
    assert "Traceback" not in result.stderr
