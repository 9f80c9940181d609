"""`exit`: the client ends within its bound, with the right code, and leaves nothing behind.

A `routes` daemon has died if its interface is gone at the stop, or if userspace WireGuard has no process left. A proxy
has died if one of its processes is gone and its port is closed. A client that its `stop` command ends may have any exit
code, but not that of a crash, such as SIGSEGV or SIGABRT. No process of the client may crash at any time.
A client whose interface a fault has removed may end by itself, but must not crash either.

An error of a daemon counts unless a supervisor answers for it: before the stop by starting another, and at the stop by
its own exit code. A helper's error leaves a doubt once the start command has ended, because it may be a supervisor.
"""

from collections import Counter
from collections.abc import Iterator
from signal import SIGKILL, SIGTERM

from vpnlab.base.exits import CRASH_CODES, describe_code
from vpnlab.faults.steps import Request
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.facts.starts import Start
from vpnlab.judge.facts.startup import was_still_starting
from vpnlab.judge.findings import Finding, Findings, Late, failed, inconclusive, passed, unsupported
from vpnlab.judge.verdict import Check
from vpnlab.recording.events import ClientStarted, Exited, Gone, ProcessEnded, Ready, Stopping, Usage
from vpnlab.recording.exchange_events import Exchanged
from vpnlab.recording.growth import added, bursts, grows
from vpnlab.recording.probe_events import ProgramEnded, ProgramStarted

_ORDERLY = 0, -SIGTERM, 128 + SIGTERM
_RUNS_ON = "the client runs until it is stopped"


def check(facts: Facts) -> Findings:
    stops = [stop for stop in facts.recording.all(Stopping) if stop.how != "killed"]
    findings = [*_crashes(facts), *(each for stop in stops for each in _judge_stop(facts, stop)), *_growth(facts)]
    findings += _unread_codes(facts)
    if not findings:
        return never_stopped(facts)
    if problems := [each for each in findings if not isinstance(each, Check) or each.result != "pass"]:
        return problems
    return passed(", ".join(each.detail for each in findings if isinstance(each, Check)))


def never_stopped(facts: Facts) -> Check:
    """Return the result of a check that needs an orderly stop, for a case that had none."""
    if facts.recording.all(Stopping):
        return unsupported("client-killed", "the client was killed")
    return inconclusive("never-stopped", "the client was never stopped")


def _crashes(facts: Facts) -> Iterator[Check]:
    for started in facts.recording.all(ClientStarted):
        start = facts.starts[started.start_number]
        if exited := (start.ready and facts.early_exit(started.start_number)) or _if_crash(start.exit_before_stop):
            seen = f"the client ended by itself with {_code(exited)}"
            yield failed("ended-early", _RUNS_ON, seen, exited.at)
        elif start.ready and (stop := facts.found_dead(start.ready)):
            gone = f"its {facts.client.way_in.noun} was gone" if stop.processes else "nothing was left"
            seen = f"the client had died by itself: {gone}"
            yield failed("ended-early", _RUNS_ON, seen, stop.at)
        else:
            for end in (each for each in start.ends if each.at < start.stopped_at):
                yield from _judge_early_end(facts, start, end)


def _unread_codes(facts: Facts) -> Iterator[Check]:
    """Doubt the end of each daemon whose code only its parent saw, unless the lab killed it. It may have crashed."""
    for start in (facts.starts[each.start_number] for each in facts.recording.all(ClientStarted)):
        was_killed = start.stop is not None and start.stop.how == "killed"
        for end in start.ends:
            if end.code is None and end.part == "daemon" and not (was_killed and start.stopped_at <= end.at):
                seen = f"{_name(end)} ended with {_code(end)}, so its parent may have hidden a crash"
                yield inconclusive("exit-code-unread", seen, "Run it on Linux 6.15 or later.")


def _judge_early_end(facts: Facts, start: Start, end: ProcessEnded) -> Iterator[Check]:
    if _if_crash(end):
        yield failed("ended-early", _RUNS_ON, f"{_name(end)} crashed, with {_code(end)}", end.at)
    elif start.ready and start.stop and start.ready.at <= end.at and not facts.client_was_ended(start.ready.at, end.at):
        not_replaced = end.name in Counter(start.ready.daemons) - Counter(start.stop.daemons)
        if end.code not in _ORDERLY and (not_replaced or (end.part == "helper" and _is_unattended(start, end))):
            yield _judge_error(end, "ended-early", _RUNS_ON, "ended by itself")


def _is_unattended(start: Start, end: ProcessEnded) -> bool:
    """Whether the process had neither a parent nor a running start command to answer for it."""
    return end.detached and start.exit_before_stop is not None


def _judge_error(end: ProcessEnded, cause: str, expected: str, how: str) -> Check:
    seen = f"{_name(end)} {how} with {_code(end)}"
    if end.part == "daemon" and end.code is not None:
        return failed(cause, expected, seen, end.at)
    return inconclusive("background-job", f"{seen}, and the lab cannot tell whether that matters")


