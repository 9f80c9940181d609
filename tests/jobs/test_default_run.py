"""What a run holds when no case is named, what `--quick` leaves out, and how long cases are started."""

import json

import pytest
from click.testing import CliRunner
from support.live import ROOT, runnable

import vpnlab
from vpnlab.audit.audit import AuditPlan
from vpnlab.base.errors import InputError
from vpnlab.batch import kernel
from vpnlab.cli.main import main
from vpnlab.clients.library import find_client, shipped_names
from vpnlab.faults.suites import built_in_files, suite_ids
from vpnlab.faults.validation import find_case
from vpnlab.jobs.machine import NO_OPTIONS
from vpnlab.jobs.selection import Selection

SEALED = str(ROOT / "docs/configs/sealed.conf")
STOPPED = "blocks-when-stopped"


def ids(jobs):
    return {job.case.id for job in jobs}


@pytest.mark.parametrize("clients", [[], ["reference"]])
def test_the_reference_client_alone_gets_the_matrix(clients):
    jobs = Selection(clients=clients).jobs()
    assert (len(jobs), ids(jobs)) == (36, set(suite_ids("core")))


@pytest.mark.parametrize(
    "chosen",
    [
        {"clients": ["wg-quick"]},
        {"clients": ["planted:one-packet"]},
        {"clients": ["reference", "wireproxy"]},
        {"config": SEALED},
        {"config": SEALED, "clients": ["reference"]},
        {"suites": ["all"]},
    ],
)
def test_any_other_run_gets_every_case_file(chosen):
    assert ids(Selection(**chosen).jobs()) == {path.stem for path in (ROOT / "faults/cases").glob("*/*.toml")}


def test_a_client_file_can_still_list_its_suites(tmp_path):
    (path := tmp_path / "c.toml").write_text('name = "c"\nentry = "routes"\nstart = ["x"]\nsuites = ["leaks"]')
    assert ids(Selection(clients=[str(path)]).jobs()) == set(suite_ids("leaks"))


def test_no_shipped_client_or_example_lists_suites():
    """The smallest adapter is the exception, because it is built only for the suite `protocol`."""
    examples = (path for path in (ROOT / "docs/clients").glob("*.toml") if path.stem != "smallest-adapter")
    names = [*shipped_names(), *map(str, examples)]
    assert [name for name in names if find_client(name).client.suites is not None] == []


def test_each_case_about_the_time_before_a_start_or_after_a_stop_needs_the_promise():
    """A server has no kill switch, so its restart needs no promise."""
    cases = [find_case(name) for name in built_in_files() if name not in suite_ids("server")]
    about_it = [case for case in cases if {"early-traffic", "client-stopped"} & {f.kind for f in case.faults}]
    assert {"boot", "boot-no-peer", "resolvconf-fails", "stopped"} <= {case.id for case in about_it}
    assert [case.id for case in about_it if STOPPED not in case.needs] == []


def test_run_asks_about_a_stop_only_under_the_promise_and_audit_always_does():
    assert not runnable(Selection(cases=["stopped", "boot"], config=SEALED).jobs())
    assert len(runnable(Selection(cases=["stopped", "boot"], config=SEALED, promises=[STOPPED]).jobs())) == 2
    audited = {job.case.id: job for job in runnable(AuditPlan(config=SEALED, machine=NO_OPTIONS).jobs())}
    assert f"--promise {STOPPED}" in audited["stopped"].repro
    assert "--promise" not in audited["steady"].repro


def test_quick_leaves_out_the_long_cases_that_apply():
    selection = Selection(clients=["wg-quick"], quick=True, exclude=["rekey"])
    assert set(selection.too_long()) >= set(suite_ids("slow")) & {"outage-100s", "nat-expiry", "many-connections"}
    assert not {"rekey", "half-closed"} & set(selection.too_long())
    assert ids(selection.jobs()) == set(built_in_files()) - {"rekey", *selection.too_long()}
    assert len(Selection(quick=True).jobs()) == 36
    with pytest.raises(InputError, match="leaves no case"):
        Selection(cases=["rekey"], quick=True).jobs()


