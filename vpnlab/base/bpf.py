"""Asks the kernel for the BPF programs that neither `tc` nor `ip` shows, and that may change a packet's way.

Those are the programs on a link's tcx or netkit hooks, and the cgroup programs that can give a socket another link,
mark or address. Cgroup programs count once they are loaded, because a walk of the cgroups would miss those that are not
mounted here.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)
_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "loongarch64": 280, "ppc64le": 361, "s390x": 351}
_SYSCALLS_OF_32_BITS = {"x86_64": 357, "i386": 357, "i586": 357, "i686": 357, "aarch64": 386, "arm": 386}
_NEXT_ID, _OPEN_BY_ID, _GET_INFO, _QUERY = 11, 13, 15, 16
_ATTRIBUTE_BYTES = 128
"""The kernel writes its answers into the request, whatever size that claims to have."""
_LINK_HOOKS = {46: "tcx ingress", 47: "tcx egress", 54: "netkit", 55: "netkit peer"}
_NO_SUCH_HOOK = (errno.EINVAL, errno.ENXIO, errno.ENODEV, errno.ENOENT)
"""The kernel is too old for the hook, or the link is of another kind, or is gone."""
_STEERING_TYPES = {9: "cgroup_sock", 13: "sock_ops", 18: "cgroup_sock_addr", 25: "cgroup_sockopt"}
_ONLY_REFUSE = ("sd_bind4", "sd_bind6")
"""systemd's programs for SocketBindDeny."""
_INFO = struct.Struct("I60x16s")
_ONLY_ON_THE_HOST = "/proc/sys/net/core/netdev_max_backlog"
"""Only the machine's first network namespace has this setting."""


def diverting_programs() -> list[str]:
    """Name each program, or raise OSError. A container may not ask, and cannot load one either, so it has none."""
    try:
        return [*_on_links(), *_for_cgroups()]
    except OSError as error:
        is_contained = isinstance(error, PermissionError) and not os.path.exists(_ONLY_ON_THE_HOST)
        if is_contained or error.errno == errno.ENOSYS:
            return []
        raise


def _on_links() -> Iterator[str]:
    for index, link in socket.if_nameindex():
        for hook, name in _LINK_HOOKS.items():
            try:
                (count,) = struct.unpack_from("24xI", _bpf(_QUERY, struct.pack("II", index, hook))[1])
            except OSError as error:
                # Only the primary end of a netkit pair may be asked.
                if error.errno in _NO_SUCH_HOOK or (error.errno == errno.EACCES and name.startswith("netkit")):
                    continue
                raise
            if count:
                yield f"BPF program on {link} ({name})"


def _for_cgroups() -> Iterator[str]:
    for kind, name in _loaded():
        if kind in _STEERING_TYPES and name not in _ONLY_REFUSE:
            yield f"BPF program for a cgroup ({_STEERING_TYPES[kind]} {name or 'without a name'})"


def _loaded() -> Iterator[tuple[int, str]]:
    """Yield the type and the name of each program in the kernel."""
    number = 0
    while True:
        try:
            (number,) = struct.unpack_from("4xI", _bpf(_NEXT_ID, struct.pack("I", number))[1])
        except FileNotFoundError:
            return
        with suppress(FileNotFoundError):  # it was unloaded meanwhile
            yield _described(number)


def _described(number: int) -> tuple[int, str]:
    info, descriptor = ctypes.create_string_buffer(_INFO.size), _bpf(_OPEN_BY_ID, struct.pack("I", number))[0]
    try:
        _bpf(_GET_INFO, struct.pack("IIQ", descriptor, _INFO.size, ctypes.addressof(info)))
    finally:
        os.close(descriptor)
    kind, name = _INFO.unpack(info.raw)
    return kind, name.partition(b"\0")[0].decode(errors="replace")


def _bpf(command: int, request: bytes) -> tuple[int, bytes]:
    """Return the call's result, and the request as the kernel has filled it in."""
    machine = "arm" if platform.machine().startswith("arm") else platform.machine()
    if not (number := (_SYSCALLS if sys.maxsize > 2**32 else _SYSCALLS_OF_32_BITS).get(machine)):
        raise OSError(errno.EOPNOTSUPP, f"the number of the call `bpf` is not known for {machine}")
    buffer = ctypes.create_string_buffer(request, _ATTRIBUTE_BYTES)
    result = _libc.syscall(ctypes.c_long(number), ctypes.c_long(command), buffer, ctypes.c_long(len(buffer)))
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result, buffer.raw
