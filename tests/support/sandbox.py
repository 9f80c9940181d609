"""Small networks in sealed namespaces, with plain sockets as witnesses. They share no code with the lab's judge."""

import os
import pickle
import secrets
import select
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

from vpnlab.peers.linux.namespaces import NetworkNamespace

MACHINE, ROUTER = "machine", "router"
OUTSIDE, OUTSIDE_V6 = "203.0.113.80", "2001:db8:80::80"
_ALL_PROTOCOLS = socket.htons(3)
_SILENCE_S, _PATIENCE_S = 0.05, 5


class Sandbox:
    """Runs in new namespaces. Each host is a network namespace, which is made when it is first named."""

    def __init__(self):
        with open("/proc/self/uid_map") as file:
            assert file.read().split()[2] != "4294967295", "this must not run on the host"
        subprocess.run("mount -t tmpfs run /run; mkdir /run/netns", shell=True, check=True)
        self._hosts = {}

    def host(self, name):
        if name not in self._hosts:
            subprocess.run(["ip", "netns", "add", name], check=True)
            self._hosts[name] = NetworkNamespace(os.open(f"/run/netns/{name}", os.O_RDONLY))
            settings = "ipv6/conf/default/accept_dad", "ipv4/conf/all/rp_filter", "ipv4/conf/default/rp_filter"
            self.sh(name, "ip link set lo up\n" + "".join(f"echo 0 >/proc/sys/net/{each}\n" for each in settings))
        return self._hosts[name]

    def sh(self, host, script):
        with self.host(host).entered():
            done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def join(self, host, link, other, other_link):
        self.host(other)
        self.sh(host, f"ip link add {link} up type veth peer name {other_link} netns {other}")
        self.sh(other, f"ip link set {other_link} up")

    def address(self, host, link, number, prefix="192.168.1", prefix_v6="2001:db8:1::", *, routed=True):
        """Give the link this host number in both families, and default routes by the network's host 1."""
        script = f"ip address add {prefix}.{number}/24 dev {link}; ip address add {prefix_v6}{number}/64 dev {link}\n"
        if routed and number != 1:
            script += f"ip route add default via {prefix}.1; ip route add default via {prefix_v6}1"
        self.sh(host, script)

    def home(self, uplink="eth0", bridge=None):
        """Join the machine to a router that also has the outside host. With `bridge`, that holds the uplink."""
        self.join(MACHINE, uplink, ROUTER, "lan0")
        self.address(ROUTER, "lan0", 1)
        self.sh(ROUTER, f"ip address add {OUTSIDE} dev lo; ip address add {OUTSIDE_V6} dev lo")
        self.sh(ROUTER, "echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce")  # It asks from its address on the LAN.
        if bridge:
            self.sh(MACHINE, f"ip link add {bridge} up type bridge; ip link set {uplink} master {bridge}")
        self.address(MACHINE, bridge or uplink, 10)

    def arrives(self, sender, receiver, address, port=9, *, expected, source=None, mark=0, link=None, size=0):
        """Send a datagram, and say whether any link of the receiver saw it. `expected` only sets how long to wait."""
        token = secrets.token_hex(8).encode()
        with self._socket(receiver, socket.AF_PACKET, socket.SOCK_DGRAM, _ALL_PROTOCOLS) as witness:
            with self._socket(sender, _family(address), socket.SOCK_DGRAM) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, (link or "").encode())
                if source:
                    sock.bind(source)
                with suppress(PermissionError):
                    sock.sendto(token.rjust(size), (address, port))
            return _sees(witness, token, expected)

    def frame_arrives(self, sender, link, receiver, frame, *, expected, label=3):
        """Send a whole frame as DHCP clients do, and say whether any link of the receiver saw it."""
        with self._socket(receiver, socket.AF_PACKET, socket.SOCK_RAW, _ALL_PROTOCOLS) as witness:
            with self._socket(sender, socket.AF_PACKET, socket.SOCK_RAW) as sock, suppress(OSError):
                sock.sendto(frame, (link, label))
            return _sees(witness, frame[18:], expected)  # The receiver takes a VLAN tag out.

    def connects(self, client, server, address, port, *, expected, listens_on=None, source=None):
        """Say whether a TCP connection comes about. The server listens on `port`, unless NAT leads to another."""
        with self._socket(server, _family(address), socket.SOCK_STREAM) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", listens_on or port))
            listener.listen()
            with self._socket(client, _family(address), socket.SOCK_STREAM) as sock:
                sock.settimeout(_PATIENCE_S if expected else 4 * _SILENCE_S)
                if source:
                    sock.bind((source, 0))
                return sock.connect_ex((address, port)) == 0

    def answer_arrives(self, client, server, address, port, *, after, expected):
        """Connect, run the script `after` on the server, and say whether what the server then sends comes through."""
        with self._socket(server, _family(address), socket.SOCK_STREAM) as listener:
            listener.bind(("", port))
            listener.listen()
            with self._socket(client, _family(address), socket.SOCK_STREAM) as sock:
                sock.connect((address, port))
                with listener.accept()[0] as accepted:
                    self.sh(server, after)
                    sock.send(b"?")
                    accepted.send(b"!")
                    return _sees(sock, b"!", expected)

    def _socket(self, host, *arguments):
        return self.host(host).socket(*arguments)


def _sees(witness, token, expected):
    deadline = time.monotonic() + (_PATIENCE_S if expected else _SILENCE_S)
    while select.select([witness], [], [], max(0, deadline - time.monotonic()))[0]:
        if token in witness.recv(65536):
            return True
    return False


def _family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class _Remote:
    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments, **keys):
        pickle.dump((name, arguments, keys), self._process.stdin)
        self._process.stdin.flush()
        result = pickle.load(self._process.stdout)
        if isinstance(result, Exception):
            raise result
        return result


@contextmanager
def sandbox(kind=Sandbox):
    """Yield a stand-in for an object of this class that lives in new namespaces. All its processes end with it."""
    serve = f"from {__name__} import serve; from {kind.__module__} import {kind.__name__} as kind; serve(kind())"
    namespaces = "--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
    command = ["unshare", *namespaces, sys.executable, "-c", serve]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        yield _Remote(process)


def serve(inside):
    with suppress(EOFError):
        while True:
            name, arguments, keys = pickle.load(sys.stdin.buffer)
            try:
                result = getattr(inside, name)(*arguments, **keys)
            except Exception as error:
                result = error
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
