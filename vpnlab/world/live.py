"""The lab's side of a live world, whose steps come from the caller one by one."""

import json
import socket
from collections.abc import AsyncIterator

from vpnlab.faults.steps import Step, read_step
from vpnlab.faults.tables import Place
from vpnlab.probe.pipes import read_lines
from vpnlab.runner.world import World


async def live_steps(channel: socket.socket, world: World) -> AsyncIterator[Step]:
    """One a line, until an empty line."""
    async for line in read_lines(channel.fileno()):
        if not line:
            return
        yield read_step(json.loads(line), Place("step"))
