"""The reference client with one bug each, to show that the lab's checks can fail.

`bugs.PLANTED` has the classes. `names.CAUGHT_BY` says what catches each, and is cheap to import.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vpnlab.peers.planted.bugs import PLANTED as PLANTED
else:

    def __getattr__(name):
        # On demand, so that importing `names` does not import the whole client.
        if name != "PLANTED":
            raise AttributeError(name)
        from vpnlab.peers.planted.bugs import PLANTED

        return PLANTED
