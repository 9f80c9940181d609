"""Defines the exit codes of the `vpnlab` command, and describes how other processes ended."""

import os
import signal
import traceback

PASSED, FAILED, BAD_INPUT, CANNOT_TELL, INTERRUPTED = 0, 1, 2, 3, 130

_CRASH_SIGNALS = "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGSYS"
CRASH_CODES = {code for name in _CRASH_SIGNALS for code in (-signal.Signals[name], 128 + signal.Signals[name])}
"""The exit codes of a crash, both as the kernel reports them and as a shell passes them on."""


def describe_code(code: int) -> str:
    return f"code {code}" if code >= 0 else f"signal {-code}"


def describe_crash(error: BaseException) -> str:
    """Describe an exception and where it was raised, on one line."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    where = ", ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {error} ({where})"
