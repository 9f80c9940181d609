"""Writes a run's reports under --out, and removes those of an earlier run."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vpnlab.base.errors import InputError
from vpnlab.base.output import check_writable, claimed, discard, discard_parts, noting, refusing, write_text
from vpnlab.reports import job_files
from vpnlab.reports.html import write_html
from vpnlab.reports.junit import write_junit
from vpnlab.reports.markdown import append_step_summary, lab_md
from vpnlab.reports.results import Results

JSON, MARKDOWN, HTML = _REPORTS = "results.json", "lab.md", "report.html"

_OUR_JUNIT = re.compile(rb'<\?xml [^>]*>\s*<testsuites [^>]*name="vpnlab"')


@contextmanager
def fresh_folder(out: Path, junit: Path | None = None) -> Iterator[None]:
    """Lock `out`, check that every report can be written, and only then remove what an earlier run wrote."""
    reports = [out / name for name in _REPORTS]
    with claimed(out):
        if junit:
            refuse_own_file(junit, "--junit", out)
        files = [*reports, *filter(None, [junit])]
        for path in files:
            with refusing(path):
                check_writable(path)
        with refusing(recordings := out / job_files.FOLDER):
            if os.path.lexists(recordings):
                check_writable(recordings / "any.jsonl")
        for path in [*_earlier_junit(out), *files]:
            with refusing(path):
                discard(path)
                discard_parts(path.parent, path.name.__eq__)
        with refusing(recordings):
            job_files.discard_job_files(out)
        yield


def refuse_own_file(path: Path, option: str, out: Path, junit: Path | None = None) -> None:
    """Refuse a path that the run would remove or overwrite with one of its other files."""
    own = [out / name for name in (*_REPORTS, job_files.FOLDER)]
    if any(_is_within(path, each) for each in (*own, junit) if each):
        raise InputError(f"{option} is {path}, which the run writes itself. Choose another name.")


def write_reports(results: Results, out: Path, junit: Path | None = None) -> tuple[list[Path], list[str]]:
    """Write the reports, and return the paths that were written and an error message for each that was not."""
    writers: dict[Path, Callable[[Path], None]] = {
        out / JSON: lambda path: write_text(path, results.json()),
        out / MARKDOWN: lambda path: write_text(path, lab_md(results)),
        out / HTML: lambda path: write_html(results, path),
        **({junit: lambda path: write_junit(results, path)} if junit else {}),
    }
    written: list[Path] = []
    errors: list[str] = []
    for path, write in writers.items():
        with noting(errors):
            write(path)
            written.append(path)
    append_step_summary(results.with_errors(errors))
    return written, errors


def _is_within(path: Path, other: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(other))


def _earlier_junit(out: Path) -> list[Path]:
    """Find the earlier run's JUnit file from its command line, if that file is in `out` and vpnlab wrote it."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        command = json.loads((out / JSON).read_bytes())["command"] if (out / JSON).is_file() else ""
        words = [part for word in shlex.split(command) for part in re.split("(?<=^--junit)=", word)]
        path = Path(words[words.index("--junit") + 1])
        if path.is_file() and _is_within(path, out):
            with path.open("rb") as file:
                return [path] if _OUR_JUNIT.match(file.read(500)) else []
    return []
