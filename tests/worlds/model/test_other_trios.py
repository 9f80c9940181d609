"""A trio whose private settings are not those that the model's clock knows."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from vpnlab.worlds.model import clock

CHANGES = {
    "gone": "del run._ALLOW_DETERMINISTIC_SCHEDULING",
    "ignored": "import vpnlab.worlds.model.clock as clock, types; clock.trio_run = types.SimpleNamespace(**vars(run))",
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_model_refuses_it_and_names_one_that_works(tmp_path, change):
    script = f"import trio._core._run as run; {CHANGES[change]}; from vpnlab.cli.main import main; main()"
    command = [sys.executable, "-c", script, "run", "steady", "--model", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 3
    assert "pip install 'trio==" in result.stderr
    assert "Traceback" not in result.stderr


def test_tasks_that_the_clock_did_not_order_give_no_order_to_compare(monkeypatch):
    """Trio's own orders are drawn by chance, and can look as if they followed the seed."""
    assert sorted(clock._order_of_tasks(1)) == list(range(-1, 12))
    monkeypatch.setattr(clock, "trio_run", SimpleNamespace(**vars(clock.trio_run)))
    with pytest.raises(RuntimeError, match="never asked the clock"):
        clock._order_of_tasks(1)


def test_trio_is_installed_but_not_pinned():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (trio,) = (each for each in project["dependencies"] if "trio" in each)
    assert not any(sign in trio for sign in ("<", "==", "~="))
