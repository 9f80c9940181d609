"""The files that a run leaves under --out."""

from pathlib import Path

from vpnlab.output import write_text
from vpnlab.reports.markdown import lab_md
from vpnlab.reports.results import Results

DEFAULT_OUT = Path("test/results")


def write_reports(results: Results, out: Path) -> None:
    write_text(out / "results.json", results.json())
    write_text(out / "lab.md", lab_md(results))
