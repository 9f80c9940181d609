"""`--exclude`, `--promise all`, and what a case that is not run says."""

import json

import pytest
from click.testing import CliRunner

import vpnlab
from vpnlab.base.errors import InputError
from vpnlab.cli.main import main
from vpnlab.faults.suites import suite_ids
from vpnlab.jobs.selection import Selection


def test_excluded_cases_are_left_out_and_named():
    selection = Selection(exclude=["dns-*, slow-path", "peer-silent/rotate"])
    run = {(job.case.id, job.via) for job in selection.jobs()}
    rest = {name for name in suite_ids("core") if not name.startswith("dns-")} - {"slow-path"}
    assert run == {(name, via) for name in rest for via in ("direct", "rotate")} - {("peer-silent", "rotate")}
    (note,) = selection.notes()
    assert all(f" {name}" in note for name in ("dns-lan-full,", "peer-silent/rotate,", "slow-path."))


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["dns-*", "slow-pth"], "'slow-pth' matches no case of this run. Did you mean 'slow-path'"),
        (["steady"], "matches no case of this run"),
        (["*"], "leaves no case"),
        ([" ,"], "names nothing"),
    ],
)
def test_a_pattern_that_is_of_no_use_is_refused(patterns, message):
    with pytest.raises(InputError, match=message):
        Selection(exclude=patterns).jobs()


def test_the_command_says_what_it_left_out(tmp_path):
    arguments = ["run", "steady", "slow-path", "--exclude", "slow-*", "--model", "--via=direct", f"--out={tmp_path}"]
    assert "not tested: slow-path." in CliRunner().invoke(main, arguments).output
    assert [case["case"] for case in json.loads((tmp_path / "results.json").read_text())["cases"]] == ["steady"]
    assert "Left out" in (tmp_path / "lab.md").read_text()


def test_the_api_says_what_it_left_out(capsys):
    (verdict,) = vpnlab.run_suite(cases=["steady", "slow-path"], exclude="slow-*", via="direct", model=True)
    assert (verdict.case, verdict.result) == ("steady", "pass")
    assert "not tested: slow-path." in capsys.readouterr().err


def test_the_plugin_says_what_it_left_out(run_pytest):
    options = "--vpnlab-model", "--vpnlab-via=direct", "--vpnlab-exclude=slow-*", "--vpnlab-promise=all"
    output = run_pytest("--vpnlab-cases=steady,slow-path", *options).stdout
    assert "not tested: slow-path." in output
    assert "= 1 passed" in output


def test_all_promises_are_those_that_the_client_could_keep():
    selection = Selection(cases=["endpoint-moves"], clients=["wireproxy"], promises=["all"])
    (job,) = selection.jobs()
    assert job.why_unsupported() is None
    assert "--promise all" in job.repro
    (note,) = selection.notes()
    for promise in ("waits-for-handshake", "deny-private", "record"):
        assert promise in note and promise not in job.client.promises


@pytest.mark.parametrize(
    ("case", "ending"),
    [
        ("dead-source-port", "to see what it does anyway, add --promise changes-source-port"),
        ("all-handshakes-lost", "waits-for-handshake, which only a wrapper can keep"),
        ("dns-rebinding", "which needs the arguments deny_private in the client file"),
        ("client-restart", "and client-stopped cannot touch a client whose entry is socks5"),
    ],
)
def test_a_case_that_is_not_run_says_how_to_ask_for_it_or_why_not(case, ending):
    (job,) = Selection(cases=[case], clients=["wireproxy"]).jobs()
    assert job.why_unsupported().endswith(ending)


def test_all_promises_leave_out_refusals_for_a_client_that_sees_no_names():
    selection = Selection(cases=["dns-loopback-full"], clients=["wg-quick"], promises=["all"])
    (job,) = selection.jobs()
    assert "refuses-special, which only a client that looks up" in job.why_unsupported()
    assert "refuses-special" in selection.notes()[0]
