"""usage: python -m tools.bench [GROUP...]"""

import sys

from tools.bench import audit, commands, datagrams, download, matrix

GROUPS = {
    "matrix": matrix.rows,
    "repeat": matrix.repeat_rows,
    "machine": audit.machine_rows,
    "audit": audit.rows,
    "firewalls": audit.large_rows,
    "relay": datagrams.rows,
    "download": download.rows,
    "judge": commands.judge_rows,
    "start": commands.start_rows,
}

if unknown := set(sys.argv[1:]) - set(GROUPS):
    sys.exit(f"There is no group {unknown.pop()}. Choose from: {', '.join(GROUPS)}.")
print("| What | Measured | Baseline | Target | Holds |\n| --- | --- | --- | --- | --- |")
missed = 0
for group in sys.argv[1:] or GROUPS:
    for row in GROUPS[group]():
        missed += not row.holds
        cells = row.what, row.measured, row.baseline, row.target, "yes" if row.holds else "**no**"
        print(f"| {' | '.join(cells)} |", flush=True)
sys.exit(bool(missed))
