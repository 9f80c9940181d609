"""An audit, from Python."""

import os
from collections.abc import Sequence
from pathlib import Path

from vpnlab.api.options import StrPath
from vpnlab.audit.audit import Audit, AuditPlan
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.results import Results


def run_audit(
    config: StrPath,
    *,
    firewall: StrPath | Sequence[StrPath] | None = None,
    before: StrPath | None = None,
    uplink: str | None = None,
    allow: str | Sequence[str] | None = None,
    accept: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    client: StrPath | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
) -> Audit:
    """Do what `vpnlab audit` does. It writes no report, and keeps the recordings only with `out`."""
    plan = AuditPlan(
        config=os.fsdecode(config),
        machine=MachineOptions.take_from({"firewall": firewall, "before": before, "uplink": uplink, "allow": allow}),
        client=None if client is None else os.fsdecode(client),
        only=[only] if isinstance(only, str) else only,
        accept=[accept] if isinstance(accept, str) else accept,
        seed=seed,
    )
    with open_batch(plan.jobs(), Path(out) if out else None) as batch:
        for verdict in batch.verdicts:
            verdict.result()
    verdicts, errors = batch.gather()
    results = Results.of(verdicts, command="", seconds=0, notes=plan.selection.notes(), errors=errors)
    return plan.audit_of(plan.answered(results))
