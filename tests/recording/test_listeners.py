from vpnlab.recording.events import Broke, Sentinel, Unstaged
from vpnlab.recording.writer import Recorder


def test_a_listener_gets_the_kinds_it_asked_for_even_if_it_comes_late():
    recorder, every, some, late = Recorder(lambda line: None, 0), [], [], []
    events = [Sentinel(at=1, which="start"), Broke(at=2, error="x"), Unstaged(at=3, reason="y")]
    recorder.listen(every.append)
    recorder.listen(some.append, Sentinel | Broke)
    for event in events:
        recorder.emit(event)
    recorder.listen(late.append, Broke)
    recorder.emit(events[1])
    assert every == [*events, events[1]]
    assert some == [*events[:2], events[1]]
    assert late == [events[1]]
