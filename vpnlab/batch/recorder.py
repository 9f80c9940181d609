"""What a batch needs of a world, on the kernel or in the model: the recording of each job."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from vpnlab.jobs.job import Job

OnLine = Callable[[Job, bytes], None]
"""Is given each line of each recording, from any thread."""

INTERRUPTED = "the run was interrupted before this case"


class NotRecorded(Exception):
    """The job has no recording, and so is inconclusive. The message says why."""


@dataclass(frozen=True)
class Recorded:
    lines: Sequence[bytes]
    frames: BinaryIO | None = None
    """The captured frames of a job with `pcap`."""


class Recorder(Protocol):
    at_once: int
    """How many jobs to run side by side."""

    def order(self, jobs: Sequence[Job]) -> Sequence[int]:
        """The indexes of the jobs, in the order in which to start them."""

    def why_unsupported(self, job: Job) -> str | None: ...

    def record(self, job: Job, on_line: OnLine) -> AbstractContextManager[Recorded]:
        """Run the job to its end, or raise NotRecorded. The frames can be read until the block ends."""

    def stop(self) -> None:
        """Start no more jobs, and cut short those that would take long. Safe from any thread."""

    def close(self) -> None:
        """To be called once no job runs any more."""
