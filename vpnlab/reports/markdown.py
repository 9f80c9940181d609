"""lab.md: a row a case, or one table of clients by cases."""

from collections.abc import Iterable, Iterator, Sequence

from vpnlab.base.text import fenced, markdown
from vpnlab.judge.verdict import Verdict
from vpnlab.reports.answers import answers_md
from vpnlab.reports.explain import explain, label, needs_explaining
from vpnlab.reports.results import Results


def lab_md(results: Results) -> str:
    clients = list(dict.fromkeys(verdict.client for verdict in results.cases))
    blocks = [headline(results), *([_comparison(results.cases, clients)] if len(clients) > 1 else [])]
    for client in clients:
        own = [verdict for verdict in results.cases if verdict.client == client]
        blocks += [f"## {markdown(client)}"] * (len(clients) > 1) + [_rows(own)]
    return "\n\n".join([*blocks, *explanations(results), *_method(results)]) + "\n"


def headline(results: Results) -> str:
    blocks = [f"# vpnlab: {markdown(results.client)}", f"**{results.total}**, in {results.seconds:.1f} s."]
    blocks += [f"**Note:** {markdown(note)}" for note in results.notes]
    blocks += answers_md(results.questions) if results.questions else ()
    return "\n\n".join([*blocks, *errors_md(results.errors)])


def errors_md(errors: Sequence[str]) -> list[str]:
    return ["**Errors:**", fenced("\n".join(errors))] if errors else []


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def comparison_cell(verdicts: Sequence[Verdict]) -> str:
    """The results of one case for one client, with the checks that failed."""

    def describe(verdict: Verdict) -> str:
        failed = [(name, check) for name, check in verdict.checks.items() if check.result == "fail"]
        names = [name + (f" ({', '.join(check.kinds)})" if check.kinds else "") for name, check in failed]
        return _result(verdict) + (f": {', '.join(names)}" if names else "")

    return "; ".join(dict.fromkeys(map(describe, verdicts))) or "not run"


def _result(verdict: Verdict) -> str:
    return f"**{label(verdict)}**" if needs_explaining(verdict) else label(verdict)


def _rows(verdicts: Sequence[Verdict]) -> str:
    head = ["Case", "Fault", "Via", "What must happen", "What happened", "Result"]
    return table(head, ([*map(markdown, (v.case, v.title, v.via, v.must, v.happened)), _result(v)] for v in verdicts))


def _comparison(verdicts: Sequence[Verdict], clients: Sequence[str]) -> str:
    cells: dict[str, dict[str, list[Verdict]]] = {}
    for verdict in verdicts:
        cells.setdefault(verdict.case, {}).setdefault(verdict.client, []).append(verdict)
    rows = ([markdown(case), *(comparison_cell(row.get(c, [])) for c in clients)] for case, row in cells.items())
    return table(["Case", *map(markdown, clients)], rows)


def explanations(results: Results) -> Iterator[str]:
    # An audit has named each cause once, and leaves the evidence to report.html.
    troubled = [] if results.questions else list(filter(needs_explaining, results.cases))
    with_client = len({verdict.client for verdict in results.cases}) > 1
    if troubled:
        yield "## What did not pass"
    for verdict in troubled:
        who = f"{verdict.client}: " if with_client else ""
        name = markdown(f"{who}{verdict.case} via {verdict.via}")
        yield f"### {name}: {label(verdict)}\n\n{fenced(explain(verdict))}"


def _method(results: Results) -> Iterator[str]:
    yield "## How it was run"
    yield fenced(results.command)
    worlds = {
        "kernel": "Each case ran in fresh Linux namespaces with no link out, on real WireGuard packets.",
        "model": "**These results are from the model**: an in-memory network on a virtual clock, not the kernel.",
    }
    facts = [
        *(worlds[world] for world in sorted({v.world for v in results.cases if v.recording or v.seconds})),
        *(f"{markdown(client)} ran on {wireguard} WireGuard." for client, wireguard in results.wireguards),
        f"Seed {results.seed}; {markdown(results.machine)}.",
    ]
    yield " ".join(facts)
