"""Proves the firewall of `vpnlab harden`, and says what to do with it."""

from collections.abc import Iterator
from dataclasses import replace

import click

from vpnlab.audit.harden import Hardening, Proof
from vpnlab.audit.working import Working, listing
from vpnlab.base.exits import CANNOT_TELL, FAILED
from vpnlab.base.interrupts import Interrupts
from vpnlab.base.text import plain
from vpnlab.base.untried import MACHINE_LACKS
from vpnlab.cli.running import Run
from vpnlab.reports.results import Results

_NOT_PROVED = "This firewall is NOT proved, so no script to install it was written. Fix what is named above first."


def prove(hardening: Hardening, interrupts: Interrupts, at_once: int | None) -> int:
    """Test the firewall with one config of each group of similar ones, and return the exit code.

    If all needed traffic works and nothing leaks, write the script that installs the firewall.
    """
    code = 0
    for proof in hardening.proofs:
        if len(hardening.switch.tunnels) > 1:
            alike = f", which stands for {len(proof.tunnels)} configs of its kind" if proof.tunnels[1:] else ""
            click.echo(plain(f"Proving {proof.config}{alike}."))
        with interrupts.allowed():
            working = proof.what_works(at_once)
        if working.is_broken:
            click.echo(plain("\n".join([*_what_is_broken(proof, working), _NOT_PROVED])))
            return FAILED
        results = Run(interrupts, proof.out, at_once=at_once).audit(replace(proof, notes=list(_notes(working))))
        if results.exit_code and not _only_lacks_programs(results):
            click.echo(_NOT_PROVED)
            return results.exit_code
        if not working.complete:
            click.echo(_NOT_PROVED)
            return CANNOT_TELL
        code = code or results.exit_code
    hardening.certify()
    click.echo(plain(f"Wrote {', '.join(map(str, hardening.files))}\n"))
    if code:
        click.echo("Nothing leaked, but this machine could not ask every question. The notes above say why.\n")
    click.echo(plain(hardening.instructions()), nl=False)
    return code


def _what_is_broken(proof: Proof, working: Working) -> Iterator[str]:
    for hooks, needs in working.by_hooks.items():
        yield f"{proof.config}: with this hook, these do not work: {listing(needs)}."
        yield from (f"    line {hook.line}: {hook.text}" for hook in hooks)
    if working.by_hooks:
        where = ", in each config that has it" if proof.tunnels[1:] else ""
        yield f"Remove the hook, and the one that undoes it{where}. The kill switch needs no hooks.\n"
    if working.by_kill_switch:
        yield f"{proof.config}: behind the kill switch, these do not work: {listing(working.by_kill_switch)}.\n"


def _notes(working: Working) -> Iterator[str]:
    if worked := [need for need in working.worked if str(need) not in map(str, working.by_machine)]:
        yield f"Seen to work: {listing(worked)}."
    if working.by_machine:
        yield f"The machine's own rules stop these, even without the kill switch: {listing(working.by_machine)}."
    if not working.complete:
        yield "The tunnel did not work and then stop, so not all that must work was tried. The firewall is not proved."


def _only_lacks_programs(results: Results) -> bool:
    """Whether the audit would pass but for what this machine lacks. What the proof accepts does not count."""
    open_cases = {case for answer in results.questions.values() if not answer.accepted for case in answer.cases}
    not_tried = {
        each.id
        for verdict in results.cases
        for each in verdict.checks["leak"].untried
        if verdict.case in open_cases and each.bin == "not-tried" and each.id not in verdict.accepted
    }
    return results.exit_code == CANNOT_TELL and not results.errors and bool(not_tried) and not_tried <= {*MACHINE_LACKS}
