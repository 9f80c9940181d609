"""The agent is PID 1 of the device. It starts commands there, reaps orphans, and reports exit codes.

The device is a nested user namespace: its root owns the device's network, but cannot undo the read-only mounts.
"""

import os
import re
import select
import signal
import site
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from vpnlab.base.exits import describe_crash
from vpnlab.base.programs import search_path
from vpnlab.faults.device.controls import Role, User
from vpnlab.peers.linux import namespaces, warm_start
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.worlds.kernel.device.image import finish_on_device, share_sys
from vpnlab.worlds.kernel.device.mounts import SCRATCH, build_device_files, mount_sys, read_or_empty
from vpnlab.worlds.kernel.device.processes import PARENT_NAMES
from vpnlab.worlds.kernel.process.ids import share_ids

DETACHED = 0
"""The id under which the agent reports the end of a process that the client detached. No command has this id."""

_MESSAGE_BYTES = 4 * 1024 * 1024
_NOT_FOUND, _CANNOT_RUN = 127, 126
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


class _Spawn(msgspec.Struct):
    id: int
    command: list[bytes]
    environment: dict[bytes, bytes]
    parent_name: str | None
    user: User | None
    beside_clients: bool
    warm: bool
    output: str | None


class Agent:
    """Starts the agent and talks to it."""

    def __init__(self) -> None:
        """Fork before the lab has read its job, so that neither the agent nor what it forks has a key in its memory."""
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.log_fd, log = os.pipe()
        self._helper = os.fork()
        if self._helper == 0:
            _become_agent(theirs, log)
        theirs.close()
        os.close(log)

    def make_device(self, *, separate_program: bool, own_client: bool) -> None:
        """Make the device's namespaces, which get a copy of the lab's mounts as they are now.

        With `separate_program`, the program gets a network namespace of its own, as it does if a server is tested.
        That namespace belongs to the device's user namespace, so the program has no more power there than otherwise.
        `own_client` says that the client is one of the lab's own. Only such a client is forked without exec.
        """
        self._separate_program, self._own_client, helper = separate_program, own_client, self._helper
        self.channel.send(msgspec.json.encode(separate_program))
        self._await("user")
        share_ids(helper)
        self.channel.send(b"go on")
        self.network = self.program_network = self._await_network(helper)
        if separate_program:
            self.channel.send(b"go on")
            self.network = self._await_network(helper)
        with self.network.entered():
            mount_sys()
        share_sys()
        self.channel.send(b"go on")
        os.waitpid(helper, 0)
        self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MESSAGE_BYTES)
        greetings = [self.channel.recv(1000).decode() for _ in range(2)]
        if errors := [text for text in greetings if text != "ready" and not text.isdigit()]:
            raise _error(errors[0])
        self.pid = int(min(greetings))

    def _await(self, word: str) -> None:
        if (reply := self.channel.recv(1000).decode()) != word:
            raise _error(reply)

    def _await_network(self, helper: int) -> NetworkNamespace:
        self._await("network")
        return NetworkNamespace(os.open(f"/proc/{helper}/ns/net", os.O_RDONLY))

    def families_bound_to(self, port: int) -> set[int]:
        """Return the address families in which a UDP socket on the device has this port."""
        tables = {socket.AF_INET: "udp", socket.AF_INET6: "udp6"}
        bound = re.compile(rf"(?m)^ *\d+: [0-9A-F]+:{port:04X} ")
        return {
            family for family, name in tables.items() if bound.search(read_or_empty(f"/proc/{self.pid}/net/{name}"))
        }

    def spawn(
        self,
        id: int,
        role: Role,
        command: Sequence[str],
        environment: Mapping[str, str],
        user: User | None,
        output: str | None,
    ) -> None:
        variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        beside_clients = self._separate_program and role == "program"
        warm = self._own_client or role != "client"
        spawn = _Spawn(
            id, list(map(os.fsencode, command)), variables, PARENT_NAMES.get(role), user, beside_clients, warm, output
        )
        self.channel.send(msgspec.json.encode(spawn))

    def read_exits(self) -> Iterator[tuple[int, int, int]]:
        """Yield each end that the agent has reported by now: the command's id, its process id and its exit code."""
        with suppress(BlockingIOError):
            while (message := self.channel.recv(1000, socket.MSG_DONTWAIT)).startswith(b"["):
                yield msgspec.json.decode(message, type=tuple[int, int, int])
            cause = message.decode(errors="replace").partition(" ")[2] or "it was killed"
            raise RuntimeError(f"the device's first process ended: {cause}")


def _error(reply: str) -> OSError:
    number, _, text = reply.partition(" ")
    return OSError(int(number or 0), text or "the device's first process was killed")


