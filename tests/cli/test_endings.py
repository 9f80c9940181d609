"""However a command ends, and whatever becomes of its output, what it judged is written and its exit code is true."""

import fcntl
import json
import os
import select
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.live import VPNLAB

RUN = ["run", "--model", "--via=direct", "--seed=1"]
PASSES = [*RUN, "steady"]
FAILS = [*RUN, "peer-returns", "--client=planted:never-recovers"]
ENDLESS = [*PASSES, "--repeat=1000"]


@contextmanager
def started(*arguments, before=(), stdout=subprocess.PIPE):
    command = [*before, *VPNLAB, *map(str, arguments)]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def redirected(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *VPNLAB, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def results(out, name="results.json"):
    return json.loads((out / name).read_text())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_the_first_signal_ends_the_run_and_later_ones_do_not_break_its_reports(tmp_path, number):
    os.mkfifo(junit := tmp_path / "junit.xml")  # holds the run among its reports, until that is read
    with started(*ENDLESS, "--out", tmp_path, "--junit", junit) as process:
        assert process.stdout.readline().startswith("pass")
        reader = os.open(junit, os.O_RDONLY | os.O_NONBLOCK)
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
        process.send_signal(number)
        assert select.select([reader], [], [], 20)[0]
        process.send_signal(signal.SIGINT)
        os.set_blocking(reader, True)
        with open(reader) as file:
            assert file.read().endswith("</testsuites>")
        process.communicate(timeout=20)
    assert process.returncode == 128 + number
    assert results(tmp_path)["interrupted"] and results(tmp_path)["cases"][0]["result"] == "pass"
    assert not list(tmp_path.rglob("*.part"))


def test_a_signal_that_was_ignored_stays_ignored(tmp_path):
    with started(*ENDLESS, "--out", tmp_path, before=["sh", "-c", 'trap "" HUP; exec "$@"', "sh"]) as process:
        assert process.stdout.readline().startswith("pass")
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=20)
    assert process.returncode == 128 + signal.SIGTERM


def test_a_reader_that_has_stalled_does_not_hold_up_an_interrupted_run(tmp_path):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)  # one page, so the first line leaves no room
    with started(*ENDLESS, "-v", "--out", tmp_path, stdout=writer) as process:
        assert select.select([reader], [], [], 20)[0]
        process.terminate()
        assert process.wait(15) == 143
    os.close(reader)
    os.close(writer)
    assert results(tmp_path)["interrupted"]


def test_a_second_run_into_a_folder_is_refused_and_a_killed_one_leaves_no_old_report(tmp_path):
    for name in ("results.json", "lab.md", "report.html", "junit.xml"):
        (tmp_path / name).write_text("green")
    with started(*ENDLESS, "--out", tmp_path, "--junit", tmp_path / "junit.xml") as process:
        assert process.stdout.readline().startswith("pass")
        second = redirected("", *PASSES, "--out", tmp_path)
    assert second.returncode == 2 and "Another run is writing to" in second.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["recordings"]


@pytest.mark.parametrize(
    ("redirection", "arguments", "code"),
    [
        (">/dev/full", PASSES, 0),
        (">/dev/full", [*PASSES, "--json"], 3),
        (">&-", [*PASSES, "--json"], 3),
        (">/dev/full 2>/dev/full", [*FAILS, "--json"], 1),
    ],
)
def test_a_full_or_closed_stream_loses_no_report(tmp_path, redirection, arguments, code):
    done = redirected(redirection, *arguments, "--out", tmp_path)
    assert done.returncode == code and "Traceback" not in done.stderr
    assert ("Cannot write to standard output" in done.stderr) == (code == 3)
    assert len(results(tmp_path)["cases"]) == 1


@pytest.mark.parametrize("arguments", [[*PASSES, "--json"], ["hunt", "--model", "--seed=1", "--cases=1"]])
def test_a_reader_that_has_gone_changes_no_exit_code(tmp_path, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*VPNLAB, *arguments, "--out", tmp_path], stdout=writer, stderr=writer, timeout=60)
    os.close(writer)
    assert done.returncode == 0 and list(tmp_path.glob("*.md"))


def test_bad_input_exits_with_2_even_if_that_cannot_be_said():
    assert redirected("2>/dev/full", "run", "--no-such-option").returncode == 2


def test_junit_on_standard_output_is_added_to_a_log(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")  # as /dev/stdout is
    assert redirected(f">>{log}", *PASSES, "--out", tmp_path, "--junit", tmp_path / "stdout").returncode == 0
    assert log.read_text().startswith("earlier\npass") and "</testsuites>" in log.read_text()


def test_a_signal_to_all_the_processes_of_a_triage_keeps_what_it_has(tmp_path):
    (tmp_path / "triage.json").write_text("green")
    seeds = [f"--seed={seed}" for seed in range(1, 100)]
    with started("triage", *seeds, "--model", "--cases=40", "--jobs=2", "--out", tmp_path) as process:
        assert process.stdout.readline().startswith("seed 1")
        assert len(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()) >= 2
        os.killpg(process.pid, signal.SIGHUP)
        _, stderr = process.communicate(timeout=30)
    assert (process.returncode, stderr) == (129, "")
    triage = results(tmp_path, "triage.json")
    assert triage["hunts"][0].startswith("seed 1") and "the triage was interrupted" in triage["errors"]
