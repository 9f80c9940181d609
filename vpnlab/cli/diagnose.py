"""`vpnlab diagnose`."""

import json
import re
import sys

import click

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.exits import CANNOT_TELL, FAILED, PASSED
from vpnlab.cli import options
from vpnlab.cli.ending import Listing


@click.command(cls=Listing)
@click.argument("target", required=False)
@click.option("--interface", metavar="NAME", help="The WireGuard interface. [default: the one that TARGET is behind]")
@options.as_json
def diagnose(target: str | None, interface: str | None, as_json: bool) -> int:
    """Say why WireGuard does not work on this machine, in under 15 s.

    TARGET is what you want to reach through the tunnel: a name, an address, HOST:PORT or a URL. A few probes go to
    it, to the configured resolver and to the configured endpoint, and nowhere else. No setting is changed and no key
    is printed. Only with a peer that sends nothing, a handshake is begun, and never completed. Root sees the most.

    Exit codes: 0 healthy; 1 a fault was found; 2 bad arguments; 3 it cannot tell.
    """
    from vpnlab.diagnose.answers import HEALTHY, UNKNOWN
    from vpnlab.diagnose.decide import decide
    from vpnlab.diagnose.gather import gather
    from vpnlab.diagnose.report import as_table, as_text
    from vpnlab.diagnose.target import parse_target

    if interface is not None and not (re.fullmatch(r"[^\s/:]{1,15}", interface) and interface.isprintable()):
        raise InputError("--interface takes the name of a link, such as wg0: up to 15 characters, with no / or space.")
    parsed = None if target is None else parse_target(target)
    if sys.platform != "linux":
        raise HostError("diagnose reads the network's state as Linux shows it, and this system is not Linux.")
    diagnosis = decide(gather(parsed, interface))
    click.echo(json.dumps(as_table(diagnosis), indent=2) if as_json else as_text(diagnosis))
    return {HEALTHY: PASSED, UNKNOWN: CANNOT_TELL}.get(diagnosis.answer, FAILED)
