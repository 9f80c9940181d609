"""Reads the exit code of another process's child, on a kernel that forgets it once the parent has it.

The kernel tells a tracer of a process's end before it tells the parent. So a thread traces the process's first thread,
and does nothing but pass its signals on. That delays each signal a little, so it is used only where nothing else tells.
"""

import ctypes
import os
import signal
import threading
from contextlib import suppress

from vpnlab.base.exits import CRASH_CODES
from vpnlab.peers.linux.files import read_start
from vpnlab.peers.linux.namespaces import call_libc, process_ids

_CONT, _DETACH, _SEIZE, _LISTEN = 7, 17, 0x4206, 0x4208
_SANITIZER_BYTES = 2**41
"""A sanitizer reserves more address space than this. Its search for leaks traces the process, and must be able to."""


class Tracer:
    """Traces a process from now until its end, if the kernel allows that."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._code: int | None = None
        self._tried = threading.Event()
        self._thread = threading.Thread(target=self._trace, daemon=True)
        self._thread.start()
        self._tried.wait()

    def code(self) -> int | None:
        """Return the exit code of the process, which must have ended, or None if it was not traced to its end."""
        self._thread.join()
        return self._code

    def _trace(self) -> None:
        try:
            if int(read_start(f"/proc/{self._pid}/statm").split()[0]) * os.sysconf("SC_PAGE_SIZE") > _SANITIZER_BYTES:
                return
            is_init = process_ids(self._pid)[-1] == 1
            self._ask(_SEIZE)
        except (OSError, IndexError):
            return
        finally:
            self._tried.set()
        with suppress(ChildProcessError):  # another of its threads has called exec
            while os.WIFSTOPPED(status := os.waitpid(self._pid, 0)[1]):
                number, is_event = os.WSTOPSIG(status), status >> 16
                with suppress(ProcessLookupError):  # it has just been killed
                    if is_event:  # it is suspended, or woken
                        self._ask(_CONT if number == signal.SIGTRAP else _LISTEN)
                    else:  # The kernel lets no traced PID 1 die of a crash.
                        self._ask(_DETACH if is_init and -number in CRASH_CODES else _CONT, number)
            self._code = os.waitstatus_to_exitcode(status)

    def _ask(self, request: int, number: int = 0) -> None:
        call_libc("ptrace", request, self._pid, None, ctypes.c_long(number))
