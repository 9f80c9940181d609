import pytest

from vpnlab.base.errors import InputError
from vpnlab.base.tables import Place
from vpnlab.clients.file import client_from_table
from vpnlab.jobs.selection import Selection

HEAD = 'name = "mine"\nentry = "routes"\nstart = ["up"]\n[via.rotate]\nstart = ["up"]\n'
STEPS = 'steps = [{ do = "start" }]\n'


@pytest.fixture
def selection(tmp_path):
    def with_lines(lines, cases=("steady",)):
        (tmp_path / "mine.toml").write_text(f"{HEAD}[known_failures]\n{lines}\n")
        return Selection(cases=cases, clients=[str(tmp_path / "mine.toml")])

    return with_lines


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('config_template = "{wg_quick}"', "Move config_template above the first"),
        ('config_templat = "{wg_quick}"', "Move config_template above the first"),
        ('stop = ["down"]', "Move stop above the first"),
        ('install = "apt install it"', "Move install above the first"),
        ('settle = "15s"', r"Move settle under \[bounds\]"),
        ('[bounds]\nconfig_name = "a.conf"', "bounds.config_name .* Move it above the first"),
        ('"steady/rotat" = "why"', "Did you mean 'rotate'"),
        ('"leak-around/Direct" = "why"', "Did you mean 'direct'"),
        ('"stedy/direct" = "why"', "Did you mean 'steady'"),
        *(
            (f'"{name}" = "why"', "Did you mean 'client-restart'")
            for name in ("client-restrat", "clientrestart", "Client_Restart", "client-restarts", "restart-client")
        ),
    ],
)
def test_a_slip_is_refused(selection, line, message):
    with pytest.raises(InputError, match=message):
        selection(line).jobs()


@pytest.mark.parametrize("name", ["outage-300s", "route-push-v4", "steady2", "steady-2", "peer-slow", "my-own/direct"])
def test_a_new_name_gets_a_note(selection, name):
    chosen = selection(f'"{name}" = "why"')
    assert chosen.jobs()
    (note,) = chosen.notes()
    assert repr(name.partition("/")[0]) in note


@pytest.mark.parametrize("name", ["rekey", "peer-silent/rotate", "leak-around-on-route-push", "exit-hangs", "hunt-7-3"])
def test_a_built_in_case_or_a_hunts_name_gets_none(selection, name):
    assert selection(f'"{name}" = "why"').notes() == []


def test_the_users_own_cases_are_known_and_can_be_misspelt_too(selection, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "far" / "lose.toml").write_text(STEPS)
    (tmp_path / "recovery.toml").write_text(STEPS)
    (tmp_path / "other.toml").write_text(f'id = "stead"\n{STEPS}')
    (tmp_path / "broken.toml").write_text("[")
    assert selection('lose = "a"\nrecovery = "b"\nstead = "c"', [str(tmp_path / "far" / "lose.toml")]).notes() == []
    with pytest.raises(InputError, match="Did you mean 'recovery'"):
        selection('recovry = "b"').jobs()


def test_the_client_of_a_recording_is_read_as_it_is():
    entries = {"config_template": "a", "stedy": "b", "steady/rotat": "c"}
    table = {"name": "old", "entry": "routes", "start": ["up"], "known_failures": entries}
    assert client_from_table(table, Place("recording")).known_failures == entries


def test_a_case_files_key_below_a_table_is_told_where_to_go(tmp_path):
    (tmp_path / "late.toml").write_text(f'{STEPS}[workload]\nmust = "Work."')
    with pytest.raises(InputError, match=r"workload\.must .* Move it above the first"):
        Selection(cases=[str(tmp_path / "late.toml")]).jobs()
