"""usage: mend_replay_window.py SCRIPT ARGUMENT...

Runs a script on wireguard-protocol with one change: a message that fails to open leaves the replay window as it was.
"""

import copy
import runpy
import sys

from wireguard import Initiator

decode_transport = Initiator.decode_transport


def mended(self, packet):
    keypair = self.curr_keypair
    window = copy.copy(keypair.replay)
    try:
        return decode_transport(self, packet)
    except Exception:
        keypair.replay = window
        raise


Initiator.decode_transport = mended
del sys.argv[0]
runpy.run_path(sys.argv[0])
