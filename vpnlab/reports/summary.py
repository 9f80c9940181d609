"""The summary of a step on GitHub Actions: lab.md, or as much of it as GitHub will take."""

import os
import sys

from vpnlab.base.text import one_line
from vpnlab.reports.markdown import explanations, headline, lab_md
from vpnlab.reports.results import Results

MOST_BYTES = 1024 * 1024 - 1
"""GitHub drops the whole summary of a step that has more."""

_CUT = b"\nThis summary is cut to fit. The whole of it is in lab.md.\n"


def append_step_summary(results: Results) -> None:
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(path, "ab") as file:
            file.write(step_summary(results, MOST_BYTES - os.fstat(file.fileno()).st_size))
    except OSError as error:
        # Nobody asked for it by name, so it must not change the exit code.
        print(one_line(f"vpnlab: cannot write the step summary {path}: {error.strerror}."), file=sys.stderr)


def step_summary(results: Results, room_bytes: int) -> bytes:
    if len(whole := f"\n{lab_md(results)}".encode()) <= room_bytes:
        return whole
    from_model = ["**These results are from the model.**"] * any(each.world == "model" for each in results.cases)
    kept, room_bytes = [], room_bytes - len(_CUT)
    for block in (headline(results), *from_model, *explanations(results)):
        if (room_bytes := room_bytes - len(data := f"\n{block}\n".encode())) < 0:
            break
        kept.append(data)
    return b"".join([*kept, _CUT]) if kept else b""
