"""Create and enter namespaces. This calls libc directly, because `os.unshare` and `os.setns` need Python 3.12."""

import ctypes
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

NEW_MOUNT = 0x00020000
NEW_UTS = 0x04000000
NEW_IPC = 0x08000000
NEW_USER = 0x10000000
NEW_PID = 0x20000000
NEW_NET = 0x40000000

_PR_SET_PDEATHSIG = 1
_OWN_NETWORK = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


class NoSuchUser(RuntimeError):
    """The user or the group has no id in this user namespace."""


def call_libc(name: str, *arguments: object) -> int:
    """Call a function of libc, and raise OSError if it fails. Some builds of Python lack newer calls in `os`."""
    if (result := getattr(_libc, name)(*arguments)) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return int(result)


def enter_user_namespace(others: int = 0, *, as_root: bool = True) -> None:
    """Enter a new user namespace, and new namespaces for the flags in `others`. The process must have one thread."""
    uid, gid = os.geteuid(), os.getegid()
    call_libc("unshare", NEW_USER | others)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{0 if as_root else uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{0 if as_root else gid} {gid} 1")


def process_ids(pid: int) -> list[int]:
    """Return a process's id in each PID namespace, from that of /proc to its own. One that has ended has none."""
    with suppress(OSError):
        return list(
            map(int, Path(f"/proc/{pid}/status").read_bytes().partition(b"\nNSpid:")[2].split(b"\n")[0].split())
        )
    return []


def die_with_parent() -> None:
    call_libc("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


@contextmanager
def owned_by(user: tuple[int, int] | None) -> Iterator[None]:
    """Sockets that this thread makes in the block belong to that user and group, for firewalls and policy rules."""
    if user is None:
        yield
        return
    before = _libc.setfsuid(user[0]), _libc.setfsgid(user[1])
    try:
        # These calls change only the ids for files, so root keeps its powers. Each returns the old id, never an error.
        if (_libc.setfsuid(-1), _libc.setfsgid(-1)) != user:
            raise NoSuchUser(f"cannot act as user {user[0]} with group {user[1]}")
        yield
    finally:
        _libc.setfsuid(before[0])
        _libc.setfsgid(before[1])


class NetworkNamespace:
    """This handle keeps a network namespace alive. Sockets and TUNs stay in the namespace where they were made."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def current(cls) -> Self:
        return cls(os.open(_OWN_NETWORK, os.O_RDONLY))

    @classmethod
    def create(cls) -> Self:
        """Create a namespace. The thread returns to its own afterwards, so it needs the right to enter that one."""
        with _returning():
            call_libc("unshare", NEW_NET)
            return cls.current()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run the block inside the namespace. Never await in the block, or other tasks would run there too."""
        with _returning():
            call_libc("setns", self.fd, NEW_NET)
            yield

    def socket(self, family: int, kind: int, protocol: int = 0, user: tuple[int, int] | None = None) -> socket.socket:
        with self.entered(), owned_by(user):
            return socket.socket(family, kind, protocol)

    def close(self) -> None:
        os.close(self.fd)


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_OWN_NETWORK, os.O_RDONLY)
    try:
        yield
    finally:
        call_libc("setns", home, NEW_NET)
        os.close(home)
