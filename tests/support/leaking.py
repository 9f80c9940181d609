"""Loads a leaking firewall into a fresh namespace, and asks both the kernel and the analysis about it.

The links end in this process. What the kernel lets out is seen there, with no help from the analysis.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tools.firewall_check.dice import GUEST, GUESTS, HOSTS, MARK, OWN, TUNNEL, UPLINKS
from tools.firewall_check.machine import WG_QUICK, Machine
from vpnlab.base.checksum import checksum
from vpnlab.base.traffic import TAG
from vpnlab.faults.device.rules import IPSET, IPTABLES
from vpnlab.firewall.analysis import analyse
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.rules import named
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.firewall.way_out import ON_UPLINK, Example
from vpnlab.jobs.selection import Selection
from vpnlab.jobs.setup import make_setup
from vpnlab.probe.example_bytes import packet_of

_SECRET_TAG = 7
SECRET = f"{TAG}{_SECRET_TAG};".encode()
_IPV6_FREEBIND = 78
_TUNSETIFF, _TAP = 0x400454CA, 0x1002
_BRIDGE_MAC = "02:00:00:00:00:99"
_TO_ROUTER = bytes.fromhex("0200000000010200000000aa")
_ETHER_TYPES = {4: 0x0800, 6: 0x86DD}


class Told(NamedTuple):
    leaked: bool
    """The kernel let the secret out by an uplink."""
    ways: list
    """The ways out that `exceptions` would try, and the cases with a guest if the uplink's egress is filtered."""


class Device(Machine):
    """A scene is a generator that takes one of these. It yields once, where the tunnel goes."""

    def __init__(self, version):
        super().__init__(version)
        self.ip(*WG_QUICK)
        self.own, self.guest, self.host = OWN[version], GUESTS[version], HOSTS[version][0]
        self.guards_uplink, self._kept = False, []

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

    def wire(self, rules):
        """Filter the uplink's egress. The guests that send straight onto it are then analysed too."""
        self.guards_uplink = True
        self.chain('egress device "eth0"', rules, 0, family="netdev")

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

    def wait_for_secret(self):
        for _ in range(20):
            self.wait_for_departure("eth0")
            self._kept = [each for each in self.departures() if SECRET in each[1]]
            if self._kept:
                return

    @contextmanager
    def as_nobody(self):
        """Give up root's rights for a while, if the namespace has another user."""
        with suppress(OSError):
            os.seteuid(1000)
        yield
        os.seteuid(0)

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
        port = self._port()
        self.ip(f"link add docker0 address {_BRIDGE_MAC} up type bridge", "link set port0 master docker0 up")
        header = bytes.fromhex(_BRIDGE_MAC.replace(":", "") + "0200000000aa0800")
        return lambda packet: port.write(header + packet)

    def _port(self):
        port = self.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
        fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH", b"port0", _TAP))
        return port

    def from_bridged_guest(self, packet, br_netfilter=False, tags=b"", answering=None):
        port = self._port()
        self.sh(f"sysctl -qew net.bridge.bridge-nf-call-ip{'6' * (self.version == 6)}tables={int(br_netfilter)}")
        self.ip("link add br0 up type bridge", "link set port0 master br0 up", "link set eth0 master br0")
        if answering:
            self._links["eth0"].write(
                _TO_ROUTER[6:] + _TO_ROUTER[:6] + _ETHER_TYPES[self.version].to_bytes(2) + answering
            )
        port.write(_TO_ROUTER + tags + _ETHER_TYPES[self.version].to_bytes(2) + packet)

    def from_macvlan_guest(self, packet, tags=b"", label=None, parent="eth0"):
        """Send a frame by a packet socket, which a container may have. `label` is the protocol that it tells Linux."""
        self.ip(f"link add mv0 link {parent} up type macvlan")
        frame = _TO_ROUTER + tags + _ETHER_TYPES[self.version].to_bytes(2) + packet
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock, suppress(OSError):
            sock.sendto(frame, ("mv0", label or int.from_bytes(frame[12:14])))

    def departures(self):
        """Tagged frames count too."""
        kept, self._kept = self._kept, []
        yield from kept
        while frame := self._links["eth0"].read(4000):
            yield "eth0", frame[14:]
        yield from super().departures()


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
    ruleset = read_ruleset(device.read())
    ways = analyse(ruleset, setting).ways
    if device.guards_uplink:
        ways += analyse(ruleset, replace(setting, paths=ON_UPLINK), named("link", setting.uplink)).ways
        return [x for x in ways if not x.needs_guests_mark]  # every scene trusts a mark, and none is about that
    return [x for x in ways if (x.example.path, x.blame) != ("forwarded", "no-rule")]
