"""Defines `vpnlab relay` and `vpnlab ctl`."""

import json
from collections.abc import Callable
from pathlib import Path

import click

from vpnlab.base.errors import InputError

_control_option = click.option(
    "--control",
    "control_socket",
    metavar="SOCKET",
    envvar="VPNLAB_CONTROL",
    show_envvar=True,
    type=click.Path(path_type=Path, readable=False),
    help="The Unix socket through which `vpnlab ctl` reaches the relay. [default: in a folder private to you]",
)


@click.command()
@click.option("--listen", required=True, metavar="HOST:PORT", help="The address to listen on. Port 0 picks a free one.")
@click.option("--to", required=True, metavar="HOST:PORT", help="The server to forward datagrams to.")
@click.option(
    "--fault",
    "specs",
    multiple=True,
    metavar="SPEC",
    help="Start with a fault on, as in loss:rate=0.3. Repeatable.",
)
@click.option(
    "--target",
    "others",
    multiple=True,
    metavar="NAME=HOST:PORT",
    help="Name another server, to which the fault redirect:to=NAME can send traffic. Repeatable.",
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Random seed for faults such as loss.")
@click.option(
    "--max-flows",
    type=click.IntRange(1, 65536),
    metavar="N",
    help="How many client addresses to serve at once. [default: 256, or fewer if `ulimit -n` is low]",
)
@click.option("--idle", default="5min", metavar="TIME", show_default=True, help="Forget a client after this idle time.")
@_control_option
def relay(
    listen: str,
    to: str,
    specs: tuple[str, ...],
    others: tuple[str, ...],
    seed: int,
    max_flows: int | None,
    idle: str,
    control_socket: Path | None,
) -> None:
    """Relay UDP between any client and server, and inject faults into it."""
    import asyncio

    from vpnlab.base.units import Duration
    from vpnlab.faults.catalog import parse_spec
    from vpnlab.relay import control, standalone, udp

    listen_address = standalone.parse_address(listen, "--listen", least_port=0)
    targets = {standalone.PEER: standalone.parse_address(to, "--to")}
    for other in others:
        name, equals, address = (part.strip() for part in other.partition("="))
        if not name or not equals or name in targets:
            raise InputError(f"--target is {other!r:.100}, but must be NAME=HOST:PORT with a new name.")
        targets[name] = standalone.parse_address(address, "--target")
    faults = [parse_spec(spec) for spec in specs]
    try:
        idle_s = Duration.parse(idle)
    except ValueError as error:
        raise InputError(f"--idle is {idle!r:.100}, but {error}.") from None
    if not idle_s:
        raise InputError("--idle must be more than 0.")
    flows = standalone.fit_flows(max_flows, len(targets))
    if max_flows is None and flows < udp.MAX_FLOWS:
        click.echo(f"vpnlab: the limit on open files leaves room for only {flows} flows. See `ulimit -n`.", err=True)
    socket_path = control_socket or control.default_socket()

    def announce(address: tuple[str, int]) -> None:
        here, there = map(standalone.show_address, (address, targets[standalone.PEER]))
        click.echo(f"listening on {here} for {there}, control socket {str(socket_path)!r}")

    asyncio.run(
        standalone.run(
            listen=listen_address,
            targets=targets,
            faults=faults,
            seed=seed,
            max_flows=flows,
            idle_s=idle_s,
            control_socket=socket_path,
            on_ready=announce,
        )
    )


@click.group()
@_control_option
@click.pass_context
def ctl(context: click.Context, control_socket: Path | None) -> None:
    """Turn faults on and off in a running `vpnlab relay` or `vpnlab shell`."""
    from vpnlab.relay import control

    context.obj = lambda request: control.ask(control_socket or control.default_socket(), request)


@ctl.command()
@click.argument("spec")
@click.pass_obj
def inject(ask: Callable[..., object], spec: str) -> None:
    """Turn a fault on. SPEC is its kind and settings, such as `silence` or `delay:time=300ms`."""
    from vpnlab.relay.control import Inject

    ask(Inject(spec))


@ctl.command()
@click.argument("kind", required=False)
@click.pass_obj
def lift(ask: Callable[..., object], kind: str | None) -> None:
    """Turn off the faults of one KIND, such as `delay`, or all faults if none is given."""
    from vpnlab.relay.control import Lift

    ask(Lift(kind))


@ctl.command()
@click.pass_obj
def status(ask: Callable[..., object]) -> None:
    """Print the faults that are on and what they did, as JSON."""
    from vpnlab.relay.control import Status

    click.echo(json.dumps(ask(Status()), indent=2))
