"""Writes the client's files on the device, runs its commands, and collects the record that it leaves there."""

import anyio

from vpnlab.clients.templates import fill
from vpnlab.faults.device.controls import Started
from vpnlab.jobs.setup import Setup
from vpnlab.recording.client_output import MAX_RECORD_BYTES, record_events
from vpnlab.recording.events import RESTART_MARK, STOP_MARK, RecordLines
from vpnlab.recording.writer import Recorder
from vpnlab.runner.device import CONFIG_DIR, SCRATCH, Device, Purpose


class ClientCommands:
    def __init__(self, device: Device, setup: Setup, recorder: Recorder) -> None:
        self._device = device
        self._setup = setup
        self._client = setup.job.client
        self._emit = recorder.emit

    async def start(self, start_number: int) -> Started:
        if start_number > 1:
            await self._device.mark_log(RESTART_MARK)
        await self.write_configs(start_number)
        program = await self._device.new_probe() if self._client.way_in.runs_program else []
        paths = self._paths(start_number)
        command = self._setup.start_command(paths, program)
        return await self._device.start("client", *self._prepared(command, paths, "start"))

    async def stop(self, start_number: int) -> Started:
        await self._device.mark_log(STOP_MARK)
        paths = self._paths(start_number)
        command = self._setup.command(self._client.stop, paths)
        return await self._device.start("client", *self._prepared(command, paths, "stop"))

    def status(self, start_number: int) -> tuple[list[str], dict[str, str]]:
        """Return the status command and its environment variables."""
        paths = self._paths(start_number)
        return self._prepared(self._setup.command(self._client.status, paths), paths, "status")

    async def start_probe(self, namespace: str | None = None) -> None:
        """Start the probe, for a client that does not run the program itself."""
        variables = self._client.way_in.program_variables(self._client.proxy)
        enter = ["ip", "netns", "exec", namespace] if namespace else []
        probe = self._setup.job.machine.as_user(await self._device.new_probe())
        await self._device.start("program", [*enter, *probe], variables)

    async def write_configs(self, start_number: int) -> None:
        await self._device.make_folder(CONFIG_DIR)
        for name, text in self._setup.files.items():
            content = fill(text, {"record": _record(start_number)}).encode(errors="surrogateescape")
            await self._device.write_file(f"{CONFIG_DIR}/{name}", content)

    async def collect_record(self, start_number: int) -> None:
        if "record" not in self._client.promises:
            return
        try:
            content = await self._device.read_file(_record(start_number), MAX_RECORD_BYTES + 1)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            problem = "no record was written" if missing else "the record is not a regular file"
            self._emit(RecordLines(at=anyio.current_time(), start_number=start_number, problem=problem))
            return
        for part in record_events(content, start_number, anyio.current_time()):
            self._emit(part)

    def _prepared(
        self, command: list[str], paths: dict[str, str], purpose: Purpose
    ) -> tuple[list[str], dict[str, str]]:
        """Return a command of the client's and its variables, in the form in which the device starts them."""
        image, variables = self._setup.job.image, self._setup.variables(paths)
        if not image:
            return command, variables
        return self._device.command_in(image, command, variables, with_pid_1=purpose if self._client.pid_1 else None)

    def _paths(self, start_number: int) -> dict[str, str]:
        return {
            "config": f"{CONFIG_DIR}/{next(iter(self._setup.files), 'wg0.conf')}",
            "config_dir": CONFIG_DIR,
            "record": _record(start_number),
            "dir": self._setup.job.dir_for_client,
            "python": self._device.python,
        }


def _record(start_number: int) -> str:
    return f"{SCRATCH}/record-{start_number}.jsonl"
