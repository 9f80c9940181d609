"""Starts the lab's own Python programs by a fork alone, because their imports cost more than their work.

A process that has called `preload` passes the modules on to its descendants. When one of those starts such a module
with `popen`, the child does not call exec. It gives itself the command line, name, environment, descriptors and signal
handlers that exec would have left, and runs the module. Wherever that could differ from exec, it calls exec after all.

The child keeps a copy of its parent's memory. So a process that holds the lab's keys may not start one on the device.
"""

import contextvars
import ctypes
import gc
import os
import runpy
import signal
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from vpnlab.peers.linux.namespaces import call_libc

# -P keeps the modules in the user's folder from hiding ours.
_RUN_MODULE = (sys.executable, "-P", "-m")
_READ_AT_START = (b"PYTHON", b"LD_", b"LC_", b"LANG", b"TZ", b"MALLOC_", b"GLIBC_", b"OPENSSL_", b"CRYPTOGRAPHY_")
"""Variables with these prefixes take effect only in a new process."""
_PR_SET_NAME, _PR_SET_MM, _PR_SET_MM_MAP = 15, 35, 14
_SAME_EXECUTABLE = 0xFFFFFFFF
_SIGNALS = tuple(signal.valid_signals())
_sbrk = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))

_preloaded: set[str] = set()


def module_command(module: str) -> tuple[str, ...]:
    return (*_RUN_MODULE, module)


def preload(module: str) -> None:
    """Import all that a program imports, without running it. Its work must stand under `if __name__ == "__main__"`."""
    if module not in _preloaded:
        runpy.run_module(module)
        _preloaded.add(module)


def popen(
    command: Sequence[str] | Sequence[bytes],
    env: Mapping[bytes, bytes],
    prepare: Callable[[], None] | None = None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Act as `subprocess.Popen` with `prepare` as its `preexec_fn`, but skip exec for a preloaded module."""
    words = [os.fsdecode(word) for word in command]
    is_preloaded = any(tuple(words[: len(start)]) == start for start in map(module_command, _preloaded))
    if not is_preloaded or _start_variables(env) != _start_variables(os.environb):
        return subprocess.Popen(command, env=env, preexec_fn=prepare, **options)

    def run_in_place() -> None:
        if prepare:
            prepare()
        if os.geteuid() != 0:  # Other users need exec, because it drops their capabilities.
            return
        with suppress(OSError), _shown_in_proc([os.fsencode(word) for word in words], env):
            _run(words, env)

    return subprocess.Popen(command, env=env, preexec_fn=run_in_place, **options)


def _start_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


@contextmanager
def _shown_in_proc(command: Sequence[bytes], env: Mapping[bytes, bytes]) -> Iterator[None]:
    """Set this process's name, command line and environment in /proc. The memory for them lasts as long as the block.

    It raises OSError on a kernel that was built without CONFIG_CHECKPOINT_RESTORE.
    """
    arguments = b"".join(word + b"\0" for word in command)
    variables = b"".join(b"%b=%b\0" % pair for pair in env.items())
    buffer = ctypes.create_string_buffer(arguments + variables)
    first = ctypes.addressof(buffer)
    middle = first + len(arguments)
    with open("/proc/self/stat", "rb", buffering=0) as file:
        stat = dict(enumerate(file.read(4096).rpartition(b") ")[2].split(), 3))  # numbered as in proc_pid_stat(5)
    code_data_and_heap, stack = [int(stat[number]) for number in (26, 27, 45, 46, 47)], int(stat[28])
    heap_end = None
    while heap_end != (heap_end := _sbrk(0)):  # prctl also sets the heap's end, so repeat it if the heap has moved.
        addresses = *code_data_and_heap, heap_end, stack, first, middle, middle, middle + len(variables)
        layout = struct.pack("=11Q12xI", *addresses, _SAME_EXECUTABLE)
        call_libc("prctl", _PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, *map(ctypes.c_ulong, (len(layout), 0)))
    call_libc("prctl", _PR_SET_NAME, os.path.basename(command[0]), 0, 0, 0)
    yield


def _run(command: list[str], env: Mapping[bytes, bytes]) -> NoReturn:
    """Run the module and exit. The parent's objects are never collected, so none of them closes a descriptor."""
    code = 1
    try:
        gc.freeze()
        gc.enable()  # `subprocess` has switched it off for the fork
        _reset_signals()
        for name in os.environb.keys() - env.keys():
            del os.environb[name]
        os.environb.update(env)
        module, *arguments = command[len(_RUN_MODULE) :]
        sys.orig_argv, sys.argv = command, ["-m", *arguments]
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2}:  # This lets `Popen` return in the parent.
            with suppress(OSError):  # The descriptor that listed the folder is closed already.
                os.close(fd)
        code = contextvars.Context().run(_exit_code_of, module)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # A new Python does the rest as it starts.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_code_of(module: str) -> int:
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        if isinstance(ended.code, int | None):
            return (ended.code or 0) & 0xFF
        print(ended.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return 1
    return 0
