import json

from vpnlab.reports.console import Terminal
from vpnlab.reports.files import write_reports
from vpnlab.reports.results import Results


def test_notes_are_shown_as_text_in_every_report(tmp_path, verdict, capsys):
    results = Results.of([verdict("pass")], command="", seconds=1, notes=["Mind <b>caf\udce9.conf."])
    write_reports(results, tmp_path)
    Terminal(1, stderr=False, with_client=False).conclude(results)
    assert results.exit_code == 0 and r"note: Mind <b>caf\udce9.conf." in capsys.readouterr().out
    assert all("Mind &lt;b&gt;caf" in (tmp_path / name).read_text() for name in ("lab.md", "report.html"))
    assert json.loads((tmp_path / "results.json").read_text())["notes"] == ["Mind <b>caf\udce9.conf."]