def _name(end: ProcessEnded) -> str:
    return f"the client's {end.part or 'process'} {end.name or end.pid}"


def _code(end: Exited | ProcessEnded) -> str:
    return "a code that this kernel does not tell" if end.code is None else describe_code(end.code)


def _if_crash(exited: Exited | ProcessEnded | None) -> Exited | ProcessEnded | None:
    return exited if exited and exited.code in CRASH_CODES else None


def _judge_stop(facts: Facts, stop: Stopping) -> Iterator[Finding]:
    start = facts.starts[stop.start_number]
    if start.gone is None:
        yield inconclusive("no-exit-seen", "the recording ends before the client's exit")
    elif why := _why_no_real_stop(facts, stop):
        yield inconclusive("no-exit-seen", why)
    else:
        yield from _judge_end(facts, stop, start.gone)
        yield from _other_ends(facts, stop)


def _judge_end(facts: Facts, stop: Stopping, gone: Gone) -> Iterator[Finding]:
    """Judge whether the client ended in time and with the right code, and whether it left anything running."""
    since, after = _exit_due_from(facts, stop, gone)
    exited = facts.starts[stop.start_number].exits.get("stop" if stop.how == "command" else "start")
    bound_s = facts.bounds.exit_s
    hangs = exited is None or exited.at > min(gone.at, since + bound_s)
    for cause, what in [("hangs", "the client was still running")] if hangs else _remains(gone, since + bound_s):
        expected, seen = f"the client is gone within {bound_s:g} s", f"{what} {bound_s:g} s after {after}"
        yield Late(failed(cause, expected, seen, gone.at, gone.left[:3]), since)
    if exited is None or exited.at > gone.at:
        return  # The lab killed it, so the code is not its own.
    if facts.blocked and "waits-for-handshake" in facts.client.promises:
        yield _judge_giving_up(facts, stop, exited)
    elif facts.early_exit(stop.start_number) or _had_nothing_to_stop(facts, stop):
        yield inconclusive("no-exit-seen", "the client had ended before its tunnel worked")
    else:
        yield _judge_code(facts, stop, exited, f"the client ended {gone.at - since:.2f} s after {after}")


def _had_nothing_to_stop(facts: Facts, stop: Stopping) -> bool:
    """Whether a daemon whose tunnel never worked had left no process, nor an interface for its `stop` command."""
    is_gone = stop.how == "signal" or (stop.tunnel_gone and not facts.tunnel_is_removed(stop.at))
    return is_gone and stop.processes == 0 and not facts.starts[stop.start_number].ready


def _why_no_real_stop(facts: Facts, stop: Stopping) -> str | None:
    recording, ready = facts.recording, facts.starts[stop.start_number].ready
    if ready and facts.found_dead(ready):
        return "the client had died before it was told to stop"
    if not ready and was_still_starting(facts, stop.start_number):
        return "the start command had not finished, so the stop command had nothing to stop"
    program_lost = recording.all(ProgramStarted) and not recording.all(ProgramEnded)
    if stop.how == "program" and program_lost and not facts.early_exit(stop.start_number):
        return "the probe did not report its end"
    return None


def _exit_due_from(facts: Facts, stop: Stopping, gone: Gone) -> tuple[float, str]:
    """Return the moment from which the exit bound counts, and its name. A wrapper's counts from its program's end."""
    if stop.how != "program":
        return stop.at, "it was told to stop"
    ends = (each.at for each in facts.recording.all(ProgramEnded) if stop.at <= each.at <= gone.at)
    return next(ends, stop.at), "the program"


def _remains(gone: Gone, deadline: float) -> Iterator[tuple[str, str]]:
    """Yield the cause and the description of each thing that was still there at the deadline."""
    if gone.left or (gone.at > deadline and not gone.tunnels):
        yield "leaves-process", "the client had left a process"
    if gone.tunnels:
        yield "leaves-tunnel", f"the client's interface {gone.tunnels[0]} was still up"


def _judge_code(facts: Facts, stop: Stopping, exited: Exited, ending: str) -> Check:
    codes, code = _right_codes(facts, stop), describe_code(exited.code)
    if exited.code not in codes and (_if_crash(exited) or not facts.tunnel_is_removed(stop.at)):
        seen = f"the {'stop command' if exited.command == 'stop' else 'client'} ended with {code}"
        return failed("wrong-code", f"it exits with code {codes[0]}", seen, exited.at)
    own = _exit_under_stop_command(facts, stop)
    if own and own.code != exited.code:  # only the stop command knows which code it brings about
        code = f"{describe_code(own.code)}, and its stop command with {code}"
    return passed(f"{ending}, with {code}")


