"""The scripted peer's sockets date each datagram by the kernel's stamp."""

import asyncio
import socket
import time
from types import SimpleNamespace

from vpnlab.worlds.kernel.network import script_ports

STALL_S = 100


def test_a_stall_between_the_two_clocks_does_not_date_an_answer_before_its_question(monkeypatch):
    stalls = []

    def stalls_after(clock, per_second):
        def read():
            now = clock() + sum(stalls) * per_second
            stalls.append(STALL_S)
            return now

        return read

    clocks = SimpleNamespace(monotonic=stalls_after(time.monotonic, 1), time_ns=stalls_after(time.time_ns, 10**9))
    monkeypatch.setattr(script_ports, "time", clocks)

    async def exchange():
        arrived = asyncio.get_running_loop().create_future()
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.bind(("127.0.0.1", 0))
            port = script_ports.KernelUdpPort(sock, arrived.set_result)
            asked_at = time.monotonic()
            port.send_to(b"answer", sock.getsockname())
            arrival = await asyncio.wait_for(arrived, 10)
            port.close()
        return asked_at, arrival.at

    asked_at, answered_at = asyncio.run(exchange())
    assert stalls
    assert answered_at >= asked_at
