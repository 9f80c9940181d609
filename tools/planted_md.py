"""Runs each planted bug against the cases that should catch it, and writes test/results/planted.md."""

import sys
import tempfile
from pathlib import Path

from vpnlab.base.output import write_text
from vpnlab.base.text import markdown
from vpnlab.batch.running import open_batch
from vpnlab.jobs.selection import Selection
from vpnlab.peers.planted import PLANTED
from vpnlab.peers.planted.names import CAUGHT_BY
from vpnlab.reports.markdown import table


def main() -> int:
    catches = [(bug, case, check) for bug, cases in CAUGHT_BY.items() for case, check in cases.items()]
    jobs = [Selection(cases=[case], clients=[f"planted:{bug}"], seed=1).jobs()[0] for bug, case, _ in catches]
    with tempfile.TemporaryDirectory() as out, open_batch(jobs, Path(out)) as batch:
        checks = [future.result().checks[name] for future, (_, _, name) in zip(batch.verdicts, catches, strict=True)]
    rows = [
        [
            f"`{bug}`",
            markdown(PLANTED[bug].__doc__),
            f"`{case}`: {name}",
            markdown(check.detail),
            "caught" if check.result == "fail" else f"**missed** ({check.result})",
        ]
        for (bug, case, name), check in zip(catches, checks, strict=True)
    ]
    caught = sum(check.result == "fail" for check in checks)
    blocks = [
        "# Planted bugs",
        f"**{caught} of {len(checks)} caught.** Each is the reference client with one bug. To see one fail, run "
        "`vpnlab run CASE --client planted:BUG`. `make results` writes this page, from real namespaces.",
        table(["Bug", "What it does", "Case and check", "What the check saw", "Result"], rows),
    ]
    if hunted := [f"`{bug}`" for bug, cases in CAUGHT_BY.items() if not cases]:
        blocks.append(f"No built-in case catches {', '.join(hunted)}. A [hunt](../../docs/hunts.md) finds it.")
    write_text(Path("test/results/planted.md"), "\n\n".join(blocks) + "\n")
    print(blocks[1].split("**")[1])
    return caught != len(checks)


if __name__ == "__main__":
    sys.exit(main())