def _enter_namespaces(channel: socket.socket, separate_program: bool) -> NetworkNamespace:
    """Enter the device's namespaces one at a time, and wait for the lab to do its part after each.

    Return the program's network namespace.

    The lab maps the user ids before the network namespace is made, or that namespace's files in /proc would have no
    owner. It mounts /sys before the mount namespace is made, so that the device cannot unmount it.
    `ip netns exec` then asks for a read-only /sys. Otherwise it would ask for a writable one, which the kernel refuses.
    """

    def enter(namespace: int, word: bytes) -> None:
        namespaces.call_libc("unshare", namespace)
        channel.send(word)
        channel.recv(1000)

    enter(namespaces.NEW_USER, b"user")
    enter(namespaces.NEW_NET, b"network")
    program_network = NetworkNamespace.current()
    if separate_program:
        enter(namespaces.NEW_NET, b"network")
    namespaces.call_libc("unshare", namespaces.NEW_MOUNT | namespaces.NEW_PID)
    return program_network


def _become_agent(channel: socket.socket, log: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.closerange(3, channel.fileno())
        os.closerange(channel.fileno() + 1, 4096)
        separate_program = msgspec.json.decode(channel.recv(1000), type=bool)
        program_network = _enter_namespaces(channel, separate_program)
        if pid := os.fork():
            channel.send(str(pid).encode())
        else:
            build_device_files()
            finish_on_device()
            _set_environment()
            channel.send(b"ready")
            _serve(channel, program_network)
    except OSError as error:
        channel.send(f"{error.errno or 0} {error.strerror}".encode())
    except BaseException as error:
        channel.send(f"0 {describe_crash(error)}".encode(errors="replace"))
    finally:
        os._exit(0)


def _set_environment() -> None:
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("XDG_", "DBUS_")):
            del os.environ[name]
    os.environ.update(
        PATH=f"{SCRATCH / 'bin'}:{search_path()}",
        PYTHONUSERBASE=site.getuserbase(),  # `pip install --user` still works under another HOME
        HOME=str(SCRATCH / "home"),
        TMPDIR=str(SCRATCH / "tmp"),
        VPNLAB_WORLD="1",
    )


def _serve(channel: socket.socket, program_network: NetworkNamespace) -> None:
    wake, woken = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # PID 1 gets no signal that it does not handle, and its children must not inherit an ignored one, as under nohup.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(woken, warn_on_full_buffer=False)
    commands = _Commands(channel)
    while True:
        readable, _, _ = select.select([channel.fileno(), wake], [], [])
        if wake in readable:
            os.read(wake, 4096)
            commands.reap(os.WNOHANG)
        if channel.fileno() in readable:
            if not (message := channel.recv(_MESSAGE_BYTES)):
                return
            spawn = msgspec.json.decode(message, type=_Spawn)
            if spawn.beside_clients:
                with program_network.entered():
                    commands.start(spawn)
            elif not spawn.parent_name:
                commands.start(spawn)
            elif _fork_parent(spawn.parent_name):
                commands = _Commands(channel)
                commands.start(spawn)
                commands.reap(0)
                return


def _fork_parent(name: str) -> bool:
    """Fork a process that adopts orphans, and return True in that child.

    The child has the process name `name` from its first moment, so it is never mistaken for the client.
    """
    namespaces.call_libc("prctl", _PR_SET_NAME, name.encode(), 0, 0, 0)
    if os.fork():
        namespaces.call_libc("prctl", _PR_SET_NAME, b"vpnlab-agent", 0, 0, 0)
        return False
    signal.set_wakeup_fd(-1)
    namespaces.call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return True


class _Commands:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}

    def start(self, spawn: _Spawn) -> None:
        popen = warm_start.popen if spawn.warm else subprocess.Popen
        output = 2
        try:
            if spawn.output:
                output = os.open(spawn.output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            process = popen(
                spawn.command,
                env=os.environb | spawn.environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
                user=spawn.user.uid if spawn.user else None,
                group=spawn.user.gid if spawn.user else None,
                extra_groups=() if spawn.user else None,
            )
            self._running[process.pid] = spawn.id, process
        except OSError as error:
            os.write(output, b"vpnlab: cannot run %b: %b\n" % (spawn.command[0], str(error.strerror).encode()))
            self._report(spawn.id, 0, _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
        finally:
            if output != 2:
                os.close(output)

    def reap(self, flags: int) -> None:
        """Report the children that have ended. Without WNOHANG, wait until all of them have."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | flags):
                pid, code = ended.si_pid, ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                if pid in self._running:
                    id, process = self._running.pop(pid)
                    process.returncode = code  # Without this, `subprocess` would go on waiting for that process id.
                    self._report(id, pid, code)
                elif os.getpid() == 1:  # The orphans of other roles go to a parent of their own.
                    self._report(DETACHED, pid, code)
                os.waitpid(pid, 0)  # Only now, so that the lab has the report of any child that it finds gone.

    def _report(self, id: int, pid: int, code: int) -> None:
        self._channel.send(msgspec.json.encode((id, pid, code)))