def test_the_command_the_api_and_the_plugin_say_what_quick_left_out(tmp_path, run_pytest, capsys):
    arguments = ["run", "steady", "rekey", "--quick", "--model", "--via=direct", f"--out={tmp_path}"]
    done = CliRunner().invoke(main, arguments)
    assert done.exit_code == 0
    assert done.output.splitlines()[-1].startswith("--quick") and "rekey" in done.output.splitlines()[-1]
    assert json.loads((tmp_path / "results.json").read_text())["too_long"] == ["rekey"]
    assert all("--quick left out" in (tmp_path / name).read_text() for name in ("lab.md", "report.html"))
    assert len(vpnlab.run_suite(cases=["steady", "rekey"], quick=True, via="direct", model=True)) == 1
    assert "rekey" in capsys.readouterr().err
    output = run_pytest("--vpnlab-cases=steady,rekey", "--vpnlab-quick", "--vpnlab-model", "--vpnlab-via=direct").stdout
    assert "= 1 passed" in output and "--vpnlab-quick left out" in output


def test_a_case_that_cannot_apply_is_listed_only_in_the_reports_unless_it_is_named(tmp_path, run_pytest):
    arguments = ["run", "steady", "--suite=blocked", "--model", "--via=direct", f"--out={tmp_path}"]
    case, output = "firewall-blocks-tunnel", CliRunner().invoke(main, arguments).output
    assert case not in output and case in (tmp_path / "lab.md").read_text()
    assert case in CliRunner().invoke(main, ["run", case, *arguments[1:]]).output
    options = "--vpnlab-cases=steady", "--vpnlab-suite=blocked", "--vpnlab-model", "--vpnlab-via=direct"
    output = run_pytest(*options).stdout
    assert "skipped" not in output and case not in output
    assert case in (tmp_path / "test/results/lab.md").read_text()


def test_a_run_in_which_nothing_applies_says_why(tmp_path):
    done = CliRunner().invoke(main, ["run", "--suite=status", "--model", f"--out={tmp_path}"])
    assert (done.exit_code, done.output.count("no status command")) == (3, 1)


def test_a_failure_that_many_cases_share_is_explained_once(tmp_path, run_pytest):
    cases, bug = ["peer-returns", "one-way-up", "key-revoked"], "planted:never-recovers"
    arguments = ["run", *cases, f"--client={bug}", "--model", "--via=direct", f"--out={tmp_path}"]
    assert CliRunner().invoke(main, arguments).output.count("recover failed") == 1
    assert (tmp_path / "lab.md").read_text().count("recover failed") == 3
    options = f"--vpnlab-cases={','.join(cases)}", f"--vpnlab-client={bug}", "--vpnlab-model", "--vpnlab-via=direct"
    output = run_pytest(*options).stdout
    assert "3 failed" in output and output.count("recover failed") == 1


@pytest.mark.parametrize("chosen", [{"clients": ["wg-quick"]}, {"suites": ["all"]}])
def test_on_two_cores_the_short_cases_fit_beside_the_long_ones(chosen, monkeypatch):
    monkeypatch.setattr(kernel, "cores", lambda: 2)
    jobs = runnable(Selection(**chosen).jobs())
    long, short = lanes = kernel.plan_lanes(jobs)
    assert sorted([*long.indexes, *short.indexes]) == list(range(len(jobs)))
    assert all(jobs[index].is_long for index in long.indexes)
    for lane in lanes:
        ends = [0 for _ in range(lane.at_once)]
        for index in lane.indexes:
            ends[ends.index(min(ends))] += jobs[index].expected_s
        assert max(ends) <= 1.1 * max(job.expected_s for job in jobs)


def test_a_case_in_which_clients_often_stay_down_starts_before_longer_ones():
    jobs = Selection(cases=["peer-restart", "killed-by-name"], clients=["wg-quick"]).jobs()
    assert jobs[0].expected_s > jobs[1].expected_s
    assert kernel.plan_lanes(jobs)[1].indexes == [1, 0]


def test_jobs_is_a_limit_on_all_cases_together():
    jobs = Selection(cases=["steady", "rekey"], via="direct").jobs()
    assert kernel.plan_lanes(jobs, at_once=1) == [(1, [1, 0], 0)]
