"""The plugin's outcomes and options. Most run in the model, which is quick."""

import json
from xml.etree import ElementTree

import pytest

from vpnlab.clients.library import find_client

QUICK = 'steps = [{ do = "start" }, { wait = "worked" }]'
LONG = 'steps = [{ do = "start" }, { wait = "worked" }, { hold = "170s" }]'
UNMET = 'steps = [{ do = "start" }, { wait = "worked" }, { inject = "drop-handshakes" }]'
LEAKY = ("--vpnlab-client=planted:one-packet", "--vpnlab-via=direct")


def write(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_dot_", ".")).write_text(text)


def results(folder):
    return json.loads((folder / "test/results/results.json").read_text())


def client_file(extra):
    start = json.dumps(find_client("reference").client.start)
    return f'name = "mine"\nentry = "wrapper"\nstart = {start}\n{extra}'


def test_unused_plugin_imports_nothing_heavy_and_leaves_a_projects_lab_alone(run_pytest, tmp_path):
    fixture = "import pytest\n@pytest.fixture(name='lab', params=[1])\ndef mine(request): return request.param\n"
    test = """
import sys
def test_it(lab):
    assert lab == 1
    assert [name for name in sys.modules if name.startswith("vpnlab.") and "pytest_plugin" not in name] == []
    assert "vpnlab.pytest_plugin" in sys.modules
    assert not {"anyio", "click", "cryptography", "msgspec", "pyroute2", "rich", "trio"} & set(sys.modules)
"""
    write(tmp_path, earlier_dot_py=fixture, test_it_dot_py=test)
    assert "1 passed" in run_pytest(plugins=["earlier"]).stdout
    write(tmp_path, conftest_dot_py=fixture)
    assert "1 passed" in run_pytest().stdout
    assert not (tmp_path / "test").exists()


def test_help_lists_the_options(run_pytest):
    assert "--vpnlab-client" in run_pytest("--help").stdout


@pytest.mark.live
def test_each_result_has_its_outcome(run_pytest, tmp_path):
    known = '[known_failures]\nstale = "fixed since"\nunmet = "hides no error"\nknown = "<no> record"'
    # Its file does not say that it exits with 120 after a refusal, so the case `known` fails.
    write(
        tmp_path,
        client_dot_toml=client_file(known),
        stale_dot_toml=QUICK,
        good_dot_toml=QUICK,
        unmet_dot_toml=UNMET,
        known_dot_toml='steps = [{ do = "start" }, { wait = "worked" }, { inject = "dns-lie", answer = "lan" },'
        '{ wait = "ended", count = 2 }]\n[tunnel]\nallowed_ips = "narrow"\n[workload]\nby = "name"',
        pytest_dot_ini="[pytest]\nvpnlab_client = client.toml\nvpnlab_seed = 5\n"
        "vpnlab_cases = good.toml stale.toml unmet.toml known.toml all-handshakes-lost",
    )
    (tmp_path / "below").mkdir()
    run = run_pytest("--junitxml=../junit.xml", folder=tmp_path / "below")
    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    outcomes = {case.get("name"): [(each.tag, each.get("type")) for each in case] for case in cases}
    assert outcomes == {
        "good[direct]": [],
        "stale[direct]": [("failure", None)],
        "unmet[direct]": [("error", None)],
        "known[direct]": [("skipped", "pytest.xfail")],
        "all-handshakes-lost[direct]": [("skipped", "pytest.skip")],
    }, run.stdout
    assert run.returncode == 1
    assert "does not promise waits-for-handshake" in run.stdout
    assert "met no traffic" in run.stdout
    assert (results(tmp_path)["seed"], len(results(tmp_path)["cases"])) == (5, 5)


def test_k_and_lf_start_only_what_they_select(run_pytest, tmp_path):
    arguments = (
        "--vpnlab-model",
        "--vpnlab-client=planted:never-recovers",
        "--vpnlab-via=direct",
        "--vpnlab-cases=steady,peer-returns,slow-path",
    )
    first = run_pytest(*arguments, "-k", "not slow-path")
    assert "1 failed, 1 passed, 1 deselected" in first.stdout
    assert "replay: vpnlab run peer-returns" in first.stdout
    recordings = tmp_path / "test/results/recordings"
    assert sorted(path.name for path in recordings.iterdir()) == ["peer-returns.direct.jsonl", "steady.direct.jsonl"]
    (recordings / "steady.direct.jsonl").unlink()
    assert "1 failed, 2 deselected" in run_pytest(*arguments, "--lf").stdout
    assert [path.name for path in recordings.iterdir()] == ["peer-returns.direct.jsonl"]


@pytest.mark.nightly
@pytest.mark.live
def test_x_ends_the_cases_of_every_worker(run_pytest, tmp_path):
    """If it did not, a long case would run to its end, and be in the results."""
    write(tmp_path, one_dot_toml=LONG, two_dot_toml=LONG)
    cases = "slow-path,one.toml,two.toml"
    run = run_pytest(*LEAKY, f"--vpnlab-cases={cases}", "-x", "-n2", plugins=["xdist"])
    assert "1 failed" in run.stdout
    assert [case["case"] for case in results(tmp_path)["cases"]] == ["slow-path"]
    assert results(tmp_path)["interrupted"]


def test_a_hunt_is_spread_over_workers_with_one_report(run_pytest, tmp_path):
    run = run_pytest("--vpnlab-hunt=7:4", "--vpnlab-model", "-n2", "-v", plugins=["xdist"])
    assert run.returncode == 0, run.stdout
    assert "[gw0]" in run.stdout
    assert "[gw1]" in run.stdout
    cases = results(tmp_path)["cases"]
    assert [f"--seed 7 --case {number} " in case["repro"] for number, case in enumerate(cases)] == [True] * 4


@pytest.mark.live
def test_a_run_that_judges_nothing_is_not_green(run_pytest, tmp_path):
    write(tmp_path, client_dot_toml=client_file(""))
    run = run_pytest("--vpnlab-client=client.toml", "--vpnlab-cases=all-handshakes-lost")
    assert run.returncode == 1
    assert "no case was judged" in run.stdout


def test_a_missing_program_is_an_error_with_no_traceback(run_pytest, tmp_path):
    write(tmp_path, client_dot_toml='name = "mine"\nentry = "routes"\nstart = ["./not-built"]')
    run = run_pytest("--vpnlab-client=client.toml", "--vpnlab-cases=steady")
    assert "1 error" in run.stdout
    assert "needs the program './not-built'" in run.stdout
    assert ".py:" not in run.stdout


def test_ini_settings_add_no_cases_to_a_run_of_one_file(run_pytest, tmp_path):
    write(tmp_path, pytest_dot_ini="[pytest]\nvpnlab_cases = steady", test_it_dot_py="def test_it(): pass")
    assert "vpnlab::" not in run_pytest("--collect-only", "-q", "test_it.py").stdout
    assert "vpnlab::steady[rotate]" in run_pytest("--collect-only", "-q", ".").stdout


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--vpnlab-cases=peer-silnet", "Did you mean 'peer-silent'?"),
        ("--vpnlab-hunt=7:0", "from 1 to"),
        ("--vpnlab-cases=steady --vpnlab-client=wg-quick --vpnlab-client reference", "takes one client"),
    ],
)
def test_bad_input_is_a_usage_error(run_pytest, option, message):
    run = run_pytest(*option.split())
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in run.stdout
    assert "Traceback" not in run.stdout


def test_an_option_for_cases_is_refused_if_no_case_would_run(run_pytest, tmp_path):
    write(tmp_path, test_it_dot_py="def test_it(): pass")
    run = run_pytest("--vpnlab-baseline=baseline.toml")
    assert (run.returncode, "no case would run" in run.stdout) == (pytest.ExitCode.USAGE_ERROR, True)
    write(tmp_path, pytest_dot_ini="[pytest]\naddopts = --vpnlab-quick\n")
    assert run_pytest().returncode == 0


def test_the_machines_options_reach_the_cases(run_pytest, tmp_path):
    write(tmp_path, quick_dot_toml=QUICK, pytest_dot_ini="[pytest]\nvpnlab_allow = lan udp/123\n")
    assert run_pytest("--vpnlab-cases=quick.toml", "--vpnlab-model", "--vpnlab-via=direct").returncode == 0
    assert "--allow lan --allow udp/123" in results(tmp_path)["cases"][0]["repro"]
    assert "missing.nft: cannot read it" in run_pytest("--vpnlab-cases=steady", "--vpnlab-firewall=missing.nft").stdout
