"""wg-quick and a second daemon under a supervisor, for use only inside a world: shapes.py CONFIG SHAPE WHEN HOW.

SHAPE is `detached` or `foreground`. In the foreground, both daemons are the supervisor's children.
That daemon ends `before` the stop, when the device wakes from sleep, or `during` it. HOW is its exit code, or minus
the number of a signal.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time

PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
config, shape, when, how = *sys.argv[1:4], int(sys.argv[4])


def end(*_):
    if how < 0:
        os.kill(os.getpid(), -how)
    os._exit(how)


def stop(*_):
    time.sleep(0.3)
    sys.exit(subprocess.call(["wg-quick", "down", config]))


ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, int(shape == "foreground"), 0, 0, 0)
subprocess.run(["wg-quick", "up", config], check=True)
control = socket.create_server(("127.0.0.1", 0))
if not os.fork():
    ctypes.CDLL(None).prctl(PR_SET_NAME, b"second", 0, 0, 0)
    signal.signal(signal.SIGTERM, end)
    if when == "before":
        signal.signal(signal.SIGCONT, end)
    control.accept()
control.close()
if shape == "foreground":
    signal.signal(signal.SIGTERM, stop)
    while True:
        os.wait()
