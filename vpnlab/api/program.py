"""A user's program on the device."""

import signal
import subprocess

from vpnlab.api.errors import LabError
from vpnlab.interactive.session import ProgramState, Session
from vpnlab.probe import orders

DEFAULT_TIMEOUT_S = 60.0


class Program:
    """Made by `Lab.spawn`. It is killed with the lab, if it has not ended by then."""

    def __init__(self, session: Session, state: ProgramState, args: list[str]) -> None:
        self._session = session
        self._state = state
        self.args = args

    @property
    def stdout(self) -> str:
        """So far."""
        return self._text("stdout")

    @property
    def stderr(self) -> str:
        return self._text("stderr")

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> subprocess.CompletedProcess[str]:
        """Raises subprocess.TimeoutExpired, and leaves the program running."""
        self._session.wait(lambda: self._state.end, timeout)
        if (end := self._state.end) is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0, self.stdout, self.stderr)
        if end.problem or end.code is None:
            raise LabError(f"{self.args[0]!r:.200}: {end.problem}.")
        return subprocess.CompletedProcess(self.args, end.code, self.stdout, self.stderr)

    def wait_for_output(self, text: str, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Until `text` is in its standard output or error."""
        state, wanted, read = self._state, text.encode(), 0
        tails = dict.fromkeys(orders.STREAMS, b"")

        def printed() -> bool:
            nonlocal read
            while read < len(state.output):
                piece = state.output[read]
                if wanted in (data := tails[piece.stream] + piece.data):
                    return True
                tails[piece.stream], read = data[-len(wanted) :], read + 1
            return False

        if not self._session.wait(lambda: printed() or state.end, timeout):
            raise subprocess.TimeoutExpired(self.args, timeout or 0, self.stdout, self.stderr)
        if not printed():
            raise LabError(f"{self.args[0]!r:.200} ended without printing {text!r:.200}: {self.stderr[-500:]!r}")

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signal its process group."""
        self._session.signal(self._state, signal.Signals(number).value)

    def _text(self, stream: orders.Stream) -> str:
        return self._state.printed(stream).decode(errors="replace")
