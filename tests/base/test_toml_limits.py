import tomllib

import pytest

from vpnlab.base.errors import InputError
from vpnlab.base.tables import read_toml

LONG = ".".join("a" * 17)
TOO_MUCH = {
    "key": (f"{LONG} = 1", "16 dotted parts"),
    "header": (f"[{LONG}]", "16 dotted parts"),
    "list of tables": (f"[[{LONG}]]", "16 dotted parts"),
    "inline table": (f"x = {{ y = '#', {LONG} = 1 }}", "16 dotted parts"),
    "quoted parts": (" . ".join(['"=\\""', "']'"] * 9) + " = 1", "16 dotted parts"),
    "after a long string": (f'x = {{ y = """a"""", {LONG} = 1 }}', "16 dotted parts"),
    "lists": ("x = " + "[" * 17 + "]" * 17, "16 levels"),
    "tables": ("x = " + "{a=" * 17 + "1" + "}" * 17, "16 levels"),
    "many": ("x = [" + "{}," * 50_000 + "]", "50,000 keys"),
    "number": ("x = 0x" + "f" * 5000, "1,000 characters"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_file_over_a_limit_is_refused_with_the_line_and_the_limit(tmp_path, name):
    text, limit = TOO_MUCH[name]
    (tmp_path / "big.toml").write_text(f"# a\n{text}\n")
    with pytest.raises(InputError, match=f"big.toml: line 2 .*{limit}"):
        read_toml(tmp_path / "big.toml")


def test_strings_comments_and_numbers_do_not_count(tmp_path):
    noise = ".[{" * 20
    strings = [f'"\\"{noise}"', f"'{noise}\\'", f'"""\n""{noise}\\\n{noise}"""', f"'''\n''{noise}'''''"]
    text = f"# {noise}\n{LONG[2:]} = 1.5\nx = [{', '.join([*strings, *['0.5'] * 20])}]\n"
    (tmp_path / "fine.toml").write_text(text)
    assert read_toml(tmp_path / "fine.toml") == tomllib.loads(text)


def test_a_mebibyte_of_blank_lines_is_refused_like_any_other_file(tmp_path):
    (tmp_path / "blank.toml").write_text("\n" * (2**20 - 1) + "?")
    with pytest.raises(InputError, match="line 1048576"):
        read_toml(tmp_path / "blank.toml")
