"""The files that a hunt leaves under --out."""

from pathlib import Path

from vpnlab.faults.errors import HostError
from vpnlab.hunt.render import case_file, hunt_md
from vpnlab.hunt.report import Report, to_json
from vpnlab.output import write_text

REPORT = "hunt.json"
SUMMARY = "hunt.md"


def case_path(out: Path, fingerprint: str) -> Path:
    return out / "findings" / f"{fingerprint}.toml"


def recording_path(out: Path, fingerprint: str) -> Path:
    return case_path(out, fingerprint).with_suffix(".jsonl")


def clear_report(out: Path) -> None:
    """So that a hunt that breaks off leaves no older report to be taken for its own."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in (REPORT, SUMMARY):
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise HostError(f"Cannot write in {out}: {error.strerror}.") from None


def write_report(report: Report, out: Path) -> None:
    for finding in report.findings:
        write_text(case_path(out, finding.fingerprint), case_file(finding))
    write_text(out / SUMMARY, hunt_md(report))
    write_text(out / REPORT, to_json(report))
