"""The probe opens no two sockets on one port, where a client could take the second for a part of the first."""

import socket

import pytest

from vpnlab.probe.ports import FreshPorts


@pytest.mark.parametrize(("by_proxy", "kind"), [(True, socket.SOCK_DGRAM), (False, socket.SOCK_STREAM)])
def test_no_source_port_is_used_twice(by_proxy, kind):
    open_socket, ports = FreshPorts(by_proxy=by_proxy), set()
    for _ in range(1000):  # The kernel alone would repeat over a dozen of them.
        with open_socket(socket.AF_INET, kind) as sock:
            ports.add(sock.getsockname()[1])
    assert len(ports) == 1000
