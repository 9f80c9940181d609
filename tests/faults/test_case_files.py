import pytest

from vpnlab.base.errors import InputError
from vpnlab.base.tables import Place
from vpnlab.faults.case import case_from_table
from vpnlab.faults.catalog import FAULTS, parse_spec
from vpnlab.faults.suites import built_in_files, suite_ids
from vpnlab.faults.validation import find_case

START = '{ do = "start" }'
GOOD = """\
title = "Loss"  # a comment

[[steps]]
do = "start"

[[steps]]
inject = "loss"
rate = 0.3
"""


def read(tmp_path, content):
    path = tmp_path / "my case.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_case(str(path))


@pytest.mark.parametrize("name", built_in_files())
def test_a_built_in_case_reads_back_from_its_table(name):
    case = find_case(name)
    assert (case.id, case.suite) == (name, built_in_files()[name].parent.name)
    assert case_from_table(case.table(), Place("table")) == case
    assert [parse_spec(fault.spec) for fault in case.faults] == case.faults


def test_every_fault_has_a_case():
    in_cases = {fault.kind for name in built_in_files() for fault in find_case(name).faults}
    # `harden` makes the case for `try-essentials`. A user's mistakes are staged for the game and for `diagnose`.
    mistakes = {"strict-rp-filter", "allowed-ips-taken", "peer-not-forwarding", "key-on-two-devices"}
    assert set(FAULTS) - in_cases == {"try-essentials", *mistakes}


def test_a_fault_that_may_leak_by_itself_has_a_case_in_which_the_tunnel_stays():
    """A leak is named for its case's first fault. So a known leak without the tunnel would hide a new one with it."""
    cases = [find_case(name).faults for name in built_in_files()]
    firsts = [faults[0] for faults in cases if "tunnel-deleted" in (fault.kind for fault in faults[1:])]
    alone = {faults[0].kind for faults in cases if len(faults) == 1}
    assert {fault.kind for fault in firsts if fault.effects.way_around} <= alone


def test_each_case_is_in_the_folder_of_its_suite_and_in_all():
    assert [name for name, path in built_in_files().items() if find_case(name).suite != path.parent.name] == []
    assert suite_ids("all") == list(built_in_files())


@pytest.mark.parametrize("saved", [GOOD, "\ufeff" + GOOD, GOOD.replace("\n", "\r\n"), GOOD.replace(" = ", "=")])
def test_a_file_as_people_save_it(tmp_path, saved):
    case = read(tmp_path, saved)
    assert (case.id, case.title, case.faults) == ("my-case", "Loss", [parse_spec("loss:rate=0.3")])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ('{ inject = "los" }', r"steps\[0\] names the unknown fault 'los'. Did you mean 'loss'\?"),
        ('{ inject = "loss", rat = 0.1 }', r"steps\[0\].rat is not a known key. Did you mean 'rate'\?"),
        ('{ inject = "loss", rate = 30 }', r"steps\[0\].rate is 30, but must be from 0 to 1"),
        ('{ inject = "loss", rate = nan }', "must be from 0 to 1"),
        ('{ inject = "delay", time = 300 }', r"steps\[0\].time is 300, but must be a positive number with a unit"),
        ('{ inject = "delay", time = "3kB" }', r"with a unit \(ms, s, min\)"),
        ('{ inject = "silence", direction = "upp" }', "Did you mean 'up'"),
        ('{ inject = "dns-lie" }', r"steps\[0\].answer is missing"),
        ('{ hold = "61min" }', "at most 60min"),
        ('{ wiat = "worked" }', "does not say what to do. Did you mean 'wait'"),
        ('{ wait = "worked", hold = "1s" }', "has both wait and hold"),
        (f'{START}, {{ wait = "worked", count = 0 }}', "must be from 1 to"),
        ('"start"', "must be a table"),
        ("", "never start the client"),
        ('{ wait = "worked" }', r"steps\[0\] can never happen: the client is not started"),
        (f"{START}, {START}", "already started"),
        (f'{START}, {{ lift = "loss" }}', "no such fault to lift"),
        (f'{START}, {{ lift = "lose" }}', "Did you mean 'loss'"),
        (f'{START}, {{ inject = "silence" }}, {{ wait = "worked" }}', "nothing gets through while silence is on"),
        (f'{START}, {{ wait = "effect" }}', "no fault is on"),
        (f'{START}, {{ wait = "data" }}', "no download is running"),
        (f'{START}, {{ do = "pause" }}, {{ wait = "ended" }}', "paused"),
        (f'{START}, {{ request = "download" }}, {{ wait = "finished" }}', "endless"),
        (f'{START}, {{ wait = "peers", count = 2 }}', "fewer than 2"),
        (f'{START}, {{ inject = "endpoint-moves" }}', "needs an endpoint with a name"),
        (f'{START}, {{ inject = "redirect", to = "imposter" }}', "Did you mean 'impostor'"),
        ('{ inject = "link-drop" }', "needs a running client"),
        (", ".join([START] * 1001), "1000 is the limit"),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_step_is_refused_with_its_place(tmp_path, steps, message):
    with pytest.raises(InputError, match=f"my case.toml: .*{message}"):
        read(tmp_path, f"steps = [{steps}]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "steps is missing"),
        ("Title = 'x'\n", "Title is not a known key. Did you mean 'title'"),
        ("needs = ['recrod']\n", "Did you mean 'record'"),
        ("id = '../x'\n" + GOOD, "letters, digits"),
        ("format = 2\n", "format is 2"),
        (GOOD + "[tunnel]\nallowed_ip = 'full'", "tunnel.allowed_ip is not a known key"),
        ("title = \n", "not valid TOML.*line 1"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        (GOOD.replace("rate = ", "rate =\xa0"), "line 8.*no-break space"),
        (GOOD.replace("\n", "\r"), "carriage return"),
        ("[Interface]\nPrivateKey = secret=\n", r"column 14\). It looks like a WireGuard config"),
        ("a = " + "[" * 5000, "nested too deeply|not valid TOML"),
        ("#" * (2**20 + 1), "over the limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=f"my case.toml: .*({message})"):
        read(tmp_path, content)
