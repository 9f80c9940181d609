"""report.html: one file that needs no network and no script. It is written as it is made, a case at a time."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import jinja2

from vpnlab.base.errors import InputError
from vpnlab.base.output import replacing
from vpnlab.base.text import plain
from vpnlab.judge.checks.status import NO_COMMAND
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.answers import causes, remarks
from vpnlab.reports.explain import label, needs_explaining
from vpnlab.reports.results import Results
from vpnlab.reports.timeline import Timeline, lay_out, read_drawn

LOG_CHARACTERS = 8000


@dataclass
class Outcome:
    """The rounds of one case that ended the same way. The first stands for them all."""

    anchor: str
    verdict: Verdict
    seeds: list[int] = field(default_factory=list)

    @property
    def failed(self) -> list[str]:
        return [name for name, check in self.verdict.checks.items() if check.result == "fail"]

    @property
    def leaked(self) -> bool:
        return "leak" in self.failed


@dataclass(frozen=True)
class Exhibits:
    """What a case's recording adds to its verdict."""

    log: str
    timeline: Timeline | None = None
    problem: str = ""
    links: dict[str, str] = field(default_factory=dict)


def write_html(results: Results, path: Path) -> None:
    outcomes = _outcomes(results.cases)
    matrix: dict[tuple[str, str], dict[tuple[str, str], list[Outcome]]] = {}
    for outcome in outcomes:
        verdict = outcome.verdict
        cells = matrix.setdefault((verdict.case, verdict.title), {})
        cells.setdefault((verdict.client, verdict.via), []).append(outcome)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # folding constants takes longer than it saves
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.j2").generate(
        results=results,
        matrix=matrix,
        columns=list(dict.fromkeys((verdict.client, verdict.via) for verdict in results.cases)),
        with_client=len({verdict.client for verdict in results.cases}) > 1,
        from_model=any(verdict.world == "model" for verdict in results.cases),
        outcomes=sorted(outcomes, key=_gravest_first),
        exhibits_of=lambda verdict: _exhibits(verdict, path.parent),
        label=label,
        left_out=NO_COMMAND,
        causes=causes(results.questions),
        remarks=remarks(results.questions),
    )
    with replacing(path) as file:
        file.writelines(part.encode() for part in page)


def _outcomes(verdicts: Iterable[Verdict]) -> list[Outcome]:
    found: dict[object, Outcome] = {}
    for v in verdicts:
        way = tuple((check.result, check.cause, check.kinds) for check in v.checks.values())
        outcome = found.setdefault((v.client, v.case, v.title, v.via, way), Outcome(f"case-{len(found) + 1}", v))
        outcome.seeds.append(v.seed)
    return list(found.values())


def _gravest_first(outcome: Outcome) -> tuple[bool, ...]:
    verdict = outcome.verdict
    return not verdict.fails_the_run, not outcome.leaked, not needs_explaining(verdict), verdict.result != "pass"


def _exhibits(verdict: Verdict, folder: Path) -> Exhibits:
    if verdict.recording is None:
        return Exhibits(verdict.log, problem="There is no recording, and so no timeline.")
    path = Path(verdict.recording)
    try:
        recording = read_drawn(path)
    except (OSError, InputError):
        return Exhibits(verdict.log, problem=f"There is no timeline, because {path} cannot be read.")
    log = recording.log
    files = {"recording": path}
    if verdict.world == "kernel" and (capture := path.with_suffix(".pcapng")).exists():
        files["capture"] = capture
    return Exhibits(
        log="[the beginning is in the recording]\n" * (len(log) > LOG_CHARACTERS) + log[-LOG_CHARACTERS:],
        timeline=lay_out(verdict, recording),
        links={name: quote(os.fsencode(os.path.relpath(file, folder))) for name, file in files.items()},
    )
