"""A user's program on the device."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from vpnlab.api.errors import LabError
from vpnlab.api.options import StrPath
from vpnlab.api.session import ProgramState, Session
from vpnlab.base.errors import InputError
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
        return b"".join(piece.data for piece in self._state.output if piece.stream == stream).decode(errors="replace")


def launch(
    session: Session,
    command: Sequence[StrPath],
    variables: Mapping[str, str],
    input: str | bytes = b"",
    terminal: str | None = None,
) -> ProgramState:
    """Returns once it runs. One that cannot be run is an error, so that it never looks like a failed request."""
    if isinstance(command, str | bytes) or not command:
        raise InputError('A command is a list of arguments, such as ["curl", lab.url].')
    words = list(map(os.fsencode, command))
    pairs = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    data = input.encode() if isinstance(input, str) else input
    texts = [*words, *pairs, *pairs.values()]
    if any(b"\0" in text for text in texts) or any(not name or b"=" in name for name in pairs):
        raise InputError("A command and its variables cannot hold NUL, nor a variable's name be empty or hold `=`.")
    if sum(len(text) + 8 for text in texts) + len(data) > orders.MAX_ORDER_BYTES:
        raise InputError(f"A command with its input is over the limit of {orders.MAX_ORDER_BYTES >> 20} MiB.")
    state = session.launch(orders.Start(id=0, command=words, variables=pairs, input=data, terminal=terminal))
    session.wait(lambda: state.started or state.end)
    if state.end and not state.started:
        raise LabError(f"{os.fsdecode(words[0])!r:.200}: {state.end.problem}.")
    return state
