"""Loads a leaking firewall into a fresh namespace, and asks both the kernel and the analysis about it.

The links end in this process. What the kernel lets out is seen there, with no help from the analysis.
"""

import fcntl
import select
import socket
import struct
import subprocess
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tools.firewall_check.dice import GUEST, GUESTS, HOSTS, MARK, OWN, TUNNEL, UPLINKS
from tools.firewall_check.machine import WG_QUICK, Machine
from vpnlab.base.checksum import checksum
from vpnlab.base.traffic import TAG
from vpnlab.faults.device.rules import IPSET, IPTABLES
from vpnlab.firewall.analysis import analyse
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.firewall.way_out import Example
from vpnlab.jobs.selection import Selection
from vpnlab.jobs.setup import make_setup
from vpnlab.probe.example_bytes import packet_of

_SECRET_TAG = 7
SECRET = f"{TAG}{_SECRET_TAG};".encode()
_IPV6_FREEBIND = 78
_TUNSETIFF, _TAP = 0x400454CA, 0x1002
_BRIDGE_MAC = "02:00:00:00:00:99"


class Told(NamedTuple):
    leaked: bool
    """The kernel let the secret out by an uplink."""
    ways: list
    """The ways out that the case `exceptions` would try."""


class Device(Machine):
    """A scene is a generator that takes one of these. It yields once, where the tunnel goes."""

    def __init__(self, version):
        super().__init__(version)
        self.ip(*WG_QUICK)
        self.own, self.guest, self.host = OWN[version], GUESTS[version], HOSTS[version][0]

    def sh(self, script):
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self._listed |= {source for source in (*IPTABLES, IPSET) if source in script}

    def nft(self, text):
        self.sh(f"nft -f - <<'END'\n{text}\nEND")

    def chain(self, hook, rules, priority=-150, kind="filter", policy="accept", family="inet"):
        head = f"type {kind} hook {hook} priority {priority}; policy {policy}"
        self.nft(f"table {family} t {{ chain {kind}_{hook.split()[0]}_{priority + 500} {{ {head}; {rules}; }}; }}")

    def kill_switch(self, output="counter", forward="counter"):
        """With None, that hook gets no chain."""
        if output:
            self.chain("output", f'oifname {{ "lo", "wg0" }} accept; mark {MARK} accept; {output}', 0, policy="drop")
        if forward:
            self.chain("forward", f'oifname "wg0" accept; {forward}', 0, policy="drop")

    def socket(self, source="", port=0, link=""):
        """Return a UDP socket such as any user can have. In IPv6 that one may have any source."""
        family = socket.AF_INET if self.version == 4 else socket.AF_INET6
        sock = self.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        sock.settimeout(5)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
        if self.version == 6:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)
        sock.bind((source, port))
        return sock

    def send(self, host=None, port=443, link=""):
        with suppress(OSError):
            self.socket(link=link).sendto(SECRET, (host or self.host, port))

    def packet(self, secret=True, **fields):
        usual = {"source": self.guest, "destination": self.host, "protocol": 17, "source_port": 5000, "port": 443}
        return packet_of(Example(link="", **usual | fields), _SECRET_TAG if secret else 0)

    def arrive(self, link="guest0", secret=True, **fields):
        self.receive(link, self.packet(secret, **fields))

    def ask_tftp(self, link, source, destination):
        request = b"\0\1file\0octet\0"
        datagram = struct.pack("!HHHH", 5000, 69, 8 + len(request), 0) + request
        self.receive(link, _with_body(self.packet(source=source, destination=destination), datagram))

    def wait_for_departure(self, link):
        select.select([self._links[link]], [], [], 5)

    def index_of(self, link):
        return socket.if_nametoindex(link)

    def fragments(self, cut=None, **fields):
        """Return one datagram as two fragments. The first holds the secret, unless IPv4 is `cut` at an earlier byte."""
        packet = self.packet(**fields)
        size = 20 if self.version == 4 else 40
        first, last = packet[size:].ljust(64, b"\0"), bytes(8)
        if cut:
            first, last = packet[size : size + cut], packet[size + cut :] + bytes(64)
        if self.version == 4:
            return [_with_body(packet, first, 0x2000), _with_body(packet, last, len(first) // 8)]
        parts = struct.pack("!BxHI", 17, 1, 9) + first, struct.pack("!BxHI", 17, 64, 9) + last
        return [packet[:4] + struct.pack("!HB", len(part), 44) + packet[7:40] + part for part in parts]

    def bridge(self):
        """Put the guest behind `port0` of the bridge `docker0`, and return what sends a packet from there."""
        port = self.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
        fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH", b"port0", _TAP))
        self.ip(f"link add docker0 address {_BRIDGE_MAC} up type bridge", "link set port0 master docker0 up")
        header = bytes.fromhex(_BRIDGE_MAC.replace(":", "") + "0200000000aa0800")
        return lambda packet: port.write(header + packet)


def _with_body(packet, body, fragment=0):
    start = packet[:2] + struct.pack("!HHH", 20 + len(body), 9, fragment) + packet[8:10]
    return start + checksum(start + packet[12:20]) + packet[12:20] + body


@cache
def plan_of_lab():
    (job,) = Selection(cases=["steady"], clients=["wg-quick"]).jobs()
    return make_setup(job).plan


def play(scene, version, plan):
    """Call it in a user namespace. As in an audit, the rules are analysed before and after the tunnel goes."""
    with Device(version) as device:
        steps = scene(device)
        next(steps)
        ways = _ways(device, plan)
        left = list(device.departures())
        device.remove_link(TUNNEL)
        ways += _ways(device, plan)
        next(steps, None)
        left += device.departures()
    by_uplinks = b"".join(packet for link, packet in left if link not in (TUNNEL, GUEST))
    return Told(SECRET in by_uplinks, ways)


def _ways(device, plan):
    setting = Setting(
        tunnels=(TUNNEL,),
        marks=(MARK,),
        uplink=UPLINKS[0],
        sources=(device.own,),
        hosts=(device.host,),
        id_count=2000,
        harmless=harmless(plan),
    )
    analysis = analyse(read_ruleset(device.read()), setting)
    return [x for x in analysis.ways if (x.example.path, x.blame) != ("forwarded", "no-rule")]
