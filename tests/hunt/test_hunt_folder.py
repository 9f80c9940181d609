"""What a hunt does to its out folder, and what it keeps when it cannot go on."""

import json
import multiprocessing
import os
import signal

import pytest

from vpnlab.base.errors import HostError
from vpnlab.hunt import hunting, workers
from vpnlab.hunt.generator import hunt_jobs

CLEAN = ("hunt", "--model", "--seed", 1, "--case", 1, "--shrink", 0)
BUGGY = (*CLEAN, "--client", "planted:never-recovers")
SAVED = "findings/recover-stays-down.toml"


def test_old_findings_go_unless_they_were_edited(vpnlab, tmp_path):
    vpnlab(*BUGGY, "--out", tmp_path)
    assert vpnlab(*CLEAN, "--out", tmp_path).exit_code == 0
    assert list((tmp_path / "findings").iterdir()) == []
    vpnlab(*BUGGY, "--out", tmp_path)
    (tmp_path / SAVED).write_text(edited := (tmp_path / SAVED).read_text() + "# mine\n")
    vpnlab(*CLEAN, "--out", tmp_path)
    assert [path.read_text() for path in (tmp_path / "findings").iterdir()] == [edited]
    vpnlab(*BUGGY, "--out", tmp_path)
    assert (tmp_path / "findings/recover-stays-down.edited-1.toml").read_text() == edited


def test_a_merge_clears_its_folder_which_may_be_a_shards_and_have_any_name(vpnlab, tmp_path):
    found, clean = tmp_path / "caf\udce9", tmp_path / "clean"
    assert vpnlab(*BUGGY, "--out", found).exit_code == 1
    assert vpnlab("hunt", "--merge", found, "--out", found).exit_code == 1
    assert (found / SAVED).exists() and vpnlab("judge", found).exit_code == 1
    vpnlab(*CLEAN, "--out", clean)
    assert vpnlab("hunt", "--merge", clean, "--out", found).exit_code == 0
    assert list((found / "findings").iterdir()) == []


@pytest.mark.parametrize("command", [BUGGY, ("triage", *BUGGY[1:4], "--cases", 2, *BUGGY[6:])], ids=lambda c: c[0])
def test_a_finding_that_cannot_be_saved_still_fails_the_run(vpnlab, tmp_path, command):
    (tmp_path / "seed-1").mkdir()
    for folder in (tmp_path, tmp_path / "seed-1"):
        (folder / "findings").touch()
    result = vpnlab(*command, "--out", tmp_path)
    assert result.exit_code == 1 and "recover-stays-down" in result.stdout and "Cannot write" in result.output


def test_a_hunt_that_cannot_go_on_keeps_what_it_found(vpnlab, tmp_path, monkeypatch):
    def break_down(*_, **__):
        raise HostError("out of memory")

    monkeypatch.setattr(hunting, "shrink", break_down)
    result = vpnlab(*BUGGY, "--out", tmp_path)
    assert result.exit_code == 1 and "out of memory" in result.stderr and (tmp_path / SAVED).exists()
    assert json.loads((tmp_path / "hunt.json").read_text())["errors"] == ["out of memory"]


def test_a_triage_removes_the_hunts_of_other_seeds(vpnlab, tmp_path):
    vpnlab(*BUGGY, "--out", tmp_path / "seed-9")
    assert vpnlab("triage", "--model", "--seed", 1, "--cases", 1, "--out", tmp_path).exit_code == 0
    assert [path for path in (tmp_path / "seed-9").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("command", [CLEAN, ("triage", "--model", "--cases", 1)], ids=lambda c: c[0])
def test_a_folder_that_cannot_be_made_is_bad_input(vpnlab, tmp_path, command):
    (tmp_path / "file").touch()
    result = vpnlab(*command, "--out", tmp_path / "file/below")
    assert result.exit_code == 2 and "Cannot write" in result.stderr


def test_a_killed_worker_ends_the_pool_though_the_others_ignore_sigterm(monkeypatch):
    monkeypatch.setattr(workers, "_WORTH_A_POOL", 2)
    others = set(multiprocessing.active_children())
    with pytest.raises(HostError, match="was killed"), workers.Workers(at_once=2) as pool:
        outcomes = pool.run(hunt_jobs(1, range(60), client="reference", model=True))
        next(outcomes)
        os.kill((set(multiprocessing.active_children()) - others).pop().pid, signal.SIGKILL)
        list(outcomes)
    assert set(multiprocessing.active_children()) == others