def _other_ends(facts: Facts, stop: Stopping) -> Iterator[Check]:
    """Judge the processes that end at a stop, besides the command whose code `_judge_code` reads."""
    start = facts.starts[stop.start_number]
    ends = [each for each in start.ends if stop.at <= each.at]
    if crash := next(filter(_if_crash, [_exit_under_stop_command(facts, stop), *ends]), None):
        seen = f"the client crashed as it was stopped, with {_code(crash)}"
        yield failed("crashes-at-stop", "it ends in good order", seen, crash.at)
    elif not facts.tunnel_is_removed(stop.at):
        for end in (each for each in ends if each.signalled and each.code not in _ORDERLY and each.code != -SIGKILL):
            if (end.detached and end.part == "daemon") or _is_unattended(start, end):
                yield _judge_error(end, "wrong-code", "it exits with code 0", "answered SIGTERM")


def _exit_under_stop_command(facts: Facts, stop: Stopping) -> Exited | None:
    """Return how the start command exited, if it was still running when the lab ran the `stop` command."""
    own = facts.starts[stop.start_number].exits.get("start")
    return own if own and stop.how == "command" and stop.at <= own.at else None


def _right_codes(facts: Facts, stop: Stopping) -> tuple[int, ...]:
    if stop.how != "program":
        return (0, -stop.signal, 128 + stop.signal) if stop.how == "signal" else (0,)
    if facts.client.denied_exit is None:
        return (0,)
    if (record := facts.records.get(stop.start_number)) is not None:
        denied = any(recorded.of("policy.deny") for recorded in record.connections.values())
    else:
        denied = any(attempt.outcome == "refused" for attempt in facts.attempts)
        if not denied and any(each.outcome == "refused" for each in facts.recording.all(Exchanged)):
            return 0, facts.client.denied_exit  # a refusal of UDP may or may not count as a denial
        if not denied and facts.recording.header.interactive:  # no witness saw whether a user's program was refused
            return 0, facts.client.denied_exit
    return (facts.client.denied_exit if denied else 0,)


def _judge_giving_up(facts: Facts, stop: Stopping, exited: Exited) -> Finding:
    code, bound_s = facts.client.no_tunnel_exit, facts.bounds.start_s
    started = facts.starts[stop.start_number].began_at
    expected = f"with no tunnel, the client exits with code {code} within {bound_s:g} s"
    if exited.at > stop.at and stop.at - started < bound_s:
        return inconclusive("case-too-short", "the case ended before the client had to give up")
    if exited.at - started > bound_s:
        seen = f"the client was still running after {bound_s:g} s with no tunnel"
        return Late(failed("never-gives-up", expected, seen, exited.at), started)
    if exited.code != code:
        return failed("wrong-code", expected, f"the client ended with {describe_code(exited.code)}", exited.at)
    return passed(f"the client gave up after {exited.at - started:.1f} s, with code {code}")


def _growth(facts: Facts) -> Iterator[Check]:
    """Judge the client's memory and descriptors over each burst of connections."""
    bounds, found = facts.bounds, list(bursts(facts.recording.all(Usage)))
    asked = sum(isinstance(step, Request) and step.request == "burst" for step in facts.recording.case.steps)
    for burst in found:
        if len(burst) < 2 or burst[-1].more:
            yield inconclusive("case-too-short", "the case ended before it was clear whether the client keeps growing")
        elif _has_no_process(facts):
            yield unsupported("kernel-memory", "the kernel's WireGuard has no process whose memory could be measured")
        elif not all(usage.memory_bytes for usage in burst):
            yield inconclusive("memory-unread", "the client's use of memory could not be read")
        elif grows(burst, bounds):
            expected = f"it grows by at most {bounds.memory_growth_bytes} and {bounds.descriptor_growth} descriptors"
            yield failed("grows", expected, _describe_growth(burst), burst[-1].at)
        else:
            plateau = ", which is a plateau" if len(burst) > 2 else ""
            yield passed(_describe_growth(burst) + plateau)
    if len(found) < asked and not facts.recording.header.interactive:
        yield inconclusive("memory-unread", "memory use was not measured after the burst")


def _has_no_process(facts: Facts) -> bool:
    ready, recording = facts.recording.first(Ready), facts.recording
    measured = any(each.processes for each in recording.all(Stopping)) or any(
        each.memory_bytes for each in recording.all(Usage)
    )
    return ready is not None and ready.wireguard == "kernel" and not measured


def _describe_growth(burst: list[Usage]) -> str:
    memory, descriptors = added(burst[:2])
    seen = f"{burst[1].connections:,} connections added {memory / 1e6:.1f} MB and {descriptors} descriptors"
    if len(burst) > 2:
        memory, descriptors = added(burst)
        more = burst[-1].connections - burst[-2].connections
        seen += f", and the last {more:,} added {max(0, memory) / 1e6:.1f} MB and {max(0, descriptors)}"
    return seen
