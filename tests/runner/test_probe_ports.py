"""The probe opens no two sockets on one port, where a client could take the second for a part of the first."""

import socket

import pytest

from vpnlab.probe.commands import Aim
from vpnlab.probe.ports import FreshPorts
from vpnlab.probe.spray import Sprayer


@pytest.mark.parametrize(("by_proxy", "kind"), [(True, socket.SOCK_DGRAM), (False, socket.SOCK_STREAM)])
def test_no_source_port_is_used_twice(by_proxy, kind):
    open_socket, ports = FreshPorts(by_proxy=by_proxy), set()
    for _ in range(1000):  # The kernel alone would repeat over a dozen of them.
        with open_socket(socket.AF_INET, kind) as sock:
            ports.add(sock.getsockname()[1])
    assert len(ports) == 1000


def source_port_of_next(server):
    if server.type == socket.SOCK_DGRAM:
        return server.recvfrom(100)[1][1]
    connection, (_, port) = server.accept()
    connection.close()
    return port


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM])
@pytest.mark.asyncio
async def test_no_source_port_of_the_spray_is_used_again(kind):
    open_socket, sprayed, later = FreshPorts(by_proxy=False), set(), set()
    sprayer = Sprayer(list, lambda report: None, open_socket)
    with socket.socket(type=kind) as server:
        server.settimeout(5)
        server.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            server.listen()
        for _ in range(500):
            sprayer.aim([Aim("127.0.0.1", (server.getsockname()[1],), source="127.0.0.1")])
            sprayed.add(source_port_of_next(server))
        sprayer.aim([])
    for _ in range(500):
        with open_socket(socket.AF_INET, kind) as sock:
            later.add(sock.getsockname()[1])
    assert len(sprayed) > 400
    assert not sprayed & later
