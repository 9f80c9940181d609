"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")
config = click.option("--config", metavar="WG.conf", help="Use this wg-quick file, with only its keys replaced.")
via = click.option("--via", metavar="NAME", help="Only this way of handing over the config, such as direct.")
peer = click.option(
    "--peer",
    type=click.Choice(["builtin", "wireguard-go"]),
    default="builtin",
    help="The WireGuard at the far end.",
)
model = click.option("--model", is_flag=True, help="Run in memory, on a virtual clock, with no namespaces.")
jobs = click.option("--jobs", type=click.IntRange(1, 256), metavar="N", help="Cases at a time. [default: by the cores]")
SEED = click.IntRange(0, 2**53)

_MACHINE = (
    click.option(
        "--firewall",
        multiple=True,
        metavar="FILE",
        help="An nftables or iptables-save file to load before the network is up. Repeat it for IPv6.",
    ),
    click.option("--before", metavar="SCRIPT", help="A script to run on the device before the network is up."),
    click.option("--uplink", metavar="NAME", help="The name of the device's physical link. [default: eth0]"),
    click.option(
        "--allow",
        multiple=True,
        metavar="TRAFFIC",
        help="What may go around the tunnel: 192.168.178.0/24, udp/123, 192.0.2.123:udp/123 or lan. Repeat it.",
    ),
)


def machine(command: F) -> F:
    """The four options that `MachineOptions.take_from` takes."""
    for option in reversed(_MACHINE):
        command = option(command)
    return command
