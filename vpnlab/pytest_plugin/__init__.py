"""The pytest plugin. Every pytest run loads this module, so it imports nothing heavy until it is used."""

from types import ModuleType

import pytest

from vpnlab.pytest_plugin import fixtures, settings
from vpnlab.pytest_plugin.fixtures import async_lab, vpnlab_lab

__all__ = ["async_lab", "vpnlab_lab"]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    settings.add_options(parser)
    # Conftest files and later plugins take the name from us. We must not take it from an earlier plugin.
    if not any(map(_has_lab_fixture, pluginmanager.get_plugins())):
        pluginmanager.register(fixtures.ShortName(), "vpnlab-lab")


@pytest.hookimpl(tryfirst=True)  # before the terminal takes hold of standard output
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "vpnlab: a case that vpnlab collected")
    config.addinivalue_line("markers", "vpnlab_options(**options): for the lab fixtures, as for vpnlab.open_lab")
    if settings.wants_cases(config) and not config.option.help:
        from vpnlab.pytest_plugin.run import register

        register(config)


def _has_lab_fixture(plugin: object) -> bool:
    members = vars(plugin) if isinstance(plugin, ModuleType) else vars(type(plugin))
    fixtures = (value for value in members.values() if type(value) is type(vpnlab_lab))
    return "lab" in members or any(getattr(fixture, "name", None) == "lab" for fixture in fixtures)
