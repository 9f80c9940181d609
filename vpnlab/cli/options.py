"""Defines the options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

SEED = click.IntRange(0, 2**53)
FILE = click.Path(dir_okay=False, path_type=Path)

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on standard output.")
client = click.option(
    "--client",
    metavar="NAME|FILE",
    help="The client to test: a name that `vpnlab run --help` lists, or a client file. "
    "[default: reference, or wg-quick with --config]",
)
config = click.option(
    "--config",
    metavar="WG.conf",
    help="Test this wg-quick config instead of a generated one. The lab replaces its keys, and keeps the rest.",
)
promise = click.option(
    "--promise",
    multiple=True,
    metavar="NAME|all",
    help="Also require an optional behaviour of the client, such as blocks-when-stopped. Repeatable.",
)
via = click.option(
    "--via",
    metavar="NAME",
    help="A client file may list several ways to give the client its config, and each case runs once for each. Use "
    "only this one: `direct` for the file's own `start` command, or the NAME of a [via.NAME] table. [default: all]",
)
peer = click.option(
    "--peer",
    type=click.Choice(["builtin", "wireguard-go"]),
    default="builtin",
    show_default=True,
    help="The WireGuard implementation that the lab uses as the server.",
)
model = click.option(
    "--model",
    is_flag=True,
    help="Simulate the network and the clock in memory. This is fast and needs no namespaces, but works only for "
    "the reference client and its planted bugs.",
)
seed = click.option("--seed", type=SEED, metavar="N", help="Random seed for keys and faults. [default: random]")
jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    metavar="N",
    help="How many cases to run at the same time. [default: chosen from the number of cores]",
)
junit = click.option("--junit", type=FILE, metavar="FILE", help="Also write the results to this file as JUnit XML.")
baseline = click.option(
    "--baseline",
    type=FILE,
    metavar="FILE",
    help="A file of known failures. With it, only a failure with a new cause fails the run.",
)
update_baseline = click.option(
    "--update-baseline",
    is_flag=True,
    help="Write the --baseline file: add this run's failures, and remove the entries that now pass.",
)
uplink = click.option(
    "--uplink",
    metavar="NAME",
    help="The name of the physical network interface, if your firewall rules use it. [default: eth0]",
)
allow = click.option(
    "--allow",
    multiple=True,
    metavar="TRAFFIC",
    help="Traffic that may go around the tunnel and is no leak, such as 192.168.178.0/24, udp/123, "
    "192.0.2.123:udp/123 or lan. in:tcp/22 allows connections that come in, and link:tailscale0 all traffic on that "
    "link. Repeatable.",
)
snapshot = click.option(
    "--machine",
    metavar="FILE",
    help="A file from `vpnlab snapshot`. The lab's test device gets that machine's firewall and network setup.",
)
_MACHINE = (
    snapshot,
    click.option(
        "--firewall",
        multiple=True,
        metavar="FILE",
        help="An nftables, iptables-save or `iptables -S` file to load on the lab's test device before its network "
        "is up. Repeatable, as for separate IPv4 and IPv6 files.",
    ),
    click.option("--before", metavar="SCRIPT", help="A script to run on the test device before its network is up."),
    uplink,
    allow,
    click.option(
        "--user",
        metavar="USER",
        help="For a tunnel that serves only one user: that user's name or id. The test traffic is sent as that user.",
    ),
)


def out(default: str, holds: str = "the reports and recordings") -> Callable[[F], F]:
    folder = click.Path(file_okay=False, path_type=Path)
    return click.option("--out", type=folder, default=default, show_default=True, help=f"The folder for {holds}.")


def machine(command: F) -> F:
    """Add the options that describe the machine around the client. `MachineOptions.take_from` reads them."""
    for option in reversed(_MACHINE):
        command = option(command)
    return command
