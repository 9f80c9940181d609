"""Takes one witness out of a recording, and leaves it otherwise whole."""

from collections import Counter

from msgspec import structs

from vpnlab.recording.events import End, tag_of
from vpnlab.recording.reader import Recording


def names_of(event):
    place = f" at the {event.place}" if tag_of(event) == "capture.packets" else ""
    return {tag_of(event), tag_of(event) + place}


def without(recording, witness):
    kept = [event for event in recording.events if witness not in names_of(event) and not isinstance(event, End)]
    end = structs.replace(recording.last(End), lines=dict(Counter(map(tag_of, kept))))
    return Recording(recording.header, [*kept, end])
