"""Options that several commands share."""

import click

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
