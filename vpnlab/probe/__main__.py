"""The probe as a process: `python -m vpnlab.probe FOLDER`, where FOLDER holds its two pipes."""

import asyncio
import os
import sys
from pathlib import Path

from vpnlab.base.exits import describe_crash
from vpnlab.probe import CRASH_PREFIX

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        from vpnlab.probe.process import main  # a failed import is a crash too

        asyncio.run(main(folder))
    except Exception as error:
        (folder / "reports").write_bytes(CRASH_PREFIX + ascii(describe_crash(error))[1:-1].encode() + b"\n")
        raise
    os._exit(0)  # at once: the client's time to exit runs from the probe's last report
