"""The files that a run leaves under --out."""

from pathlib import Path

from vpnlab.output import write_text
from vpnlab.reports.html import write_html
from vpnlab.reports.markdown import lab_md
from vpnlab.reports.results import Results
from vpnlab.reports.summary import append_step_summary

DEFAULT_OUT = Path("test/results")


def write_reports(results: Results, out: Path) -> None:
    """results.json, lab.md and report.html, and on GitHub Actions the step's summary."""
    write_text(out / "results.json", results.json())
    write_text(out / "lab.md", lab_md(results))
    write_html(results, out / "report.html")
    append_step_summary(results)
