"""This module runs one job in the model and returns its recording."""

from functools import cache
from importlib.metadata import version
from random import Random

from vpnlab.base.errors import InputError
from vpnlab.base.keys import without_keys
from vpnlab.clients.file import Client
from vpnlab.clients.library import PLANTED, PLANTED_MODULE, REFERENCE, find_client
from vpnlab.faults.device import DeviceFault
from vpnlab.faults.plan import DEFAULT_UPLINK
from vpnlab.faults.steps import Request
from vpnlab.jobs.job import Job
from vpnlab.jobs.setup import make_setup
from vpnlab.recording.events import Broke, Unstaged
from vpnlab.recording.writer import Recorder
from vpnlab.runner.steps import each, run_steps
from vpnlab.worlds.model.clock import ORIGIN, Clock, require_trio
from vpnlab.worlds.model.world import ModelWorld

VERSIONS = {"vpnlab": version("vpnlab")}


def why_unmodelled(job: Job) -> str | None:
    """Return why the model cannot run this job, or None. `Job.why_unsupported` has the reasons for any world."""
    if job.client.image or not _is_ours(job.client, job.via):
        return "the model runs only the reference client and its planted bugs"
    if job.client.env:
        return "the model has no variables to set from `env`"
    if job.peer != "builtin":
        return f"the model cannot run {job.peer} as the peer"
    if job.machine.paths:
        return "the model has no firewall, and runs no script"
    if job.machine.uplink != DEFAULT_UPLINK:
        return f"the model's link is always named {DEFAULT_UPLINK}"
    if job.case.tests_status:
        return "the model runs no status command"
    if job.interactive:
        return "the model takes its steps only from a case"
    for fault in job.case.faults:
        if isinstance(fault, DeviceFault) and fault.needs.kernel:
            return f"the model does not stage {fault.kind}"
    if any(isinstance(step, Request) and step.request == "burst" for step in job.case.steps):
        return "the model has no memory or descriptors to count"
    return None


def record(job: Job) -> list[bytes]:
    """Run the job and return its recording's lines. If the job cannot run, the recording holds the reason."""

    def broke(error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        recorder.emit(Broke(at=clock.now, error=without_keys(f"{type(error).__name__}: {error}")))

    async def main() -> None:
        world = ModelWorld(setup, recorder, clock)
        async with world.running():
            await run_steps(world, each(job.case.steps))

    require_trio()
    lines: list[bytes] = []
    setup, recorder = make_setup(job), Recorder(lines.append, ORIGIN)
    clock = Clock(Random(f"{job.seed} scheduler"), broke)
    recorder.begin(setup, "model", VERSIONS)
    if reason := job.why_unsupported() or why_unmodelled(job):
        recorder.emit(Unstaged(at=clock.now, reason=reason))
    else:
        try:
            clock.run(main)
        except* Exception as errors:
            broke(errors)
    recorder.end(clock.now)
    return lines


def _is_ours(client: Client, via: str) -> bool:
    """Recognise our clients by their command, so that a copy of the file with other bounds or promises also runs."""
    start = client.start_of(via)
    bug = start[4] if start[3:4] == (PLANTED_MODULE,) and start[4:] else None
    try:
        ours = _shipped(REFERENCE if bug is None else PLANTED + bug)
    except InputError:
        return False
    return client.entry == ours.entry and not client.stop and start in map(ours.start_of, ours.vias)


@cache
def _shipped(name: str) -> Client:
    return find_client(name).client
