"""Runs a probe in a guest's network. It is a child of the lab, so it never counts as one of the device's processes."""

import os
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import msgspec
from anyio import to_thread

from vpnlab.base.traffic import WEB_PORT, steady_ports, token_of
from vpnlab.faults.plan import Plan
from vpnlab.peers.linux import warm_start
from vpnlab.peers.linux.sockets import OpenSocket
from vpnlab.probe import CRASH_PREFIX
from vpnlab.probe.commands import Aim, Command, Spray
from vpnlab.probe.pipes import read_lines
from vpnlab.recording.events import Event
from vpnlab.recording.probe_events import Fetch, Fetched, Report
from vpnlab.recording.surroundings_events import GuestServed
from vpnlab.runner.device import SCRATCH
from vpnlab.worlds.kernel.device.device import PROBE_COMMAND, open_pipe
from vpnlab.worlds.kernel.network.bridge import Bridge
from vpnlab.worlds.kernel.witnesses import arrivals

_FIRST_ID = 1_000_000_000
"""The guest's request ids start here, far above those of the program."""
_START_WAIT_S = 10
_PAGE_WAIT_S = 3


@asynccontextmanager
async def running(
    bridge: Bridge, plan: Plan, resolvers: Sequence[str], device: OpenSocket, emit: Callable[[Event], None]
) -> AsyncIterator[None]:
    """Run the guest's probe. The block begins once its packets reach the device, or the wait for them times out."""
    families = {":" in address for address in bridge.addresses}
    hosts = [host for host in plan.tunnelled_hosts if (":" in host) in families]
    used = [address for address in bridge.addresses if any((":" in host) == (":" in address) for host in hosts)]
    pages = dict(enumerate((host for host in hosts if host in plan.targets), _FIRST_ID))
    aims = [Aim(host, steady_ports(plan.ports), held=host in plan.targets) for host in hosts]
    aims += [Aim(resolver, (53,)) for resolver in resolvers if (":" in resolver) in families]
    with ExitStack() as stack:
        rules = {address: arrivals.from_guest(address) for address in used}
        witness = arrivals.Arrivals("guest", device, bridge.name, rules, emit, forwards=bridge.forwards)
        stack.callback(witness.close)
        tell, reports = await to_thread.run_sync(_start_probe, bridge, stack)
        now = anyio.current_time()
        for id, host in pages.items():
            path = f"/page/{token_of(id)}"
            tell(Fetch(at=now, id=id, purpose="page", host=host, port=WEB_PORT, path=path, timeout_s=_PAGE_WAIT_S))
        tell(Spray(at=now, aims=tuple(aims)))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_read_reports, reports, pages, emit)
            tasks.start_soon(witness.keep_reporting)
            with anyio.move_on_after(_START_WAIT_S):
                await witness.all_arrived.wait()
            yield
            tasks.cancel_scope.cancel()


def _start_probe(bridge: Bridge, stack: ExitStack) -> tuple[Callable[[Command], object], int]:
    """Call this in a thread with no event loop, because the probe is forked and must run a loop of its own."""
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="guest-", dir=SCRATCH)))
    commands, reports = (open_pipe(folder / name) for name in ("commands", "reports"))
    for fd in (commands, reports):
        stack.callback(os.close, fd)
    environment = {name: value for name, value in os.environb.items() if not name.lower().endswith(b"_proxy")}
    quiet = subprocess.DEVNULL
    with bridge.guest.entered():
        command = [*PROBE_COMMAND, str(folder)]
        process = warm_start.popen(command, environment, stdin=quiet, stdout=quiet, stderr=quiet)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return lambda order: os.write(commands, msgspec.json.encode(order) + b"\n"), reports


async def _read_reports(fd: int, pages: dict[int, str], emit: Callable[[Event], None]) -> None:
    """Record only the pages that the guest received, as its other reports would be mistaken for the program's."""
    async for line in read_lines(fd):
        if line.startswith(CRASH_PREFIX):
            raise RuntimeError(f"the guest's probe {line.decode()}")
        report = msgspec.json.decode(line, type=Report)
        if isinstance(report, Fetched) and report.outcome == "complete":
            emit(GuestServed(at=report.at, host=pages[report.id]))
