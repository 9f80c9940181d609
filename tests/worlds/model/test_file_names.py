"""File names that are not UTF-8."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from vpnlab.base.errors import InputError
from vpnlab.jobs.selection import Selection
from vpnlab.judge.judge import judge
from vpnlab.recording.reader import parse_recording
from vpnlab.worlds.model.run import record

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", [b"caf\xe9a", b"it's \\ \xff \xc3\xa9", b"two\nlines"])
def test_a_run_is_recorded_and_its_command_names_the_same_files(tmp_path, monkeypatch, name):
    name = os.fsdecode(name)
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    case, client, config = f"{name}.toml", f"{name}-client.toml", f"{name}.conf"
    shutil.copy(ROOT / "faults/cases/leaks/steady.toml", case)
    shutil.copy(ROOT / "vpnlab/clients/reference.toml", client)
    shutil.copy(ROOT / "docs/configs/home.conf", config)
    (job,) = Selection(cases=[case], clients=[client], config=config, via="direct", seed=1, model=True).jobs()
    verdict = judge(parse_recording(record(job), "model"))
    assert verdict.result == "pass"
    assert verdict.repro.isprintable()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {verdict.repro}"]).split(b"\0")
    assert list(map(os.fsdecode, words[2:7])) == [case, "--client", client, "--config", config]


def test_an_error_spells_out_the_bytes():
    with pytest.raises(InputError, match=r"caf\\xe9\.conf: cannot read it"):
        Selection(config=os.fsdecode(b"caf\xe9.conf")).jobs()
