"""The probe sends no two UDP messages from one port, where a client could take the second for a part of the first."""

import anyio

from vpnlab.probe.ports import FreshPortNetwork


def test_no_source_port_is_used_twice():
    async def ports():
        network, found = FreshPortNetwork(), []
        for _ in range(1000):  # The kernel alone would repeat about 17 of them.
            datagrams = network.datagrams(("127.0.0.1", 9))
            found.append(datagrams.local[1])
            datagrams.close()
        return found

    assert len(set(anyio.run(ports))) == 1000
