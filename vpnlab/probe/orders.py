"""What the caller and an interactive lab say to each other beside the steps. None of it is recorded."""

from typing import Literal

from msgspec import Struct

MAX_OUTPUT_BYTES = 16 * 1024 * 1024
"""Of one program, on both of its streams."""
MAX_ORDER_BYTES = 1024 * 1024
"""A program's command, variables and input."""

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class _Order(Struct, frozen=True, kw_only=True, tag_field="order"):
    id: int


class Start(_Order, frozen=True, kw_only=True):
    command: list[bytes]
    variables: dict[bytes, bytes]
    input: bytes = b""
    terminal: str | None = None
    """The path of a pty, which takes the place of all three streams."""


class Signal(_Order, frozen=True, kw_only=True):
    number: int


class _Reply(Struct, frozen=True, kw_only=True, tag_field="reply"):
    pass


class StepDone(_Reply, frozen=True, kw_only=True):
    """One for each of the caller's steps, in their order."""

    problem: str | None


class Started(_Reply, frozen=True, kw_only=True):
    id: int


class Output(_Reply, frozen=True, kw_only=True):
    id: int
    stream: Stream
    data: bytes


class Ended(_Reply, frozen=True, kw_only=True):
    id: int
    code: int | None = None
    """Negative for a signal."""
    problem: str | None = None
    """Why there is no code, or why the output is not whole."""


Order = Start | Signal
Reply = StepDone | Started | Output | Ended
REPLY_PREFIX = b'{"reply":'
