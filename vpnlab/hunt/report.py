"""What a hunt found: the shape of hunt.json, and the exit code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from vpnlab.base.errors import InputError
from vpnlab.base.exits import CANNOT_TELL, FAILED, INTERRUPTED, PASSED
from vpnlab.base.tables import read_bytes
from vpnlab.hunt.generator import target_arguments
from vpnlab.jobs.machine import NO_OPTIONS, MachineOptions
from vpnlab.judge.findings import counted
from vpnlab.judge.verdict import Verdict

FORMAT = 1
MOST_CASES = 100_000
MOST_SHARDS = 1000
MOST_BYTES = 64 * 2**20


class Hunt(Struct, frozen=True, kw_only=True):
    """What was asked for. The shards of one hunt agree on all of it."""

    seed: int
    first: int = 0
    cases: Annotated[int, Meta(ge=1, le=MOST_CASES)]
    generator: int
    client: str
    """As the command line names it."""
    config: str | None = None
    machine: MachineOptions = NO_OPTIONS
    model: bool = False
    vpnlab: str

    @property
    def target(self) -> list[str]:
        return target_arguments(self.client, self.config, self.machine, model=self.model)

    def numbers(self, shard: "Shard") -> range:
        return range(self.first, self.first + self.cases)[shard.index - 1 :: shard.of]


class Shard(Struct, frozen=True):
    index: Annotated[int, Meta(ge=1, le=MOST_SHARDS)] = 1
    of: Annotated[int, Meta(ge=1, le=MOST_SHARDS)] = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.of}"


class Finding(Struct, frozen=True, kw_only=True):
    fingerprint: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,80}\Z")]
    numbers: list[int]
    """The cases that gave it."""
    shrunk_from: int
    smallest: bool
    """Shrinking ran to its end."""
    faults: list[str]
    case: dict[str, Any]
    verdict: Verdict
    """Of `case`. Its `repro` runs the saved file."""

    @property
    def known(self) -> bool:
        return self.verdict.known_failure is not None


class Untold(Struct, frozen=True, kw_only=True):
    """An inconclusive case."""

    number: int
    why: str
    repro: str


class Report(Struct, frozen=True, kw_only=True):
    format: Annotated[int, Meta(ge=1, le=FORMAT)] = FORMAT
    hunt: Hunt
    shard: Shard = Shard()
    seconds: float
    interrupted: bool = False
    passed: int
    failed: int
    inconclusive: list[Untold]
    unsupported: Mapping[str, int]
    """How many cases, by the reason."""
    findings: list[Finding]
    errors: tuple[str, ...] = ()
    """What the lab could not run or write."""

    @property
    def cases(self) -> int:
        return self.passed + self.failed + len(self.inconclusive) + sum(self.unsupported.values())

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return INTERRUPTED
        if any(not finding.known for finding in self.findings):
            return FAILED
        return CANNOT_TELL if self.inconclusive or self.errors or not self.passed + self.failed else PASSED

    @property
    def total(self) -> str:
        known = sum(finding.known for finding in self.findings)
        counts = {
            "passed": self.passed,
            "failed": self.failed,
            "inconclusive": len(self.inconclusive),
            "unsupported": sum(self.unsupported.values()),
        }
        found = counted(len(self.findings), "finding") + f" ({known} known)" * bool(known)
        where = "in the model" if self.hunt.model else "live"
        results = ", ".join(f"{count:,} {result}" for result, count in counts.items())
        results += ", but the lab had errors" * bool(self.errors)
        return f"{found} in {counted(self.cases, 'case')} {where}: {results}" + "; interrupted" * self.interrupted


def read_report(path: Path) -> Report:
    try:
        # Unlike msgspec's reader, this one takes the escapes of a file name that is not UTF-8.
        return msgspec.convert(json.loads(read_bytes(path, most_bytes=MOST_BYTES).decode("utf-8-sig")), Report)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not the report of a vpnlab hunt ({error}).") from None


def to_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=1) + "\n"
