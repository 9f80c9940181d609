"""The window that lets transport messages arrive out of order, but only once (whitepaper 5.4.6)."""

WINDOW = 8192


class ReplayWindow:
    """A ring of the counters seen. Two counters share a slot only when the older has left the window."""

    __slots__ = ("_highest", "_seen")

    def __init__(self) -> None:
        self._highest = -1
        self._seen = [-1] * WINDOW

    def admit(self, counter: int) -> bool:
        """Whether the counter is fresh. Ask only once its message has proved authentic."""
        slot = counter % WINDOW
        if counter > self._highest:
            self._highest = counter
        elif counter <= self._highest - WINDOW or self._seen[slot] == counter:
            return False
        self._seen[slot] = counter
        return True
