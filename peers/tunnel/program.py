"""The program's process, and those that it leaves behind."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from vpnlab.peers.linux.namespaces import call_libc, enter_user_namespace
from vpnlab.peers.tunnel import exits

_PR_SET_CHILD_SUBREAPER = 36


class KernelProgram:
    """It shares the client's network, which has only loopback, from a user namespace one level down.

    From there it has no right to change that network, to enter a tunnel's, or to trace the client.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        spare: Collection[int],
        prepare: Callable[[], None],
    ) -> None:
        """`spare` are the client's own children. `prepare` runs in the new process."""

        def seal() -> None:
            prepare()
            enter_user_namespace(as_root=False)

        self._spare = spare
        self._exited = asyncio.Event()
        # Orphans become the client's children, so that it can end them.
        call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._process = subprocess.Popen(command, env={**os.environ, **variables}, preexec_fn=seal)

    async def wait(self) -> int:
        await self._exited.wait()
        code = self._process.wait()
        return code if code >= 0 else exits.SIGNALLED - code

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            os.kill(self._process.pid, number)

    def close(self) -> None:
        # Each round makes orphans of the next generation.
        while children := self._children():
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                self._note(*os.waitpid(pid, 0))

    def _children(self) -> list[int]:
        children = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                children.append(pid)
        return [pid for pid in children if pid not in self._spare]

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._note(*ended)

    def _note(self, pid: int, status: int) -> None:
        if pid == self._process.pid and self._process.returncode is None:
            self._process.returncode = os.waitstatus_to_exitcode(status)
            self._exited.set()
