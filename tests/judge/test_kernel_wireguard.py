"""What the judge makes of a tunnel that is in the kernel, and so lives without a process."""

import pytest
from msgspec import structs
from support.tape import Tape

from vpnlab.recording import events as ev


def changed(tape, kind, **fields):
    tape.events = [structs.replace(each, **fields) if isinstance(each, kind) else each for each in tape.events]
    return tape


def finished(wireguard="kernel", *, at_start=0, at_stop=0, how="command"):
    tape = changed(Tape("wg-quick").up().finish(), ev.Ready, wireguard=wireguard, processes=at_start)
    return changed(tape, ev.Stopping, processes=at_stop, how=how)


def test_a_client_without_a_process_passes_with_no_note():
    verdict = finished().verdict()
    assert (verdict.result, verdict.wireguard, verdict.notes) == ("pass", "kernel", ())


def test_a_stop_that_leaves_the_interface_up_fails():
    verdict = changed(finished(), ev.Gone, tunnels=("wg0",)).verdict()
    assert verdict.causes == ["exit-leaves-tunnel"]
    assert "wg0 was still up" in verdict.happened


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"how": "killed"}, "removed the client's interface instead"),
        ({"how": "killed", "at_start": 1, "at_stop": 1}, "did not take the tunnel away"),
        ({"at_start": 1}, "went on without them"),
    ],
)
def test_a_note_says_what_was_otherwise_than_with_a_daemon(keys, words):
    (note,) = finished(**keys).verdict().notes
    assert words in note
    assert finished("userspace", **keys).verdict().notes == ()


def test_ending_a_client_whose_interface_is_gone_needs_no_note():
    assert changed(finished(how="killed"), ev.Stopping, tunnel_gone=True).verdict().notes == ()


def test_a_note_says_that_the_tunnel_was_not_frozen():
    tape = finished(at_start=1, at_stop=1).inject(1, "client-frozen", action=None).lift(1.5)
    assert ["cannot be frozen" in note for note in tape.verdict().notes] == [True]


@pytest.mark.parametrize(("processes", "result", "notes"), [(0, "unsupported", 1), (1, "inconclusive", 0)])
def test_growth_is_not_judged_without_a_process(processes, result, notes):
    unread = (ev.Usage(at=at, connections=100 * at, memory_bytes=0, descriptors=0) for at in (1, 2))
    verdict = finished(at_start=processes, at_stop=processes).add(*unread).verdict()
    assert (verdict.checks["exit"].result, len(verdict.notes)) == (result, notes)
