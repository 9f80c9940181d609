"""Runs a command in the client's image: `python enter_image.py ROOT FOLDER UID:GID:GROUPS HOW COMMAND...`.

The command takes this process's place, so the lab sees it as it sees a program of the host. Its environment is made of
the variables that have the prefix below, which keeps them from acting on this Python.

That is so if HOW is `plain`. With `start`, the command is the first process of a PID namespace instead, and this
process waits for it. With `stop` or `status`, it joins that process, as under `docker exec`. Once the first process has
ended there is nothing to join, and the command is not run: the process ids that it knows would name other processes.

It runs by its path, and imports little, to start quickly.
"""

import os
import signal
import stat
import sys
from typing import NoReturn

PREFIX = "VPNLAB_IMAGE_"
PLAIN = "plain"

_NOT_FOUND, _CANNOT_RUN, _KILLED = 127, 126, 128 + signal.SIGKILL
_WHEN_ENDED = {"stop": 0, "status": 125}
"""The exit codes for when the first process has ended. The second is the runner's `IMAGE_ENDED`."""
_FIRST_PROCESS = "/run/vpnlab-pid-1"
"""Holds the first process's id on the device."""


def _run_in_child() -> int | None:
    """Return None in a child. In the parent, return the child's exit code as a shell would."""
    if not (child := os.fork()):
        return None
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)  # The lab signals the child itself.
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


def _become_pid_1(root: str) -> None:
    """Return in a child that is PID 1 and has a /proc of its own. The parent ends as that child does."""
    from vpnlab.peers.linux import namespaces
    from vpnlab.worlds.kernel.device.mounts import build_device_files

    namespaces.call_libc("unshare", namespaces.NEW_PID)
    if (code := _run_in_child()) is not None:
        os._exit(code)
    with open(_FIRST_PROCESS, "w") as file:
        own_id = os.readlink("/proc/self")
        namespaces.call_libc("unshare", namespaces.NEW_MOUNT)
        os.chroot(root)
        build_device_files()
        file.write(own_id)


def _join_pid_1(root: str, code_when_ended: int) -> None:
    """Return in a child that has the first process's PID and mount namespaces. The parent ends as that child does."""
    from vpnlab.peers.linux import namespaces

    def join() -> bool:
        try:
            with open(_FIRST_PROCESS) as file:
                if namespaces.process_ids(pid := int(file.read()))[1:] != [1]:
                    return False  # It has ended, and another process may have got its id.
            # Both are opened first, because the second call changes what a path means.
            for fd in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in ("pid", "mnt")]:
                namespaces.call_libc("setns", fd, 0)
        except (FileNotFoundError, ProcessLookupError, ValueError):
            return False
        return True

    if join():
        # When the first process ends, the kernel kills all the others, and refuses new ones.
        try:
            code = _run_in_child()
        except OSError:
            code = _KILLED
        if code is None:
            os.chroot(root)
            return
        if code != _KILLED or join():
            os._exit(code)
    os.write(2, b"vpnlab: the image's PID 1 has ended\n")
    os._exit(code_when_ended)


def main(root: str, folder: str, account: str, how: str, *command: str) -> NoReturn:
    variables = {name.removeprefix(PREFIX): value for name, value in os.environ.items() if name.startswith(PREFIX)}
    uid, gid, *groups = map(int, account.split(":"))
    os.get_exec_path(variables)  # It imports a module at its first call, which it could not do in the image.
    try:
        if how == PLAIN:
            os.chroot(root)
        elif how == "start":
            _become_pid_1(root)
        else:
            _join_pid_1(root, _WHEN_ENDED[how])
        os.chdir(folder)
        if uid or gid:
            for fd in (1, 2):  # As in a container, the user can then open /dev/stdout and /dev/stderr.
                if stat.S_ISFIFO(os.fstat(fd).st_mode):
                    os.fchown(fd, uid, -1)
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, variables)
    except OSError as error:
        os.write(2, os.fsencode(f"vpnlab: cannot run {command[0]} in the image: {error.strerror}\n"))
        os._exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)


if __name__ == "__main__":
    main(*sys.argv[1:])
