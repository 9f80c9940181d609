"""A race that the baseline knows from one case is forgiven in a like case, and a bug that comes back is not."""

import tomllib

import pytest
from click.testing import CliRunner
from msgspec import structs

import vpnlab
from vpnlab.base.untried import not_tried
from vpnlab.baseline.baseline import Baseline
from vpnlab.batch import running
from vpnlab.cli.main import main
from vpnlab.jobs.selection import Selection
from vpnlab.judge.findings import inconclusive
from vpnlab.judge.verdict import Check, Verdict
from vpnlab.reports.results import Results

DOWN, LEAK, HANGS = "recover-stays-down", "leak-around-dns", "exit-hangs"


def baseline(path, *keys, intermittent=True):
    listed = list(keys) if intermittent else []
    path.write_text(f"intermittent = {listed}\n[known_failures]\n" + "".join(f'"{key}" = "a race"\n' for key in keys))
    return path


def verdict(case, *causes):
    parts = (cause.partition("-") for cause in causes)
    checks = {name: Check(result="fail", detail="", cause=cause) for name, _, cause in parts}
    words = {"via": "direct", "client": "wg-quick", "title": "", "must": "", "repro": "", "happened": "", "seed": 1}
    return Verdict(case=case, result="fail" if causes else "pass", checks=checks, **words)


def is_forgiven(path, first, *replays):
    """Each of the replays must be asked for, and no more."""
    (job,) = Selection(cases=[first.case], clients=["wg-quick"]).jobs()
    known, left = Baseline(path, [job.client]), list(replays)
    found = known.forgive(known.review(job, first, lambda: left.pop(0)))
    assert left == []
    return not found.fails_the_run


@pytest.mark.parametrize("case", ["link-drop-v6", "late-default-route", "network-switch", "wake-from-sleep"])
def test_a_race_is_forgiven_after_any_change_of_the_uplink_if_a_replay_lacks_it(tmp_path, case):
    path, down = baseline(tmp_path / "b.toml", f"link-drop:{DOWN}"), verdict(case, DOWN)
    assert is_forgiven(path, down, verdict(case))
    assert is_forgiven(path, down, down, down, down, verdict(case))
    assert not is_forgiven(path, down, *[down] * 4)


def test_a_replay_that_could_not_tell_or_that_shows_something_new_forgives_nothing(tmp_path):
    path, down = baseline(tmp_path / "b.toml", f"link-drop:{DOWN}"), verdict("link-drop-v6", DOWN)
    starved = structs.replace(down, result="inconclusive", checks={"recover": inconclusive("starved", "no CPU")})
    assert not is_forgiven(path, down, *[starved] * 4)
    assert not is_forgiven(path, down, verdict("link-drop-v6", LEAK))


@pytest.mark.parametrize(
    ("key", "intermittent", "found"),
    [
        (f"link-drop:{DOWN}", True, verdict("peer-restart", DOWN)),
        (f"link-drop:{DOWN}", True, verdict("link-drop-v6", HANGS)),
        (f"link-drop:{DOWN}", True, verdict("link-drop-v6", DOWN, HANGS)),
        (f"link-drop:{DOWN}", False, verdict("link-drop-v6", DOWN)),
        (f"link-drop:{LEAK}", True, verdict("link-drop-v6", LEAK)),
    ],
    ids=["another fault", "another cause", "one more cause", "no race", "a leak"],
)
def test_anything_else_fails_without_a_replay(tmp_path, key, intermittent, found):
    assert not is_forgiven(baseline(tmp_path / "b.toml", key, intermittent=intermittent), found)


def cut_short(case):
    never = not_tried("fault-not-reached", "the case ended before its second fault")
    return structs.replace(verdict(case, DOWN), limits=(never,))


@pytest.mark.parametrize("listed", ["link-drop", "new-network-resolver"])
def test_what_a_race_cut_short_counts_as_tried_only_if_a_replay_tried_it(tmp_path, listed):
    path, first = baseline(tmp_path / "b.toml", f"{listed}:{DOWN}"), cut_short("new-network-resolver")
    (job,) = Selection(cases=[first.case], clients=["wg-quick"]).jobs()
    known = Baseline(path, [job.client])
    assert not known.review(job, first, lambda: verdict(first.case)).leaves_run_open
    assert known.review(job, first, lambda: first).leaves_run_open
    assert known.review(job, first, lambda: verdict(first.case, LEAK)).leaves_run_open


@pytest.mark.parametrize(
    ("cause", "replays", "is_race"),
    [(DOWN, [(DOWN,), ()], True), (DOWN, [(DOWN,), (DOWN,)], False), (LEAK, [], False)],
)
def test_an_update_finds_a_race_by_replays(tmp_path, cause, replays, is_race):
    (job,) = Selection(cases=["link-drop"], clients=["wg-quick"]).jobs()
    known = Baseline(path := tmp_path / "b.toml", [job.client], update=True)
    sound = {"recover": Check(result="pass", detail="")}
    left = [
        verdict("link-drop", *each) if each else structs.replace(verdict("link-drop"), checks=sound) for each in replays
    ]
    found = known.review(job, verdict("link-drop", cause), lambda: left.pop(0))
    known.settle(Results.of([found], command="", seconds=0))
    written = tomllib.loads(path.read_text())
    assert (left, list(written["known_failures"])) == ([], [f"link-drop:{cause}"])
    assert bool(written.get("intermittent")) == is_race


@pytest.mark.parametrize(("failing_runs", "is_race"), [(1, True), (5, False)])
def test_the_command_and_the_api_replay(tmp_path, monkeypatch, failing_runs, is_race):
    path, bug, runs = baseline(tmp_path / "b.toml", f"outage-100s:{DOWN}"), "planted:never-recovers", []
    (sound,) = Selection(cases=["peer-returns"], via="direct", model=True).jobs()
    run_and_judge = running.run_and_judge

    def mended_later(job, **more):
        runs.append(job)
        return run_and_judge(job if len(runs) <= failing_runs else sound, **more)

    monkeypatch.setattr(running, "run_and_judge", mended_later)
    words = ["run", "peer-returns", f"--client={bug}", "--model", "--via=direct", f"--out={tmp_path / 'out'}"]
    assert CliRunner().invoke(main, [*words, f"--baseline={path}"]).exit_code == (0 if is_race else 1)
    runs.clear()
    (found,) = vpnlab.run_suite(cases=["peer-returns"], client=bug, via="direct", model=True, baseline=path)
    assert (found.races, found.fails_the_run) == (((DOWN,), False) if is_race else ((), True))
