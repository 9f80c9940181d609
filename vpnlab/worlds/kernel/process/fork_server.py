"""The fork server imports everything once, and then forks a world for each channel that its caller sends.

Imports cost more than worlds do. It keeps to one thread, because a process with two cannot enter a user namespace.
"""

import gc
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import BinaryIO

from vpnlab.base.exits import describe_code
from vpnlab.peers.linux import namespaces as ns
from vpnlab.peers.linux import warm_start
from vpnlab.recording.frames import memory_file
from vpnlab.worlds.kernel.device.agent import Agent
from vpnlab.worlds.kernel.process import ids
from vpnlab.worlds.kernel.process.lab_process import LabProcess, record_death
from vpnlab.worlds.kernel.process.shared_results import SharedResults
from vpnlab.worlds.kernel.process.warm_up import warm_up

_WORLD = ns.NEW_NET | ns.NEW_MOUNT | ns.NEW_PID | ns.NEW_UTS | ns.NEW_IPC


def serve(control: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    warm_up()
    more_ids = ids.find_more_ids()
    with memory_file() as results:
        while True:
            needed, fds, _, _ = socket.recv_fds(control, 1000, 2)
            if not fds:
                return
            warm_start.preload(needed.decode())
            gc.freeze()  # so that no collection in a child copies the shared pages
            gc.enable()
            with (
                socket.socket(fileno=fds[0]) as channel,
                open(fds[1], "wb", buffering=0) if fds[1:] else nullcontext() as spool,
            ):
                _fork(lambda: _keep(control, channel, spool, more_ids, SharedResults(results)))


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        with suppress(ConnectionError):  # the caller has gone
            work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


def _keep(
    control: socket.socket,
    channel: socket.socket,
    spool: BinaryIO | None,
    more_ids: ids.MoreIds | None,
    shared: SharedResults,
) -> None:
    """Act as the keeper: start the lab in fresh namespaces, and kill it if the caller goes away first."""
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    origin, callers_network = time.monotonic(), os.stat("/proc/self/ns/net").st_ino
    begin = partial(LabProcess, channel, spool, shared, origin)  # It reads the job, and writes the header.

    def run() -> None:
        ns.die_with_parent()
        os.setsid()  # Linux shares CPU out by session, so labs in one session would together get as much as one client.
        try:
            agent = Agent()
        except OSError as error:
            begin().cannot_build(error)
            return
        lab = begin()
        os.write(lab_lives, b"begun")
        lab.run(agent, callers_network)

    try:
        ids.enter_user_namespace(_WORLD, more_ids)
        socket.sethostname("device")  # The C library would take a domain in the host's name as a search domain.
        lab_ended, lab_lives = os.pipe()  # the pipe hangs up when the lab, which holds the other end, is gone
        poll = select.poll()
        pid = _fork(run)
    except Exception as error:
        begin().cannot_build(error)
        return
    os.close(lab_lives)
    poll.register(lab_ended, select.POLLHUP)
    poll.register(channel, select.POLLRDHUP)
    caller_left = channel.fileno() in dict(poll.poll())
    os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not code or caller_left:
        return
    if os.read(lab_ended, 1):
        record_death(channel, origin, code)
    else:  # There is no recording yet, so the caller shows what was printed.
        print(f"The lab's process ended with {describe_code(code)}.", file=sys.stderr)
