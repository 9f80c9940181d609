"""`vpnlab doctor`."""

import shutil
import tempfile
from pathlib import Path

import click

from vpnlab.faults.errors import HostError

_OPTIONAL = {
    "wg-quick": "--config and --client wg-quick (package wireguard-tools)",
    "wireguard-go": "--peer wireguard-go, and wg-quick on a kernel without WireGuard",
    "nft": "wg-quick's own rules (package nftables)",
    "iptables": "most kill switches",
}


@click.command()
def doctor() -> None:
    """Build a real world and send a request through it, or say why this machine cannot."""
    from vpnlab.batch import Batch
    from vpnlab.reports.explain import explain
    from vpnlab.selection import Selection
    from vpnlab.world.diagnosis import search_path

    with tempfile.TemporaryDirectory() as out:
        with Batch(Selection(cases=["steady"], via="direct").jobs(), Path(out)) as batch:
            verdict = batch.verdicts[0].result()
        if verdict.result != "pass":
            raise HostError(f"A world was built, but the reference client did not pass in it.\n{explain(verdict)}")
    click.echo("ok       built a sealed world, and the reference client's requests went through its tunnel")
    for program, use in _OPTIONAL.items():
        click.echo(f"{'ok' if shutil.which(program, path=search_path()) else 'missing':<9}{program}, for {use}")
