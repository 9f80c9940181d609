"""Declares and reads the plugin's options. Most also have an ini setting, with paths relative to the ini file."""

import os
from pathlib import Path
from typing import Any

import pytest

_SINGLE = {
    "client": (
        "NAME|FILE",
        "Run cases as tests against this client: a client file, or a name such as wg-quick.",
    ),
    "config": ("WG.conf", "Test this wg-quick config instead of a generated one. The lab replaces only its keys."),
    "machine": ("FILE", "Make the lab's test device like the machine on which `vpnlab snapshot` wrote this file."),
    "before": ("SCRIPT", "Run this script on the lab's test device before its network is up."),
    "user": ("USER", "For a tunnel that serves only one user: send the test traffic as this user."),
    "uplink": ("NAME", "The name of the physical network interface, if firewall rules use it. Default: eth0."),
    "via": ("NAME", "Give the client its config in only this way: `direct`, or a [via.NAME] of the client file."),
    "hunt": ("SEED:CASES", "Generate CASES random combinations of faults from SEED, and run each as a test."),
    "seed": ("N", "Random seed for keys and faults. Default: random."),
    "jobs": ("N", "How many cases each process runs at the same time. Default: chosen from the number of cores."),
    "baseline": ("FILE", "A file of known failures. With it, only a failure with a new cause fails a test."),
    "out": ("DIR", "The folder for the reports and recordings. Default: test/results."),
}
_SEVERAL = {
    "firewall": ("FILE", "Load this nftables or iptables-save file on the test device before its network is up."),
    "allow": ("TRAFFIC", "Traffic that may go around the tunnel and is no leak, such as lan or udp/123."),
    "suite": ("NAME", "Run the cases of this suite, or of `all`, as tests. `vpnlab list` shows the suites."),
    "cases": ("CASE|FILE", "Run these built-in cases or case files as tests. Separate them with commas."),
    "exclude": ("PATTERN", "Leave out the cases that match a name or a pattern such as dns-*."),
    "accept": ("NAME", "Do not fail if NAME could not be tried. NAME is a case, or an id that the run prints."),
    "promise": ("NAME|all", "Also require an optional behaviour of the client, such as blocks-when-stopped."),
}
_FLAGS = {
    "quick": "Leave out the cases that take over 45 s.",
    "model": "Simulate the network and the clock in memory. Works only for the reference client and its planted bugs.",
}
_CHOOSE_CASES = ("cases", "suite", "hunt")
_ASK_FOR_TESTS = ("client", "config", "model", *_CHOOSE_CASES)
_ONLY_FOR_CASES = ("--vpnlab-baseline", "--vpnlab-update-baseline", "--vpnlab-quick", "--vpnlab-accept")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("vpnlab", "WireGuard fault injection")
    for name, (metavar, text) in _SINGLE.items():
        group.addoption(f"--vpnlab-{name}", metavar=metavar, help=text)
        parser.addini(f"vpnlab_{name}", text, default=None)
    for name, (metavar, text) in _SEVERAL.items():
        group.addoption(f"--vpnlab-{name}", metavar=metavar, help=f"{text} May be repeated.", action="append")
        parser.addini(f"vpnlab_{name}", text, type="args")
    for name, text in _FLAGS.items():
        group.addoption(f"--vpnlab-{name}", action="store_true", default=None, help=text)
        parser.addini(f"vpnlab_{name}", text, type="bool", default=False)
    # --vpnlab-update-baseline has no ini setting, because that would forgive every failure for ever.
    text = "Write the --vpnlab-baseline file: add this run's failures, and remove the entries that now pass."
    group.addoption("--vpnlab-update-baseline", action="store_true", help=text)


def wants_cases(config: pytest.Config) -> bool:
    """Return whether to add cases as tests. Ini settings add none to a run that names only files or tests."""
    if any(_option(config, name) is not None for name in _ASK_FOR_TESTS):
        return True
    named = config.option.file_or_dir or []
    only_files = named and not any((config.invocation_params.dir / each).is_dir() for each in named)
    return not only_files and any(_ini(config, name) for name in _ASK_FOR_TESTS)


def refuse_without_cases(config: pytest.Config) -> None:
    """Refuse a typed option that is only for cases if nothing asks for any, as the run would pass without them."""
    option = next((word for word in _typed(config) if word in _ONLY_FOR_CASES), None)
    if option and not any(_ini(config, name) for name in _ASK_FOR_TESTS):
        raise pytest.UsageError(
            f"vpnlab: {option} is given, but no case would run. Name a client with --vpnlab-client."
        )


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


def options(config: pytest.Config) -> Any:
    """Return the settings that the cases and the lab fixtures share, as keywords of the API."""
    if _typed(config).count("--vpnlab-client") > 1:  # `vpnlab run` tests each, and here only the last would count.
        raise pytest.UsageError("vpnlab: --vpnlab-client takes one client. Run pytest once for each.")
    firewall = _option(config, "firewall") or texts(config, "firewall")  # A file name may hold a comma.
    single = {name: text(config, name) for name in ("client", "config", "via", "machine", "before", "uplink", "user")}
    return {"firewall": firewall, "allow": texts(config, "allow"), "promise": texts(config, "promise"), **single}


def flag(config: pytest.Config, name: str) -> bool:
    return bool(_option(config, name) or _ini(config, name))


def out(config: pytest.Config) -> Path:
    return config.invocation_params.dir / (text(config, "out") or config.rootpath / "test" / "results")


def _typed(config: pytest.Config) -> list[str]:
    """Return the words of the command line without their values. Those of `addopts` are not among them."""
    return [str(word).partition("=")[0] for word in config.invocation_params.args]


def _option(config: pytest.Config, name: str) -> object:
    return config.getoption(f"vpnlab_{name}")


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(f"vpnlab_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"vpnlab: the setting vpnlab_{name} cannot be read: {error}") from None


def _overruled(config: pytest.Config, name: str) -> bool:
    """Return whether this ini setting is ignored, because the command line chooses the cases."""
    return name in (*_CHOOSE_CASES, "exclude") and any(_option(config, each) is not None for each in _CHOOSE_CASES)


def _from_ini(config: pytest.Config, name: str, value: str) -> str:
    is_path = name in ("config", "machine", "firewall", "before", "baseline", "out") or (
        name in ("client", "cases") and ("/" in value or "." in value)
    )
    if not is_path:
        return value
    folder = config.inipath.parent if config.inipath else config.rootpath
    return os.path.relpath(folder / value, config.invocation_params.dir)
