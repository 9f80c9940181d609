"""A config or a key where a name belongs."""

import base64
import hashlib
import subprocess
import sys

import pytest
from click.testing import CliRunner

import vpnlab
from vpnlab.base.errors import InputError
from vpnlab.cli.main import main

SECRET = hashlib.sha256(b"made up").digest()
KEY = base64.b64encode(SECRET).decode()
TEXT = f"[Interface]\nAddress = 10.9.0.2/24\nPrivateKey = {KEY}\n[Peer]\nEndpoint = 192.0.2.1:51820\n"
GIVEN = {
    "text": TEXT,
    "long": "# a comment\n" * 500 + TEXT,
    "key": KEY,
    "unpadded": KEY[:-1],
    "hex": SECRET.hex(),
    "encoded": base64.b64encode(TEXT.encode()).decode(),
}


def shows(output, secret=KEY):
    return any(secret[start : start + 10] in output for start in range(len(secret) - 10))


@pytest.mark.parametrize("name", GIVEN)
@pytest.mark.parametrize("before", ["", "run", "run --config", "run --client", "run --seed", "describe", "judge"])
def test_the_command_refuses_it_unseen(before, name):
    result = CliRunner().invoke(main, [*before.split(), GIVEN[name]])
    assert result.exit_code == 2
    assert "Give the path of a file" in result.output
    assert not shows(result.output, KEY if name in ("text", "long") else GIVEN[name])


@pytest.mark.parametrize("words", [["run", "--config", *TEXT.split()], ["shell", f"--config={TEXT}"]])
def test_also_split_into_words_or_joined_to_its_option(words):
    result = CliRunner().invoke(main, words)
    assert (result.exit_code, "the text of a WireGuard config" in result.output) == (2, True)
    assert not shows(result.output)


@pytest.mark.parametrize("option", ["config", "client", "via"])
def test_the_api_refuses_it_unseen(option):
    with pytest.raises(vpnlab.InputError, match="Give the path of a file") as caught:
        vpnlab.run_case("steady", model=True, **{option: TEXT})
    assert not shows(str(caught.value))


def test_the_plugin_refuses_it_unseen(tmp_path):
    command = [sys.executable, "-m", "pytest", f"--vpnlab-config={TEXT}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Give the path of a file" in result.stderr) == (4, True)
    assert not shows(result.stdout + result.stderr)


@pytest.mark.parametrize(
    "text", [f'"{KEY}" = 1', f'needs = """{"x" * 40} {KEY}"""', f'steps = [{{ inject = "{KEY}" }}]']
)
def test_a_key_in_a_file_is_not_quoted(tmp_path, text):
    (tmp_path / "case.toml").write_text(text)
    result = CliRunner().invoke(main, ["describe", str(tmp_path / "case.toml")])
    assert (result.exit_code, "(key)" in result.output) == (2, True)
    assert not shows(result.output)


def test_paths_are_still_shown_and_a_file_may_be_named_after_a_key(tmp_path):
    message = f"/home/Alice/Projects/NordVPN/configs/Europe/Oslo2/wg0.conf /cache/{SECRET.hex()}/a: cannot read it"
    assert str(InputError(message)) == message
    path = tmp_path / f"{KEY.replace('/', 'x')}.toml"
    path.write_text('steps = [{ do = "start" }]')
    assert CliRunner().invoke(main, ["describe", str(path)]).exit_code == 0


@pytest.mark.parametrize("before", ["run", "run --client", "run --config"])
def test_a_name_too_long_for_a_file_is_an_input_error(before):
    assert CliRunner().invoke(main, [*before.split(), "x" * 300]).exit_code == 2
