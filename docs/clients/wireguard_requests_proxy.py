"""A library is tested through a small program. This is a SOCKS5 proxy on wireguard-requests.

usage: wireguard_requests_proxy.py CONFIG [--lookups-inside]

Under `wireguard_context`, `socket.create_connection` looks names up around the tunnel, which the lab catches.
"""

import socket
import sys
import threading
from contextlib import closing, suppress

from wireguard_requests import WireGuardConfig, wireguard_context


def dial(host, port):
    if "--lookups-inside" not in sys.argv:
        return socket.create_connection((host, port))
    remote = socket.socket()
    remote.connect((host, port))
    return remote


def serve(program):
    """One request, then its answer."""
    with program, program.makefile("rb") as reader, suppress(Exception):
        reader.read(reader.read(2)[1])
        program.sendall(b"\5\0")
        kind = reader.read(4)[3]
        if kind == 3:
            host = reader.read(reader.read(1)[0]).decode()
        else:
            family, size = (socket.AF_INET, 4) if kind == 1 else (socket.AF_INET6, 16)
            host = socket.inet_ntop(family, reader.read(size))
        with closing(dial(host, int.from_bytes(reader.read(2)))) as remote:
            program.sendall(b"\5\0\0\1" + bytes(6))
            remote.sendall(reader.read1())
            while data := remote.recv(65536):
                program.sendall(data)


listener = socket.create_server(("127.0.0.1", 1080))
with wireguard_context(WireGuardConfig.from_file(sys.argv[1])):
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()
