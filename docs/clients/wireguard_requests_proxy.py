"""A library is tested through a small program. This is a SOCKS5 proxy on wireguard-requests.

usage: wireguard_requests_proxy.py CONFIG [--lookups-inside]

Under `wireguard_context`, `socket.create_connection` looks names up around the tunnel, which the lab catches.
The proxy passes on each error and each half-close, so that a verdict is about the library and not about this script.
"""

import select
import socket
import struct
import sys
import threading
from contextlib import closing, suppress

from wireguard_requests import WireGuardConfig, wireguard_context

SUCCEEDED, GENERAL_FAILURE = 0, 1


def read_destination(program):
    with program.makefile("rb") as reader:
        reader.read(reader.read(2)[1])
        program.sendall(b"\5\0")
        kind = reader.read(4)[3]
        if kind == 3:
            host = reader.read(reader.read(1)[0]).decode()
        else:
            family, size = (socket.AF_INET, 4) if kind == 1 else (socket.AF_INET6, 16)
            host = socket.inet_ntop(family, reader.read(size))
        return host, int.from_bytes(reader.read(2))


def reply(program, code):
    program.sendall(bytes([5, code, 0, 1]) + bytes(6))


def dial(host, port):
    if "--lookups-inside" not in sys.argv:
        return socket.create_connection((host, port))
    remote = socket.socket()
    remote.connect((host, port))
    return remote


def carry(program, remote):
    """The library's sockets cannot be polled, so after its first words the program is heard only between reads."""
    remote.sendall(program.recv(65536))
    sending = True
    while data := remote.recv(65536):
        program.sendall(data)
        if sending and select.select([program], [], [], 0)[0]:
            if more := program.recv(65536):
                remote.sendall(more)
            else:
                sending = False
                remote.shutdown(socket.SHUT_WR)


def serve(program):
    # A program that has given up leaves in the middle of its greeting.
    with program, suppress(IndexError, ConnectionError):
        destination = read_destination(program)
        try:
            remote = dial(*destination)
        except Exception as error:
            print(f"{destination}: {error}", file=sys.stderr)
            reply(program, GENERAL_FAILURE)
            return
        with closing(remote):
            try:
                reply(program, SUCCEEDED)
                carry(program, remote)
            except Exception as error:
                print(f"{destination}: {error}", file=sys.stderr)
                # Close with a reset, or a cut answer would look whole.
                program.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


listener = socket.create_server(("127.0.0.1", 1080))
with wireguard_context(WireGuardConfig.from_file(sys.argv[1])):
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()
