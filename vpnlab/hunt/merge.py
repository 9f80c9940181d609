"""Joins the reports of a hunt's shards into one. A hunt with a part missing must not look whole."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from vpnlab.faults.case import case_from_table
from vpnlab.faults.errors import InputError
from vpnlab.faults.tables import Place, read_bytes
from vpnlab.hunt import files
from vpnlab.hunt.report import Finding, Hunt, Report, Shard
from vpnlab.output import replacing

_MOST_BYTES = 64 * 2**20


def merge(paths: Sequence[Path], out: Path) -> Report:
    """Each path is a shard's folder, or its hunt.json. The merged report is written under `out`."""
    sources = [path / files.REPORT if path.is_dir() else path for path in paths]
    shards = [(source, _read(source)) for source in sources]
    _require_whole(shards)
    reports = [report for _, report in shards]
    found: defaultdict[str, list[tuple[Finding, Path]]] = defaultdict(list)
    for source, report in shards:
        for finding in report.findings:
            found[finding.fingerprint].append((finding, source.parent))
    unsupported = sum((Counter(report.unsupported) for report in reports), Counter[str]())
    merged = Report(
        hunt=reports[0].hunt,
        seconds=max(report.seconds for report in reports),
        passed=sum(report.passed for report in reports),
        failed=sum(report.failed for report in reports),
        inconclusive=sorted((each for report in reports for each in report.inconclusive), key=lambda u: u.number),
        unsupported=dict(sorted(unsupported.items())),
        findings=[_simplest(found[fingerprint], reports[0].hunt, out) for fingerprint in sorted(found)],
    )
    files.write_report(merged, out)
    return merged


def _read(path: Path) -> Report:
    try:
        report = msgspec.json.decode(read_bytes(path, most_bytes=_MOST_BYTES).decode("utf-8-sig"), type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not the report of a vpnlab hunt ({error}).") from None
    for index, finding in enumerate(report.findings):
        case_from_table(finding.case, Place(str(path), "findings").at(index).at("case"))
    return report


def _require_whole(shards: Sequence[tuple[Path, Report]]) -> None:
    first_path, first = shards[0]
    seen: dict[int, Path] = {}
    for path, report in shards:
        shard = report.shard
        for key, value in structs.asdict(report.hunt).items():
            if value != (other := getattr(first.hunt, key)):
                raise InputError(f"{path} is from another hunt than {first_path}: {key} is {value!r}, not {other!r}.")
        if shard.of != first.shard.of or shard.index > shard.of:
            raise InputError(f"{path} is shard {shard}, but {first_path} is one of {first.shard.of}.")
        if shard.index in seen:
            raise InputError(f"{path} and {seen[shard.index]} are both shard {shard}.")
        if report.interrupted or report.cases != len(report.hunt.numbers(shard)):
            raise InputError(f"{path}: shard {shard} did not run to its end. Run it again.")
        seen[shard.index] = path
    if missing := [Shard(index, first.shard.of) for index in range(1, first.shard.of + 1) if index not in seen]:
        raise InputError(f"The hunt is not whole. These shards are missing: {', '.join(map(str, missing))}.")


def _simplest(found: list[tuple[Finding, Path]], hunt: Hunt, out: Path) -> Finding:
    best, folder = min(found, key=lambda f: (len(f[0].faults), len(f[0].case["steps"]), f[0].shrunk_from))
    source, copy = (files.recording_path(each, best.fingerprint) for each in (folder, out))
    if kept := source.is_file():
        with replacing(copy) as file:
            file.write(read_bytes(source, most_bytes=_MOST_BYTES))
    arguments = [str(files.case_path(out, best.fingerprint)), *hunt.target]
    repro = shlex.join(["vpnlab", "run", *arguments, "--via", best.verdict.via, "--seed", str(best.verdict.seed)])
    return structs.replace(
        best,
        numbers=sorted(number for finding, _ in found for number in finding.numbers),
        verdict=structs.replace(best.verdict, repro=repro, recording=str(copy) if kept else None),
    )
