"""Load the source of the client's configs, which is either one file or a plugin."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from vpnlab.base.errors import InputError
from vpnlab.peers.config import Config, parse_config, read_config_text
from vpnlab.peers.tunnel.options import Options
from vpnlab.peers.tunnel.record import reason_of

ENTRY_POINT_GROUP = "vpnlab.tunnels"


class Plugin(Protocol):
    """A plugin supplies configs. Its entry point is called with `folder: Path | None` and `settings: Mapping`.

    The methods run on the client's event loop and without a network, so they must be quick.
    """

    @property
    def every_s(self) -> float | None:
        """Return how long to use each config, or None to use it until its peer goes silent."""

    def names(self, after: str | None) -> Sequence[str]:
        """Return the names of the configs to try next, in order. `after` is the last one tried, or None at first."""

    def read(self, name: str) -> str:
        """Return that config as wg-quick text. If this raises, the config is skipped."""


class OneConfig:
    """This plugin supplies the one config that `--wireguard` names."""

    every_s = None

    def __init__(self, name: str, text: str) -> None:
        usable_config(text, name)
        self._name = name
        self._text = text

    def names(self, after: str | None) -> Sequence[str]:
        return [self._name]

    def read(self, name: str) -> str:
        return self._text


def load_plugin(options: Options) -> Plugin:
    """Return the source of configs that the options name, or raise InputError."""
    if options.wireguard is not None:
        return OneConfig(str(options.wireguard), read_config_text(options.wireguard))
    from importlib.metadata import entry_points  # slow to import

    name, installed = str(options.plugin), entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise InputError(f"there is no tunnel plugin {name!r}. Installed: {', '.join(sorted(installed.names))}")
    try:
        plugin: Plugin = installed[name].load()(folder=options.plugin_folder, settings=dict(options.plugin_settings))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the tunnel plugin {name!r} could not start: {reason_of(error)}") from error
    return plugin


@lru_cache(maxsize=4)  # A config is checked at the start, and read again for each of its turns.
def usable_config(text: str, name: str) -> Config:
    """Parse a config, and raise InputError unless a client can bring a tunnel up from it."""
    config = parse_config(text, name)
    if config.private_key is None:
        raise InputError(f"{name}: [Interface] needs a PrivateKey")
    if not config.addresses:
        raise InputError(f"{name}: [Interface] needs an Address")
    return config
