"""The plugin's options. Each has an ini setting, whose paths start from the ini file's folder."""

import os
from pathlib import Path
from typing import Any

import pytest

_SINGLE = {
    "client": ("NAME|FILE", "the client to test; its suites become tests"),
    "config": ("WG.conf", "a wg-quick file to use, with only its keys replaced"),
    "before": ("SCRIPT", "a script to run on the device before the network is up"),
    "uplink": ("NAME", "the name of the device's physical link (default: eth0)"),
    "via": ("NAME", "only this way of handing over the config"),
    "hunt": ("SEED:CASES", "the generated cases of a hunt become tests"),
    "seed": ("N", "of the keys and the faults' dice (default: random)"),
    "jobs": ("N", "cases at a time in each process (default: by the cores)"),
    "out": ("DIR", "where lab.md and the recordings go (default: test/results)"),
}
_SEVERAL = {
    "firewall": ("FILE", "an nftables or iptables-save file to load before the network is up; may be repeated"),
    "allow": ("TRAFFIC", "what may go around the tunnel, such as lan or udp/123; may be repeated"),
    "suite": ("NAME", "this suite becomes tests; may be repeated"),
    "cases": ("CASE|FILE", "these cases, with commas between them, become tests; may be repeated"),
    "exclude": ("PATTERN", "leave out the cases that match, as in dns-*; may be repeated"),
    "promise": ("NAME|all", "hold the client to this promise too; may be repeated"),
}
_CHOOSE_CASES = ("cases", "suite", "hunt")
_ASK_FOR_TESTS = ("client", "config", "model", *_CHOOSE_CASES)


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("vpnlab", "WireGuard fault injection")
    for name, (metavar, text) in _SINGLE.items():
        group.addoption(f"--vpnlab-{name}", metavar=metavar, help=text)
        parser.addini(f"vpnlab_{name}", text, default=None)
    for name, (metavar, text) in _SEVERAL.items():
        group.addoption(f"--vpnlab-{name}", metavar=metavar, help=text, action="append")
        parser.addini(f"vpnlab_{name}", f"as --vpnlab-{name}", type="args")
    text = "run the cases in memory, on a virtual clock"
    group.addoption("--vpnlab-model", action="store_true", default=None, help=text)
    parser.addini("vpnlab_model", text, type="bool", default=False)


def wants_cases(config: pytest.Config) -> bool:
    """Ini settings add no cases to a run that names only files or single tests."""
    if any(_option(config, name) is not None for name in _ASK_FOR_TESTS):
        return True
    named = config.option.file_or_dir or []
    only_files = named and not any((config.invocation_params.dir / each).is_dir() for each in named)
    return not only_files and any(_ini(config, name) for name in _ASK_FOR_TESTS)


def text(config: pytest.Config, name: str) -> str | None:
    if (given := _option(config, name)) is not None:
        return str(given)
    value = _ini(config, name)
    return None if value in (None, "") or _overruled(config, name) else _from_ini(config, name, str(value))


def texts(config: pytest.Config, name: str) -> list[str]:
    given = _option(config, name)
    values = given or ([] if _overruled(config, name) else _ini(config, name))
    assert isinstance(values, list)
    words = [word.strip() for value in values for word in value.split(",") if word.strip()]
    if values and not words:
        raise pytest.UsageError(f"vpnlab: --vpnlab-{name} names nothing.")
    return words if given else [_from_ini(config, name, word) for word in words]


def number(config: pytest.Config, name: str, least: int, most: int) -> int | None:
    value = text(config, name)
    return None if value is None else parse_number(value, f"--vpnlab-{name}", least, most)


def parse_number(value: str, what: str, least: int, most: int) -> int:
    if not (value.strip().isdecimal() and len(value) < 30 and least <= int(value) <= most):
        raise pytest.UsageError(f"vpnlab: {what} is {value!r:.80}, but must be a whole number from {least} to {most}.")
    return int(value)


def machine(config: pytest.Config) -> dict[str, Any]:
    """The options that say what the machine around the client is like."""
    firewall = _option(config, "firewall") or texts(config, "firewall")  # a file's name may have a comma
    single = {name: text(config, name) for name in ("before", "uplink")}
    return {"firewall": firewall, "allow": texts(config, "allow"), **single}


def model(config: pytest.Config) -> bool:
    return bool(_option(config, "model") or _ini(config, "model"))


def out(config: pytest.Config) -> Path:
    return config.invocation_params.dir / (text(config, "out") or config.rootpath / "test" / "results")


def _option(config: pytest.Config, name: str) -> object:
    return config.getoption(f"vpnlab_{name}")


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(f"vpnlab_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"vpnlab: the setting vpnlab_{name} cannot be read: {error}") from None


def _overruled(config: pytest.Config, name: str) -> bool:
    """Cases chosen on the command line take the place of all that the ini file chooses."""
    return name in (*_CHOOSE_CASES, "exclude") and any(_option(config, each) is not None for each in _CHOOSE_CASES)


def _from_ini(config: pytest.Config, name: str, value: str) -> str:
    is_path = name in ("config", "firewall", "before", "out") or (
        name in ("client", "cases") and ("/" in value or "." in value)
    )
    if not is_path:
        return value
    folder = config.inipath.parent if config.inipath else config.rootpath
    return os.path.relpath(folder / value, config.invocation_params.dir)
