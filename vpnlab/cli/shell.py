"""`vpnlab shell`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, cast

import click

from vpnlab.base.errors import HostError
from vpnlab.cli import options


@click.command()
@click.argument("case", required=False, metavar="[CASE|FILE]")
@click.option("--client", metavar="NAME|FILE", help="As in `vpnlab run`. [default: reference; with --config, wg-quick]")
@options.config
@options.machine
@click.option("--promise", multiple=True, metavar="NAME|all", help="Hold the client to this promise too.")
@options.via
@options.peer
@click.option("--seed", type=options.SEED, metavar="N", help="Of the keys and the faults' dice. [default: random]")
@click.option("--recording", type=click.Path(dir_okay=False, path_type=Path), help="Keep the recording in this file.")
def shell(case: str | None, recording: Path | None, **chosen: Any) -> None:
    """Open a shell behind the tunnel, with a case's first fault on.

    In it, `vpnlab ctl` injects and lifts faults. On leaving, it prints what leaked. Piped input is run as commands.
    """
    from vpnlab.api.errors import LabError
    from vpnlab.api.options import Options
    from vpnlab.api.shell import run_shell

    try:
        sys.exit(run_shell(case, cast(Options, chosen), recording, partial(click.echo, err=True)))
    except LabError as error:
        raise HostError(str(error)) from None
