"""`python -m vpnlab.peers.planted NAME ARGUMENTS...`, with the arguments of `vpnlab-tunnel`."""

import os
import sys

from vpnlab.peers.planted.bugs import PLANTED
from vpnlab.peers.tunnel import cli, exits
from vpnlab.peers.tunnel.kernel import warn


def main(arguments: list[str]) -> int:
    if not os.environ.get("VPNLAB_WORLD"):
        warn("a planted bug leaks on purpose, so it runs only in the lab: vpnlab run --client planted:NAME")
        return exits.USAGE
    if not arguments or arguments[0] not in PLANTED:
        warn(f"the first argument must name a planted bug: {', '.join(PLANTED)}")
        return exits.USAGE
    return cli.main(arguments[1:], PLANTED[arguments[0]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
